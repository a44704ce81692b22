"""Pulsar -> running totals -> Pulsar, in processes that kill themselves at chosen points."""

import asyncio
import multiprocessing
import random
import signal
import sys

from flowlet import Checkpoints, Flow
from flowlet.connectors.pulsar import PulsarSink, PulsarSource, gaps
from flowlet.connectors.pulsar.lane import Lane
from tests.kafka.worker import die, patch


def die_within(seconds, chance):
    asyncio.get_running_loop().call_later(chance.uniform(0, seconds), die)


KILL_POINTS = {
    "between checkpoint and publish": lambda chance: patch(PulsarSink, "commit", chance.randint(1, 2), before=die),
    "with a batch under way": lambda chance: patch(Lane, "settle", chance.randint(2, 9), before=die),
    "between batches": lambda chance: patch(Lane, "settle", chance.randint(2, 9), after=die),
    "between publish and its confirmation": lambda chance: patch(PulsarSink, "commit", 1, after=die),
    "after the subscription has moved": lambda chance: patch(PulsarSource, "commit", 3, after=die),
    "during recovery": lambda chance: patch(PulsarSource, "open", 1, before=lambda: die_within(0.15, chance)),
    "at any time": lambda chance: patch(PulsarSink, "open", 1, after=lambda: die_within(0.2, chance)),
}


def add(total, number):
    total = (total or 0) + number
    return total, (number % 7, total)


def work(url, admin_url, origin, target, state, point=None, seed=None):
    if point is not None:
        KILL_POINTS[point](random.Random(seed))
    gaps._OPEN_MS, gaps._MERGED_MS = 100, 20  # So that gaps close, and the subscription moves, between kills.
    flow = Flow("totals")
    (
        flow.source(PulsarSource(url, origin, subscription="job"))
        .key_by(lambda number: number % 7)
        .stateful_map(add)
        .sink(PulsarSink(url, target, admin_url=admin_url, key=0, config={"batching_max_messages": 20}))
    )
    asyncio.run(flow.run(checkpoints=Checkpoints(state, interval=0.03)))


def main(url, admin_url, origin, target, state, *points):
    """One life for each point, and then one that lasts. Each is forked, which saves its imports."""
    scene = url, admin_url, origin, target, state
    for seed, point in enumerate(points):
        life = multiprocessing.get_context("fork").Process(target=work, args=(*scene, point, seed))
        life.start()
        life.join()
        if life.exitcode != -signal.SIGKILL:
            sys.exit(f"the worker that was to be killed {point} ended with status {life.exitcode}")
    print("killed", len(points), flush=True)
    work(*scene)


if __name__ == "__main__":
    main(*sys.argv[1:])
