"""The part of a table that has left memory, and where each kind of table files it."""

from collections.abc import Iterable
from time import perf_counter
from typing import Any

from flowlet.core.keys import encode_key, key_group
from flowlet.store import addresses
from flowlet.store.addresses import Span
from flowlet.store.base import Changes

from . import codec
from .hot import LARGE_BYTES
from .scope import StateScope
from .sizes import footprints

Page = list[tuple[bytes, bytes]]

_PAGE_BYTES = 4 << 20
# The size of entries is known only once they have been read.
_FIRST_ENTRIES, _MOST_ENTRIES_AT_ONCE = 2, 64


class DiskEntries:
    """One entry of the store for each key. It may be outdated: the table's memory has the last word."""

    # Addresses that share this many bytes lie near each other.
    nearby_bytes = addresses.GROUP_AT + 1

    def __init__(self, scope: StateScope, table_id: int, time: int) -> None:
        self.scope = scope
        self.table_key = table_id, time
        self.table_prefix = addresses.table(scope.catalog.step_id, addresses.COLD, table_id)
        self.prefix = self.table_prefix + addresses.time(time)
        # Where a spill lies until it is durable. A user's coroutine reads meanwhile, although its task waits.
        self.unwritten = Changes()

    @staticmethod
    def owner_of(key: Any) -> Any:
        """The key of the records that an entry belongs to."""
        return key

    @classmethod
    def group_of(cls, key: Any) -> int:
        return key_group(cls.owner_of(key))

    def address(self, key: Any) -> bytes:
        return self.prefix + addresses.group_and_key(key)

    def span(self) -> Span:
        groups = self.scope.groups
        return Span(self.prefix + bytes([groups.start]), self.prefix + bytes([groups.stop]))

    def span_around(self, owner: Any) -> Span:
        """It has all of this owner's entries."""
        return addresses.span_of(self.prefix + addresses.group_and_key(owner))

    def read(self, keys: Iterable[Any]) -> dict[Any, Any]:
        started, wanted = perf_counter(), list(map(self.address, keys))
        found = self.scope.disk.get_many(wanted)
        if self.unwritten.values:
            found = list(map(self.unwritten.values.get, wanted, found))
        return dict(self._decode([data for data in found if data is not None], started))

    def page(self, span: Span, limit: int) -> Page:
        """The first entries of a span: at most `limit`, and fewer if they are large. Only an empty page is its end."""
        page: Page = []
        wanted, size = _FIRST_ENTRIES, 0
        while len(page) < limit and size < _PAGE_BYTES:
            some = self.scope.disk.page(span, min(wanted, limit - len(page)))
            page += some
            if len(some) < wanted:
                break
            size += sum([len(data) for _, data in some])
            wanted = min(8 * wanted, _MOST_ENTRIES_AT_ONCE, _PAGE_BYTES * len(page) // size or 1)
            span = Span(addresses.after(page[-1][0]), span.stop)
        return page

    def page_after(self, place: bytes, limit: int) -> tuple[bytes, Page]:
        """Also gives the place of the last entry. A place is an address without the prefix, which migrations change."""
        prefix, span = self.prefix, self.span()
        page = self.page(Span(max(span.start, addresses.after(prefix + place)), span.stop), limit)
        return page[-1][0].removeprefix(prefix) if page else place, page

    def encode(self, entries: Iterable[tuple[Any, Any]]) -> list[bytes]:
        step = self.scope.catalog.step
        return [codec.encode(entry, step, "state") for entry in entries]

    def decode(self, page: Page) -> list[tuple[Any, Any]]:
        return self._decode([data for _, data in page], perf_counter())

    def _decode(self, stored: list[bytes], started: float) -> list[tuple[Any, Any]]:
        if not stored:
            return []
        scope, step = self.scope, self.scope.catalog.step
        entries = [codec.decode(data, step) for data in stored]
        sizes = list(map(len, stored))
        if max(sizes) >= LARGE_BYTES and self.table_key not in scope.scanning:
            for entry, size in zip(entries, sizes):
                if size >= LARGE_BYTES:
                    scope.hot.note_read(self.table_key, entry[0], max(size, *footprints([entry])))
        scope.reads.note(started, len(sizes), sum(sizes))
        return entries


class PairsOnDisk(DiskEntries):
    """For `(key, subkey)`, in the key's group."""

    @staticmethod
    def owner_of(key: Any) -> Any:
        return key[0]

    def address(self, key: Any) -> bytes:
        return self.prefix + addresses.group_and_key(key[0]) + addresses.fit(encode_key(key[1]))


class TimersOnDisk(DiskEntries):
    """For `(time, key)`, in time order."""

    nearby_bytes = addresses.GROUP_AT - 2  # About a minute.

    @staticmethod
    def owner_of(key: Any) -> Any:
        return key[1]

    def address(self, key: Any) -> bytes:
        return self.table_prefix + addresses.time(key[0]) + addresses.group_and_key(key[1])

    def span(self) -> Span:
        return addresses.span_of(self.table_prefix)

    def span_around(self, owner: Any) -> Span:
        return self.span()


class PairTimersOnDisk(TimersOnDisk):
    """For `(time, (key, subkey))`, in time order and in the key's group."""

    @staticmethod
    def owner_of(key: Any) -> Any:
        return key[1][0]

    def address(self, key: Any) -> bytes:
        return super().address((key[0], key[1][0])) + addresses.fit(encode_key(key[1][1]))
