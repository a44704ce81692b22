"""What a join's records cost while many orders wait for clicks that never come, in a worker."""

import asyncio
import os
import statistics
import tempfile
import time

from benchmarks.harness import in_turns, show, verdict
from flowlet import Checkpoints, Chunk, EventTime, Flow, Job, Sink, Source
from flowlet.core.heap import tune_collector

PAIRS = int(os.environ.get("PAIRS", "100000"))
WAITING = (1_000, 10_000, 100_000)
MOST_GROWTH = 1.5
CHUNK = 500


class Driven(Source):
    def __init__(self):
        self.chunks = asyncio.Queue()

    async def read(self, context):
        while True:
            yield Chunk(await self.chunks.get())


class Tally(Sink):
    def __init__(self):
        self.matched = self.unmatched = 0
        self.changed = asyncio.Event()

    async def write(self, records):
        unmatched = sum(click is None for _, click in records)
        self.unmatched += unmatched
        self.matched += len(records) - unmatched
        self.changed.set()


async def steady_state(waiting, one_key):
    """In every 4 ms an order meets its click and another begins to wait. The clicks' delay sets how many wait."""
    flow, orders, clicks, tally = Flow("attribution"), Driven(), Driven(), Tally()
    left = flow.source(orders, time=EventTime("at", unit="ms")).key_by("visit")
    right = flow.source(clicks, time=EventTime("at", unit="ms", delay=4 * waiting / 1000)).key_by("visit")
    left.interval_join(right, lower=-0.001, upper=0, how="left").sink(tally)

    def event(visit, at):
        return {"visit": "hot" if one_key else visit, "amount": 40, "at": at}

    async def feed(first, last):
        for start in range(first, last, CHUNK):
            ticks = range(start, start + CHUNK)
            orders.chunks.put_nowait([event(2 * n + idle, 4 * n + 1 + idle) for n in ticks for idle in (0, 1)])
            clicks.chunks.put_nowait([event(2 * n, 4 * n) for n in ticks])
            while tally.matched < ticks.stop:
                tally.changed.clear()
                await tally.changed.wait()

    with tempfile.TemporaryDirectory() as directory:
        async with Job(flow, checkpoints=Checkpoints(directory, cache_bytes=1 << 32)) as job:
            await feed(0, waiting)
            started = time.process_time()
            await feed(waiting, waiting + PAIRS)
            seconds = time.process_time() - started
            await job.stop()
            if tally.matched != waiting + PAIRS or abs(tally.matched - tally.unmatched - waiting) > 1:
                raise SystemExit(f"joins: {tally.matched} orders had a click and {tally.unmatched} none")
    return seconds / (3 * PAIRS)


def seconds_per_record(waiting, one_key):
    tune_collector()
    return asyncio.run(steady_state(waiting, one_key))


def main():
    rows = []
    for keys, one_key in (("a key each", False), ("all one key", True)):
        measured = in_turns({waiting: (seconds_per_record, waiting, one_key) for waiting in WAITING})
        for waiting, runs in measured.items():
            cost = statistics.median(run.answer for run in runs)
            growth = statistics.median(a.answer / b.answer for a, b in zip(runs, measured[WAITING[0]]))
            target = f"{MOST_GROWTH}: {verdict(growth <= MOST_GROWTH)}" if waiting == WAITING[-1] else ""
            rows.append((keys, f"{waiting:,}", f"{cost * 1e6:.1f}", f"{growth:.2f}", target))
    title = f"A left interval join with checkpoints, over {3 * PAIRS:,} records"
    show(title, ("orders", "waiting", "CPU us per record", "against the first", "target"), rows)
