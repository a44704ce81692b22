"""One seed: a graph, and the lives of a job that runs it to the end."""

import asyncio
import gc
import logging
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path
from random import Random

from .cluster_lives import ClusterLives
from .cluster_seams import simulated_cluster
from .homes import ClusterHomes, Homes
from .lives import Lives
from .loop import VirtualLoop
from .objects import Prefix
from .seams import simulated
from .world import World

# Seeds from here on run several workers.
CLUSTERS = 1_000_000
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
    """Returns the World, with its trace, or raises SeedFailed. Odd seeds have a remote, of clusters every fourth."""
    loop, cluster = VirtualLoop(), seed >= CLUSTERS
    world = World(Random(seed), loop, Prefix)
    loop.set_exception_handler(lambda loop, context: world.violations.append(f"asyncio reports {context}"))
    try:
        with (
            tempfile.TemporaryDirectory(prefix="flowlet-", dir=_FOLDER) as folder,
            _undisturbed(),
            simulated(world),
            simulated_cluster(world) if cluster else nullcontext(),
            asyncio.Runner(debug=False, loop_factory=lambda: loop) as runner,
        ):
            if cluster:
                lives = ClusterLives(world, ClusterHomes(world, Path(folder), remote=seed % 4 == 3))
            else:
                lives = Lives(world, Homes(world, Path(folder), remote=seed % 2 == 1))
            runner.run(lives.run())
    except Exception as error:
        raise SeedFailed(seed, world, error) from error
    return world


@contextmanager
def _undisturbed():
    """The garbage collector would run finalizers at moments that no seed decides."""
    logging.disable()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        logging.disable(logging.NOTSET)
