"""A flow on frames for real workers. It finds its folder in the environment."""

import os
from pathlib import Path

import polars as pl

from flowlet import Chunk, EventTime, Flow, Source, agg, windows
from flowlet.connectors.files import JsonLinesSink

VARIABLE = "FRAMES_FOLDER"


class Quarters(Source):
    divisible = uses_frames = True

    async def open(self, context):
        self._splits = [split for split in "0123" if context.owns(split)]
        for split in self._splits:
            context.add_split(split)

    async def read(self, context):
        for start in range(0, 4000, 400):
            for split in self._splits:
                n = pl.Series("n", range(start + int(split), start + 400, 4))
                frame = pl.DataFrame([n, (n % 11).alias("key")])
                yield Chunk([], start, split=split, frame=frame, finished=start == 3600)


def make(folder):
    flow = Flow("divided")
    numbers = flow.source(Quarters(), time=EventTime("n", unit="ms"))
    keyed = numbers.with_columns(twice=2 * pl.col("n")).key_by("key")
    partials = keyed.window(windows.Sliding(1, every=0.5)).aggregate(agg.Mean("twice"))
    crossing = keyed.window(windows.Tumbling(1)).aggregate(agg.Max("twice"), on_error="skip")
    results = partials.union(crossing).map(lambda result: [result.key, result.start_ms, result.end_ms, result.value])
    results.sink(JsonLinesSink(folder / "windows.jsonl"))
    threads = numbers.rebalance().map_frame(lambda frame: frame.with_columns(threads=pl.thread_pool_size()))
    threads.select("n", "threads").sink(JsonLinesSink(folder / "rows.jsonl"))
    return flow


def __getattr__(name):
    if name != "flow":
        raise AttributeError(name)
    return make(Path(os.environ[VARIABLE]))
