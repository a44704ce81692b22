"""A transaction between checkpoints, which takes entries from memory to the disk."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from flowlet.store.changes import Changes

from .scope import StateScope

# LMDB holds each page that a transaction changes on the heap, and every entry may lie on a page of its own.
MOST_ENTRIES = 8192
MOST_BYTES = 8 << 20


class Eviction:
    """It writes only under keys that the stored journals override, so the checkpoint is the same with or without it.

    That is true only while every encoded checkpoint is durable.
    """

    def __init__(self) -> None:
        self.changes = Changes()
        self.when_durable: list[Callable[[], None]] = []

    @property
    def full(self) -> bool:
        return len(self.changes.values) >= MOST_ENTRIES or self.changes.bytes_put >= MOST_BYTES

    def conclude(self) -> Iterator[None]:
        """Lets the tables forget what has been written, and makes room for the next transaction."""
        actions, self.when_durable = self.when_durable, []
        self.changes.reset()
        for action in actions:
            action()
            yield


def in_disk_order(
    scope: StateScope,
    keys: list[Any],
    address_of: Callable[[Any], bytes],
    nearby_bytes: int,
    work: Callable[[list[tuple[bytes, Any]]], None],
) -> Iterator[None]:
    """Hands addresses and keys to `work`, roughly from last to first, so that few transactions copy each page."""
    neighbours: defaultdict[bytes, dict[bytes, Any]] = defaultdict(dict)

    def file(piece: list[Any]) -> None:
        for address, key in zip(map(address_of, piece), piece):
            neighbours[address[:nearby_bytes]][address] = key

    yield from scope.in_pieces(keys, file)
    keys.clear()
    groups = (reversed(neighbours.pop(prefix).items()) for prefix in sorted(neighbours, reverse=True))
    yield from scope.in_pieces(chain.from_iterable(groups), work)
