"""A random graph with its expected output, and the flow that one life of the job makes of it."""

from inspect import signature
from itertools import chain
from typing import NamedTuple

from flowlet import EventTime, Flow, Retry
from flowlet.connectors.memory import IterableSource

from . import keyed_steps as keyed
from . import stateless_steps as stateless
from . import straight_steps as straight
from . import timed_steps as timed
from .line import Line, ms
from .outside import Database, Endpoint, File, Partitions, difference
from .sends import confirmed_sends

# What a record that comes twice makes of these is the same, twice.
_REPEATABLE_STEPS = [
    *[stateless.transform, stateless.rekey, stateless.union, stateless.diamond],
    *[stateless.map_async, stateless.dead_letters],
]
STEPS = [
    *_REPEATABLE_STEPS,
    *[keyed.number, keyed.digest, keyed.sort, keyed.balance, keyed.delay, keyed.table, keyed.regroup],
    *[keyed.join_tables, keyed.lookup, keyed.broadcast, timed.early_panes, timed.untimed_window, timed.window_join],
    *[stateless.map_async, keyed.digest, timed.window, timed.window, timed.interval_join, timed.interval_join],
    *[timed.asof_join, timed.asof_join],
    *[keyed.pairs_off, keyed.distinct, keyed.in_time_order],
]
STRAIGHT_STEPS = [
    *[straight.late_window, straight.late_window, straight.witness, straight.expiring],
    *[straight.late_distinct, straight.late_in_order],
]


class Size(NamedTuple):
    records: int
    steps: int
    parallelism: int


# Most faults need few records and steps, and a small seed is quick to run and to read.
_SIZES = [Size(16, 1, 2)] * 5 + [Size(24, 2, 2)] * 4 + [Size(50, 4, 3)]


class Life:
    """The choices that may differ from one start of the job to the next."""

    def __init__(self, world, random, size, reference):
        self.world = world
        self.reference = reference
        self.random = random
        self.flow = Flow("simulated")
        self._size = size

    def layout(self):
        return {
            "parallelism": self.random.randint(1, self._size.parallelism),
            "chain": self.random.choice(["always", "always", "always", "head", "never"]),
        }


class Graph:
    _sizes, _steps, _straight_steps, _share_with_sends = _SIZES, STEPS, STRAIGHT_STEPS, 0.35

    def __init__(self, world, *, exact):
        self._world, self._exact, random = world, exact, world.random
        self._size = random.choice(self._sizes)
        self.lines = []
        # Those that a further step may read.
        self._open = []
        steps = random.randint(1, self._size.steps)
        if exact and random.random() < 0.2:
            self._add_straight_line()
            steps -= 1
        else:
            for _ in range(random.choice([1, 1, 2])):
                disorder = random.choice([0, 3, 25])
                self._add(self._source(random.randint(1, 3), disorder, delay=disorder))
        while steps and any(line.records for line in self._open):  # No step makes records of none.
            steps -= self._try_a_step()
        if failures := [line.failed for line in self.lines if line.failed is not None]:
            self._add(Line("dead letters", list(chain(*failures)), lambda life: life.flow.dead_letters.map("record")))
        used = {each for line in self.lines for each in line.inputs}
        ends = [line for line in self._open if line not in used or random.random() < 0.1]
        self.senders = []
        if exact and random.random() < self._share_with_sends:
            sender, line = confirmed_sends(world, self._size.records)
            self.senders.append(sender)
            self.lines.append(line)
            ends.append(line)
        self.targets = {line: random.choice([Database, Database, File, File, Endpoint])(world) for line in ends}

    def _add(self, line):
        self.lines.append(line)
        self._open.append(line)

    def _source(self, splits, disorder, delay):
        random = self._world.random
        keys = random.choice([2, 4, self._size.records // 3])
        records = [
            (random.randrange(keys), 1000 + 3 * rank + random.randint(0, disorder), random.randint(1, 9999))
            for rank in range(random.randint(self._size.records // 2, self._size.records))
        ]
        timed = delay >= disorder
        source = self._partitions({str(n): [r for r in records if r[0] % splits == n] for n in range(splits)}, timed)

        def build(life):
            return life.flow.source(source, time=EventTime(1, unit="ms", delay=ms(delay)))

        recipe = f"source: {splits} splits, disorder {disorder}, delay {delay}"
        return Line(recipe, records, build, timed=timed, ordered=True)

    def _partitions(self, splits, timed):
        return Partitions(self._world, splits)

    def _references(self):
        """Makes the source for each step of one flow that preloads."""
        return lambda: IterableSource(keyed.REFERENCE)

    def _add_straight_line(self):
        random = self._world.random
        delay, step = random.choice([0, 5]), random.choice(self._straight_steps)
        self.lines.append(self._source(1, 30, delay))
        if random.random() < 0.3:
            self.lines.append(straight.awaited(self.lines[-1]))
        self._add(step(random, self.lines[-1], delay))
        self._world.seen[step.__name__] += 1

    def _try_a_step(self):
        random, lines = self._world.random, self._open
        step = random.choice(self._steps if self._exact else _REPEATABLE_STEPS)
        inputs = [lines[-1] if random.random() < 0.7 else random.choice(lines), random.choice(lines)]
        line = step(random, *inputs[: len(signature(step).parameters) - 1])
        if line is None or not 0 < len(line.records) <= max(3 * self._size.records, len(inputs[0].records)):
            return False
        self._world.seen[step.__name__] += 1
        self._add(line)
        return True

    def describe(self):
        for rank, line in enumerate(self.lines):
            inputs = [self.lines.index(each) for each in line.inputs]
            end = f" -> {type(self.targets[line]).__name__}" if line in self.targets else ""
            yield f"line {rank} from {inputs}: {line.recipe}; {len(line.records)} records{end}"

    def flow(self, random):
        life, streams = Life(self._world, random, self._size, self._references()), {}
        for line in self.lines:
            streams[line] = line.build(life, *(streams[each] for each in line.inputs))
        for line, target in self.targets.items():
            stream = streams[line].key_by(0) if line.ordered else streams[line]
            retry = random.choice([None, Retry(3, backoff=0.001)])
            stream.sink(target, retry=retry, parallelism=random.choice([1, 1, 2]))
        return life.flow

    def differences(self):
        for line, target in self.targets.items():
            found = difference(target, line.records, exact=self._exact and target.exactly_once, ordered=line.ordered)
            if found:
                yield f"the target of line {self.lines.index(line)} {found}"
