"""A random graph with its expected output, and the flow that one life of the job makes of it."""

from inspect import signature

from flowlet import EventTime, Flow, Retry

from . import keyed_steps as keyed
from . import stateless_steps as stateless
from . import timed_steps as timed
from .line import Line, ms
from .outside import Database, Endpoint, File, Partitions, difference

# What a record that comes twice makes of these is the same, twice.
_REPEATABLE_STEPS = [stateless.transform, stateless.rekey, stateless.union, stateless.diamond, stateless.map_async]
STEPS = [
    *_REPEATABLE_STEPS,
    *[keyed.number, keyed.digest, keyed.sort, keyed.balance, keyed.delay, keyed.table, keyed.regroup],
    *[keyed.join_tables, timed.early_panes, timed.untimed_window, timed.window_join],
    *[stateless.map_async, keyed.digest, timed.window, timed.window, timed.interval_join, timed.interval_join],
]
_MOST_RECORDS = 120


class Life:
    """The choices that may differ from one start of the job to the next."""

    def __init__(self, world, random):
        self.world = world
        self.random = random
        self.flow = Flow("simulated")

    def layout(self):
        return {
            "parallelism": self.random.choice([1, 1, 2, 2, 3]),
            "chain": self.random.choice(["always", "always", "always", "head", "never"]),
        }


def _source(world):
    random = world.random
    keys, disorder, width = random.choice([2, 5, 12]), random.choice([0, 3, 25]), random.randint(1, 3)
    records = [
        (random.randrange(keys), 1000 + 3 * rank + random.randint(0, disorder), random.randint(1, 9999))
        for rank in range(random.randint(10, 50))
    ]
    source = Partitions(world, {str(n): [r for r in records if r[0] % width == n] for n in range(width)})

    def build(life):
        return life.flow.source(source, time=EventTime(1, unit="ms", delay=ms(disorder)))

    return Line(f"source: {width} splits, disorder {disorder}", records, build, timed=True, ordered=True)


class Graph:
    def __init__(self, world, *, exact):
        self._world, self._exact, random = world, exact, world.random
        self.lines = lines = [_source(world) for _ in range(random.choice([1, 1, 2]))]
        size = len(lines) + random.randint(1, 4)
        while len(lines) < size:
            step = random.choice(STEPS if exact else _REPEATABLE_STEPS)
            inputs = [lines[-1] if random.random() < 0.7 else random.choice(lines), random.choice(lines)]
            line = step(random, *inputs[: len(signature(step).parameters) - 1])
            if line is not None and 0 < len(line.records) <= _MOST_RECORDS:
                world.seen[step.__name__] += 1
                lines.append(line)
        used = {each for line in lines for each in line.inputs}
        ends = [line for line in lines if line not in used or random.random() < 0.1]
        self._targets = {line: random.choice([Database, Database, File, File, Endpoint])(world) for line in ends}

    def describe(self):
        for rank, line in enumerate(self.lines):
            inputs = [self.lines.index(each) for each in line.inputs]
            end = f" -> {type(self._targets[line]).__name__}" if line in self._targets else ""
            yield f"line {rank} from {inputs}: {line.recipe}; {len(line.records)} records{end}"

    def flow(self, random):
        life, streams = Life(self._world, random), {}
        for line in self.lines:
            streams[line] = line.build(life, *(streams[each] for each in line.inputs))
        for line, target in self._targets.items():
            stream = streams[line].key_by(0) if line.ordered else streams[line]
            retry = random.choice([None, Retry(3, backoff=0.001)])
            stream.sink(target, retry=retry, parallelism=random.choice([1, 1, 2]))
        return life.flow

    def differences(self):
        for line, target in self._targets.items():
            found = difference(target, line.records, exact=self._exact and target.exactly_once, ordered=line.ordered)
            if found:
                yield f"the target of line {self.lines.index(line)} {found}"
