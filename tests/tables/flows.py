"""A source of `(key, number, ...)` records, and ways to read a table."""

from flowlet import Flow
from flowlet.connectors.files import JsonLinesSink
from flowlet.connectors.memory import IterableSource


def start(items=(), **options):
    flow = Flow("tables")
    return flow, flow.source(IterableSource(items), name="in", **options)


def log_changes(table, name="changes"):
    """To a sink that is exactly once, as `(key, old, new)`."""
    changes = table.changes().map(lambda change: (change.key, change.old, change.new), name=f"{name} as tuples")
    changes.sink(JsonLinesSink(f"{name}.jsonl"), name=name)


async def contents(job, table):
    rows = [row async for row in job.table(table).items()]
    assert len(rows) == len(dict(rows))
    return dict(rows)
