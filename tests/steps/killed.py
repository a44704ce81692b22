"""All the steps in one flow, for workers and for SIGKILL: python -m tests.steps.killed FOLDER [LAST CHECKPOINT]."""

import asyncio
import os
import sys
from itertools import count
from pathlib import Path

from flowlet import Checkpoints, EventTime, Flow
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource
from flowlet.delivery.delivery import Delivery
from tests.checkpoints.killing import die

VARIABLE = "STEPS_FOLDER"


def in_twos(held, record):
    return (record["n"], []) if held is None else (None, [[record["key"], held, record["n"]]])


def make(folder, parallelism=1):
    flow, options = Flow("steps"), {"parallelism": parallelism}
    records = flow.source(JsonLinesSource(folder / "in.jsonl"), time=EventTime("ts", unit="ms", delay=0.05))
    once = records.distinct(within=1, **options).key_by("key").in_time_order(**options)
    once.distinct("page", within=0.02).stateful_flat_map(in_twos).sink(JsonLinesSink(folder / "out.jsonl"))
    return flow


def __getattr__(name):
    if name != "flow":
        raise AttributeError(name)
    return make(Path(os.environ[VARIABLE]))


async def main(folder, nth="0"):
    release, calls = Delivery.release, count(1)
    Delivery.release = lambda self, up_to: die("durable") if next(calls) == int(nth) else release(self, up_to)
    checkpoints = Checkpoints(Path(folder) / "state", interval=0.01, cache_bytes=20_000)
    await make(Path(folder), 1 + int(nth) % 3).run(checkpoints=checkpoints, batch_size=16, capacity=32)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
