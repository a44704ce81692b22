"""The lives of a job of several workers, whose number changes from one to the next."""

import asyncio
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from math import inf
from random import Random

import anyio

from flowlet import CheckpointError, FencedError, Job, JobError, MarkerError, Restart
from flowlet.cluster.supervisor import ClusterSupervisor
from flowlet.job.options import JobSettings

from .calls import EXCHANGE_STAGES, ORDER_STAGES
from .cluster_graph import ClusterGraph
from .launcher import Launcher
from .lives import PASSES, SHORT_TIMEOUT, Lives
from .world import REMOTE_STAGES, STAGES

RESCALING_STAGES = ("launching", "workers gone", "redistributing", "switching", "removing stores")
_SUPERVISOR_STAGES = (*RESCALING_STAGES, "writing", "durable")
_CHECKPOINT_STAGES = ("encoded", "writing", "durable", "reported")
_WORKER_STAGES = [*[STAGES, _CHECKPOINT_STAGES, EXCHANGE_STAGES] * 2, ORDER_STAGES, ("finishing",)]
# A worker has a share of the work, and passes it on in several checkpoints.
_PASSES = PASSES | dict.fromkeys((*_CHECKPOINT_STAGES, *EXCHANGE_STAGES, "reading"), 6)
_PASSES |= dict.fromkeys((*ORDER_STAGES, "finishing"), 1)
_COUNTS = [1, 1, 1, *[2] * 7, 3, 3, 3, 4, 5]
# No wait of a sound job comes near it.
_FOR_EVER = 600
_GRAPH = ContextVar("graph")


def _load(layout_seed):
    return _GRAPH.get().flow(Random(layout_seed))._graph


class _Cluster(Job):
    def __init__(self, supervisor):
        self._supervisor, self.name = supervisor, supervisor.name


class ClusterLives(Lives):
    graph_type = ClusterGraph

    def __init__(self, world, homes):
        super().__init__(world, homes)
        self._count = self._random.choice(_COUNTS[2:])
        # By supervisor: its launcher, its workers' fault rates, and how many more of them may crash by themselves.
        self._launchers, self._rates, self._dooms = {}, {}, {}

    async def run(self):
        world, random = self._world, self._random
        _GRAPH.set(self._graph)
        for description in self._graph.describe():
            world.note("graph", description)
        if random.random() < 0.04:
            world.note("no checkpoints")
            self._begin_process({"message": 0.1})
            await self._live(self._job(timeout=None), Job.wait)
        else:
            await self._run_with_checkpoints()
        self._check_output()

    async def _run_with_checkpoints(self):
        world, random = self._world, self._random
        for _ in range(random.choice([1, 1, 1, 2, 2, 3])):
            self._homes.prepare()
            process, life = self._begin_troubled_life(freezes=self._homes.can_move and random.random() < 0.5)
            await asyncio.wait([life, process.frozen], return_when=asyncio.FIRST_COMPLETED)
            if process.frozen.done():
                await self._take_over_from(process, life)
            status = await life
            if self._savepoints and random.random() < 0.7:
                self._go_back(*self._savepoints.pop())
            elif status == "finished" and not process.frozen.done():
                self._check_output()
                if random.random() < 0.7:
                    return
            elif process.stopped_cleanly and status == "stopped" and not process.frozen.done():
                self._maybe_change_the_flow(process)
            await world.stay_down()
        self._homes.prepare()
        status = await self._begin_quiet_life()[1]
        assert status == "finished", f"a job that was left alone is {status}"

    def _maybe_change_the_flow(self, process):
        if not self._launchers[process].doubled and self._random.random() < 0.6:
            self._graph.redivide()

    def _begin_process(self, rates, doom=None, *, dooms=0, **options):
        process = self._world.begin_life(doom, rates, **options)
        process.began = self._world.loop.now
        process.order, self._dooms[process] = next(self._world.orders), dooms
        return process

    def _begin_quiet_life(self):
        process = self._begin_process({"message": self._random.choice([0, 0.1])})
        return process, asyncio.create_task(self._live(self._job(timeout=_FOR_EVER), Job.wait))

    def _begin_troubled_life(self, freezes):
        random = self._random
        use = random.choice([self._meddle] * 5 + [self._see_through] * 2 + [self._drain])
        rates = {part: random.choice([0, 0, 0, 0, 0.1]) for part in ("store", "sink", "call", "vital call")}
        rates |= {"message": random.choice([0, 0.1, 0.3]), "remote": random.choice([0, 0, 0.05, 0.2])}
        doom = self._doom(_SUPERVISOR_STAGES) if random.random() < 0.25 else None
        ration = random.choice([2, 4, 8, inf]) if use == self._meddle else inf
        process = self._begin_process(rates, doom, dooms=random.choice([0, 1, 2, 4]), ration=ration, freezes=freezes)
        process.endless = use == self._drain
        # A drain waits for checkpoints that succeed.
        job = self._job(timeout=SHORT_TIMEOUT if random.random() < 0.15 and not process.endless else _FOR_EVER)
        launcher = self._launchers[process]
        launcher.may_double = self._homes.can_move and random.random() < 0.5
        if launcher.may_double and job._supervisor.settings.restart is not None:
            rates["vital call"] = 0.1
        self._rates[process] = dict(rates)
        if random.random() < 0.7:  # Or most starts would end before they have a worker.
            rates["store"] = rates["remote"] = 0
        process.frozen.add_done_callback(lambda _: self._freeze_with(process))
        return process, asyncio.create_task(self._live(job, use))

    def _doom(self, stages):
        stage = self._random.choice(REMOTE_STAGES if self._world.remote and self._random.random() < 0.3 else stages)
        return stage, self._random.randrange(_PASSES.get(stage, 3))

    def _fate(self):
        """Begins a worker's process."""
        world, random, supervisor = self._world, self._random, self._world.process
        doom = None
        if self._dooms[supervisor] > 0 and not supervisor.woken.is_set() and random.random() < 0.6:
            doom = self._doom(random.choice(_WORKER_STAGES))
        rates = {} if supervisor.woken.is_set() else self._rates.get(supervisor, supervisor.fault_rates)
        process = world.begin_life(doom, rates, freezes=doom is not None and random.random() < 0.2)
        if doom is not None:
            process.death.add_done_callback(lambda _: process.passes < 0 and self._spread(supervisor))
            process.frozen.add_done_callback(lambda _: process.passes < 0 and self._thaw_later(process))
        return process

    def _spread(self, supervisor):
        """A worker's crash may take others with it."""
        self._dooms[supervisor] -= 1
        if self._random.random() < 0.3:
            self._kill_some(supervisor)

    def _kill_some(self, supervisor):
        alive = self._launchers[supervisor].alive
        for host in self._random.sample(alive, self._random.randint(min(1, len(alive)), len(alive))):
            host.kill("killed")

    def _thaw_later(self, process):
        self._world.loop.call_later(self._random.choice([0.02, 0.3]) * self._random.random(), process.woken.set)

    def _freeze_with(self, supervisor):
        """Its workers may freeze with it, or go on."""
        for host in self._launchers[supervisor].alive if self._random.random() < 0.7 else ():
            if not supervisor.woken.is_set():
                host.freeze()

    def _job(self, timeout):
        world, random = self._world, self._random
        if self._launchers and random.random() < 0.7:
            self._count = random.choice(_COUNTS)
        local = not (self._homes.can_move and random.random() < 0.4)
        world.note(f"{self._count} workers")
        if not local:
            world.note("on other machines")
        options = self._options(timeout or _FOR_EVER)
        restart = random.choice([None, *[Restart(5, backoff=0.001)] * 5])
        if timeout is None:
            options["checkpoints"] = restart = None
        settings = JobSettings(restart=restart, drop_state=(), **options)
        launcher = Launcher(world, self._fate, (lambda: None) if local else self._homes.new_cache)
        self._launchers[world.process] = launcher
        load = partial(_load, self._layout_seed)
        return _Cluster(ClusterSupervisor(load, self._count, launcher, settings, (), local=local))

    async def _live(self, job, use):
        status = await super()._live(job, use)
        process = self._world.process
        has_state = process.started and job._supervisor.settings.checkpoints is not None
        if has_state and not self._overlapping and self._random.random() < 0.1:
            await self._save_stored(job, clean=status in ("stopped", "finished") and process.stopped_cleanly)
        return status

    def _check_recovery(self, history):
        """The sources check theirs, in each worker."""

    def _was_expected(self, error):
        world = self._world
        if "the call was lost" in str(error):
            return True
        # A worker of the older copy may be the later one to claim its store.
        doubled = self._overlapping or self._launchers[world.process].doubled
        if doubled and isinstance(error, FencedError):
            world.note("fenced")
            return True
        if doubled and isinstance(error.__cause__, MarkerError) and self._rates.get(world.process, {}).get("remote"):
            return True
        return super()._was_expected(error)

    async def _checkpoint(self, job):
        await job.checkpoint()

    async def _save(self, job):
        world, place = self._world, self._homes.new_savepoint()
        world.note("savepoint")
        world.process.backup = None
        try:
            await job.savepoint(place)
        except CheckpointError as error:
            world.require(f"after {_FOR_EVER} s" not in str(error), str(error))
            raise
        running = job.status in ("running", "unhealthy") and not world.dead
        if running and world.process.backup and not (self._overlapping or self._launchers[world.process].doubled):
            world.note("savepoint of running workers")
            self._savepoints.append((place, world.process.backup))

    async def _save_stored(self, job, clean):
        """From another process."""
        world, place = self._world, self._homes.new_savepoint()
        self._begin_process({})
        world.back_up()
        try:
            await job.savepoint(place)
        except CheckpointError as error:
            # A start goes on with a drain that was cut short, and a stop may come before its end again.
            amid_a_drain = "amid a drain" in str(error) and world.seen["drain"] and job.status != "finished"
            assert amid_a_drain or ("in flight" in str(error) and not clean), error
        else:
            world.note("savepoint of stored workers")
            self._savepoints.append((place, world.process.backup))

    async def _bide_time(self):
        """Until after a read, and then perhaps for a few checkpoints, while its records cross between workers."""
        just_read, random = self._world.process.just_read, self._random
        just_read.clear()
        with anyio.move_on_after(random.choice([0, 0.02, 0.02])):
            await just_read.wait()
        await asyncio.sleep(random.choice([0, 0.005, 0.03]) * random.random())

    async def _disturb(self, job):
        world, random = self._world, self._random
        for _ in range(random.randint(1, 3)):
            await self._bide_time()
            chance, alive = random.random(), self._launchers[world.process].alive
            if chance < 0.2:
                self._kill_some(world.process)
            elif chance < 0.3 and alive:
                (host := random.choice(alive)).freeze()
                self._thaw_later(host.process)
            else:
                with suppress(CheckpointError, JobError):  # If the job has failed, leaving its block says so.
                    await (self._save(job) if chance < 0.45 else self._checkpoint_or_erase(job))
        await self._bide_time()

    async def _meddle(self, job):
        world = self._world
        await self._disturb(job)
        if self._random.random() < 0.5:
            world.crash("working")
        await self._stop(job, drain=False)

    async def _see_through(self, job):
        await self._disturb(job)
        await job.wait()

    async def _drain(self, job):
        """Once all input is durable, since the model knows no other end."""
        await self._disturb(job)
        # One that has ended is not opened again, and a crash may have kept it from hearing of its last position.
        sources = [source for source in self._graph.sources if source.opened_at >= self._world.process.began]
        while job.status in ("running", "unhealthy") and not all(source.all_acknowledged for source in sources):
            with suppress(CheckpointError, JobError):
                await job.checkpoint()
            await asyncio.sleep(0.01)
        await self._stop(job, drain=all(source.all_acknowledged for source in sources))

    async def _stop(self, job, drain):
        world, process = self._world, self._world.process
        if process.frozen.done():
            await self._haunt(job)
        if not world.dead:
            timeout, began = self._random.choice([0, 0.005, _FOR_EVER, _FOR_EVER]), world.loop.now
            world.note("drain" if drain else "stop", timeout)
            await job.stop(drain, timeout)
            world.require(world.loop.now < began + _FOR_EVER, "a stop has timed out")
            process.stopped_cleanly = timeout == _FOR_EVER
            if drain and timeout == _FOR_EVER:
                world.require(job.status != "stopped", "a job that was drained has not finished")
