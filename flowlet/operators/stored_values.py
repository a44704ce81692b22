"""Where a user's own values lie within the entries that each kind of step stores, so that `migrate` can reach them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from flowlet.agg.aggregation import Aggregation

from .windows.queues import GONE, Queues, queues_for

Convert = Callable[[Any], Any]
# Rebuilds one stored entry around its converted values.
Shape = Callable[[Any, Convert], Any]


def _whole(entry: Any, convert: Convert) -> Any:
    return convert(entry)


def _second(entry: tuple[Any, ...], convert: Convert) -> tuple[Any, ...]:
    return (entry[0], convert(entry[1]), *entry[2:])


def _third(entry: tuple[Any, ...], convert: Convert) -> tuple[Any, ...]:
    return (*entry[:2], convert(entry[2]))


def _chunk(items: list[Any], convert: Convert) -> list[Any]:
    """None also stands for an item that has been popped."""
    return [None if item is None else convert(item) for item in items]


def _parts(parts: dict[int, Any], convert: Convert) -> dict[int, Any]:
    return {end: convert(part) for end, part in parts.items()}


def _queue(queue: tuple[Any, ...], convert: Convert, into: Queues | None = None) -> Any:
    """Another aggregator may have another kind of queue, and its total must be exactly that of the new slices."""
    ends, parts, total, front = queue
    gone = ends.count(GONE)
    parts = list(map(convert, parts[gone:]))
    if into is None:
        return ends, [None] * gone + parts, convert(total), front
    return into.adopt(ends[gone:], parts, max(0, front - gone))


def _counted(entry: tuple[Any, ...], convert: Convert, into: Queues | None = None) -> tuple[Any, ...]:
    queue, filling = entry
    return _queue(queue, convert, into), tuple(map(convert, filling))


def _sessions(entry: tuple[Any, ...], convert: Convert) -> tuple[Any, ...]:
    start, end, accumulator, earlier = entry
    if isinstance(earlier, list):
        earlier = list(_page_of_sessions(tuple(earlier), convert))
    return start, end, convert(accumulator), earlier


def _page_of_sessions(page: Any, convert: Convert) -> Any:
    """A timeline's root may be a directory instead, which is a list."""
    return page if isinstance(page, list) else tuple(_third(each, convert) for each in page)


def _each(records: tuple[Any, ...], convert: Convert) -> tuple[Any, ...]:
    return tuple(map(convert, records))


def _page_of_records(page: Any, convert: Convert) -> Any:
    return page if isinstance(page, list) else tuple(_second(each, convert) for each in page)


# By the step's kind, and then by the first word of the table's name and the table's kind.
_SHAPES: dict[str, dict[tuple[str, str], Shape]] = {
    "stateful_map": {("state", "values"): _whole},
    "stateful_flat_map": {("state", "values"): _whole},
    "in_time_order": {
        ("agenda", "agenda"): _each,
        ("waiting", "values"): _page_of_records,
        ("waiting", "pairs"): _page_of_records,
    },
    "process": {
        ("value", "steady"): _whole,
        ("list", "pairs"): _chunk,
        ("map", "nested"): _second,
        ("broadcast", "broadcast"): _whole,
    },
    "window": {
        ("windows", "slices"): _whole,
        ("windows", "agenda"): _whole,
        ("stragglers", "slices"): _parts,
        ("queues", "slices"): _queue,
        ("count", "values"): _counted,
        ("sessions", "values"): _sessions,
        ("earlier", "values"): _page_of_sessions,
        ("earlier", "pairs"): _page_of_sessions,
        ("panes", "timers"): _second,
    },
    "aggregate": {("rows", "steady"): _whole},
    "reduce": {("rows", "steady"): _whole},
    "group_aggregate": {("rows", "steady"): _third},
}

MIGRATING_KINDS = tuple(_SHAPES)


def shape_of(step_kind: str, table: str, table_kind: str, new_aggregator: Aggregation | None) -> Shape | None:
    """None for a table that holds only the engine's own figures."""
    shape = _SHAPES[step_kind].get((table.split(" ")[0], table_kind))
    if new_aggregator is not None and (shape is _queue or shape is _counted):
        return partial(shape, into=queues_for(new_aggregator)(new_aggregator))
    return shape
