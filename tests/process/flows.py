"""Small flows around one `process` step. A record is `(key, timestamp, ...)`."""

from types import SimpleNamespace

import pytest

from flowlet import EventTime, Flow
from flowlet.connectors.memory import IterableSource, ListSink


def source(flow, name="in", *, timed=True, delay=0, items=()):
    return flow.source(IterableSource(items), name=name, time=EventTime(1, unit="ms", delay=delay) if timed else None)


def function(on_record, **methods):
    return SimpleNamespace(on_record=on_record, **methods)


def awaiting(method):
    async def call(*arguments):
        method(*arguments)

    return call


plain_or_async = pytest.mark.parametrize("wrap", [lambda method: method, awaiting], ids=["plain", "async"])


def processing(on_record, on_timer=None, *, timed=True, **options):
    flow = Flow("test")
    fn = function(on_record, on_timer=on_timer) if on_timer else function(on_record)
    source(flow, timed=timed).key_by(0).process(fn, name="step", **options).sink(ListSink(), name="out")
    if options.get("on_error") == "dead_letter":
        flow.dead_letters.sink(ListSink(), name="dead")
    return flow


def mapping(fn, ttl=None):
    flow = Flow("test")
    source(flow).key_by(0).stateful_map(fn, ttl=ttl, name="step").sink(ListSink(), name="out")
    return flow


def emit_timer(timer, ctx):
    ctx.emit((timer.key, timer.at_ms, timer.tag))


def remains(harness):
    """The step's tables that have anything in memory or in the store."""
    found = []
    for operator in harness.job._supervisor.run.execution.operators["step"]:
        state = operator.context.state
        for (number, _), table in state.tables.items():
            indexed = getattr(table, "_subkeys", None) or getattr(table, "_rank_of", None)
            if table.changed or table.saved or indexed or state.scope.disk.page(table.disk.span(), 1):
                found.append(state.scope.catalog.tables[number])
    return found
