"""What one call from a worker to another costs, over each launcher. The size is that of the result.

Calls are made one after another, so each also pays for waking both processes. On Ray the two are on different nodes,
and a large result passes through the object stores of both, whose CPU time is the column "between".
"""

import asyncio
import os
import time
from importlib.util import find_spec
from statistics import median

from benchmarks.harness import ROUNDS, show
from flowlet.cluster.processes import Processes

# The size of a result, and how many calls a round has.
SIZES = {"empty": (0, 2000), "64 kB": (64_000, 1000), "1 MB": (1_000_000, 300)}


class Worker:
    def __init__(self, peers, cache):
        self.peers = peers
        self.results = {size: [os.urandom(size)] if size else [] for size, _ in SIZES.values()}

    async def cpu(self):
        return time.process_time()

    async def give(self, size):
        return self.results[size]

    async def fetch(self, size, calls):
        for _ in range(calls):
            await self.peers[1].call("give", size)


async def compare(name, launcher, between=lambda: 0):
    async def clocks():
        return await workers[0].call("cpu"), await workers[1].call("cpu"), between(), time.perf_counter()

    rows = []
    async with launcher.launch(2) as workers:
        for label, (size, calls) in SIZES.items():
            await workers[0].call("fetch", size, 20)
            rounds = []
            for _ in range(ROUNDS):
                before = await clocks()
                await workers[0].call("fetch", size, calls)
                rounds.append([(end - start) / calls for start, end in zip(before, await clocks())])
            rows.append((name, label, *(f"{median(column) * 1e6:,.0f}" for column in zip(*rounds))))
    return rows


def on_ray():
    from tests.cluster.ray_cluster import RayCluster

    with RayCluster(1) as cluster:
        cluster.add_node()
        raylets = cluster.processes("raylet")
        os.environ.update(cluster.environment)  # Ray reads it when it is imported.
        import ray

        from flowlet.cluster.ray import RayActors

        def between():
            return sum(sum(raylet.cpu_times()[:2]) for raylet in raylets)

        try:
            return asyncio.run(compare("Ray", RayActors(Worker, cluster.address), between))
        finally:
            ray.shutdown()


def main():
    rows = asyncio.run(compare("processes", Processes(Worker))) + (on_ray() if find_spec("ray") else [])
    columns = ("launcher", "result", "caller's CPU", "callee's CPU", "CPU between", "wall clock")
    show("One call between two workers, in microseconds", columns, rows)
