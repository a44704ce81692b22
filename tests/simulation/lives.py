"""The lives of a job that runs a graph to the end, and what is done to it in each."""

import asyncio
from contextlib import suppress
from random import Random

import anyio

from flowlet import CheckpointError, Checkpoints, FencedError, FlowletError, Job, JobError, MarkerError, Restart

from .graph import Graph
from .seams import take_over
from .world import REMOTE_STAGES, STAGES, Injected, Promises

SHORT_TIMEOUT = 0.008
# About how often a life gets to a stage, where that is far from three times.
PASSES = {"reading": 15, "cutting": 15, "downloading": 1, "basing": 1, "collecting": 1}
# Of a remote's failure only the text is passed on.
_REMOTE_FAILURES = ("remote fault", "the process is dead", "it does not answer")


def was_provoked(error):
    timed_out = isinstance(error, CheckpointError) and f"timed out after {SHORT_TIMEOUT}" in str(error)
    injected = isinstance(error, Injected) or any(text in str(error) for text in _REMOTE_FAILURES)
    return error is not None and (timed_out or injected or was_provoked(error.__cause__))


class Lives:
    graph_type = Graph

    def __init__(self, world, homes):
        self._world, self._random, self._homes = world, world.random, homes
        exact = self._random.random() < 0.92
        self._modes = ["unaligned", "aligned"] if exact else ["at_least_once"]
        self._graph = self.graph_type(world, exact=exact)
        self._layout_seed = self._random.random()
        self._small_cache = self._random.random() < 0.4
        self._confirmed = Promises(world, "checkpoint")
        self._overlapping = False
        # Each with the outside world as it was then.
        self._savepoints = []

    async def run(self):
        world, random = self._world, self._random
        for description in self._graph.describe():
            world.note("graph", description)
        for _ in range(random.randint(1, 4)):
            self._homes.prepare()
            process, life = self._begin_troubled_life(freezes=self._homes.can_move and random.random() < 0.4)
            await asyncio.wait([life, process.frozen], return_when=asyncio.FIRST_COMPLETED)
            if process.frozen.done():
                await self._take_over_from(process, life)
            status = await life
            if self._savepoints and random.random() < 0.5:
                self._go_back(*self._savepoints.pop())
            elif status == "finished":
                break
            await world.stay_down()
        self._homes.prepare()
        world.begin_life()
        status = await self._live(self._job(timeout=600), Job.wait)
        assert status == "finished", f"a job that was left alone is {status}"
        self._check_output()

    def _check_output(self):
        differences = list(self._graph.differences())
        assert not differences, "; ".join(differences)

    def _begin_quiet_life(self):
        return self._world.begin_life(), asyncio.create_task(self._live(self._job(timeout=600), Job.wait))

    def _begin_troubled_life(self, freezes):
        world, random = self._world, self._random
        stage = random.choice(REMOTE_STAGES if world.remote and random.random() < 0.5 else STAGES)
        doom = stage, random.randrange(PASSES.get(stage, 3))
        rates = {part: random.choice([0, 0, 0.15]) for part in ("store", "sink", "call")}
        rates["remote"] = random.choice([0, 0.05, 0.3, 0.3])
        # A ration leaves input for later lives.
        process = world.begin_life(doom, rates, ration=random.choice([5, 8, 12, 1000]), freezes=freezes)
        job = self._job(timeout=random.choice([600, 600, 600, SHORT_TIMEOUT]))
        return process, asyncio.create_task(self._live(job, self._meddle))

    async def _take_over_from(self, zombie, its_life):
        """The zombie wakes at any time, even before its successor's claim. One that had yet to claim is the newer."""
        world, random = self._world, self._random
        self._overlapping = True
        self._homes.move()
        if random.random() < 0.5:
            successor, life = self._begin_troubled_life(freezes=False)
        else:
            successor, life = self._begin_quiet_life()
        await asyncio.wait([life], timeout=random.choice([0, 0.03, 0.2, 1000, 1000]) * random.random())
        world.note("wake")
        zombie.wake()
        await asyncio.wait([life])
        zombie.left_alone.set()
        await asyncio.gather(life, its_life)
        self._overlapping = False
        if not successor.started:
            self._homes.move(empty=True)

    def _go_back(self, savepoint, backup):
        self._world.note("back to a savepoint on a URL" if isinstance(savepoint, str) else "back to a savepoint")
        self._world.restore(backup)
        self._homes.start_over(savepoint)

    def _job(self, timeout):
        options = self._options(timeout)
        job = Job(
            self._graph.flow(Random(self._layout_seed)),
            restart=self._random.choice([None, Restart(3, backoff=0.001)]),
            **options,
        )
        take_over(job._supervisor.environment, self._world)
        return job

    def _options(self, timeout):
        random = self._random
        if random.random() < 0.5:
            self._layout_seed = random.random()
        checkpoints = {
            "mode": random.choice(self._modes),
            "interval": random.choice([None, 0.005, 0.02, 0.05]),
            "min_pause": 0.003,
            "timeout": timeout,
            "cache_bytes": random.choice([1, 1, 3000, 1 << 28]) if self._small_cache else 1 << 28,
        }
        if self._graph.senders and random.random() < 0.6:  # Only then can a checkpoint be extended.
            checkpoints |= {"mode": "unaligned", "interval": random.choice([0.05, 0.5])}
        options = {
            "batch_size": random.choice([1, 3, 8, 64, 64]),
            "capacity": random.choice([1, 4, 16, 256]),
            "capacity_bytes": random.choice([1, 300, 2000, 1 << 24, 1 << 24]),
            "chaining": random.random() < 0.8,
        }
        self._world.note("start", checkpoints, options)
        stored = Checkpoints(self._homes.directory, remote=self._world.remote, **checkpoints)
        return {"checkpoints": stored, "from_savepoint": self._homes.savepoint, **options}

    async def _live(self, job, use):
        world, process, sending = self._world, self._world.process, []

        async def program():
            async with job:
                process.started = True
                self._check_recovery(job._supervisor.observer.checkpoints)
                sending.extend(asyncio.create_task(sender.run()) for sender in self._graph.senders)
                await use(job)

        running = asyncio.create_task(program())
        await asyncio.wait([running, process.death], return_when=asyncio.FIRST_COMPLETED)
        if world.dead:
            job._supervisor.abort()
        try:
            await running
        except FlowletError as error:
            if not self._was_expected(error):
                raise
        await asyncio.gather(*sending)
        assert not world.violations, "; ".join(world.violations)
        world.seen["restart"] += job._supervisor.observer.restarts
        world.note("end", str(job.status))
        if process.started and (options := job._supervisor.settings.checkpoints) is not None:
            self._homes.keep(options.directory)
        return "dead" if world.dead else job.status

    def _was_expected(self, error):
        return self._was_fenced(error) or was_provoked(error)

    def _was_fenced(self, error):
        world = self._world
        if not world.superseded:
            return False
        if isinstance(error, FencedError):
            world.note("fenced" if world.process.frozen.done() else "fenced by a start that slept")
            return True
        # A sink has met the newer copy's marker, and the remote could not be asked.
        return isinstance(error.__cause__, MarkerError) and bool(world.process.fault_rates.get("remote"))

    def _check_recovery(self, history):
        self._confirmed.resume({"": history.resumed_from or 0})
        if history.restored_records:
            self._world.note("restored in flight", history.restored_records)

    async def _checkpoint(self, job):
        self._confirmed.make({"": (await job.checkpoint()).id})

    async def _checkpoint_or_erase(self, job):
        """No record has that key. So the job comes to rest, and its output must stay as it is."""
        if self._random.random() < 0.9:
            await self._checkpoint(job)
        else:
            self._world.note("erase")
            assert await job.erase("nobody") == []

    async def _save(self, job):
        world, place = self._world, self._homes.new_savepoint()
        world.note("savepoint")
        await job.savepoint(place)
        # A job that has ended copies its directory instead, at an instant of which there may be no backup.
        running = job.status in ("running", "unhealthy") and not job._supervisor.observer.restarts and not world.dead
        # Another copy may have published more than this one's store knows.
        if running and not self._overlapping:
            self._savepoints.append((place, world.process.backup))

    async def _bide_time(self):
        """Mostly until just after a read, when records are on their way."""
        world, random = self._world, self._random
        if random.random() < 0.3:
            await asyncio.sleep(random.choice([0.002, 0.02]) * random.random())
            return
        world.process.just_read.clear()
        with anyio.move_on_after(0.005):
            await world.process.just_read.wait()
        for _ in range(random.randrange(8)):
            await asyncio.sleep(0)

    async def _haunt(self, job):
        """A zombie is busy or idle. Either way it must find out by itself that it has a successor."""
        world = self._world
        await world.process.woken.wait()
        with suppress(JobError):
            for _ in range(self._random.choice([0, 1, 20])):
                with suppress(CheckpointError):
                    await self._checkpoint(job)
        await world.process.left_alone.wait()
        if world.superseded:
            await job.wait()

    async def _meddle(self, job):
        world, random = self._world, self._random
        saving = 0.25 if world.remote else 0.1  # With a remote most savepoints meet a fault.
        if self._graph.senders:  # Each send takes a checkpoint, and the first is never an extension.
            await asyncio.sleep(0.05 * random.random())
        for _ in range(random.randint(1, 3)):
            await self._bide_time()
            with suppress(CheckpointError, JobError):  # If the job has failed, leaving its block says so.
                await (self._save(job) if random.random() < saving else self._checkpoint_or_erase(job))
        await self._bide_time()
        if random.random() < 0.6:
            world.crash("working")
        if world.process.frozen.done():
            await self._haunt(job)
        if not world.dead:
            world.note("stop")
            await job.stop(timeout=random.choice([0, 0.005, 100]))
