"""Reduces a run of rows to the few statements that have the same effect."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

from .database import Refusal
from .table import Names, Shape, StoredRow, Table, Values, listed

Statements = dict[Shape, list[Values]]

_SHAPE, _VALUES = itemgetter(0), itemgetter(1)


def statements(rows: list[StoredRow], table: Table, key: Names) -> Iterator[tuple[Shape, list[Values]]]:
    for shape in set(map(_SHAPE, rows)):
        _check(shape, table, key)
    if not key:
        yield from _by_shape(rows).items()
    elif all(table.columns[name].exact for name in key):
        yield from _net_effect(rows, key).items()
    else:  # Keys that differ here may be one key there, such as "A" and "a", so nothing overtakes.
        for _, run in groupby(rows, _SHAPE):
            yield from _net_effect(list(run), key).items()


def _check(shape: Shape, table: Table, key: Names) -> None:
    """The table or the key can have changed since the row was stored."""
    action, names = shape
    for name in names:
        if name not in table.columns or table.columns[name].generated:
            raise Refusal(f"the table no longer takes a value for the column {name!r}")
    if not set(key) <= set(names) or (action == "delete" and names != key):
        raise Refusal(f"it was stored before the sink's key became ({listed(key)})")


def _by_shape(rows: list[StoredRow]) -> Statements:
    grouped: Statements = {}
    for shape, run in groupby(rows, _SHAPE):
        grouped.setdefault(shape, []).extend(map(_VALUES, run))
    return grouped


def _net_effect(rows: list[StoredRow], key: Names) -> Statements:
    """One delete and one write for each key at most. A row that is deleted and written again starts afresh."""
    deleted: dict[object, StoredRow] = {}
    written: dict[object, StoredRow] = {}
    for shape, run in groupby(rows, _SHAPE):
        action, names = shape
        key_of = itemgetter(*map(names.index, key))
        for row in run:
            row_key = key_of(row[1])
            before = written.pop(row_key, None)
            if action == "delete":
                deleted[row_key] = row
            else:
                written[row_key] = row if before is None or before[0] == shape else _merged(before, row)
    return _by_shape([*deleted.values(), *written.values()])


def _merged(earlier: StoredRow, later: StoredRow) -> StoredRow:
    fields = dict(zip(earlier[0][1], earlier[1])) | dict(zip(later[0][1], later[1]))
    return ("write", tuple(fields)), tuple(fields.values())
