"""Credits each order to the click that led to it.

An order names the visit in which it was placed, and a visit begins with at most one click on an advertisement.
The click happens up to half an hour before the order, but its record may arrive after the order's, or never.
An order is credited as soon as both are there, and called organic once no click can come any more.

    clicks.jsonl  {"visit": "v1", "campaign": "spring", "at": "2025-03-01T10:00:00Z"}
    orders.jsonl  {"visit": "v1", "order": 17, "amount": 40, "at": "2025-03-01T10:12:00Z"}

    flowlet run examples/attribution.py --state state/
"""

from datetime import timedelta
from typing import Any

from flowlet import EventTime, Flow
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource

Record = dict[str, Any]

LOOKBACK = timedelta(minutes=30)
# How far out of order each file may be. Clicks are reported by browsers, which take their time.
CLICK_DELAY = timedelta(minutes=5)
ORDER_DELAY = timedelta(seconds=10)


def credit(pair: tuple[Record, Record | None]) -> Record:
    order, click = pair
    return {"order": order["order"], "amount": order["amount"], "campaign": click["campaign"] if click else "organic"}


flow = Flow("attribution")

orders = flow.source(JsonLinesSource("orders.jsonl"), time=EventTime("at", delay=ORDER_DELAY), name="orders")
clicks = flow.source(JsonLinesSource("clicks.jsonl"), time=EventTime("at", delay=CLICK_DELAY), name="clicks")

pairs = orders.key_by("visit").interval_join(
    clicks.key_by("visit"), lower=-LOOKBACK, upper=0, how="left", name="attribution"
)

pairs.map(credit).sink(JsonLinesSink("credited.jsonl"), name="credited")
pairs.late.sink(JsonLinesSink("late.jsonl"), name="late")
