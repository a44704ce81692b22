"""State that falls due: entries filed under a time and a key, and taken in time order."""

from bisect import bisect_right
from heapq import heapify, heappop, heappush
from itertools import count, islice
from typing import Any

from flowlet.core.times import END_OF_TIME, START_OF_TIME
from flowlet.store import addresses
from flowlet.store.addresses import Span

from .disk import PairTimersOnDisk, TimersOnDisk
from .table import IndexedTable

# A time and a key.
Due = tuple[int, Any]
# Its time, a rank that settles ties, and itself.
_Entry = tuple[int, int, Due]

NEVER = END_OF_TIME + 1

_PAGE = 256
_TOLERATED_STALE = 1024
_MOST_IN_A_BUCKET = 512


class TimerTable(IndexedTable):
    """`{(time, key): value}`. Keys that are due at one time come in the order they were put, unless spilled.

    Buckets of time index the entries in memory, and pages of those on disk join them as their time comes near.
    Only the earliest bucket is a heap, since one heap of them all would miss the CPU's cache at every level.
    """

    kind = "timers"
    _index_bytes = 170
    layout = TimersOnDisk
    _heap: list[_Entry]
    _stale: int

    def first(self) -> Due | None:
        """The entry with the earliest time. It stays until it is deleted."""
        while True:
            heap = self._heap
            if heap and self._rank_of.get(heap[0][2]) != heap[0][1]:
                heappop(heap)
                self._stale -= 1
            elif not heap and self._later:
                self._heap = self._later.pop(0)
                del self._starts[0]
                heapify(self._heap)
            elif self.on_disk and self._paged_until < (min(heap[0][0], NEVER) if heap else NEVER):
                self._page_in()
            else:
                return heap[0][2] if heap else None

    def all_due_by(self, time: int, limit: int) -> list[Due] | None:
        """In no order, and without changing anything. None if it would have to look at more than `limit`."""
        heap, unvisited = self._heap, [0]
        entries: list[_Entry] = []
        while unvisited and len(entries) <= limit:
            if (index := unvisited.pop()) < len(heap) and heap[index][0] <= time:
                entries.append(heap[index])
                unvisited += (2 * index + 1, 2 * index + 2)
        for bucket in islice(self._later, bisect_right(self._starts, time)):
            if len(entries) > limit:
                break
            entries += [entry for entry in bucket if entry[0] <= time]
        if (limit := limit - len(entries)) < 0:
            return None
        due = [entry[2] for entry in self._alive(entries)]
        if self.on_disk and self._paged_until <= time:
            start, stop = self._unpaged.start, self.disk.table_prefix + addresses.time(time + 1)
            page = self._scope.disk.page(Span(start, stop), limit + 1)
            page += [(at, data) for at, data in self.disk.unwritten.values.items() if data and start <= at < stop]
            if len(page) > limit:
                return None
            due += [key for key, _ in self.visible(page) if self.disk.group_of(key) in self._scope.groups]
        return due

    def get(self, key: Due, default: Any = None) -> Any:
        value = super().get(key, default)
        if key in self.changed and key not in self._rank_of:
            self._index(key)
        return value

    def put(self, key: Due, value: Any) -> None:
        if key not in self._rank_of:
            self._index(key)
        self.changed[key] = value

    def delete(self, key: Due) -> None:
        super().delete(key)
        self._unindex(key)

    def _index(self, key: Due) -> None:
        rank = self._rank_of[key] = next(self._ranks)
        if at := bisect_right(self._starts, key[0]):
            (bucket := self._later[at - 1]).append((key[0], rank, key))
        else:
            heappush(bucket := self._heap, (key[0], rank, key))
        if len(bucket) > _MOST_IN_A_BUCKET:
            bucket.sort()  # Which leaves a heap a heap.
            half = len(bucket) // 2
            self._starts.insert(at, bucket[half][0])
            self._later.insert(at, bucket[half:])
            del bucket[half:]

    def _unindex(self, key: Due) -> None:
        if self._rank_of.pop(key, None) is not None:
            self._stale += 1
            if self._stale > len(self._rank_of) + _TOLERATED_STALE:
                self._sift()

    def _reset_index(self) -> None:
        self._ranks = count()
        self._heap = []
        # The other buckets, and the time at which each starts. Entries of one time may fill several.
        self._later: list[list[_Entry]] = []
        self._starts: list[int] = []
        # How many entries are of deleted timers, and the bucket that was last rid of those.
        self._stale = self._sifted = 0
        # The one entry that is alive for each timer in memory.
        self._rank_of: dict[Due, int] = {}
        self._unpaged: Span = self.disk.span()
        self._paged_until: int = START_OF_TIME - 1

    def _left_memory(self, keys: list[Due]) -> None:
        for key in keys:
            self._unindex(key)
        earliest = min(key[0] for key in keys)
        start = self.disk.table_prefix + addresses.time(earliest)
        self._unpaged = Span(min(self._unpaged.start, start), self._unpaged.stop)
        self._paged_until = min(self._paged_until, earliest - 1)

    def _sift(self) -> None:
        """Deleted entries stay. Timers that keep moving would pile them up, so they go a bucket at a time."""
        self._sifted = at = (self._sifted + 1) % (len(self._later) + 1)
        bucket = self._later[at - 1] if at else self._heap
        alive = self._alive(bucket)
        self._stale -= len(bucket) - len(alive)
        bucket[:] = alive
        if not at:
            heapify(bucket)
        elif not alive:
            del self._later[at - 1], self._starts[at - 1]

    def _alive(self, entries: list[_Entry]) -> list[_Entry]:
        rank_of = self._rank_of.get
        return [entry for entry in entries if rank_of(entry[2]) == entry[1]]

    def _page_in(self) -> None:
        page = self.disk.page(self._unpaged, _PAGE)
        if not page:
            self._paged_until = NEVER
            return
        last = page[-1][0]
        self._unpaged = Span(addresses.after(last), self._unpaged.stop)
        self._paged_until = addresses.table_and_time(last)[1]
        groups = self._scope.groups
        for key, value in self.visible([entry for entry in page if entry[0][addresses.GROUP_AT] in groups]):
            self.put(key, value)


class TimerQueue(TimerTable):
    """A TimerTable that a loop can consult for every record."""

    kind = "agenda"

    # Nothing is due before this. `look` makes it exact.
    next_ms = START_OF_TIME

    def look(self) -> int:
        self.due_by(START_OF_TIME)
        return self.next_ms

    def due_by(self, time: int) -> Due | None:
        """The earliest entry, if it is due at `time`."""
        due = self.first()
        self.next_ms = NEVER if due is None else due[0]
        return due if self.next_ms <= time else None

    def put(self, key: Due, value: Any) -> None:
        if key[0] < self.next_ms:
            self.next_ms = key[0]
        TimerTable.put(self, key, value)


class PairTimerQueue(TimerQueue):
    """`{(time, (key, subkey)): value}`, in the key's group."""

    kind = "pair agenda"
    layout = PairTimersOnDisk
