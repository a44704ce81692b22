"""Numbers into a ParquetSink, for a process that is killed and for several workers."""

import asyncio
import os
import random
import sys
import threading

import polars as pl

from flowlet import Checkpoints, Chunk, Flow, Job, Source
from flowlet.connectors.parquet import ParquetSink
from tests.checkpoints.killing import die
from tests.sql.worker import patch

SPLITS, ROWS_IN_CHUNK = 2, 50


class Numbers(Source):
    """Each split has `chunks` frames, or as many as any has had. Then the source ends or stays quiet."""

    uses_frames = divisible = True

    def __init__(self, chunks, ends):
        self.chunks, self.ends, self.furthest = chunks, ends, 0

    async def open(self, context):
        self.splits = [str(split) for split in range(SPLITS) if context.owns(str(split))]
        for split in self.splits:
            context.add_split(split)

    async def read(self, context):
        done = {split: context.positions.get(split, 0) for split in self.splits}
        self.furthest = max(done.values(), default=0)
        while done and done[split := min(done, key=done.get)] < max(self.chunks, self.furthest):
            first = (done[split] * SPLITS + int(split)) * ROWS_IN_CHUNK
            done[split] += 1
            frame = pl.DataFrame({"n": range(first, first + ROWS_IN_CHUNK)})
            # Each split has a column of its own, on which workers have to agree.
            frame = frame.with_columns(pl.lit(1).alias(f"of_{split}"), c=pl.format("a/{}", pl.col("n") % 3))
            yield Chunk([], done[split], split=split, frame=frame)
            await asyncio.sleep(0.005)
        if not self.ends:
            await asyncio.Event().wait()


def make_flow(target, source, **options):
    flow = Flow("killed")
    flow.source(source, name="in").sink(ParquetSink(target, partition_by="c", **options), name="out")
    return flow


class OneSplit(Numbers):
    """Of two workers, the first has nothing to read."""

    async def read(self, context):
        if context.owns("1") and not context.positions.get("1"):
            yield Chunk([{"n": 0, "c": "a"}], 1, split="1")
        await asyncio.Event().wait()


def __getattr__(name):
    if name == "one_split":
        return make_flow(os.environ["KILLED_TARGET"], OneSplit(1, False))
    if name != "flow":
        raise AttributeError(name)
    return make_flow(os.environ["KILLED_TARGET"], Numbers(3, False))


def arm(chance):
    """The kill comes at a random moment of a commit or a roll, or soon after."""
    name, nth, seconds = chance.choice(
        [("commit", 6, 0.02), ("commit", 6, 0.2), ("publish_staged", 3, 0.02), ("publish_staged", 3, 0.2)]
    )
    timer = threading.Timer(chance.uniform(0, seconds), die, ["killed"])
    patch(ParquetSink, name, chance.randint(1, nth), before=timer.start)


async def main(target, state, remote, seed):
    arm(random.Random(seed))
    checkpoints = Checkpoints(state, interval=0.02, remote=remote or None)
    async with Job(make_flow(target, Numbers(10**9, False), roll=0.1), checkpoints=checkpoints) as job:
        await job.wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
