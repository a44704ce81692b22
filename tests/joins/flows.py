"""Two sources of `(key, time, ...)` records and their join."""

from flowlet import EventTime, Flow
from flowlet.connectors.files import JsonLinesSink
from flowlet.connectors.memory import IterableSource


def two_sides(lefts=(), rights=(), delay_ms=0):
    flow, time = Flow("join"), EventTime(1, unit="ms", delay=delay_ms / 1000)
    left = flow.source(IterableSource(lefts), time=time, name="left").key_by(0)
    right = flow.source(IterableSource(rights), time=time, name="right").key_by(0)
    return flow, left, right


def exactly_once(stream, name):
    stream.sink(JsonLinesSink(f"{name}.jsonl"), name=name)


def joining(join, delay_ms=0):
    """A flow with the sinks "pairs" and "late"."""
    flow, left, right = two_sides(delay_ms=delay_ms)
    pairs = join(left, right)
    exactly_once(pairs, "pairs")
    exactly_once(pairs.late, "late")
    return flow


def within(lower_ms, upper_ms, how="inner", **options):
    bounds = {"lower": lower_ms / 1000, "upper": upper_ms / 1000}
    return lambda left, right: left.interval_join(right, how=how, name="join", **bounds, **options)


def over(window, **options):
    return lambda left, right: left.join(right, window, name="join", **options)


def stored_entries(job, step="join"):
    """How many entries the step's tables have, in memory and on disk."""
    total = 0
    for operator in job._supervisor.run.execution.operators[step]:
        for table in operator.context.state.tables.values():
            total += sum(1 for _ in table.in_memory())
            if table.on_disk:
                total += len(table.visible(table._scope.disk.page(table.disk.span(), 10**6)))
    return total
