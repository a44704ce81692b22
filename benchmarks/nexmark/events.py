"""The seeded stream. Of every 50 events one is a new person, three are new auctions and 46 are bids.

Each event is up to 1,999 ms behind, so a bid can arrive before its auction, and an auction before its seller.
"""

import random

from benchmarks.bids import DELAY_MS, START_MS, cached_json_lines

LONGEST_AUCTION_MS = 10_000
CITIES = [("Portland", "OR"), ("Boise", "ID"), ("Fresno", "CA"), ("Tacoma", "WA"), ("Tucson", "AZ"), ("Casper", "WY")]
CATEGORIES = range(10, 15)


def events(count, per_second=10_000, seed=1):
    uniform, people, auctions, expiries = random.Random(seed).random, 0, 0, set()

    def recent(known, among):
        """One of the last ids, and most often one of the very last."""
        return known - int(min(known, among) * uniform() ** 3)

    def pick(choices):
        return choices[int(len(choices) * uniform())]

    for number in range(count):
        ts = START_MS + number * 1000 // per_second - int(DELAY_MS * uniform())
        if number % 50 == 0:
            people += 1
            city, state = pick(CITIES)
            yield {"kind": "person", "id": people, "name": f"person {people}", "city": city, "state": state, "ts": ts}
        elif number % 50 <= 3:
            auctions += 1
            seller, category = recent(people, 1000), pick(CATEGORIES)
            # A seller's auctions never end together, so that "the last ten" has one meaning.
            while (seller, expires := ts + 1 + int(LONGEST_AUCTION_MS * uniform())) in expiries:
                pass
            expiries.add((seller, expires))
            yield {
                "kind": "auction",
                "id": auctions,
                "seller": seller,
                "category": category,
                "expires": expires,
                "ts": ts,
            }
        else:
            auction, bidder, price = recent(auctions, 1000), recent(people, 1000), int(10 ** (2 + 6 * uniform()))
            yield {"kind": "bid", "auction": auction, "bidder": bidder, "price": price, "ts": ts}


def events_file(count):
    return cached_json_lines(f"nexmark-{count}", events(count))
