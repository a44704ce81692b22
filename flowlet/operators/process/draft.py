"""The private copy that an async call works on. It is made as the call reads, and takes effect all at once."""

from collections.abc import Callable, Iterable
from typing import Any

from flowlet.state.table import ABSENT


class Draft:
    """Stands in for a table. No other call has its keys meanwhile, so what it has not touched stays as it was."""

    def __init__(self, table: Any, copy: Callable[[Any], Any]) -> None:
        self.changed: dict[Any, Any] = {}
        self._deleted: set[Any] = set()
        self._table = table
        self._copy = copy

    def peek(self, key: Any, default: Any = None) -> Any:
        value = self.changed.get(key, ABSENT)
        if value is not ABSENT:
            return value
        return default if key in self._deleted else self._table.peek(key, default)

    def get(self, key: Any, default: Any = None) -> Any:
        value = self.peek(key, ABSENT)
        if value is ABSENT:
            return default
        if key not in self.changed:
            self.changed[key] = self._copy(value)
        return self.changed[key]

    def put(self, key: Any, value: Any) -> None:
        self.changed[key] = value

    def delete(self, key: Any) -> None:
        self.changed.pop(key, None)
        self._deleted.add(key)

    @property
    def on_disk(self) -> bool:
        on_disk: bool = self._table.on_disk
        return on_disk

    def load(self, keys: Iterable[Any]) -> None:
        for key in keys:
            if key not in self._table.changed and key not in self._table.saved:
                self.get(key)

    def commit(self) -> None:
        for key in self._deleted:
            self._table.delete(key)
        for key, value in self.changed.items():
            self._table.put(key, value)

    # What only some kinds of table have

    @property
    def empty(self) -> bool:
        return not self.changed and self._table.empty

    @property
    def next_ms(self) -> int:
        """What the call itself files lies in its future."""
        next_ms: int = self._table.next_ms
        return next_ms

    def all_due_by(self, time: int, limit: int) -> Any:
        return self._table.all_due_by(time, limit)

    @property
    def entries(self) -> dict[Any, Any]:
        return {key: value for key, value in self._table.entries.items() if key not in self._deleted} | self.changed

    def entries_of(self, key: Any) -> dict[Any, Any]:
        stored = self._table.entries_of(key).items()
        kept = {subkey: value for subkey, value in stored if (key, subkey) not in self._deleted}
        return kept | {pair[1]: value for pair, value in self.changed.items()}


class Drafts:
    """All that one call has changed."""

    def __init__(self, open_table: Callable[[str, Any], Any], copy: Callable[[Any], Any]) -> None:
        # A tag, and the rest of `Timers.set`'s arguments, or None to cancel.
        self.timers: list[tuple[Any, tuple[int, bool, int | None] | None]] = []
        self._open_table = open_table
        self._copy = copy
        self._drafts: dict[tuple[str, Any], Draft] = {}

    def table(self, name: str, kind: Any) -> Any:
        if (name, kind) not in self._drafts:
            self._drafts[name, kind] = Draft(self._open_table(name, kind), self._copy)
        return self._drafts[name, kind]

    def set(self, key: Any, tag: Any, at_ms: int, in_event_time: bool, timestamp_ms: int | None) -> None:
        self.timers.append((tag, (at_ms, in_event_time, timestamp_ms)))

    def cancel(self, key: Any, tag: Any) -> None:
        self.timers.append((tag, None))

    def commit_tables(self) -> None:
        for draft in self._drafts.values():
            draft.commit()
