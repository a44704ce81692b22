"""What every table's operator does: it keeps its rows, and says how they change.

On the main port a table sends each key's new value, or None, to the steps that are built on it. These share the
objects with its state, so they never change one, and give user code a copy.
"""

from collections.abc import Callable
from typing import Any, Protocol

from flowlet.agg.nan import is_nan
from flowlet.agg.reduce import private_copy
from flowlet.core.batch import Batch
from flowlet.core.results import Change
from flowlet.state.kinds import ValueTable
from flowlet.state.table import ABSENT, StateTable

from ..base import Context, Operator
from ..guard import Guard
from ..key_by import keys_of
from ..outputs import MAIN
from .watchers import Watchers

CHANGES = "changes"

_NEVER_NAN = frozenset({int, str, dict, list, tuple})


def same(old: Any, new: Any) -> bool:
    try:
        return type(old) is type(new) and bool(
            old == new or (type(old) not in _NEVER_NAN and is_nan(new) and is_nan(old))
        )
    except Exception:  # Such as arrays, whose comparison is neither true nor false.
        return False


class KeepsRows(Protocol):
    """A table, or a step that follows one: it has an entry under the key of each row."""

    context: Context
    entries: StateTable


class TableOperator(Operator):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.entries = context.state.table("rows", ValueTable)
        self._watchers = Watchers()

    def report_to(self, watchers: Watchers) -> None:
        self._watchers = watchers

    def value_of(self, entry: Any) -> Any:
        """The value that a state entry stands for, or None if it makes no row."""
        return entry

    def delete_rows(self, rows: Batch) -> None:
        """`rows` has None for each key, and all of them have an entry."""
        olds = [shown_by(self.value_of, entry) for _, entry in self.entries.take_out(keys_of(rows))]
        self._publish(rows, olds, rows.values)

    def values_of(self, keys: list[Any]) -> list[Any]:
        """As they are sent to the steps that follow it. It changes nothing, and brings no entry into memory."""
        entries = [self.entries.peek(key, ABSENT) for key in keys]
        return [None if entry is ABSENT else shown_by(self.value_of, entry) for entry in entries]

    @property
    def _followed(self) -> bool:
        return self.outputs.consumed(MAIN) or self.outputs.consumed(CHANGES)

    def _publish(self, batch: Batch, olds: list[Any], news: list[Any]) -> None:
        """`olds` and `news` are the values of each record's key before it and after it."""
        if not (self._followed or self._watchers):
            return
        changed = [not same(old, new) for old, new in zip(olds, news)]
        rows = batch.with_values(news).select(changed)
        self._tell_watchers(rows)
        if self.outputs.consumed(CHANGES):
            changes = [
                Change(key, private_copy(old), private_copy(new))
                for key, old, new, differs in zip(keys_of(batch), olds, news, changed)
                if differs
            ]
            self.outputs.emit(rows.with_values(changes), CHANGES)
        if self.outputs.consumed(MAIN):
            self.outputs.emit(rows)

    def _tell_watchers(self, batch: Batch) -> None:
        if self._watchers:
            self._watchers.note(self.entries, keys_of(batch))


def store_rows(table: ValueTable, keys: list[Any], values: list[Any]) -> list[Any]:
    """Puts each value, or deletes its key for None. Returns the values that they replace."""
    table.load(keys)
    changed, recent, older = table.changed, table.changed.get, table.saved.get
    olds = []
    for key, value in zip(keys, values):
        old = recent(key)
        olds.append(older(key) if old is None else old)
        if value is not None:
            changed[key] = value
        elif olds[-1] is not None:
            table.delete(key)
    return olds


def shown_by(value_of: Callable[[Any], Any], entry: Any, guard: Guard | None = None, record: Any = None) -> Any:
    """No row, if an aggregator's `result` fails. Without a guard the failure is one that has been reported."""
    try:
        return value_of(entry)
    except Exception as error:
        if guard is not None:
            guard.reject(record, error)
        return None
