"""Kafka -> keyed window -> Kafka, in a process that kills itself at a chosen point."""

import asyncio
import multiprocessing
import os
import random
import signal
import sys
from pathlib import Path

from flowlet import Checkpoints, EventTime, Flow, agg, windows
from flowlet.connectors.kafka import KafkaSink, KafkaSource
from flowlet.connectors.kafka.producer import Producer

WINDOW_MS = 50


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def patch(owner, name, nth, before=None, after=None):
    """Adds a call before or after the nth call of an async method."""
    method, calls = getattr(owner, name), 0

    async def patched(*args, **kwargs):
        nonlocal calls
        calls += 1
        if before and calls == nth and (waiting := before()):
            await waiting
        result = await method(*args, **kwargs)
        if after and calls == nth:
            after()
        return result

    setattr(owner, name, patched)


def arm(point, chance, folder):
    def die_within(seconds):
        asyncio.get_running_loop().call_later(chance.uniform(0, seconds), die)

    async def wait_for_the_test():
        (folder / "holding").touch()
        while (folder / "holding").exists():
            await asyncio.sleep(0.01)

    nth = chance.randint(1, 3)
    points = {
        "between checkpoint and publish": lambda: patch(KafkaSink, "commit", nth, before=die),
        "in an open transaction": lambda: patch(Producer, "end_transaction", nth, before=die),
        "while Kafka commits": lambda: patch(Producer, "end_transaction", nth, before=lambda: die_within(0.002)),
        "between publish and its confirmation": lambda: patch(KafkaSink, "commit", nth, after=die),
        "during recovery": lambda: patch(Producer, "start", 1, before=lambda: die_within(0.02)),
        "at any time": lambda: patch(KafkaSink, "open", 1, after=lambda: die_within(0.25)),
        "hold a transaction": lambda: patch(Producer, "end_transaction", 2, before=wait_for_the_test),
    }
    points[point]()


def work(address, origin, target, folder, point, seed):
    arm(point, random.Random(seed), Path(folder))
    flow = Flow("totals")
    (
        flow.source(KafkaSource(address, origin, group=origin), time=EventTime("ts", unit="ms"))
        .key_by("key")
        .window(windows.Tumbling(WINDOW_MS / 1000))
        .aggregate(agg.Sum("amount"))
        .map(lambda result: (result.key, result.start_ms, result.value))
        .sink(KafkaSink(address, target, key=0))
    )
    asyncio.run(flow.run(checkpoints=Checkpoints(Path(folder) / "state", interval=0.03)))


def main(address, origin, target, folder, seed, *points):
    """One life for each point, and then one that holds a transaction. Each is forked, which saves its imports."""
    scene = address, origin, target, folder
    for number, point in enumerate(points):
        life = multiprocessing.get_context("fork").Process(target=work, args=(*scene, point, f"{seed}.{number}"))
        life.start()
        life.join()
        if life.exitcode != -signal.SIGKILL:
            sys.exit(f"the worker that was to be killed {point} ended with status {life.exitcode}")
        with (Path(folder) / "kills").open("a") as kills:
            print(point, file=kills)
    work(*scene, "hold a transaction", seed)


if __name__ == "__main__":
    main(*sys.argv[1:])
