"""Finds and deletes all that one subtask keeps for a key. Its task is at rest meanwhile, and no checkpoint is cut."""

from collections.abc import Iterator
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.keys import key_group
from flowlet.state.disk import DiskEntries, Page
from flowlet.state.kinds import BroadcastTable
from flowlet.state.table import ABSENT, StateTable
from flowlet.store import addresses

from .base import Operator
from .tables.base import TableOperator
from .tables.window_rows import WindowRows


class Erasure:
    """Entries are found by their tables' keys alone, so a step needs no code of its own for this.

    An operator may go on expecting something to fall due, and finds nothing when that time comes.
    """

    def __init__(self, operator: Operator, key: Any) -> None:
        self.operator = operator
        # By table, the keys of the entries.
        self.found: dict[StateTable, dict[Any, None]] = {}
        self._key = key
        self._scope = operator.context.state.scope

    def find(self) -> Iterator[None]:
        if isinstance(self.operator, WindowRows):
            yield from self._find_rows(self.operator)
        elif key_group(self._key) in self._scope.groups:
            for table in list(self.operator.context.state.tables.values()):
                if not isinstance(table, BroadcastTable):
                    yield from self._find_in(table)

    def delete(self, time: int | None) -> Iterator[None]:
        """`time` is for a table's deletions, if its stream has event time."""
        operator = self.operator

        def delete(keys: list[Any]) -> None:
            if isinstance(operator, TableOperator) and table is operator.entries:
                operator.delete_rows(Batch([None] * len(keys), None if time is None else [time] * len(keys), keys))
            else:
                for key in keys:
                    table.delete(key)

        for table, keys in self.found.items():
            yield from self._scope.in_pieces(keys, delete)
            self._scope.touched[table.key] = None

    def _find_in(self, table: StateTable) -> Iterator[None]:
        """Timers lie in time order, and pairs in memory have no index, so all of those are looked at."""
        key, disk = self._key, table.disk
        if table.layout is DiskEntries:
            self._note(table, [] if table.peek(key, ABSENT) is ABSENT else [key])
            yield
            return
        owner_of, place = disk.owner_of, addresses.group_and_key(key)

        def look_in_memory(keys: list[Any]) -> None:
            self._note(table, [each for each in keys if owner_of(each) == key])

        def look_on_disk(page: Page) -> None:
            own = [entry for entry in page if entry[0].startswith(place, addresses.GROUP_AT)]
            self._note(table, [each for each, _ in table.visible(own)])

        yield from self._scope.in_pieces([*table.saved, *table.changed], look_in_memory)
        if table.on_disk:
            yield from self._scope.in_pieces(self._scope.disk.scan(disk.span_around(key)), look_on_disk)

    def _find_rows(self, operator: WindowRows) -> Iterator[None]:
        """They lie under `(key, start)`, in any key group."""
        key, rows = self._key, operator.entries
        starts = operator.starts_on_disk(key) if rows.on_disk else set()

        def look(piece: list[tuple[Any, int]]) -> None:
            starts.update([start for own, start in piece if own == key])

        yield from self._scope.in_pieces([*rows.saved, *rows.changed], look)
        self._note(rows, [(key, start) for start in sorted(starts) if rows.peek((key, start), ABSENT) is not ABSENT])

    def _note(self, table: StateTable, keys: list[Any]) -> None:
        if keys:
            self.found.setdefault(table, {}).update(dict.fromkeys(keys))
