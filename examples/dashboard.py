"""A shop's orders, to watch on the dashboard. Run it as below, and open http://127.0.0.1:8080.

    flowlet run examples/dashboard.py --state state/shop --http 8080

In every second minute the payment provider slows down. The queue before `charge` fills, backpressure reaches the
source, and the dashboard names the step that is to blame. Now and then an order is malformed, and is a dead letter.
"""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from typing import Any

from flowlet import Chunk, EventTime, Flow, Sink, Source, SourceContext, agg, windows

ORDERS_A_SECOND = 2000
SHOPS = 500

Order = dict[str, Any]


class Orders(Source[Order]):
    """Its position is the time of the next order, so it catches up after it has been held back."""

    async def read(self, context: SourceContext) -> AsyncIterator[Chunk[Order]]:
        placed = context.positions.get("", time.time())
        while True:
            orders: list[Order] = []
            while placed < time.time() and len(orders) < context.limit:
                cents = "n/a" if random.random() < 0.00005 else str(random.randrange(100, 20_000))
                orders.append({"shop": random.randrange(SHOPS), "cents": cents, "placed": placed})
                placed += random.expovariate(ORDERS_A_SECOND)
            yield Chunk(orders, placed)
            context.report_backlog({"": max(0, int((time.time() - placed) * ORDERS_A_SECOND))})
            await asyncio.sleep(max(0, placed + 0.02 - time.time()))


class Remote(Sink[Any]):
    """Stands in for a database."""

    def __init__(self, url: str) -> None:
        self._url = url

    def describe(self) -> dict[str, object]:
        return {"url": self._url}

    async def write(self, records: list[Any]) -> None:
        await asyncio.sleep(0.001)


def parse(order: Order) -> Order:
    return order | {"cents": int(order["cents"])}


async def charge(order: Order) -> Order:
    slow = (time.monotonic() - STARTED) // 60 % 2
    await asyncio.sleep(0.5 if slow else 0.002)
    return order


STARTED = time.monotonic()
DATABASE = "postgresql://shop:not-a-real-password@db.example/shop"

flow = Flow("shop")
orders = flow.source(Orders(), time=EventTime("placed", unit="s", delay=1), name="orders")
parsed = orders.map(parse, name="parse", on_error="dead_letter")
paid = parsed.map_async(charge, concurrency=200, name="charge")
paid.sink(Remote(DATABASE), name="ledger")
by_shop = paid.key_by("shop", name="by shop", parallelism=4)
by_shop.window(windows.Sliding(60, 1)).aggregate(agg.Sum("cents"), name="revenue").sink(Remote(DATABASE), name="report")
flow.dead_letters.sink(Remote(DATABASE), name="rejected")
