"""The flow and the aggregators that the window tests share. A record is `(key, time in ms, value)`."""

from contextlib import contextmanager
from unittest.mock import patch

from flowlet import EventTime, Flow, agg
from flowlet.connectors.files import JsonLinesSink
from flowlet.connectors.memory import IterableSource
from flowlet.operators.windows import merging, panes, queues, sessions, spec
from flowlet.state import timelines


def windowed(assigner, finish, *, keyed=True, timed=True, delay_ms=0, parallelism=None, **options):
    """Reads "in", and writes "out" and "late" exactly once. `finish` is an aggregator, or makes the window's step."""
    flow = Flow("windows")
    time = EventTime(1, unit="ms", delay=delay_ms / 1000) if timed else None
    stream = flow.source(IterableSource([]), time=time, name="in")
    window = (stream.key_by(0, parallelism=parallelism) if keyed else stream).window(assigner, **options)
    results = finish(window) if callable(finish) else window.aggregate(finish, name="window")
    results.sink(JsonLinesSink("replaced"), name="out")
    window.late.sink(JsonLinesSink("replaced too"), name="late")
    return flow


class Unmergeable(agg.Aggregator):
    """The values in order of size. It changes its accumulator in place."""

    def create(self):
        return []

    def add(self, accumulator, record):
        accumulator.append(record[2])
        return accumulator

    def result(self, accumulator):
        return sorted(accumulator)


class Mergeable(Unmergeable):
    def merge(self, accumulator, other):
        accumulator += other
        return accumulator


@contextmanager
def cramped():
    """Makes a few records take the paths that are meant for thousands."""
    with (
        patch.object(timelines, "_PAGE_SIZE", 2),
        patch.object(sessions, "_MOST_LISTED", 0),
        patch.object(merging, "_LOPSIDED", 1),
        patch.object(panes, "_LARGEST_HEAP_SEARCHED", 1),
        patch.object(queues, "_MOST_MOVED_PER_SLICE", 2),
        patch.object(spec, "_FEW_WINDOWS", 1),
    ):
        yield


def tables_of(job, step="window"):
    operators = job._supervisor.run.execution.operators[step]
    return [table for operator in operators for table in operator.context.state.tables.values()]
