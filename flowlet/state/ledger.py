"""The sizes of one subtask's tables, and which of them are unsaved, at a cost that follows what was touched."""

from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from .hot import TableKey
from .reads import Reading
from .scope import StateScope
from .table import StateTable
from .timers import TimerTable

_KEYS_FROM_EACH_END = 32


class StateSize(NamedTuple):
    """Entries and bytes in memory, whether there are more on disk, and whether any wait for a time."""

    entries: int = 0
    bytes: int = 0
    on_disk: bool = False
    has_timers: bool = False
    # The key and the bytes of each hot value.
    hot: Sequence[tuple[Any, float]] = ()
    reading: Reading = Reading()


class Ledger:
    """A window step has a table for each slice of time. Those are looked at only after `scope.touched` has named them.

    The step's few other tables are watched: they are looked at every time.
    """

    def __init__(self, scope: StateScope, tables: Mapping[TableKey, StateTable]) -> None:
        # The bytes of each table that has any in memory, and their sum, as of the last `measure`.
        self.resident: dict[StateTable, int] = {}
        self.bytes = 0
        # By how much checkpoints have found the estimates too low, in all.
        self.missed_bytes = 0
        # The tables that had tombstones when they were last measured.
        self.deleting: dict[StateTable, None] = {}
        self._scope = scope
        self._tables = tables
        self._watched: dict[StateTable, None] = {}
        self._unsaved: dict[StateTable, None] = {}
        # Of slices only. Entries are for metrics, so they are counted when those ask.
        self._uncounted: set[StateTable] = set()
        self._entries: dict[StateTable, int] = {}
        self._all_entries = 0
        self._on_disk: set[StateTable] = set()

    def watch(self, table: StateTable) -> None:
        self._watched[table] = None

    def remove(self, table: StateTable) -> None:
        self._scope.touched.pop(table.key, None)
        self._unsaved.pop(table, None)
        self.deleting.pop(table, None)
        self._on_disk.discard(table)
        self._uncounted.discard(table)
        self.bytes -= self.resident.pop(table, 0)
        self._all_entries -= self._entries.pop(table, 0)

    def unsaved(self) -> list[StateTable]:
        """All that are dirty, and some that are not."""
        self._measure_touched()
        return [*self._watched, *self._unsaved]

    def note_saved(self, table: StateTable, spilled_bytes: int = 0) -> None:
        expected = self.resident.get(table, 0)
        self._scope.touched.pop(table.key, None)
        self._unsaved.pop(table, None)
        self._measure(table)
        self.missed_bytes += (
            max(0, spilled_bytes - expected) if spilled_bytes else self.resident.get(table, 0) - expected
        )

    def measure(self) -> None:
        self._measure_touched()
        for table in self._watched:
            self._measure(table)

    @property
    def watched(self) -> int:
        return len(self._watched)

    @property
    def scanned_bytes(self) -> int:
        return sum(self.resident.get(self._tables[key], 0) for key in self._scope.scanning)

    def size(self) -> StateSize:
        if not self._tables:
            return StateSize()
        self.measure()
        self._count()
        watched, tables = self._watched, self._tables
        hot = [(key, size) for at, key, size in self._scope.hot if key in tables[at].changed or key in tables[at].saved]
        return StateSize(
            entries=self._all_entries + sum(map(_entries, watched)),
            bytes=self.bytes + round(sum(size for _, size in hot)),
            on_disk=bool(self._on_disk) or any(table.on_disk for table in watched),
            has_timers=any(isinstance(table, TimerTable) and not table.empty for table in watched),
            hot=hot,
            reading=self._scope.reads.lately(),
        )

    def _measure_touched(self) -> None:
        for key in self._scope.touched:
            # An eviction may touch a table that has been dropped meanwhile.
            if (table := self._tables.get(key)) is not None and table not in self._watched:
                self._unsaved[table] = None
                self._measure(table)
        self._scope.touched.clear()

    def _measure(self, table: StateTable) -> None:
        size = round(table.resident_bytes)
        self.bytes += size - self.resident.get(table, 0)
        if size:
            self.resident[table] = size
        else:
            self.resident.pop(table, None)
        if table.tombstones:
            self.deleting[table] = None
        else:
            self.deleting.pop(table, None)
        if table not in self._watched:
            self._uncounted.add(table)

    def _count(self) -> None:
        while self._uncounted:
            entries = _entries(table := self._uncounted.pop())
            self._all_entries += entries - self._entries.get(table, 0)
            self._entries[table] = entries
            (self._on_disk.add if table.on_disk else self._on_disk.discard)(table)


def _entries(table: StateTable) -> int:
    """A key that has changed since the last checkpoint may be among the saved ones too."""
    changed, saved = table.changed, table.saved
    if not changed or not saved:
        return len(changed or saved)
    if len(changed) <= 2 * _KEYS_FROM_EACH_END:
        sample = list(changed)
    else:
        sample = list(chain(islice(changed, _KEYS_FROM_EACH_END), islice(reversed(changed), _KEYS_FROM_EACH_END)))
    new = len(changed) * sum(key not in saved for key in sample) / len(sample)
    return round(max(len(changed), len(saved) + new))
