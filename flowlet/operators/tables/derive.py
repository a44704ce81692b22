"""Steps that read a table key by key: tables whose rows follow from it, and lookups."""

from collections.abc import Callable
from typing import Any

from flowlet.agg.reduce import private_copy
from flowlet.core.batch import Batch
from flowlet.core.results import Row
from flowlet.core.selectors import Selector
from flowlet.state.kinds import ValueTable

from ..base import Context, Operator
from ..key_by import keys_of
from .base import TableOperator, store_rows


def kept_by(selector: Selector) -> Callable[[Any, Any], Any]:
    return lambda key, value: value if selector.get(Row(key, private_copy(value))) else None


def mapped_by(selector: Selector) -> Callable[[Any, Any], Any]:
    return lambda key, value: private_copy(selector.get(private_copy(value)))


class Derive(TableOperator):
    """It stores its rows, so what a change calls old is what was shown, even if the function is not the same."""

    def __init__(self, context: Context, derive: Callable[[Any, Any], Any]) -> None:
        super().__init__(context)
        self._derive = derive

    def process(self, batch: Batch, port: int) -> None:
        keys, derive = keys_of(batch), self._derive
        news = []
        for key, value in zip(keys, batch.values):
            try:
                news.append(None if value is None else derive(key, value))
            except Exception as error:
                self.guard.reject(Row(key, private_copy(value)), error)
                news.append(None)
        self._publish(batch, store_rows(self.entries, keys, news), news)


class JoinTables(TableOperator):
    """An entry is `(left, right)`, also while a side that the join needs is None."""

    def __init__(self, context: Context, outer: tuple[bool, bool]) -> None:
        super().__init__(context)
        self._keeps_left, self._keeps_right = outer

    def value_of(self, entry: tuple[Any, Any]) -> tuple[Any, Any] | None:
        left, right = entry
        if left is None:
            return entry if right is not None and self._keeps_right else None
        return entry if right is not None or self._keeps_left else None

    def process(self, batch: Batch, port: int) -> None:
        table, keys = self.entries, keys_of(batch)
        table.load(keys)
        olds, news = [], []
        for key, value in zip(keys, batch.values):
            before = table.peek(key, (None, None))
            after = (before[0], value) if port else (value, before[1])
            if after[0] is None and after[1] is None:
                table.delete(key)
            else:
                table.put(key, after)
            olds.append(self.value_of(before))
            news.append(self.value_of(after))
        self._publish(batch, olds, news)


class Lookup(Operator):
    """Gives each record of a stream the value that a table has for its key.

    It keeps the rows itself, so that a checkpoint cuts the table and the stream at the same place.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.entries = context.state.table("rows", ValueTable)

    def process(self, batch: Batch, port: int) -> None:
        keys = keys_of(batch)
        if port:
            store_rows(self.entries, keys, batch.values)
            return
        values = {key: self.entries.peek(key) for key in set(keys)}
        values[None] = None
        pairs = [(record, private_copy(values[key])) for record, key in zip(batch.values, keys)]
        self.outputs.emit(batch.with_values(pairs))
