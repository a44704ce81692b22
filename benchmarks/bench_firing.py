"""Firing windows: a checkpoint in the middle of a million, and the cost of a sliding window as it grows."""

import asyncio
import os
import tempfile
import time

from benchmarks import flows
from benchmarks.bids import bids_file
from benchmarks.harness import in_turns, median, show, speed_ratio, verdict
from flowlet import Checkpoints, Chunk, EventTime, Flow, Job, Source, agg, windows

KEYS = int(os.environ.get("KEYS", "1000000"))
EVENTS = int(os.environ.get("EVENTS", "2000000"))
BURSTS = {
    "tumbling": (windows.Tumbling(1), {}),
    "sliding": (windows.Sliding(1, 1), {}),
    "sliding, in 5 windows": (windows.Sliding(1, 0.2), {}),
    "session": (windows.Session(1), {}),
    "with lateness": (windows.Tumbling(1), {"allowed_lateness": 1}),
}
MOST_CHECKPOINT_MS = 100
SLICES = (5, 50, 500)


class Burst(Source):
    def __init__(self):
        self.close_windows = asyncio.Event()

    async def read(self, context):
        for first in range(0, KEYS, 1000):
            yield Chunk(list(range(first, min(first + 1000, KEYS))), position=first)
        await self.close_windows.wait()
        yield Chunk([], watermark_ms=5000)
        await asyncio.Event().wait()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


async def burst(assigner, options):
    flow, source, sink = Flow("burst"), Burst(), flows.WindowTotals(None)
    results = KEYS * (assigner.size_ms // assigner.every_ms if isinstance(assigner, windows.Sliding) else 1)
    keyed = flow.source(source, time=EventTime(lambda key: 0, unit="ms")).key_by(int)
    keyed.window(assigner, **options).aggregate(agg.Count(), name="window").sink(sink)
    with tempfile.TemporaryDirectory() as directory:
        async with Job(flow, checkpoints=Checkpoints(directory, interval=None, cache_bytes=1 << 32)) as job:
            await until(lambda: job.metrics().steps["window"].records_in == KEYS)
            await job.checkpoint()
            started = time.perf_counter()
            source.close_windows.set()
            await until(lambda: sink.count)
            info, fired = await job.checkpoint(), sink.count
            await until(lambda: sink.count >= results)
            seconds = time.perf_counter() - started
    if (sink.count, sink.total) != (results, results):
        raise SystemExit(f"{results} windows gave {sink.count} results")
    quick = fired < KEYS and info.duration * 1000 < MOST_CHECKPOINT_MS
    return f"{seconds * 1000:.0f}", f"{info.duration * 1000:.0f}", f"{fired:,}", verdict(quick)


def sliding(path, slices):
    """Few keys, so that the number of results hardly grows with the window. Sum, unlike Count, only merges."""
    assigner = windows.Sliding(slices / 10, every=0.1)
    return flows.windowed(path, None, "channel", assigner, agg.Sum(lambda bid: 1))


def main():
    show(
        f"A checkpoint while {KEYS:,} windows fire",
        ("window", "burst, ms", "checkpoint, ms", "fired by then", f"under {MOST_CHECKPOINT_MS} ms"),
        [(name, *asyncio.run(burst(*case))) for name, case in BURSTS.items()],
    )
    measured = in_turns({slices: (sliding, bids_file(EVENTS), slices) for slices in SLICES})
    rows = []
    for slices, runs in measured.items():
        if any(run.answer[0][1] != EVENTS * slices for run in runs):
            raise SystemExit(f"not every bid was counted in {slices} windows")
        ratio = speed_ratio(runs, measured[SLICES[0]])
        speed = f"{EVENTS / median(runs, 'cpu_seconds') / 1000:.0f}"
        rows.append((slices, speed, f"{ratio:.2f}", f"0.85: {verdict(ratio >= 0.85)}"))
    title = f"{EVENTS:,} bids in sliding windows; thousands of events per CPU second"
    show(title, ("size / every", "speed", "against the first", "target"), rows)
