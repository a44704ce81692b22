"""A dict of keyed state that knows what changed, and can outgrow memory."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, compress, islice
from operator import not_
from typing import Any, ClassVar

from flowlet.store import addresses
from flowlet.store.base import Changes

from .disk import DiskEntries, Page
from .journal import Journal
from .scope import StateScope
from .sizes import Growth

ABSENT: Any = object()

# An entry's share of a dict, and a small key with its share of a set.
_SLOT_BYTES = 56
_DELETION_BYTES = 130
_FIT_CPU_CACHE = 20_000

# The last place on disk that a scan has passed, and how many entries in memory.
ScanPosition = tuple[bytes, int]


class StateTable:
    """An entry is in the first of three places that has its key.

    - `changed`: touched since the last checkpoint. Putting an entry here is all the change tracking there is.
    - `saved`: in memory, and in the journal.
    - On disk, one LMDB entry for each key, once it has been spilled or evicted.

    A hot loop calls `load(keys)`, then reads `changed` and `saved` and writes `changed` directly. Both are
    replaced by a checkpoint, so it looks them up anew for every batch.

    Python resizes a dict in one step, which holds the event loop in proportion to its keys. A step's `parallelism`
    divides them among several dicts. The checkpoint after a window closes deletes all that the window has on disk, and
    takes longer in proportion. On disk, a key takes about 150 bytes besides its pickle.
    """

    kind: ClassVar[str] = "values"
    # What an entry in memory costs in the index of a table that has one.
    _index_bytes: ClassVar[int] = 0
    layout: ClassVar[type[DiskEntries]] = DiskEntries

    def __init__(self, scope: StateScope, table_id: int, time: int = 0, growth: Growth | None = None) -> None:
        self.key = table_id, time
        self.changed: dict[Any, Any] = {}
        self.saved: dict[Any, Any] = {}
        self.on_disk = False
        self.scan_position: ScanPosition | None = None
        self.disk = self.layout(scope, table_id, time)
        self._scope = scope
        journal = addresses.table(scope.catalog.step_id, addresses.JOURNAL, table_id) + addresses.time(time)
        self._journal = Journal(scope, journal, self.key)
        self._needs_rewrite = False
        self._journal_has_evicted = False
        # Keys deleted since the last checkpoint, and deleted keys that the disk may still have.
        self.deleted: set[Any] = set()
        self.tombstones: set[Any] = set()
        # Keys that the last `load` did not find on disk.
        self._missing: set[Any] = set()
        self._growth = growth or Growth()
        self._scanning: Iterator[tuple[Any, Any]] | None = None

    # Entries

    def peek(self, key: Any, default: Any = None) -> Any:
        """The value, for a caller that will not change it in place."""
        value = self.changed.get(key, ABSENT)
        if value is ABSENT:
            value = self.saved.get(key, ABSENT)
        if value is ABSENT and self.on_disk and key not in self._missing and key not in self.tombstones:
            value = self.disk.read([key]).get(key, ABSENT)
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
            self.deleted.add(key)
            if not self.saved:
                self.saved.clear()  # Every miss would go on searching its large, empty hash table.
        if self.on_disk and key not in self._missing:
            self.deleted.add(key)
            self.tombstones.add(key)

    def take_out(self, keys: list[Any]) -> list[tuple[Any, Any]]:
        """Deletes those of the keys that it has, and returns their entries."""
        self.load(keys)
        changed, saved = self.changed, self.saved
        if not saved and not self.on_disk:
            return [(key, changed.pop(key)) for key in keys if key in changed]
        found = [(k, changed[k] if k in changed else saved[k]) for k in keys if k in changed or k in saved]
        for key, _ in found:
            self.delete(key)
        return found

    def load(self, keys: Iterable[Any]) -> None:
        """Brings those of the keys that are only on disk into `changed`."""
        if self.on_disk:
            changed, saved, tombstones = self.changed, self.saved, self.tombstones
            wanted = [k for k in dict.fromkeys(keys) if k not in changed and k not in saved and k not in tombstones]
            found = self.disk.read(wanted) if wanted else {}
            changed.update(found)
            self._missing = set(wanted).difference(found)
        elif len(self.changed) + len(self.saved) > _FIT_CPU_CACHE:
            # In so tight a loop the CPU waits for many entries at once, and in the caller's for each in turn.
            deque(map(self.changed.get, keys), 0)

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
        place, passed = position = self.scan_position or (b"", 0)
        self.resume_scan(position)
        if self.on_disk and not passed:
            place, page = self.disk.page_after(place, limit)
            if page:
                self.scan_position = (place, 0)
                return self.visible(page), False
        if self._scanning is None:
            self._scanning = islice(self.in_memory(), passed, None)
        entries = list(islice(self._scanning, limit))
        complete = len(entries) < limit
        self.scan_position = (place, passed + len(entries))
        if complete:
            self.end_scan()
        return entries, complete

    def resume_scan(self, position: ScanPosition) -> None:
        self.scan_position = position
        self._scope.scanning[self.key] = self._scope.touched[self.key] = None

    def end_scan(self) -> None:
        self.scan_position = self._scanning = None
        self._scope.scanning.pop(self.key, None)

    # Checkpoints

    @property
    def dirty(self) -> bool:
        return bool(self.changed or self.deleted or self._needs_rewrite)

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
            yield from journal.append_deletions(changes, self.tombstones)
            yield from journal.append(changes, self.saved, None)
        else:
            yield from journal.append_deletions(changes, self.deleted)
            yield from journal.append(changes, self.changed, self.saved)
        self._start_interval()

    def recount(self) -> None:
        """The next checkpoint writes all that is in memory anew, and so learns its size."""
        self._needs_rewrite = True
        self._scope.touched[self.key] = None

    def erase(self, changes: Changes) -> None:
        self._journal.erase(changes)
        if self.on_disk:
            changes.clear(self.disk.span())

    def forget(self) -> None:
        """Frees the memory of a table that is to be erased."""
        self._start_interval()
        self._scope.discard(self.saved)
        self._scope.discard(self.tombstones)
        self._scope.hot.forget(self.key)
        self.saved, self.tombstones = {}, set()

    # The budget

    @property
    def resident_entries(self) -> int:
        """At most: a key may count twice."""
        return len(self.saved) + len(self.changed) + len(self.tombstones)

    @property
    def hot_keys(self) -> Collection[Any]:
        return self._scope.hot.of(self.key)

    @property
    def resident_bytes(self) -> float:
        """An estimate, from the journal and a sample of what has changed since. Hot values do not count."""
        if not (self.changed or self.saved or self.tombstones or self.deleted):
            return 0
        known = self._journal.bytes_per_entry
        growth = self._growth.per_entry(self.changed, self.saved, known, self._index_bytes, self.hot_keys)
        saved_bytes = len(self.saved) * (_SLOT_BYTES + self._index_bytes + known)
        changed_bytes = len(self.changed) * (_SLOT_BYTES + growth)
        return saved_bytes + changed_bytes + max(len(self.tombstones), len(self.deleted)) * _DELETION_BYTES

    def spill(self, changes: Changes) -> Iterator[None]:
        """Moves every entry to disk as part of a checkpoint. Its task does not run until that is durable."""

        def delete(keys: list[Any]) -> None:
            for key in keys:
                changes.delete(self.disk.address(key))

        def put(entries: list[tuple[Any, Any]]) -> None:
            changes.put_all([self.disk.address(key) for key, _ in entries], self.disk.encode(entries))

        self.disk.unwritten = changes
        self._journal.erase(changes)
        yield from self._scope.in_pieces(self.tombstones, delete)
        yield from self._scope.in_pieces(self.in_memory(), put)
        self.forget()
        self.expect_on_disk()
        self._journal_has_evicted = False

    def expect_on_disk(self) -> None:
        """Is called before entries are written there."""
        self.on_disk, self._missing = True, set()
        self._scope.touched[self.key] = None

    def _left_memory(self, keys: list[Any]) -> None:
        """Tells a table that keeps an index of its entries in memory which of them an eviction has taken."""

    def drop_evicted(self, keys: list[Any]) -> None:
        """They are durable on disk. Those that were touched meanwhile stay in memory."""
        changed, saved = self.changed, self.saved
        idle = [key for key in keys if key not in changed and key in saved]
        if idle and self.scan_position is None:
            for key in idle:
                del saved[key]
            self.tombstones.difference_update(idle)
            self._journal_has_evicted = True
            self._scope.touched[self.key] = None
            self._left_memory(idle)

    def after_eviction(self) -> None:
        self._needs_rewrite |= self._journal_has_evicted or not self.saved
        self._scope.touched[self.key] = None
        if self.on_disk:
            self.find_on_disk()
        if not self.tombstones:
            self.tombstones = set()  # A set keeps its largest size.

    def find_on_disk(self) -> None:
        """Is called at recovery, and whenever a write to its part of the disk has become durable."""
        self.disk.unwritten = Changes()
        self._scope.touched[self.key] = None
        self.on_disk = bool(self._scope.disk.page(self.disk.span(), 1))
        if not self.on_disk:
            self.tombstones = set()

    # Recovery

    def replay(self, address: bytes | None, size: int, keys: list[Any], values: list[Any] | None) -> None:
        self._journal.replay(address, size, keys, values, self.saved)
        self._needs_rewrite |= address is None
        self._scope.touched[self.key] = None
        if values is None and self.on_disk:
            self.tombstones.update(keys)

    def recovered(self) -> Iterator[None]:
        """For a table that keeps an index of its entries in memory."""
        return iter(())

    def visible(self, page: Page) -> list[tuple[Any, Any]]:
        """The entries read from disk that nothing in memory has replaced or deleted."""
        changed, saved, tombstones = self.changed, self.saved, self.tombstones
        return [e for e in self.disk.decode(page) if not (e[0] in changed or e[0] in saved or e[0] in tombstones)]

    def _merge(self) -> Iterator[None]:
        if self.saved:
            yield from self._scope.in_pieces(self.changed.items(), self.saved.update)
        else:
            self.saved = self.changed

    def _start_interval(self) -> None:
        if self.changed is not self.saved:
            self._scope.discard(self.changed)
        self._scope.discard(self.deleted)
        self.changed = {}
        self.deleted = set()
        self._growth.restart()
        self._needs_rewrite = False
        self._scanning = None


class IndexedTable(StateTable):
    """Keeps an index of its entries in memory, so change it through its methods only."""

    def __init__(self, scope: StateScope, table_id: int, time: int = 0) -> None:
        super().__init__(scope, table_id, time)
        self._reset_index()

    def load(self, keys: Iterable[Any]) -> None:
        for key in keys:
            self.get(key)

    def spill(self, changes: Changes) -> Iterator[None]:
        yield from super().spill(changes)
        self._reset_index()

    def recovered(self) -> Iterator[None]:
        return self._scope.in_pieces(self.saved, lambda keys: list(map(self._index, keys)))

    def _reset_index(self) -> None:
        raise NotImplementedError

    def _index(self, key: Any) -> None:
        raise NotImplementedError
