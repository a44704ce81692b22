"""The queries in flowlet. Each takes the stream of all events, with event time, and returns a stream of tuples."""

from copy import copy

from benchmarks.bids import DELAY_MS
from benchmarks.flows import Counted
from benchmarks.nexmark.events import LONGEST_AUCTION_MS
from flowlet import EventTime, Flow, agg, windows

TIME = EventTime("ts", unit="ms", delay=DELAY_MS / 1000)


def job(query, source, rows):
    """The flow, its last stream, and the sink for that."""
    flow = Flow(query)
    return flow, globals()[query](flow.source(source, time=TIME)), Counted(rows)


def only(kind, events):
    return events.filter(lambda event: event["kind"] == kind)


def q0(events):
    """Every bid."""
    return only("bid", events).map(lambda bid: (bid["auction"], bid["bidder"], bid["price"], bid["ts"]))


def q1(events):
    """Every bid, in euros."""
    return only("bid", events).map(lambda bid: (bid["auction"], bid["bidder"], bid["price"] * 908 // 1000, bid["ts"]))


def q2(events):
    """The bids on a few auctions."""
    chosen = only("bid", events).filter(lambda bid: bid["auction"] % 123 == 0)
    return chosen.map(lambda bid: (bid["auction"], bid["price"]))


class Listings:
    """Pairs a seller with each of their auctions, whichever comes first and however far apart."""

    def on_record(self, person, ctx):
        seller = person["name"], person["city"], person["state"]
        ctx.value("seller").set(seller)
        for auction_id in ctx.list("waiting"):
            ctx.emit((*seller, auction_id))
        ctx.list("waiting").clear()

    def on_other(self, auction, ctx):
        if seller := ctx.value("seller").get():
            ctx.emit((*seller, auction["id"]))
        else:
            ctx.list("waiting").append(auction["id"])


def q3(events):
    """Who sells in category 10 in Oregon, Idaho or California."""
    people = only("person", events).filter(lambda person: person["state"] in ("OR", "ID", "CA"))
    auctions = only("auction", events).filter(lambda auction: auction["category"] == 10)
    return people.key_by("id").connect(auctions.key_by("seller")).process(Listings())


class Sales:
    """When an auction expires, emits it with the price of the highest bid made while it was open."""

    def on_record(self, auction, ctx):
        ctx.value("auction").set(auction := copy(auction))
        auction["price"] = 0
        ctx.set_timer(at_ms=auction["expires"], tag="end")
        for bid in ctx.list("waiting"):
            self.on_other(bid, ctx)

    def on_other(self, bid, ctx):
        if (auction := ctx.value("auction").get()) is None:
            # The auction is still on its way, or is over.
            ctx.list("waiting").append(bid)
            ctx.set_timer(after=LONGEST_AUCTION_MS / 1000, tag="end")
        elif auction["ts"] <= bid["ts"] < auction["expires"]:
            auction["price"] = max(auction["price"], bid["price"])

    def on_timer(self, timer, ctx):
        auction = ctx.value("auction").get()
        ctx.value("auction").clear()
        ctx.list("waiting").clear()
        if auction and auction["price"]:
            ctx.emit(auction)


def sales(events):
    return only("auction", events).key_by("id").connect(only("bid", events).key_by("auction")).process(Sales())


def q4(events):
    """The mean selling price in each category, each time it changes."""
    means = sales(events).key_by("category").aggregate(agg.Mean("price"))
    return means.changes().map(lambda change: (change.key, int(change.new)))


def q5(events):
    """Every 2 s, the auction with the most bids in the last 10 s. The oldest wins a tie."""
    counts = only("bid", events).key_by("auction").window(windows.Sliding(10, every=2)).aggregate(agg.Count())
    hottest = counts.window(windows.Tumbling(2)).aggregate(agg.Max(lambda count: (count.value, -count.key)))
    return hottest.map(lambda top: (top.end_ms, -top.value[1], top.value[0]))


def q6(events):
    """After each sale, the mean price of that seller's last ten."""
    means = sales(events).key_by("seller").window(windows.Count(10, every=1)).aggregate(agg.Mean("price"))
    return means.map(lambda mean: (mean.key, int(mean.value)))


class LastTen:
    def on_record(self, sale, ctx):
        ctx.set_timer(at_ms=sale["expires"], tag=sale["price"])

    def on_timer(self, timer, ctx):
        ctx.value("prices").set(prices := [*(ctx.value("prices").get() or ())[-9:], timer.tag])
        ctx.emit((ctx.key, int(sum(prices) / len(prices))))


def q6_on_workers(events):
    """A count window goes by arrival, and the sales of several workers arrive in no order. Timers sort them."""
    return sales(events).key_by("seller").process(LastTen())


def q7(events):
    """The highest bid of each 10 s. The earliest wins a tie."""
    highest = only("bid", events).window(windows.Tumbling(10)).aggregate(agg.TopK(1, by="price"))
    return highest.flat_map(lambda top: [(bid["auction"], bid["bidder"], bid["price"], bid["ts"]) for bid in top.value])


def q8(events):
    """People who opened an auction in the same 10 s in which they joined."""
    period = windows.Tumbling(10)
    sellers = only("auction", events).key_by("seller").window(period).aggregate(agg.Count())
    pairs = only("person", events).key_by("id").join(sellers.key_by("key"), period)
    return pairs.map(lambda pair: (pair[0]["id"], pair[0]["name"], pair[1].start_ms))


def q11(events):
    """How many bids each person made in each session, which a pause of 10 s ends."""
    sessions = only("bid", events).key_by("bidder").window(windows.Session(10)).aggregate(agg.Count())
    return sessions.map(lambda session: (session.key, session.start_ms, session.end_ms, session.value))
