"""All the keyed state of one subtask."""

from collections.abc import Callable, Collection, Iterator, Sequence
from heapq import heapify, heappop, heappush
from typing import Any, TypeVar

from flowlet.core.keys import subtask_of_group
from flowlet.store import addresses
from flowlet.store.addresses import Span
from flowlet.store.base import Changes

from . import codec
from .hot import TableKey
from .kinds import BroadcastTable, NestedTable, PairTable, ValueTable
from .ledger import Ledger
from .scope import StateScope
from .sizes import Growth
from .table import ScanPosition, StateTable
from .timers import PairTimerQueue, TimerQueue, TimerTable

TableT = TypeVar("TableT", bound=StateTable)

_TABLE_KINDS: dict[str, type[StateTable]] = {
    kind.kind: kind
    for kind in (StateTable, TimerTable, TimerQueue, PairTimerQueue, ValueTable, PairTable, NestedTable, BroadcastTable)
}


class _SliceTables(dict[int, StateTable]):
    """Whoever looks a table up may change it."""

    def __init__(self, touched: dict[TableKey, None]) -> None:
        self._touched = touched

    def __getitem__(self, time: int) -> StateTable:
        table = super().__getitem__(time)
        self._touched[table.key] = None
        return table


class Slices:
    """`{time: {key: value}}`, in time order on disk.

    There may be very many, so checkpoints and the budget visit only those that have been looked up since their last
    visit, by `at(time)` or `tables[time]`. Keep none from one turn to the next.
    """

    kind = "slices"

    def __init__(self, scope: StateScope, create: Callable[[int], StateTable], discard: Callable[[int], None]) -> None:
        # A heap: the first is the earliest.
        self.times: list[int] = []
        self.tables = _SliceTables(scope.touched)
        self._create = create
        self._discard = discard

    def at(self, time: int) -> StateTable:
        if time not in self.tables:
            self.tables[time] = self._create(time)
            heappush(self.times, time)
        return self.tables[time]

    def drop(self, time: int) -> None:
        del self.tables[time]
        if time == self.times[0]:
            heappop(self.times)
        else:
            self.times.remove(time)
            heapify(self.times)
        self._discard(time)


class KeyedState:
    """Owns one subtask's tables, and hands them out: the same one for the same name and kind.

    Only its task changes them. A table that was dropped is remembered until a checkpoint has erased it.
    """

    def __init__(self, scope: StateScope) -> None:
        self.scope = scope
        self.tables: dict[TableKey, StateTable] = {}
        # True from a spill until it is durable. The subtask does not run meanwhile.
        self.unreadable = False
        self.ledger = Ledger(scope, self.tables)
        self._slices: dict[int, Slices] = {}
        self._dropped: list[StateTable] = []
        self._spilled: list[StateTable] = []

    def table(self, name: str, kind: type[TableT]) -> TableT:
        table = self.table_at(self.scope.catalog.table_id(name, kind.kind), 0)
        assert isinstance(table, kind)
        return table

    def slices(self, name: str) -> Slices:
        return self._slices_of(self.scope.catalog.table_id(name, Slices.kind))

    @property
    def dirty(self) -> bool:
        return bool(self._dropped) or any(table.dirty for table in self.ledger.unsaved())

    @property
    def empty(self) -> bool:
        return all(table.empty for table in self.tables.values())

    def scan_positions(self) -> dict[TableKey, ScanPosition]:
        return {key: position for key in self.scope.scanning if (position := self.tables[key].scan_position)}

    def resume_scans(self, positions: dict[TableKey, ScanPosition]) -> None:
        for key, position in positions.items():
            self.table_at(*key).resume_scan(position)

    def save(self, changes: Changes, spill: Collection[StateTable] = ()) -> Iterator[None]:
        for table in self._dropped:
            table.erase(changes)
            yield
        self._dropped = []
        if self.scope.hot and any(table.changed for table in self.ledger.unsaved()):
            for key in self.scope.hot.cool(lambda table, key: key in self.tables[table].changed):
                self.tables[key].recount()
        self.ledger.measure()
        spilling = [table for table in spill if self.tables.get(table.key) is table]
        for table in dict.fromkeys([*self.ledger.unsaved(), *spilling]):
            put = changes.bytes_put
            if table in spill and not table.hot_keys:
                self.unreadable = True
                self._spilled.append(table)
                yield from table.spill(changes)
                self.ledger.note_saved(table, spilled_bytes=changes.bytes_put - put)
            else:
                if table.dirty:
                    yield from table.save(changes)
                self.ledger.note_saved(table)
            yield

    def on_durable(self) -> None:
        """All that `save` has encoded is in the store."""
        for table in self._spilled:
            table.find_on_disk()
        self.unreadable, self._spilled = False, []

    def table_at(self, table_id: int, time: int) -> StateTable:
        table = self.tables.get((table_id, time))
        if table is not None:
            return table
        _, kind = self.scope.catalog.tables[table_id]
        if kind == Slices.kind:
            return self._slices_of(table_id).at(time)
        if (table_id, 0) not in self.tables:
            table = self.tables[table_id, 0] = _TABLE_KINDS[kind](self.scope, table_id)
            self.ledger.watch(table)
        return self.tables[table_id, 0]

    def _slices_of(self, table_id: int) -> Slices:
        growth = Growth()

        def create(time: int) -> StateTable:
            table = self.tables[table_id, time] = StateTable(self.scope, table_id, time, growth)
            return table

        def discard(time: int) -> None:
            table = self.tables.pop((table_id, time))
            table.end_scan()
            table.forget()
            self.ledger.remove(table)
            if self.scope.store is not None:
                self._dropped.append(table)

        if table_id not in self._slices:
            self._slices[table_id] = Slices(self.scope, create, discard)
        return self._slices[table_id]


def group_finder(kind: str) -> Callable[[Any], int]:
    """Gives the key group of an entry's key, for this kind of table."""
    return _TABLE_KINDS.get(kind, StateTable).layout.group_of


def recover_step(subtasks: Sequence[KeyedState], rescaled: bool, changes: Changes) -> Iterator[None]:
    """Loads a step's journals into its subtasks. What has been spilled stays on disk until it is needed."""
    catalog, store = subtasks[0].scope.catalog, subtasks[0].scope.disk
    yield from _find_spilled(subtasks)
    journals = addresses.span_of(addresses.step(catalog.step_id, addresses.JOURNAL))
    for address, data in store.scan(journals, page_size=4):
        table_key = addresses.table_and_time(address)
        keys, values = codec.decode(data, catalog.step)
        if rescaled and catalog.tables[table_key[0]][1] == BroadcastTable.kind:
            for state in subtasks if address[addresses.GROUP_AT] == 0 else ():
                state.table_at(*table_key).replay(None, len(data), *codec.decode(data, catalog.step))
                yield
        elif rescaled:
            group_of = group_finder(catalog.tables[table_key[0]][1])
            shares: dict[int, list[int]] = {}
            for index, key in enumerate(keys):
                shares.setdefault(subtask_of_group(group_of(key), len(subtasks)), []).append(index)
            for subtask, share in shares.items():
                own_values = None if values is None else [values[index] for index in share]
                table = subtasks[subtask].table_at(*table_key)
                table.replay(None, len(data) * len(share) // len(keys), [keys[i] for i in share], own_values)
        else:
            owner = subtasks[subtask_of_group(address[addresses.GROUP_AT], len(subtasks))]
            owner.table_at(*table_key).replay(address, len(data), keys, values)
        yield
    if rescaled:
        # The next checkpoint writes them anew, for the new subtasks.
        changes.clear(journals)
    for state in subtasks:
        for table in state.tables.values():
            yield from table.recovered()


def _find_spilled(subtasks: Sequence[KeyedState]) -> Iterator[None]:
    """One seek for each spilled table, however many entries it has."""
    catalog, store = subtasks[0].scope.catalog, subtasks[0].scope.disk
    span = addresses.span_of(addresses.step(catalog.step_id, addresses.COLD))
    while page := store.page(span, 1):
        address = page[0][0]
        table_id, time = addresses.table_and_time(address)
        for state in subtasks:
            state.table_at(table_id, time).find_on_disk()
        sliced = catalog.tables[table_id][1] == Slices.kind
        span = Span(addresses.span_of(address[: addresses.GROUP_AT if sliced else addresses.TIME_AT]).stop, span.stop)
        yield
