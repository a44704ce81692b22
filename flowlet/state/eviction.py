"""A transaction between checkpoints, which takes entries from memory to the disk."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from flowlet.store.base import Changes

from .disk import DiskEntries
from .table import StateTable

# LMDB holds each page that a transaction changes on the heap, and every entry may lie on a page of its own.
MOST_ENTRIES = 8192
MOST_BYTES = 8 << 20

Addressed = list[tuple[bytes, Any]]


class Eviction:
    """Moves entries to disk and purges deleted ones, one transaction at a time, while the tables stay in use.

    It must not change what the last checkpoint means. Recovery prefers the journal to the disk, so it writes only
    under keys that the stored journal has too. That is true only while every encoded checkpoint is durable.
    """

    def __init__(self) -> None:
        self.changes = Changes()
        self._when_durable: list[Callable[[], None]] = []

    @property
    def full(self) -> bool:
        return len(self.changes.values) >= MOST_ENTRIES or self.changes.bytes_put >= MOST_BYTES

    def conclude(self) -> Iterator[None]:
        """Lets the tables forget what has been written, and makes room for the next transaction."""
        actions, self._when_durable = self._when_durable, []
        self.changes.reset()
        for action in actions:
            action()
            yield

    def evict(self, table: StateTable) -> Iterator[None]:
        """Moves to disk what is not touched meanwhile."""

        def write(piece: Addressed) -> None:
            changed, saved, hot = table.changed, table.saved, table.hot_keys
            idle = {address: key for address, key in piece if key in saved and key not in changed and key not in hot}
            if idle and table.scan_position is None:
                keys = list(idle.values())
                self.changes.put_all(list(idle), table.disk.encode(zip(keys, map(saved.__getitem__, keys))))
                self._when_durable.append(partial(table.drop_evicted, keys))
                table.expect_on_disk()

        yield from _in_disk_order(table.disk, list(table.saved), write)
        self._when_durable.append(table.after_eviction)

    def purge(self, table: StateTable) -> Iterator[None]:
        """Deletes from the disk what a checkpoint has stored as deleted."""

        def delete(piece: Addressed) -> None:
            tombstones, deleted, saved = table.tombstones, table.deleted, table.saved
            settled = {address: key for address, key in piece if key in tombstones and key not in deleted}
            # A key that has come back hides the disk's entry by itself.
            self.changes.values.update((address, None) for address, key in settled.items() if key not in saved)
            self._when_durable.append(lambda: table.tombstones.difference_update(set(settled.values()) - table.deleted))

        yield from _in_disk_order(table.disk, list(table.tombstones), delete)
        self._when_durable.append(table.after_eviction)


def _in_disk_order(disk: DiskEntries, keys: list[Any], work: Callable[[Addressed], None]) -> Iterator[None]:
    """Hands addresses and keys to `work`, roughly from last to first, so that few transactions copy each page."""
    neighbours: defaultdict[bytes, dict[bytes, Any]] = defaultdict(dict)
    nearby_bytes = disk.nearby_bytes

    def file(piece: list[Any]) -> None:
        for address, key in zip(map(disk.address, piece), piece):
            neighbours[address[:nearby_bytes]][address] = key

    yield from disk.scope.in_pieces(keys, file)
    keys.clear()
    groups = (reversed(neighbours.pop(prefix).items()) for prefix in sorted(neighbours, reverse=True))
    yield from disk.scope.in_pieces(chain.from_iterable(groups), work)
