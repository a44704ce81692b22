"""Ten times the size, along each dimension: the CPU that it takes, and the heap against the rule for memory.

GROWTH_PARTS chooses among the functions of growth.py. A run that passes its memory cap fails.

Both sizes of a row are on the same side of two steps in cost: state that leaves memory, and a job that lasts until its
first checkpoint. A pair of sizes that crosses either can take 17 to 33 times the CPU.
"""

import asyncio
import os
import resource
import statistics
import tempfile
import time

from benchmarks.growth import DIMENSIONS, keys, open_windows
from benchmarks.harness import CACHE, heap_samples, in_turns, show, verdict
from flowlet import Checkpoints, Flow, Job, Sink

FACTOR = 10
TARGET_RATIO = 15
# At a second, the small run of these would end before its first checkpoint, and never pay for storing its state.
INTERVALS = {keys: 0.1, open_windows: 0.1}

MB = 2**20
BASE_BYTES, INTERVAL_BYTES, COPIES = 150 * MB, 3000, 3
CAPACITY, CAPACITY_BYTES = 8192, 16 * MB
# The cap also counts the stacks of threads, and other pages that are never touched.
UNTOUCHED_BYTES = 100 * MB


class Totals(Sink):
    def __init__(self):
        self.count = self.total = 0
        self.released = asyncio.Event()

    async def write(self, records):
        await self.released.wait()
        self.count += len(records)
        self.total += sum([len(record["body"]) if type(record) is dict else record for record in records])


def allowed_bytes(built, cache_bytes, channels):
    """The sink's batch counts as one more channel."""
    queues = (channels + 1) * min(CAPACITY_BYTES, CAPACITY * built.record_bytes)
    return BASE_BYTES + COPIES * (cache_bytes + built.hot_bytes + queues) + INTERVAL_BYTES * built.intervals


async def run(dimension, size, cache_bytes, directory):
    """Returns what the rule allows."""
    flow, sink = Flow("growth"), Totals()
    built = dimension(flow, size)
    built.stream.sink(sink)
    job = Job(flow, checkpoints=Checkpoints(directory, interval=INTERVALS.get(dimension, 1), cache_bytes=cache_bytes))
    async with job:
        allowed = allowed_bytes(built, cache_bytes, len(job.metrics().channels))
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (allowed + UNTOUCHED_BYTES, hard))
        if built.stuck_sink:
            while any(channel.fill < 1 for channel in job.metrics().channels if channel.sender):
                await asyncio.sleep(0.01)
            await job.checkpoint()
        sink.released.set()
        await job.wait()
    if (got := (sink.count, sink.total)) != (built.count, built.total):
        raise SystemExit(f"growth: {dimension.__name__} at {size:,} gave {got}, not {built.count, built.total}")
    return allowed


def cost(dimension, size, cache_bytes):
    """CPU seconds, the peak heap and what the rule allows. A first, tiny job takes the imports out of the time."""
    with tempfile.TemporaryDirectory(dir=CACHE) as directory:
        asyncio.run(run(keys, 10, cache_bytes, f"{directory}/first"))
        with heap_samples(every=0.01) as heap:
            started = time.process_time()
            allowed = asyncio.run(run(dimension, size, cache_bytes, f"{directory}/measured"))
            return time.process_time() - started, max(heap), allowed / MB


def row(dimension, size, cache_bytes):
    measured = in_turns({times: (cost, dimension, times * size, cache_bytes) for times in (1, FACTOR)})
    small, large = ([each.answer for each in measured[times]] for times in (1, FACTOR))
    ratio = statistics.median(b[0] / a[0] for a, b in zip(small, large))
    heaps = [(max(heap for _, heap, _ in runs), runs[0][2]) for runs in (small, large)]
    return (
        dimension.__name__.replace("_", " "),
        f"{size:,}",
        f"{cache_bytes / 1e6:g} MB",
        *(f"{statistics.median(cpu for cpu, _, _ in runs):.2f} s" for runs in (small, large)),
        f"{ratio:.1f}: {verdict(ratio <= TARGET_RATIO)}",
        *(f"{heap:.0f} of {allowed:.0f} MB: {verdict(heap <= allowed)}" for heap, allowed in heaps),
    )


def main():
    known = dict.fromkeys(dimension.__name__ for dimension, _, _ in DIMENSIONS)
    parts = os.environ.get("GROWTH_PARTS", ",".join(known)).split(",")
    if unknown := set(parts) - set(known):
        raise SystemExit(f"GROWTH_PARTS has no {', '.join(sorted(unknown))}: choose from {', '.join(known)}")
    CACHE.mkdir(parents=True, exist_ok=True)  # The system's temporary folder may be in memory.
    columns = ("dimension", "1x", "cache", "CPU 1x", "CPU 10x", f"ratio, up to {TARGET_RATIO}", "heap 1x", "heap 10x")
    show("Growth", columns, [row(*each) for each in DIMENSIONS if each[0].__name__ in parts])
