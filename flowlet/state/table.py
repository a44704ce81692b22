"""A dict of keyed state that knows what changed, and can outgrow memory."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, ClassVar

from flowlet.core.keys import encode_key, group_of_encoded, key_group

from . import addresses, codec
from .addresses import Span
from .changes import Changes
from .home import Home
from .journal import Journal

ABSENT: Any = object()

# A dict's slot and the headers of a small key and value.
_ENTRY_OVERHEAD_BYTES = 130
# How much larger objects are than their pickle, as a rule.
_UNPICKLED_FACTOR = 2

# The last address on disk that a scan has passed, and how many entries in memory.
ScanPosition = tuple[bytes, int]


class StateTable:
    """An entry is in the first of three places that has its key.

    - `changed`: touched since the last checkpoint. Putting an entry here is all the change tracking there is.
    - `saved`: in memory, and in the journal.
    - On disk, one LMDB entry for each key, once the table has been spilled.

    A hot loop calls `load(keys)`, then reads `changed` and `saved` and writes `changed` directly. Both are
    replaced by a checkpoint, so it looks them up anew for every batch.
    """

    kind: ClassVar[str] = "values"

    def __init__(self, home: Home, table_id: int, time: int = 0) -> None:
        self.changed: dict[Any, Any] = {}
        self.saved: dict[Any, Any] = {}
        self.on_disk = False
        self.scan_position: ScanPosition | None = None
        self._home = home
        self._cold = addresses.table(home.catalog.step_id, addresses.COLD, table_id)
        self._cold_at_time = self._cold + addresses.time(time)
        journal = addresses.table(home.catalog.step_id, addresses.JOURNAL, table_id) + addresses.time(time)
        self._journal = Journal(home, journal)
        self._needs_rewrite = False
        # Deleted since the last checkpoint; and since the last spill, if the disk may still hold them.
        self._deleted: set[Any] = set()
        self._buried: set[Any] = set()
        self._scanning: Iterator[tuple[Any, Any]] | None = None

    # Entries

    def peek(self, key: Any, default: Any = None) -> Any:
        """The value, for a caller that will not change it in place."""
        value = self.changed.get(key, ABSENT)
        if value is ABSENT:
            value = self.saved.get(key, ABSENT)
        if value is ABSENT and self.on_disk:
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
        if self.on_disk:
            self._deleted.add(key)
            self._buried.add(key)

    def load(self, keys: Iterable[Any]) -> None:
        """Brings those of the keys that are only on disk into `changed`."""
        if self.on_disk:
            changed, saved = self.changed, self.saved
            changed.update(self._read(k for k in dict.fromkeys(keys) if k not in changed and k not in saved))

    def in_memory(self) -> Iterator[tuple[Any, Any]]:
        """Entries in the order they were first put, which checkpoints and recovery keep."""
        changed, saved = self.changed, self.saved
        if not changed or not saved:
            return iter((changed or saved).items())
        return chain(
            ((key, changed.get(key, value)) for key, value in saved.items()),
            (entry for entry in changed.items() if entry[0] not in saved),
        )

    def scan(self, limit: int) -> tuple[list[tuple[Any, Any]], bool]:
        """The next entries of one pass over the table, and whether that pass is complete.

        Checkpoints store how far the pass has come. Until it is complete, the table may only be peeked at.
        """
        address, passed = self.scan_position or (b"", 0)
        if self.on_disk and not passed:
            span = self._span()
            if page := self._home.disk.page(Span(max(span.start, addresses.after(address)), span.stop), limit):
                self.scan_position = (page[-1][0], 0)
                return self._visible(page), False
        if self._scanning is None:
            self._scanning = islice(self.in_memory(), passed, None)
        entries = list(islice(self._scanning, limit))
        complete = len(entries) < limit
        self.scan_position = None if complete else (address, passed + len(entries))
        if complete:
            self._scanning = None
        return entries, complete

    # Checkpoints

    @property
    def dirty(self) -> bool:
        return bool(self.changed or self._deleted or self._needs_rewrite)

    @property
    def empty(self) -> bool:
        return not (self.changed or self.saved or self.on_disk)

    @property
    def resident_bytes(self) -> float:
        """An estimate, from the count of entries and the size of their pickles."""
        pickled = self._journal.live_bytes / len(self.saved) if self.saved else 0
        entries = len(self.saved) + len(self.changed)
        return (entries + len(self._buried)) * _ENTRY_OVERHEAD_BYTES + entries * pickled * _UNPICKLED_FACTOR

    def save(self, changes: Changes) -> Iterator[None]:
        """Encodes what changed, or everything in memory when most of the journal is outdated."""
        journal = self._journal
        journal.note_deletions(len(self._deleted), len(self.saved))
        if self._needs_rewrite or journal.mostly_outdated or not self.saved:
            journal.erase(changes)
            yield from self._merge()
            yield from journal.append_deletions(changes, self._buried)
            yield from journal.append(changes, self.saved, None)
        else:
            yield from journal.append_deletions(changes, self._deleted)
            yield from journal.append(changes, self.changed, self.saved)
        self._start_interval()

    def spill(self, changes: Changes) -> Iterator[None]:
        """Moves every entry to disk. Nothing may read the table until `changes` is durable."""
        step = self._home.catalog.step

        def delete(keys: list[Any]) -> None:
            for key in keys:
                changes.delete(self._address(key))

        def put(entries: list[tuple[Any, Any]]) -> None:
            for entry in entries:
                changes.put(self._address(entry[0]), codec.encode(entry, step, "state"))

        self._journal.erase(changes)
        yield from self._home.in_pieces(self._buried, delete)
        yield from self._home.in_pieces(self.in_memory(), put)
        self.saved = {}
        self._buried = set()
        self.on_disk = True
        self._start_interval()

    def erase(self, changes: Changes) -> None:
        self._journal.erase(changes)
        if self.on_disk:
            changes.clear(self._span())

    def forget(self) -> None:
        """Frees the memory of a table that is to be erased."""
        self.saved = {}
        self._start_interval()

    # Recovery

    def find_on_disk(self) -> None:
        self.on_disk = bool(self._home.disk.page(self._span(), 1))

    def replay(self, address: bytes | None, size: int, keys: list[Any], values: list[Any] | None) -> None:
        self._journal.replay(address, size, keys, values, self.saved)
        self._needs_rewrite |= address is None
        if values is None and self.on_disk:
            self._buried.update(keys)

    def recovered(self) -> Iterator[None]:
        """For a table that keeps an index of its entries in memory."""
        return iter(())

    @staticmethod
    def group_of(key: Any) -> int:
        return key_group(key)

    # The disk

    def _address(self, key: Any) -> bytes:
        encoded = encode_key(key)
        return b"%b%c%b" % (self._cold_at_time, group_of_encoded(encoded), addresses.fit(encoded))

    def _span(self) -> Span:
        groups = self._home.groups
        return Span(self._cold_at_time + bytes([groups.start]), self._cold_at_time + bytes([groups.stop]))

    def _read(self, keys: Iterable[Any]) -> dict[Any, Any]:
        found = self._home.disk.get_many(self._address(key) for key in keys if key not in self._buried)
        return dict(codec.decode(data, self._home.catalog.step) for data in found if data is not None)

    def _visible(self, page: Iterable[tuple[bytes, bytes]]) -> list[tuple[Any, Any]]:
        """The entries read from disk that nothing in memory has replaced or deleted."""
        entries = (codec.decode(data, self._home.catalog.step) for _, data in page)
        changed, saved, buried = self.changed, self.saved, self._buried
        return [e for e in entries if not (e[0] in changed or e[0] in saved or e[0] in buried)]

    def _merge(self) -> Iterator[None]:
        if self.saved:
            yield from self._home.in_pieces(self.changed.items(), self.saved.update)
        else:
            self.saved = self.changed

    def _start_interval(self) -> None:
        self.changed = {}
        self._deleted = set()
        self._needs_rewrite = False
        self._scanning = None
