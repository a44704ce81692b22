"""The stored form of a table's entries in memory: what each checkpoint changed, in a few large values."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from . import codec
from .changes import Changes
from .home import Home

# What a chunk costs to keep and to load, however small, counted as bytes.
_CHUNK_OVERHEAD = 128


class Journal:
    """A chunk is `(keys, values)`, or `(keys, None)` for deletions. Replayed in order, they give the table."""

    def __init__(self, home: Home, prefix: bytes) -> None:
        self._home = home
        self._prefix = prefix + bytes([home.groups.start])
        self._first = self._next = 0
        self._bytes = 0
        self._outdated_bytes = 0.0

    @property
    def live_bytes(self) -> float:
        return self._bytes - self._outdated_bytes

    @property
    def mostly_outdated(self) -> bool:
        return self._outdated_bytes > self.live_bytes

    def note_deletions(self, deleted: int, left: int) -> None:
        if deleted:
            self._outdated_bytes += self.live_bytes * deleted / (deleted + left)

    def append(self, changes: Changes, entries: dict[Any, Any], into: dict[Any, Any] | None) -> Iterator[None]:
        """Writes `entries`, and merges them `into` the older ones to see how many they outdate."""
        values = iter(entries.values())

        def write(keys: list[Any]) -> None:
            piece = list(islice(values, len(keys)))
            self._count(self._write(changes, keys, piece), keys, piece, into)

        return self._home.in_pieces(entries, write)

    def append_deletions(self, changes: Changes, deleted: Iterable[Any]) -> Iterator[None]:
        def write(keys: list[Any]) -> None:
            self._bytes += self._write(changes, keys, None) + _CHUNK_OVERHEAD

        return self._home.in_pieces(deleted, write)

    def replay(
        self,
        address: bytes | None,
        size: int,
        keys: list[Any],
        values: list[Any] | None,
        into: dict[Any, Any],
    ) -> None:
        """Applies a stored chunk. Without an address it was another subtask's, and is not ours to extend."""
        if address is not None:
            number = int.from_bytes(address[-8:])
            if self._first == self._next:
                self._first = number
            self._next = number + 1
        if values is not None:
            self._count(size, keys, values, into)
            return
        before = len(into)
        for key in keys:
            into.pop(key, None)
        self.note_deletions(before - len(into), len(into))

    def erase(self, changes: Changes) -> None:
        for number in range(self._first, self._next):
            changes.delete(self._prefix + number.to_bytes(8))
        self._first = self._next
        self._bytes = 0
        self._outdated_bytes = 0.0

    def _write(self, changes: Changes, keys: list[Any], values: list[Any] | None) -> int:
        data = codec.encode((keys, values), self._home.catalog.step, "state")
        changes.put(self._prefix + self._next.to_bytes(8), data)
        self._next += 1
        return len(data)

    def _count(self, size: int, keys: list[Any], values: list[Any], merged: dict[Any, Any] | None) -> None:
        self._bytes += size + _CHUNK_OVERHEAD
        if merged is not None:
            before = len(merged)
            merged.update(zip(keys, values))
            replaced = len(keys) - (len(merged) - before)
            # An old value is taken to be as large as the one that replaces it.
            self._outdated_bytes += (size + _CHUNK_OVERHEAD) * replaced / len(keys)
