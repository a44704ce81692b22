"""How much keyed state a subtask has, at a cost that does not grow with it."""

from itertools import chain, islice
from typing import NamedTuple

from .keyed import KeyedState
from .table import StateTable
from .timers import TimerTable

_MOST_TABLES = 32
_KEYS_FROM_EACH_END = 32


class StateSize(NamedTuple):
    """Entries and bytes in memory, whether there are more on disk, and whether any wait for a time."""

    entries: int = 0
    bytes: int = 0
    on_disk: bool = False
    has_timers: bool = False


def state_size(state: KeyedState) -> StateSize:
    # A window step has a table for each slice of time. The largest are measured, and stand for the others.
    tables = sorted(state.tables.values(), key=_entries_at_most, reverse=True)
    measured = tables[:_MOST_TABLES]
    scale = sum(map(_entries_at_most, tables)) / (sum(map(_entries_at_most, measured)) or 1)
    entries, size = sum(map(_entries, measured)), sum(table.resident_bytes for table in measured)
    has_timers = any(isinstance(table, TimerTable) and not table.empty for table in tables)
    return StateSize(round(entries * scale), round(size * scale), any(table.on_disk for table in tables), has_timers)


def _entries_at_most(table: StateTable) -> int:
    return len(table.saved) + len(table.changed)


def _entries(table: StateTable) -> float:
    """A key that has changed since the last checkpoint may be among the saved ones too."""
    changed, saved = table.changed, table.saved
    if not changed or not saved:
        return len(changed or saved)
    if len(changed) <= 2 * _KEYS_FROM_EACH_END:
        sample = list(changed)
    else:
        sample = list(chain(islice(changed, _KEYS_FROM_EACH_END), islice(reversed(changed), _KEYS_FROM_EACH_END)))
    new = len(changed) * sum(key not in saved for key in sample) / len(sample)
    return max(len(changed), len(saved) + new)
