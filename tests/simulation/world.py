"""What outlives a crash: chance, the trace, and the plan for the next fault."""

import asyncio
from collections import Counter
from math import inf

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


class Injected(OSError):
    """A fault that the simulator made."""


class World:
    """A crash is the instant from which the job can change nothing outside itself, as after SIGKILL.

    Its tasks are cancelled later, but no `finally` of theirs reaches the store or a target.
    """

    def __init__(self, random, loop):
        self.random = random
        self.loop = loop
        self.trace = []
        self.seen = Counter()
        # Noted rather than raised, since the engine would take them for a connector's failure and try again.
        self.violations = []
        self.outside = []
        # Of the latest instant at which a savepoint looked at the store.
        self.backup = None
        self.begin_life()

    def begin_life(self, doom=None, fault_rates=None, ration=inf):
        """`doom` is a stage, and how often the job gets past it. `ration` is how many records a source offers."""
        self.ration = ration
        self.just_read = asyncio.Event()
        self.dead = False
        self.death = self.loop.create_future()
        self._doomed_stage, self._passes = doom or (None, 0)
        self._fault_rates = fault_rates or {}

    async def stay_down(self):
        seconds = self.random.choice([0, 0.01, ERA_SECONDS - self.loop.now % ERA_SECONDS + 1])
        self.note("down", seconds)
        await asyncio.sleep(seconds)

    def back_up(self):
        self.backup = [(part, dict(vars(part))) for part in self.outside]

    @staticmethod
    def restore(backup):
        for part, attributes in backup:
            vars(part).update(attributes)

    def note(self, event, *details):
        self.seen[event] += 1
        self.trace.append((self.loop.now, event, *details))

    def story(self):
        return [" ".join([f"{seconds * 1000:10.3f} ms", *map(str, event)]) for seconds, *event in self.trace]

    def require(self, condition, violation):
        if not condition and not self.dead:
            self.violations.append(violation)

    def reach(self, stage, *details):
        if not self.dead:
            self.note(stage, *details)
            if stage == self._doomed_stage:
                self._passes -= 1
                if self._passes < 0:
                    self.crash(stage)

    def crash(self, stage):
        if not self.dead:
            self.note(f"crash: {stage}")
            self.dead = True
            self.death.set_result(None)

    def hazard(self, part, stage, *details):
        """A place where the job may crash, or the "store" or a "sink" may fail. It raises in either case."""
        self.reach(stage, *details)
        if self.dead:
            raise Injected("the process is dead")
        self.maybe_fail(part, stage)

    def maybe_fail(self, part, stage):
        if self.random.random() < self._fault_rates.get(part, 0):
            self.note(f"fault: {stage}")
            raise Injected(f"{part} fault: {stage}")

    async def linger(self, seconds):
        """Waits for about so long, or for one round of the loop, or not at all."""
        chance = self.random.random()
        if chance < 0.7:
            await asyncio.sleep(seconds * self.random.expovariate(1) if chance < 0.5 else 0)
