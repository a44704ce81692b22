"""What outlives a crash: chance, the trace, and the plan for the next fault."""

import asyncio
from collections import Counter
from contextvars import ContextVar
from itertools import count
from math import inf

import anyio

# Far longer than a life of the job, so that only downtime ends one.
ERA_SECONDS = 100_000

STAGES = (
    "reading",
    "cutting",
    "encoded",
    "writing",
    "durable",
    "reported",
    "evicting",
    "evicted",
    "publishing",
    "half published",
    "published",
    "delivered",
    "recovering",
    "opening",
)
REMOTE_STAGES = ("listed", "claiming", "claimed", "downloading", "uploading", "uploaded", "basing", "collecting")

# Tasks and timers inherit it, so two copies of the job can run side by side.
_PROCESS = ContextVar("process")


class Injected(OSError):
    """A fault that the simulator made."""


class Promises:
    """What the job has called durable. No successor may come back with less, even one that started before."""

    def __init__(self, world, what):
        self._world, self._what = world, what
        self._made = self._resumed = ()
        world.outside.append(self)

    def make(self, counts):
        if not self._world.dead:
            self._made += ((self._world.rank, dict(counts)),)
            for rank, resumed in self._resumed:
                if rank > self._world.rank:
                    self._compare(counts, resumed)

    def resume(self, counts):
        if not self._world.dead:
            self._resumed += ((self._world.rank, dict(counts)),)
            for rank, made in self._made:
                if rank <= self._world.rank:
                    self._compare(made, counts)

    def reached(self, key):
        return max((made.get(key, 0) for _, made in self._made), default=0)

    def _compare(self, made, resumed):
        for key, number in made.items():
            found = resumed.get(key, number)  # It is another worker's.
            self._world.require(found >= number, f"{self._what} {number} was called durable, but {found} came back")


class Process:
    """One life of the job, or of one of its workers.

    `doom` is a stage, and how often it gets past it. There it crashes, unless it `freezes`.
    `ration` is how many records a source offers.
    """

    def __init__(self, loop, doom=None, fault_rates=None, ration=inf, freezes=False):
        self.doomed_stage, self.passes = doom or (None, 0)
        self.fault_rates = fault_rates or {}
        self.ration = ration
        self.freezes = freezes
        self.just_read = asyncio.Event()
        self.started = False
        self.death, self.frozen = loop.create_future(), loop.create_future()
        self.woken, self.left_alone = asyncio.Event(), asyncio.Event()
        self.cut_off_until = 0
        # Of the latest instant at which a savepoint looked at the store.
        self.backup = None
        # In a cluster: whose worker it is, its number there, its place among all processes, and its store's remote.
        self.supervisor, self.worker, self.order, self.remote = self, 0, 0, None
        self.label = ()
        # Its sources do not end.
        self.endless = False
        self.stopped_cleanly = False
        self.workers = []

    def wake(self):
        """With no more faults, so that nothing keeps it from finding out that it is fenced."""
        self.fault_rates, self.cut_off_until = {}, 0
        self.woken.set()
        for worker in self.workers:
            worker.wake()


class _Prefixes(dict):
    def __init__(self, world, prefix):
        self._world, self._prefix = world, prefix

    def __missing__(self, url):
        return self.setdefault(url, self._prefix(self._world, url))


class World:
    """A crash is the instant from which the job can change nothing outside itself, as after SIGKILL.

    Its tasks are cancelled later, but no `finally` of theirs reaches the store or a target.
    """

    def __init__(self, random, loop, prefix):
        self.random = random
        self.loop = loop
        self.trace = []
        self.seen = Counter()
        # Noted rather than raised, since the engine would take them for a connector's failure and try again.
        self.violations = []
        self.outside = []
        # The object store by URL, and the job's own if it has one.
        self.prefixes = _Prefixes(self, prefix)
        self.remote = None
        # It goes up with each return to a savepoint.
        self.epoch = 0
        self.orders = count(1)
        self.begin_life()

    def begin_life(self, *arguments, **options):
        _PROCESS.set(Process(self.loop, *arguments, **options))
        return self.process

    @property
    def process(self):
        return _PROCESS.get()

    @property
    def dead(self):
        return self.process.death.done()

    @property
    def rank(self):
        """The order of lives. Where two overlap, the one with the later claim is the successor."""
        prefix = self.prefixes.get(self.remote)
        return self.epoch, prefix.claims.get(self.process.supervisor, 0) if prefix else 0, self.process.order

    @property
    def superseded(self):
        return self.remote is not None and self.rank[1] < self.prefixes[self.remote].claimed

    async def stay_down(self):
        seconds = self.random.choice([0, 0.01, ERA_SECONDS - self.loop.now % ERA_SECONDS + 1])
        self.note("down", seconds)
        await asyncio.sleep(seconds)

    def back_up(self):
        self.process.backup = [(part, dict(vars(part))) for part in self.outside]

    @staticmethod
    def restore(backup):
        for part, attributes in backup:
            vars(part).update(attributes)

    def note(self, event, *details):
        self.seen[event] += 1
        self.trace.append((self.loop.now, *self.process.label, event, *details))

    def story(self):
        return [" ".join([f"{seconds * 1000:10.3f} ms", *map(str, event)]) for seconds, *event in self.trace]

    def require(self, condition, violation):
        if not condition and not self.dead:
            self.violations.append(violation)

    def reach(self, stage, *details):
        process = self.process
        if not self.dead:
            self.note(stage, *details, *["(zombie)"] * process.frozen.done())
            if stage == process.doomed_stage:
                process.passes -= 1
                if process.passes < 0:
                    self.crash(stage)

    def crash(self, stage):
        process = self.process
        kind, fate = ("freeze", process.frozen) if process.freezes else ("crash", process.death)
        if not fate.done():
            self.note(f"{kind}: {stage}")
            fate.set_result(None)

    async def stall(self):
        """Holds a frozen process's call. Its deadline may end that, as on a dead line, or not, as after SIGSTOP."""
        process = self.process
        if process.frozen.done() and not process.woken.is_set():
            with anyio.CancelScope(shield=self.random.random() < 0.7):
                await process.woken.wait()

    def hazard(self, part, stage, *details):
        """A place where the job may crash, or the "store" or a "sink" may fail. It raises in either case."""
        self.reach(stage, *details)
        if self.dead:
            raise Injected("the process is dead")
        self.maybe_fail(part, stage)

    def is_unlucky(self, part):
        return self.random.random() < self.process.fault_rates.get(part, 0)

    def maybe_fail(self, part, stage):
        if self.is_unlucky(part):
            self.note(f"fault: {stage}")
            raise Injected(f"{part} fault: {stage}")

    async def linger(self, seconds):
        """Waits for about so long, or for one round of the loop, or not at all."""
        chance = self.random.random()
        if chance < 0.7:
            await asyncio.sleep(seconds * self.random.expovariate(1) if chance < 0.5 else 0)
