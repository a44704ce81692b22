"""A store in format 1 that a SIGKILL left, and its program. Neither may change: every release has to resume it.

`python -m tests.operations.format_1_killed` wrote it with release 0.1.0. `published.txt` is what the sink's target
held at the kill, and `expected.txt` is the result of a run that never stopped.

No race between inputs can change the result. Only orders from `CUT` on ask for a price, and every price that they
ask for had reached its steps before the kill. Of the join, only each key's last row counts.
"""

import asyncio
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from flowlet import TTL, Chunk, EventTime, Flow, Job, Sink, Source, TransactionalSink, agg, triggers, windows

FOLDER = Path(__file__).parent
CUT = 90
DELAY_MS = 5000
# No date on which the test runs is past a deadline that was stored.
AGES = timedelta(days=365_000)


@dataclass(frozen=True, slots=True)
class Order:
    number: int
    shop: str
    item: str
    ms: int


def order(number):
    # "c" and "d" have no orders until their prices are withdrawn, and "z" has none once its price may change.
    # The second run has none for "g" and "h", so what they have stays on disk.
    items = "abefhz" if number < 30 else "abefghz" if number < 40 else "abefijz" if number < CUT else "abcdefghi"
    shop = ("north", "east", "west")[number * number % 11 % 3]
    return Order(number, shop, items[number * 5 % len(items)], 10_000 + number * 1000 - number * 7 % 4 * 1500)


ORDERS = [order(number) for number in range(120)]
LAST_WATERMARK_MS = max(order.ms for order in ORDERS) - DELAY_MS
PRICES = [
    *zip("abcdefgz", range(10, 90, 10)),
    *[("b", 21), ("i", 90)],
    *[("c", None), ("d", None), ("e", 51)],
    ("z", 81),
]


class Script(Source):
    """Yields as many records as it is allowed, and ends when it is allowed more than it has."""

    def __init__(self, records):
        self.records = records
        self.allowed = 0
        self.changed = asyncio.Event()

    def allow(self, count):
        self.allowed = count
        self.changed.set()

    async def read(self, context):
        for number in range(context.positions.get("", 0), len(self.records) + 1):
            while number >= self.allowed:
                self.changed.clear()
                await self.changed.wait()
            if number < len(self.records):
                yield Chunk([self.records[number]], number + 1)


class Stalls:
    stalled = False

    async def stall(self):
        if self.stalled:
            await asyncio.Event().wait()


class Ledger(Stalls, TransactionalSink):
    """A file of the last marker, and then all lines. It stalls after it has published, and before it says so."""

    def __init__(self, path):
        self.path = path

    def read(self):
        marker, *lines = self.path.read_text().splitlines() if self.path.exists() else [None]
        return marker, lines

    async def commit(self, transaction):
        marker, lines = self.read()
        if not transaction.is_published(marker):
            lines += [line for batch in transaction.batches() for line in batch]
            self.path.write_text("".join(f"{line}\n" for line in [transaction.marker, *lines]))
        await self.stall()


class Drain(Stalls, Sink):
    async def write(self, records):
        await self.stall()


class Quote:
    def on_broadcast(self, pair, state):
        item, price = pair
        if price is None:
            del state[item]
        else:
            state[item] = price

    def on_record(self, order, ctx):
        if order.number >= CUT:
            ctx.emit((order.number, order.item, ctx.broadcast.get(order.item)))


class Bundle(Stalls, Quote):
    async def on_record(self, order, ctx):
        ctx.list("numbers").append(order.number)
        ctx.set_timer(at_ms=order.ms // 15_000 * 15_000 + 15_000)
        if order.item in "ab":
            await self.stall()
        if order.number % 3 == 0:
            ctx.set_timer(at_ms=0, time="processing", tag=order.number)
        super().on_record(order, ctx)

    async def on_timer(self, timer, ctx):
        await self.stall()
        if timer.time == "processing":
            ctx.emit((ctx.key, "reminder", timer.tag))
        else:
            ctx.emit((ctx.key, timer.at_ms, list(ctx.list("numbers"))))
            ctx.list("numbers").clear()


def count(seen, order):
    return (seen or 0) + 1, (order.number, seen)


class Changes:
    def on_record(self, change, ctx):
        # Which rows expire while the end of input fires the last windows depends on how the tasks interleave.
        if change.new is not None or ctx.timestamp_ms is None or ctx.timestamp_ms < LAST_WATERMARK_MS:
            ctx.emit((change.key, change.old, change.new))


def changes(table, name):
    return table.changes().process(Changes(), name=f"{name} changes")


class Program:
    def __init__(self, target, *, parallelism=2, preload=True):
        self.orders, self.prices = Script(ORDERS), Script(PRICES)
        self.ledger, self.drain, self.bundle = Ledger(target), Drain(), Bundle()
        self.flow = flow = Flow("format 1 killed")
        wide = {"parallelism": parallelism}

        orders = flow.source(self.orders, time=EventTime("ms", unit="ms", delay=DELAY_MS / 1000), name="orders")
        prices = flow.source(self.prices, preload=preload, name="prices")
        items, shops = orders.key_by("item", name="items"), orders.key_by("shop", name="shops")
        asking = orders.filter(lambda order: order.number >= CUT, name="asking").key_by("item", name="asked items")
        latest = prices.key_by(0, name="priced items").aggregate(agg.Last(1), name="latest")
        totals = items.aggregate(agg.Sum("number"), name="totals")
        live = triggers.OnWatermark(early=triggers.Count(1))
        tens = shops.window(windows.Tumbling(10)).table(agg.Sum("number"), keep=50, name="tens", **wide)
        visits = shops.window(windows.Session(4), trigger=live).table(agg.Count(), keep=50, name="visits", **wide)
        visits.changes().sink(self.drain, name="drain")
        event_ttl = TTL(70, time="event", refresh="never")
        results = {
            "lookup": asking.lookup(latest, name="lookup", **wide).map(lambda r: (r[0].number, r[1]), name="found"),
            "join": changes(latest.join(totals, how="outer", name="join", **wide), "join"),
            "tens": changes(tens, "tens"),
            "visits": changes(visits, "visits"),
            "event ttl": items.stateful_map(count, ttl=event_ttl, name="event ttl", **wide),
            "processing ttl": items.stateful_map(count, ttl=AGES, name="processing ttl"),
            "broadcast": items.connect(prices.broadcast()).process(Quote(), name="broadcast", **wide),
            "async": items.connect(prices.broadcast()).process(self.bundle, name="async", **wide),
        }
        first, *others = (
            stream.map(lambda record, name=name: " | ".join([name, *map(repr, record)]), name=f"from {name}")
            for name, stream in results.items()
        )
        first.union(*others, name="all").sink(self.ledger, name="ledger")

    async def finish(self, **options):
        """Runs to the end of the input."""
        self.prices.allow(len(PRICES) + 1)
        self.orders.allow(len(ORDERS))
        async with Job(self.flow, **options) as job:
            # The end of input itself expires no rows, so it must not overtake the watermark before it.
            while any(job.metrics().steps[name].watermark_ms != LAST_WATERMARK_MS for name in ("tens", "visits")):
                if job.status == "failed":
                    await job.wait()
                await asyncio.sleep(0.005)
            self.orders.allow(len(ORDERS) + 1)
            await job.wait()

    def result(self):
        lines, joined = [], {}
        for line in self.ledger.read()[1]:
            name, key, *rest = line.split(" | ")
            if name == "join":
                joined[key] = f"join | {key} | {rest[-1]}"
            else:
                lines.append(line)
        return sorted([*lines, *joined.values()])
