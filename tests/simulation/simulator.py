"""One seed: a graph, and the lives of a job that runs it to the end."""

import asyncio
import logging
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random

from flowlet import CheckpointError, Checkpoints, FlowletError, Job, JobError, Restart

from .graph import Graph
from .loop import VirtualLoop
from .seams import simulated, take_over
from .world import STAGES, Injected, World

# LMDB syncs every transaction, which costs nothing in memory.
_FOLDER = "/dev/shm" if Path("/dev/shm").is_dir() else None


class SeedFailed(AssertionError):
    def __init__(self, seed, world, error):
        super().__init__(
            f"seed {seed} failed: {type(error).__name__}: {error}\nReplay it: python -m tests.simulation {seed} --trace"
        )
        self.world = world


def parse_seeds(text):
    """Reads "7" or "0-19999"."""
    first, _, last = text.partition("-")
    seeds = range(int(first), int(last or first) + 1)
    if not seeds:
        raise ValueError(f"{text} holds no seed: write FIRST-LAST")
    return seeds


def simulate(seed):
    """Returns the World, with its trace, or raises SeedFailed."""
    loop = VirtualLoop()
    world = World(Random(seed), loop)
    loop.set_exception_handler(lambda loop, context: world.violations.append(f"asyncio reports {context}"))
    try:
        with (
            tempfile.TemporaryDirectory(prefix="flowlet-", dir=_FOLDER) as folder,
            _quiet(),
            simulated(world),
            asyncio.Runner(debug=False, loop_factory=lambda: loop) as runner,
        ):
            runner.run(_Simulation(world, Path(folder)).run())
    except Exception as error:
        raise SeedFailed(seed, world, error) from error
    return world


@contextmanager
def _quiet():
    logging.disable()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _was_injected(error):
    return error is not None and (isinstance(error, Injected) or _was_injected(error.__cause__))


class _Simulation:
    def __init__(self, world, folder):
        self._world, self._random, self._folder = world, world.random, folder
        self._directory = folder / "state"
        exact = self._random.random() < 0.92
        self._modes = ["unaligned", "unaligned", "aligned"] if exact else ["at_least_once"]
        self._graph = Graph(world, exact=exact)
        self._layout_seed = self._random.random()
        self._small_cache = self._random.random() < 0.4
        self._confirmed_checkpoint = 0

    async def run(self):
        world, random = self._world, self._random
        for description in self._graph.describe():
            world.note("graph", description)
        for _ in range(random.randint(1, 5)):
            stage = random.choice(STAGES)
            doom = stage, random.randrange(15 if stage in ("reading", "cutting") else 3)
            rates = {part: random.choice([0, 0, 0.15]) for part in ("store", "sink", "call")}
            world.begin_life(doom, rates)
            if await self._live(self._meddle) == "finished":
                break
        world.begin_life()
        status = await self._live(Job.wait)
        assert status == "finished", f"a job that was left alone is {status}"
        differences = list(self._graph.differences())
        assert not differences, "; ".join(differences)

    def _job(self):
        random = self._random
        if random.random() < 0.5:
            self._layout_seed = random.random()
        checkpoints = {
            "mode": random.choice(self._modes),
            "interval": random.choice([None, 0.004, 0.015, 0.05]),
            "min_pause": 0.003,
            "timeout": 600,
            "cache_bytes": random.choice([1, 1, 3000, 1 << 28]) if self._small_cache else 1 << 28,
        }
        options = {
            "batch_size": random.choice([1, 3, 8, 64, 64]),
            "capacity": random.choice([1, 4, 16, 256]),
            "chaining": random.random() < 0.8,
        }
        self._world.note("start", checkpoints, options)
        job = Job(
            self._graph.flow(Random(self._layout_seed)),
            checkpoints=Checkpoints(self._directory, **checkpoints),
            restart=random.choice([None, Restart(3, backoff=0.001)]),
            **options,
        )
        take_over(job, self._world)
        return job

    async def _live(self, use):
        world, job = self._world, self._job()

        async def program():
            async with job:
                self._check_recovery(job._history)
                await use(job)

        running = asyncio.create_task(program())
        await asyncio.wait([running, world.death], return_when=asyncio.FIRST_COMPLETED)
        if world.dead:
            job._abort()
        try:
            await running
        except FlowletError as error:
            if not _was_injected(error):
                raise
        assert not world.violations, "; ".join(world.violations)
        world.seen["restart"] += job._history.restarts
        world.note("end", str(job.status))
        return "dead" if world.dead else job.status

    def _check_recovery(self, history):
        resumed, confirmed = history.resumed_from or 0, self._confirmed_checkpoint
        self._world.require(resumed >= confirmed, f"checkpoint {confirmed} was confirmed, but {resumed} came back")
        if history.restored_records:
            self._world.note("restored in flight", history.restored_records)

    async def _meddle(self, job):
        world, random = self._world, self._random
        patience = random.choice([0.002, 0.01, 0.03])
        for _ in range(random.randint(1, 4)):
            await asyncio.sleep(patience * random.random())
            with suppress(CheckpointError, JobError):  # If the job has failed, leaving its block says so.
                checkpoint = await job.checkpoint()
                if not world.dead:
                    self._confirmed_checkpoint = checkpoint.id
        await asyncio.sleep(patience * random.random())
        if random.random() < 0.6:
            world.crash("working")
        else:
            world.note("stop")
            await job.stop(timeout=random.choice([0, 0.005, 100]))
