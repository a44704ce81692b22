"""A random graph for several workers: connectors that may be divided, and steps that are there for workers."""

from itertools import count

from flowlet import agg
from tests.windows.model import Case, Model
from tests.windows.test_model import window_of

from . import timed_steps as timed
from .graph import STEPS, STRAIGHT_STEPS, Graph, Size
from .keyed_steps import REFERENCE
from .line import Line, grouped, total
from .outside import Partitions


def partials(random, line):
    """A window whose records cross as partial results, unless `on_error` forbids that."""
    if not line.timed:
        return None
    (recipe, assigner, assign), on_error = timed.any_assigner(random), random.choice(["fail", "fail", "fail", "skip"])

    def build(life, stream):
        sums = stream.key_by(0).window(assigner).aggregate(agg.Sum(2), on_error=on_error, **life.layout())
        return sums.map(timed.as_record)

    records = [(key, end - 1, total(members)) for (key, end), members in assign(line.records).items()]
    return Line(f"{recipe}, Sum, on_error={on_error}", records, build, (line,), timed=True)


def whole_window(random, line):
    """It has no keys, so it runs in one worker."""
    if not line.timed:
        return None
    recipe, assigner, assign = timed.any_assigner(random, keyed=False)

    def build(life, stream):
        sums = stream.rebalance().window(assigner).aggregate(agg.Sum(2))  # The stream may have had keys.
        return sums.map(lambda result: (0, result.end_ms - 1, result.value))

    windows = assign([(0, time, value) for _, time, value in line.records])
    records = [(0, end - 1, total(members)) for (_, end), members in windows.items()]
    return Line(f"{recipe} without keys", records, build, (line,), timed=True)


def late_partials(random, line, delay):
    """Partial results must leave out exactly the records that are late."""
    case = Case(random.choice(["tumbling", "sliding", "session"]), random.randint(5, 30), 7, delay=delay)
    model = Model(case, total)
    for record in line.records:
        model.send(record)
    model.end()

    def build(life, stream):
        assigner, _ = window_of(case)
        return stream.key_by(0).window(assigner).aggregate(agg.Sum(2), **life.layout()).map(timed.as_record)

    return Line(str(case), [(key, end - 1, value) for key, (_, end), value, *_ in model.out], build, (line,))


class ClusterGraph(Graph):
    _sizes = [Size(12, 1, 2)] * 14 + [Size(18, 2, 2)] * 5 + [Size(30, 3, 2)]
    _steps = (*STEPS, *[partials] * 6, whole_window)
    _straight_steps = (*STRAIGHT_STEPS, late_partials, late_partials)
    # No worker could reach an Inbox.
    _share_with_sends = 0

    def __init__(self, world, *, exact):
        self.sources, self._may_be_divided, self._preloaded = [], [], {}
        super().__init__(world, exact=exact)
        for target in self.targets.values():
            target.divisible = world.random.random() < 0.6

    def describe(self):
        yield from super().describe()
        ends = (*self.sources, *self.targets.values())
        yield f"divisible: {[(type(each).__name__, each.divisible) for each in ends]}"

    def redivide(self):
        """A change to the flow, after which other records cross between the workers."""
        connector = self._world.random.choice([*self._may_be_divided, *self.targets.values()])
        connector.divisible = not connector.divisible
        self._world.note("flow changed", type(connector).__name__, connector.divisible)

    def _partitions(self, splits, timed):
        """What is late is exact only behind a source that is not divided."""
        random = self._world.random
        source = Partitions(self._world, splits, divisible=timed and random.random() < 0.8, reports=True)
        self.sources.append(source)
        self._may_be_divided += [source] * timed
        return source

    def _source(self, splits, disorder, delay):
        """A split that appears later does not hold the watermark back, so its records may be late."""
        random = self._world.random
        if delay < disorder:
            return super()._source(splits, disorder, delay)
        line = super()._source(splits + random.choice([0, 0, 3]), disorder, delay)
        if random.random() < 0.1:
            self.sources[-1].unannounced, line.timed = ("0", "2", "3"), False
            self._world.note("splits appear later")
        return line

    def _references(self):
        numbers, random = count(), self._world.random

        def reference():
            if (number := next(numbers)) not in self._preloaded:
                splits = grouped(REFERENCE, lambda record: str(record[0] % 3))
                divisible = random.random() < 0.5
                self._preloaded[number] = Partitions(self._world, splits, divisible=divisible, reports=True)
            return self._preloaded[number]

        return reference
