"""Tells the readers of a table which of its rows have changed."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flowlet.state.table import ABSENT, StateTable


class Watcher:
    def __init__(self, of_all: bool) -> None:
        self.of_all = of_all
        # The newest state entry of each key that the reader has yet to see, or ABSENT.
        self.unread: OrderedDict[Any, Any] = OrderedDict()
        # The keys that the reader takes to have a row.
        self.shown: set[Any] = set()
        self.woken = asyncio.Event()

    def note(self, key: Any, entry: Any) -> None:
        if entry is ABSENT and self.of_all and key not in self.shown:
            self.unread.pop(key, None)  # Or keys that come and go would pile up for a reader that is stuck.
        else:
            self.unread[key] = entry
            self.woken.set()

    def show(self, key: Any, has_row: bool) -> bool:
        """Whether this is news to the reader, as it is not when a row is gone that the reader never saw."""
        if has_row:
            self.shown.add(key)
            return True
        was_shown = key in self.shown
        self.shown.discard(key)
        return was_shown


class Watchers(dict[Any, set[Watcher]]):
    """By the key that they watch. Those under None watch every key."""

    @contextmanager
    def watching(self, key: Any) -> Iterator[Watcher]:
        watcher = Watcher(key is None)
        self.setdefault(key, set()).add(watcher)
        try:
            yield watcher
        finally:
            self[key].remove(watcher)
            if not self[key]:
                del self[key]

    def note(self, table: StateTable, keys: list[Any]) -> None:
        of_all = self.get(None, ())
        for key in dict.fromkeys(keys) if of_all else self.keys() & keys:
            entry = table.peek(key, ABSENT)
            for watcher in (*of_all, *self.get(key, ())):
                watcher.note(key, entry)

    def wake(self) -> None:
        for watchers in self.values():
            for watcher in watchers:
                watcher.woken.set()
