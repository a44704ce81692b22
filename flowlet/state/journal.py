"""The stored form of a table's entries in memory: what each checkpoint changed, in a few large values."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import Any

from flowlet.core.footprint import extrapolate
from flowlet.store.base import Changes

from . import codec
from .hot import TableKey
from .scope import StateScope
from .sizes import footprints

# What a chunk costs to keep and to load, however small, counted as bytes.
_CHUNK_OVERHEAD = 128
_SAMPLE = 4
_SMALL_BYTES, _USES_OF_A_SAMPLE = 4096, 15
# Objects are larger than their pickle, but a sample that says by more than this was unlucky.
_MOST_EXPANSION = 16


class Journal:
    """A chunk is `(keys, values)`, or `(keys, None)` for deletions. Replayed in order, they give the table.

    Its sizes are those of the objects, and not of their pickles. A hot value has a chunk to itself, and is left
    out of `bytes_per_entry`.
    """

    def __init__(self, scope: StateScope, prefix: bytes, table: TableKey) -> None:
        self._scope = scope
        self._table = table
        self._prefix = prefix + bytes([scope.groups.start])
        self._first = self._next = 0
        self._bytes = self._live_bytes = 0.0
        self._live_entries = 0
        # By how much values were larger than the average of those that they replaced.
        self._grown_bytes = 0.0
        # Its pickled bytes per entry, by how much its objects were larger, and for how many more chunks it may stand.
        self._last_sample = 0.0, 0.0, 0

    @property
    def bytes_per_entry(self) -> float:
        return (self._live_bytes + self._grown_bytes) / self._live_entries if self._live_entries else 0

    @property
    def mostly_outdated(self) -> bool:
        hot_bytes = sum(self._scope.hot.of(self._table).values())
        return self._bytes > 2 * (self._live_bytes + hot_bytes + _CHUNK_OVERHEAD)

    def shrink_to(self, entries: int) -> None:
        """Notes that only so many of its entries are still wanted."""
        share = entries / self._live_entries if self._live_entries else 0
        self._live_bytes, self._grown_bytes = self._live_bytes * share, self._grown_bytes * share
        self._live_entries = entries

    def append(self, changes: Changes, entries: dict[Any, Any], into: dict[Any, Any] | None) -> Iterator[None]:
        """Writes `entries`, and merges them `into` the older ones to see how many they outdate."""
        values, hot = iter(entries.values()), self._scope.hot.of(self._table)

        def write(keys: list[Any]) -> None:
            piece = list(islice(values, len(keys)))
            self._count(self._write(changes, keys, piece), keys, piece, into)

        def write_hot_apart(keys: list[Any]) -> None:
            for _, run in groupby(keys, lambda key: (key,) if key in hot else None):
                write(list(run))

        return self._scope.in_pieces(entries, write_hot_apart if hot else write)

    def append_deletions(self, changes: Changes, deleted: Iterable[Any]) -> Iterator[None]:
        def write(keys: list[Any]) -> None:
            self._bytes += self._write(changes, keys, None) + _CHUNK_OVERHEAD

        return self._scope.in_pieces(deleted, write)

    def replay(
        self, address: bytes | None, size: int, keys: list[Any], values: list[Any] | None, into: dict[Any, Any]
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
        for key in keys:
            into.pop(key, None)
        self._bytes += size + _CHUNK_OVERHEAD
        self.shrink_to(len(into))

    def erase(self, changes: Changes) -> None:
        for number in range(self._first, self._next):
            changes.delete(self._prefix + number.to_bytes(8))
        self._first = self._next
        self._bytes = self._live_bytes = self._grown_bytes = 0.0
        self._live_entries = 0

    def _write(self, changes: Changes, keys: list[Any], values: list[Any] | None) -> int:
        data = codec.encode((keys, values), self._scope.catalog.step, "state")
        changes.put(self._prefix + self._next.to_bytes(8), data)
        self._next += 1
        return len(data)

    def _size_of(self, pickled: int, keys: list[Any], values: list[Any]) -> float:
        """Frequent checkpoints make many small chunks, whose samples would cost more than they do."""
        per_entry, (last_per_entry, expansion, uses) = pickled / len(keys), self._last_sample
        if uses and pickled < _SMALL_BYTES and 0.8 < per_entry / last_per_entry < 1.25:
            self._last_sample = last_per_entry, expansion, uses - 1
            return expansion * pickled
        stride = -(-len(keys) // _SAMPLE)
        sampled = extrapolate(footprints(zip(keys[::stride], values[::stride])), len(keys))
        size = min(max(sampled, pickled), _MOST_EXPANSION * pickled)
        self._last_sample = per_entry, size / pickled, _USES_OF_A_SAMPLE
        return size

    def _count(self, pickled: int, keys: list[Any], values: list[Any], merged: dict[Any, Any] | None) -> None:
        size = self._size_of(pickled, keys, values)
        added = len(keys)
        if merged is not None:
            before = len(merged)
            merged.update(zip(keys, values))
            added = len(merged) - before
        self._bytes += size + _CHUNK_OVERHEAD
        if len(keys) == 1 and keys[0] in self._scope.hot.of(self._table):
            self._scope.hot.resize(self._table, keys[0], size)
        else:
            # For the rewrite, an old value is taken to be as large as the one that replaces it.
            self._grown_bytes += max(0, size / len(keys) - self.bytes_per_entry) * (len(keys) - added)
            self._live_bytes += size * added / len(keys)
        self._live_entries += added
