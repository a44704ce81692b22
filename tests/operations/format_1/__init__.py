"""A store in format 1, and the program that wrote it. Neither may change: every release has to resume it.

`python -m tests.operations.format_1` wrote it, by stopping the job while it was stuck, with some state on disk.
"""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from flowlet import Chunk, EventTime, Flow, Sink, Source, TransactionalSink, agg, triggers, windows

FOLDER = Path(__file__).parent
RECORDS = 120
STOP_AT = 70


@dataclass(frozen=True, slots=True)
class Sale:
    shop: str
    ms: int
    price: int


class Sales(Source):
    def __init__(self, until):
        self.until = until

    async def read(self, context):
        for number in range(context.positions.get("", 0), self.until):
            yield Chunk(
                [Sale("abc"[number * number % 7 % 3], number * 500 - number * 7 % 4 * 400, number % 9)], number + 1
            )
        if self.until < RECORDS:
            await asyncio.Event().wait()


class Ledger(TransactionalSink):
    def __init__(self, stuck):
        self.lines = []
        self.stuck = stuck

    def encode(self, record):
        return repr(record)

    async def commit(self, transaction):
        if self.stuck:
            await asyncio.Event().wait()
        self.lines += [line for batch in transaction.batches() for line in batch]


class Stalling(Sink):
    def __init__(self, stuck):
        self.stuck = stuck

    async def write(self, records):
        if self.stuck and records[0].ms > 30_000:
            await asyncio.Event().wait()


class Remember:
    def on_record(self, sale, ctx):
        ctx.value("last", ttl=10**9).set(sale)
        ctx.list("prices").append(sale.price)
        ctx.map("times")[sale.price] = sale.ms
        ctx.set_timer(at_ms=sale.ms // 9000 * 9000 + 9000, tag=sale.ms // 9000)

    def on_timer(self, timer, ctx):
        ctx.emit((ctx.key, timer.at_ms, ctx.value("last").get(), list(ctx.list("prices")), dict(ctx.map("times"))))


def program(*, stuck):
    async def slow(sale):
        if stuck and sale.ms > 30_000:
            await asyncio.Event().wait()
        return sale.price

    flow, ledger = Flow("format 1"), Ledger(stuck)
    time = EventTime("ms", unit="ms", delay=2)
    sales = flow.source(Sales(STOP_AT if stuck else RECORDS), time=time, name="sales")
    sales.sink(Stalling(stuck), name="stalling")
    shops = sales.key_by("shop", name="shops")
    cheap = sales.filter(lambda sale: sale.price < 3, name="cheap").key_by("shop", name="cheap shops")
    figures = agg.Fields(
        count=agg.Count(),
        distinct=agg.CountDistinct("price"),
        first=agg.First("price"),
        last=agg.Last("price"),
        mean=agg.Mean("price"),
        most=agg.Max("price"),
        prices=agg.Collect("price"),
        top=agg.TopK(2, "price"),
    )
    totals = shops.aggregate(agg.Sum("price"), name="totals")
    retracting = {"trigger": triggers.OnWatermark(early=triggers.Count(3)), "accumulation": "retracting"}
    results = {
        "running": shops.stateful_map(lambda n, sale: ((n or 0) + 1, (sale.shop, n)), name="running", parallelism=2),
        "tumbling": shops.window(windows.Tumbling(10)).aggregate(figures, name="tumbling"),
        "sliding": shops.window(windows.Sliding(8, 2)).aggregate(agg.Max("price"), name="sliding"),
        "session": shops.window(windows.Session(2)).aggregate(agg.Count(), name="session"),
        "panes": shops.window(windows.Session(2), **retracting).aggregate(agg.Sum("price"), name="panes"),
        "count": shops.window(windows.Count(4)).aggregate(agg.Count(), name="count"),
        "process": shops.process(Remember(), name="process"),
        "async": shops.map_async(slow, concurrency=2, name="async"),
        "window join": shops.join(cheap, windows.Tumbling(4), name="window join"),
        "interval join": shops.interval_join(cheap, lower=-1, upper=1, how="left", name="interval join"),
        "totals": totals.changes(),
        "groups": totals.group_by(lambda row: row.key, name="by").aggregate(agg.Max("value"), name="groups").changes(),
    }
    first, *others = (stream.map(lambda r, n=name: (n, r), name=f"from {name}") for name, stream in results.items())
    first.union(*others, name="all").sink(ledger, name="ledger")
    return flow, ledger
