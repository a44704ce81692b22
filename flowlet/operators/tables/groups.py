"""`group_by(fn).aggregate(...)`: one step moves rows between groups, and the next keeps each group's aggregate.

Both remember what they did with each row, so they undo exactly that, whatever the user's functions do later.
"""

from typing import Any

from flowlet.agg.aggregation import Aggregation
from flowlet.agg.reduce import private_copy
from flowlet.core.batch import Batch
from flowlet.core.errors import StepError
from flowlet.core.keys import checked_key
from flowlet.core.results import Row
from flowlet.core.selectors import Selector
from flowlet.state.kinds import PairTable
from flowlet.state.table import ABSENT, StateTable

from ..base import Context
from ..key_by import keys_of
from ..stateless import Selecting
from .base import TableOperator, same, shown_by
from .members import MemberFinder, accumulate

# How many rows a group has, how many it has ever been given, and its accumulator.
Group = tuple[int, int, Any]


class Regroup(Selecting):
    """Emits `(group, key, value)` for a row that is in a group, with None as the value when it leaves."""

    def __init__(self, context: Context, selector: Selector) -> None:
        super().__init__(context, selector)
        self.entries = context.state.table("groups", StateTable)

    def process(self, batch: Batch, port: int) -> None:
        table, keys = self.entries, keys_of(batch)
        table.load(keys)
        moves: list[tuple[Any, Any, Any]] = []
        causes: list[int] = []
        for index, (key, value) in enumerate(zip(keys, batch.values)):
            before, after = table.peek(key, ABSENT), ABSENT if value is None else self._choose(key, value)
            if before != after:
                if before is not ABSENT:
                    moves.append((before, key, None))
                    causes.append(index)
                if after is ABSENT:
                    table.delete(key)
                else:
                    table.put(key, after)
            if after is not ABSENT:
                moves.append((after, key, value))
                causes.append(index)
        self.outputs.emit(batch.pick(causes).with_values(moves))

    def _choose(self, key: Any, value: Any) -> Any:
        try:
            return checked_key(self._selector.get(Row(key, private_copy(value))))
        except Exception as error:
            self.guard.reject(Row(key, private_copy(value)), error)
            return ABSENT


class AggregateGroups(TableOperator):
    """A row's old value leaves and its new one enters as one change, so no reader sees the group without it."""

    def __init__(self, context: Context, aggregator: Aggregation) -> None:
        super().__init__(context)
        self._aggregator = aggregator
        # `{(group, key): (value, its number among those that the group was given)}`
        self._members = context.state.table("members", PairTable)
        self._finder: MemberFinder | None = None

    def value_of(self, entry: Group) -> Any:
        result = self._aggregator.result(entry[2])
        # The built-ins that show rows never change one, and copying a long list for every change is dear.
        return result if self._aggregator.shows_records else private_copy(result)

    def process(self, batch: Batch, port: int) -> None:
        table, followed = self.entries, self._followed
        table.load(keys_of(batch))
        latest: dict[Any, Any] = {}
        olds, news = [], []
        for group, key, value in batch.values:
            entry = table.get(group)
            if followed and group not in latest:
                latest[group] = entry and shown_by(self.value_of, entry)
            if entry is not None and self._aggregator.is_outdated(entry[2]):
                entry = entry[0], entry[1], self._accumulate_anew(group)
            member = self._members.peek((group, key))
            # A fill may repeat a row, which then keeps its place in the order.
            if member is None or not same(member[0], value):
                if member is not None and entry is not None:
                    entry = self._retract(entry, key, member)
                if value is not None and (grown := self._add(entry, group, key, value)) is not None:
                    entry = grown
                elif member is not None:
                    self._members.delete((group, key))
            if entry is None:
                table.delete(group)
            else:
                table.put(group, entry)
            if followed:
                olds.append(latest[group])
                latest[group] = entry and shown_by(self.value_of, entry, self.guard, Row(key, private_copy(value)))
                news.append(latest[group])
        if followed:
            self._publish(batch, olds, news)
        else:
            self._tell_watchers(batch)

    def _accumulate_anew(self, group: Any) -> Any:
        self._finder = self._finder or MemberFinder(self._members)
        return accumulate(self._aggregator, self._finder.take(group), self.context.step)

    def _retract(self, entry: Group, key: Any, member: tuple[Any, int]) -> Group | None:
        size, given, accumulator = entry
        if size == 1:
            return None
        row = Row(key, private_copy(member[0]))
        try:
            return size - 1, given, self._aggregator.retract_at(accumulator, row, member[1])
        except Exception as error:  # Not for `on_error`: the group would stay wrong.
            raise StepError(self.context.step, error, row) from error

    def _add(self, entry: Group | None, group: Any, key: Any, value: Any) -> Group | None:
        """None if the row is given up."""
        row = Row(key, private_copy(value))
        try:
            size, given, accumulator = entry or (0, 0, self._aggregator.create())
            accumulator = self._aggregator.add_at(accumulator, row, given)
        except Exception as error:
            self.guard.reject(row, error)
            return None
        self._members.put((group, key), (value, given))
        return size + 1, given + 1, accumulator
