"""State that falls due: entries filed under a time and a key, and taken in time order."""

from heapq import heappop, heappush
from itertools import count
from typing import Any

from flowlet.core.times import END_OF_TIME, START_OF_TIME
from flowlet.store import addresses
from flowlet.store.addresses import Span

from .disk import PairTimersOnDisk, TimersOnDisk
from .table import IndexedTable

# A time and a key.
Due = tuple[int, Any]

NEVER = END_OF_TIME + 1

_PAGE = 256
_TOLERATED_STALE = 1024
_SIFTED_PER_DELETE = 8


class TimerTable(IndexedTable):
    """`{(time, key): value}`. Keys that are due at one time come in the order they were put, unless spilled.

    A heap indexes the entries in memory, and pages of those on disk join it as their time comes near.
    """

    kind = "timers"
    _index_bytes = 170
    layout = TimersOnDisk

    def first(self) -> Due | None:
        """The entry with the earliest time. It stays until it is deleted."""
        while True:
            heap = self._heap
            if self._sifting and (not heap or self._sifting[0] < heap[0]):
                heap = self._sifting
            if heap and self._rank_of.get(heap[0][2]) != heap[0][1]:
                heappop(heap)
            elif self.on_disk and self._paged_until < (min(heap[0][0], NEVER) if heap else NEVER):
                self._page_in()
            else:
                return heap[0][2] if heap else None

    def all_due_by(self, time: int, limit: int) -> list[Due] | None:
        """In no order, and without changing anything. None if it would have to look at more than `limit`."""
        due: list[Due] = []
        for heap in (self._heap, self._sifting):
            unvisited = [0]
            while unvisited:
                index = unvisited.pop()
                if index < len(heap) and heap[index][0] <= time:
                    if (limit := limit - 1) < 0:
                        return None
                    if self._rank_of.get(heap[index][2]) == heap[index][1]:
                        due.append(heap[index][2])
                    unvisited += (2 * index + 1, 2 * index + 2)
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
        heappush(self._heap, (key[0], rank, key))

    def _unindex(self, key: Due) -> None:
        self._rank_of.pop(key, None)
        if self._sifting or len(self._heap) > 2 * len(self._rank_of) + _TOLERATED_STALE:
            self._sift()

    def _reset_index(self) -> None:
        self._ranks = count()
        self._heap: list[tuple[int, int, Due]] = []
        # The former heap, while what is still alive in it moves to the new one.
        self._sifting: list[tuple[int, int, Due]] = []
        # The one heap entry that is alive for each timer in memory.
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
        """Deleted entries stay in the heap. Timers that keep moving would pile them up, so they go a few at a time."""
        if not self._sifting:
            self._sifting, self._heap = self._heap, []
        for _ in range(min(_SIFTED_PER_DELETE, len(self._sifting))):
            entry = self._sifting.pop()  # Without its last leaf, a heap is still a heap.
            if self._rank_of.get(entry[2]) == entry[1]:
                heappush(self._heap, entry)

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
