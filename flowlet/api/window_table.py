"""Builds the table of a window's results."""

from copy import copy
from typing import TYPE_CHECKING, Any

from flowlet.agg import Aggregator
from flowlet.core.errors import FlowError
from flowlet.core.times import Duration, to_ms
from flowlet.operators.tables.window_rows import ExpiringWindowRows, WindowRows, row_key, settle_merges
from flowlet.windows import Count, Global, Session

from .steps import StepOptions
from .stream import Stream
from .table import Table, keeps_a_table

if TYPE_CHECKING:
    from .windowed import WindowedStream


def window_table(
    windowed: "WindowedStream[Any, Any]",
    aggregator: Aggregator[Any, Any, Any],
    keep: Duration | None,
    options: StepOptions,
) -> Table[Any, Any]:
    """The window is one step, and the table another, since a row's key is not the window's."""
    name = options.get("name")
    # Sessions merge, and only their retractions say which rows are gone. Other results just replace their row.
    merging = isinstance(windowed._assigner, Session)
    accumulation = windowed._options.get("accumulation", "accumulating")
    if accumulation in ("accumulating", "retracting"):
        windowed = copy(windowed)
        windowed._options = windowed._options | {"accumulation": "retracting" if merging else "accumulating"}
    results: Stream[Any] = windowed.aggregate(aggregator, **options | {"name": name and f"{name} windows"})
    window = results._tap.node
    if window.definition.get("accumulation") == "retracting":
        merges = results.key_by("key").stateful_map(settle_merges, name=f"{window.name} merges")
        results = merges.flat_map(iter, name=f"{window.name} rows")
    with results.key_by(row_key)._step("window_table", {"name": name, "parallelism": window.parallelism}) as node:
        if accumulation == "discarding":
            raise FlowError("a row holds all of its window's records: remove accumulation='discarding'")
        if keep is None:
            keeps_a_table(node, WindowRows)
        elif isinstance(windowed._assigner, Count | Global):
            raise FlowError("this window has no end in time from which `keep` could count: remove keep")
        else:
            keeps_a_table(node, ExpiringWindowRows, keep_ms=to_ms(keep, "keep"))
            node.uses_watermarks = True
        node.definition = {"expires": keep is not None}
    return Table(results._graph, node, results._timed)
