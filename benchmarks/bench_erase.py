"""How long `job.erase` takes among many keys, with and without a timer for each."""

import asyncio
import statistics
import tempfile
import time

from benchmarks.harness import CACHE, show
from flowlet import Checkpoints, EventTime, Flow, Job
from flowlet.connectors.app import Inbox

SIZES, AT_ONCE, CALLS = (100_000, 1_000_000), 10_000, 5
CASES = {"a value": (False, 1 << 32), "a value and a timer": (True, 1 << 32), "the same, on disk": (True, 8 << 20)}


class Remember:
    def __init__(self, timers):
        self.timers = timers

    def on_record(self, number, ctx):
        ctx.value("number").set(number)
        if self.timers:
            ctx.set_timer(10**9 + number)

    def on_timer(self, timer, ctx):
        raise SystemExit("erase: no timer should be due")


async def milliseconds(keys, timers, cache_bytes):
    flow, inbox = Flow("erase"), Inbox()
    numbers = flow.source(inbox, time=EventTime(int, unit="ms")).key_by(int)
    numbers.process(Remember(timers), name="remember").for_each(print)
    with tempfile.TemporaryDirectory(dir=CACHE) as directory:
        async with Job(flow, checkpoints=Checkpoints(directory, cache_bytes=cache_bytes)) as job:
            for start in range(0, keys, AT_ONCE):
                await inbox.send_many(range(start, start + AT_ONCE), durable=False)
            taken = []
            for key in range(CALLS):
                started = time.perf_counter()
                if await job.erase(key) != ["remember"]:
                    raise SystemExit(f"erase: the key {key} was not found")
                taken.append(1000 * (time.perf_counter() - started))
            return statistics.median(taken)


def main():
    CACHE.mkdir(parents=True, exist_ok=True)
    rows = [
        [name, *(f"{asyncio.run(milliseconds(keys, *case)):,.0f}" for keys in SIZES)] for name, case in CASES.items()
    ]
    show("milliseconds for one erase", ["each key has", *(f"{keys:,} keys" for keys in SIZES)], rows)
