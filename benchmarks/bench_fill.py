"""What it costs to fill a new table from a stored one, against feeding it the same rows as records."""

import asyncio
import gc
import tempfile
import time

from benchmarks.harness import CACHE, measure, memory_mb, percentile, show
from flowlet import Checkpoints, Flow, Job, agg
from flowlet.connectors.app import Inbox

SIZES, AT_ONCE = (100_000, 1_000_000), 10_000
CACHES = {"in memory": 1 << 32, "on disk": 8 << 20}


def build(directory, cache_bytes, derived):
    flow, inbox = Flow("fill"), Inbox()
    table = flow.source(inbox, name="in").key_by(int).aggregate(agg.Last(), name="table")
    if derived:
        table.map_values(abs, name="derived")
    return Job(flow, checkpoints=Checkpoints(directory, cache_bytes=cache_bytes)), inbox


async def feed(directory, cache_bytes, rows, derived):
    job, inbox = build(directory, cache_bytes, derived)
    async with job:
        for start in range(0, rows, AT_ONCE):
            await inbox.send_many(range(start, start + AT_ONCE), durable=False)


async def fill(directory, cache_bytes, rows):
    """The CPU time of each round of the event loop, and by how much the heap grew."""
    gc.disable()  # It is not part of the promise.
    async with build(directory, cache_bytes, True)[0] as job:
        read, rounds = asyncio.create_task(job.table("derived").get(rows - 1)), []
        before = peak = memory_mb("RssAnon")
        while not read.done():
            started = time.thread_time()
            await asyncio.sleep(0)
            if (seconds := time.thread_time() - started) > 1e-4:
                rounds.append(seconds)
                peak = max(peak, memory_mb("RssAnon")) if len(rounds) % 50 == 0 else peak
        if read.result() != rows - 1:
            raise SystemExit("fill: the last row is missing")
    return rounds, peak - before


def run(what, *arguments):
    return asyncio.run(what(*arguments))


def main():
    CACHE.mkdir(parents=True, exist_ok=True)
    lines = []
    for place, cache_bytes in CACHES.items():
        for rows in SIZES:
            with tempfile.TemporaryDirectory(dir=CACHE) as directory:
                fed = measure(run, feed, f"{directory}/fed", cache_bytes, rows, True)
                measure(run, feed, f"{directory}/filled", cache_bytes, rows, False)
                filled = measure(run, fill, f"{directory}/filled", cache_bytes, rows)
            rounds, growth = filled.answer
            cost = f"{1e6 * filled.cpu_seconds / rows:.1f}", f"{filled.cpu_seconds / fed.cpu_seconds:.2f}"
            holds = f"{1000 * percentile(rounds, 0.99):.1f}, {1000 * max(rounds):.1f}"
            lines.append([f"{rows:,} {place}", *cost, holds, f"{growth:.0f}"])
    columns = ["rows", "CPU in µs a row", "against records", "ms a round: 99%, longest", "heap growth in MB"]
    show("filling a table", columns, lines)
