"""A dict of keyed state that knows what changed, and can outgrow memory."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, compress, islice
from operator import not_
from typing import Any, ClassVar

from flowlet.core.keys import key_group
from flowlet.store import addresses
from flowlet.store.addresses import Span
from flowlet.store.changes import Changes

from . import codec
from .eviction import Eviction, in_disk_order
from .journal import Journal
from .scope import StateScope
from .sizes import Growth

ABSENT: Any = object()

# An entry's share of a dict, and a small key with its share of a set.
_SLOT_BYTES = 56
_DELETION_BYTES = 130

# The last place on disk that a scan has passed, and how many entries in memory.
ScanPosition = tuple[bytes, int]


class StateTable:
    """An entry is in the first of three places that has its key.

    - `changed`: touched since the last checkpoint. Putting an entry here is all the change tracking there is.
    - `saved`: in memory, and in the journal.
    - On disk, one LMDB entry for each key, once it has been spilled or evicted.

    A hot loop calls `load(keys)`, then reads `changed` and `saved` and writes `changed` directly. Both are
    replaced by a checkpoint, so it looks them up anew for every batch.
    """

    kind: ClassVar[str] = "values"
    # What an entry in memory costs in the index of a table that has one.
    _index_bytes: ClassVar[int] = 0
    # Addresses that share this many bytes lie near each other on disk.
    _nearby_bytes: ClassVar[int] = addresses.GROUP_AT + 1

    def __init__(self, scope: StateScope, table_id: int, time: int = 0) -> None:
        self.changed: dict[Any, Any] = {}
        self.saved: dict[Any, Any] = {}
        self.on_disk = False
        self.scan_position: ScanPosition | None = None
        self._scope = scope
        self._cold = addresses.table(scope.catalog.step_id, addresses.COLD, table_id)
        self._cold_at_time = self._cold + addresses.time(time)
        journal = addresses.table(scope.catalog.step_id, addresses.JOURNAL, table_id) + addresses.time(time)
        self._journal = Journal(scope, journal)
        self._needs_rewrite = False
        # Whether the journal still has entries that were evicted.
        self._journal_has_evicted = False
        # Deleted since the last checkpoint; and deleted, though the disk may still hold them.
        self._deleted: set[Any] = set()
        self._tombstones: set[Any] = set()
        # Keys that the last `load` did not find on disk.
        self._missing: set[Any] = set()
        self._growth = Growth()
        self._scanning: Iterator[tuple[Any, Any]] | None = None

    # Entries

    def peek(self, key: Any, default: Any = None) -> Any:
        """The value, for a caller that will not change it in place."""
        value = self.changed.get(key, ABSENT)
        if value is ABSENT:
            value = self.saved.get(key, ABSENT)
        if value is ABSENT and self.on_disk and key not in self._missing:
            value = self._read([key]).get(key, ABSENT)
        return default if value is ABSENT else value

    def get(self, key: Any, default: Any = None) -> Any:
        """The value, marked as changed because the caller may change it in place."""
        value = self.peek(key, ABSENT)
        if value is ABSENT:
            return default
        self.changed[key] = value
        return value

    def put(self, key: Any, value: Any) -> None:
        self.changed[key] = value

    def delete(self, key: Any) -> None:
        self.changed.pop(key, None)
        if self.saved.pop(key, ABSENT) is not ABSENT:
            self._deleted.add(key)
            if not self.saved:
                self.saved.clear()  # Every miss would go on searching its large, empty hash table.
        if self.on_disk and key not in self._missing:
            self._deleted.add(key)
            self._tombstones.add(key)

    def load(self, keys: Iterable[Any]) -> None:
        """Brings those of the keys that are only on disk into `changed`."""
        if self.on_disk:
            changed, saved = self.changed, self.saved
            tombstones = self._tombstones
            wanted = [k for k in dict.fromkeys(keys) if k not in changed and k not in saved and k not in tombstones]
            found = self._read(wanted) if wanted else {}
            changed.update(found)
            self._missing = set(wanted).difference(found)

    def in_memory(self) -> Iterator[tuple[Any, Any]]:
        """Entries in the order they were first put, which checkpoints and recovery keep."""
        changed, saved = self.changed, self.saved
        if not changed or not saved:
            return iter((changed or saved).items())
        return chain(
            zip(saved, map(changed.get, saved, saved.values())),
            compress(changed.items(), map(not_, map(saved.__contains__, changed))),
        )

    def scan(self, limit: int) -> tuple[list[tuple[Any, Any]], bool]:
        """The next entries of one pass over the table, and whether that pass is complete.

        Checkpoints store how far the pass has come. Until it is complete, the table may only be peeked at.
        """
        # The position counts entries in memory, so a recovery must bring back just these.
        self._needs_rewrite |= self._journal_has_evicted
        place, passed = self.scan_position or (b"", 0)
        if self.on_disk and not passed:
            place, page = self._page_after(place, limit)
            if page:
                self.scan_position = (place, 0)
                return self._visible(page), False
        if self._scanning is None:
            self._scanning = islice(self.in_memory(), passed, None)
        entries = list(islice(self._scanning, limit))
        complete = len(entries) < limit
        self.scan_position = None if complete else (place, passed + len(entries))
        if complete:
            self._scanning = None
        return entries, complete

    def keys_on_disk(self, place: bytes, limit: int) -> tuple[bytes, list[Any]]:
        """The next keys after a place, deleted ones too, and the place of the last. Places rise with the subtask."""
        place, page = self._page_after(place, limit)
        return place, [codec.decode(data, self._scope.catalog.step)[0] for _, data in page]

    # Checkpoints

    @property
    def dirty(self) -> bool:
        return bool(self.changed or self._deleted or self._needs_rewrite)

    @property
    def empty(self) -> bool:
        return not (self.changed or self.saved or self.on_disk)

    def save(self, changes: Changes) -> Iterator[None]:
        """Encodes what changed, or everything in memory when most of the journal is outdated."""
        journal = self._journal
        journal.shrink_to(len(self.saved))
        if self._needs_rewrite or journal.mostly_outdated or not self.saved:
            journal.erase(changes)
            self._journal_has_evicted = False
            yield from self._merge()
            yield from journal.append_deletions(changes, self._tombstones)
            yield from journal.append(changes, self.saved, None)
        else:
            yield from journal.append_deletions(changes, self._deleted)
            yield from journal.append(changes, self.changed, self.saved)
        self._start_interval()

    def erase(self, changes: Changes) -> None:
        self._journal.erase(changes)
        if self.on_disk:
            changes.clear(self._span())

    def forget(self) -> None:
        """Frees the memory of a table that is to be erased."""
        self._start_interval()
        self._scope.discard(self.saved)
        self._scope.discard(self._tombstones)
        self.saved, self._tombstones = {}, set()

    # The budget

    @property
    def resident_entries(self) -> int:
        """At most: a key may count twice."""
        return len(self.saved) + len(self.changed) + len(self._tombstones)

    @property
    def resident_bytes(self) -> float:
        """An estimate, from the journal and a sample of what has changed since."""
        known = self._journal.bytes_per_entry
        growth = self._growth.per_entry(self.changed, self.saved, known, self._index_bytes)
        saved_bytes = len(self.saved) * (_SLOT_BYTES + self._index_bytes + known)
        changed_bytes = len(self.changed) * (_SLOT_BYTES + growth)
        return saved_bytes + changed_bytes + max(len(self._tombstones), len(self._deleted)) * _DELETION_BYTES

    @property
    def tombstone_count(self) -> int:
        return len(self._tombstones)

    def spill(self, changes: Changes) -> Iterator[None]:
        """Moves every entry to disk as part of a checkpoint. Nothing may read the table until that is durable."""

        def delete(keys: list[Any]) -> None:
            for key in keys:
                changes.delete(self._address(key))

        def put(entries: list[tuple[Any, Any]]) -> None:
            changes.put_all([self._address(key) for key, _ in entries], self._encoded(entries))

        self._journal.erase(changes)
        yield from self._scope.in_pieces(self._tombstones, delete)
        yield from self._scope.in_pieces(self.in_memory(), put)
        self.forget()
        self._missing = set()
        self._journal_has_evicted = False
        self.on_disk = True

    def evict(self, eviction: Eviction) -> Iterator[None]:
        """Moves to disk what is not touched meanwhile. The table stays in use, and checkpoints go on."""

        def write(piece: list[tuple[bytes, Any]]) -> None:
            changed, saved = self.changed, self.saved
            idle = {address: key for address, key in piece if key in saved and key not in changed}
            if idle and self.scan_position is None:
                keys = list(idle.values())
                eviction.changes.put_all(list(idle), self._encoded(zip(keys, map(saved.__getitem__, keys))))
                eviction.when_durable.append(partial(self._drop_evicted, keys))
                self.on_disk = True
                self._missing = set()

        yield from in_disk_order(self._scope, list(self.saved), self._address, self._nearby_bytes, write)
        eviction.when_durable.append(self._after_eviction)

    def purge(self, eviction: Eviction) -> Iterator[None]:
        """Deletes from the disk what a checkpoint has stored as deleted."""

        def delete(piece: list[tuple[bytes, Any]]) -> None:
            tombstones, deleted, saved = self._tombstones, self._deleted, self.saved
            settled = {address: key for address, key in piece if key in tombstones and key not in deleted}
            # A key that has come back hides the disk's entry by itself.
            eviction.changes.values.update((address, None) for address, key in settled.items() if key not in saved)
            eviction.when_durable.append(partial(self._drop_purged, list(settled.values())))

        yield from in_disk_order(self._scope, list(self._tombstones), self._address, self._nearby_bytes, delete)
        eviction.when_durable.append(self._after_eviction)

    def _left_memory(self, keys: list[Any]) -> None:
        """Tells a table that keeps an index of its entries in memory which of them `evict` has taken."""

    def _drop_evicted(self, keys: list[Any]) -> None:
        changed, saved = self.changed, self.saved
        idle = [key for key in keys if key not in changed and key in saved]
        if idle and self.scan_position is None:
            for key in idle:
                del saved[key]
            self._tombstones.difference_update(idle)
            self._journal_has_evicted = True
            self._left_memory(idle)

    def _drop_purged(self, keys: list[Any]) -> None:
        self._tombstones.difference_update([key for key in keys if key not in self._deleted])

    def _after_eviction(self) -> None:
        self._needs_rewrite |= self._journal_has_evicted or not self.saved
        if self.on_disk:
            self.find_on_disk()
        if not self._tombstones:
            self._tombstones = set()  # A set keeps its largest size.

    # Recovery

    def find_on_disk(self) -> None:
        self.on_disk = bool(self._scope.disk.page(self._span(), 1))
        if not self.on_disk:
            self._tombstones = set()

    def replay(self, address: bytes | None, size: int, keys: list[Any], values: list[Any] | None) -> None:
        self._journal.replay(address, size, keys, values, self.saved)
        self._needs_rewrite |= address is None
        if values is None and self.on_disk:
            self._tombstones.update(keys)

    def recovered(self) -> Iterator[None]:
        """For a table that keeps an index of its entries in memory."""
        return iter(())

    @staticmethod
    def group_of(key: Any) -> int:
        return key_group(key)

    # The disk

    def _address(self, key: Any) -> bytes:
        return self._cold_at_time + addresses.group_and_key(key)

    def _span(self) -> Span:
        groups = self._scope.groups
        return Span(self._cold_at_time + bytes([groups.start]), self._cold_at_time + bytes([groups.stop]))

    def _page_after(self, place: bytes, limit: int) -> tuple[bytes, list[tuple[bytes, bytes]]]:
        """A place is an address without the table's prefix, which a migration changes."""
        prefix, span = self._cold_at_time, self._span()
        page = self._scope.disk.page(Span(max(span.start, addresses.after(prefix + place)), span.stop), limit)
        return page[-1][0].removeprefix(prefix) if page else place, page

    def _encoded(self, entries: Iterable[tuple[Any, Any]]) -> list[bytes]:
        step = self._scope.catalog.step
        return [codec.encode(entry, step, "state") for entry in entries]

    def _read(self, keys: Iterable[Any]) -> dict[Any, Any]:
        address, tombstones, step = self._address, self._tombstones, self._scope.catalog.step
        found = self._scope.disk.get_many([address(key) for key in keys if key not in tombstones])
        return dict([codec.decode(data, step) for data in found if data is not None])

    def _visible(self, page: Iterable[tuple[bytes, bytes]]) -> list[tuple[Any, Any]]:
        """The entries read from disk that nothing in memory has replaced or deleted."""
        entries = (codec.decode(data, self._scope.catalog.step) for _, data in page)
        changed, saved, tombstones = self.changed, self.saved, self._tombstones
        return [e for e in entries if not (e[0] in changed or e[0] in saved or e[0] in tombstones)]

    def _merge(self) -> Iterator[None]:
        if self.saved:
            yield from self._scope.in_pieces(self.changed.items(), self.saved.update)
        else:
            self.saved = self.changed

    def _start_interval(self) -> None:
        if self.changed is not self.saved:
            self._scope.discard(self.changed)
        self._scope.discard(self._deleted)
        self.changed = {}
        self._deleted = set()
        self._growth.restart()
        self._needs_rewrite = False
        self._scanning = None
