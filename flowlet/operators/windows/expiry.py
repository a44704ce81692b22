"""Finds keys in the order of a time, at a fraction of the cost of a timer for each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from typing import Any

from flowlet.state.keyed import Slices
from flowlet.state.timers import NEVER

# `{bucket number: {key: time}}`
Filings = defaultdict[int, dict[Any, int]]


def roundest_between(after: int, until: int) -> int:
    """The time in `(after, until]` that ends in the most zero bits. A falling `until` gives few different ones."""
    if after < 0 <= until:
        return 0
    zeros = (after ^ until).bit_length() - 1
    return until >> zeros << zeros


class Expiry:
    """Keys are stored in coarse buckets of time, and only the bucket that the watermark is in is sorted, in memory.

    Nothing is ever cancelled, and a restart begins that bucket again. So a key may come more often than it was filed.
    """

    def __init__(self, buckets: Slices, width: int) -> None:
        self.width = width
        self._buckets = buckets
        self._sorted_bucket: int | None = None
        self._keys_at: dict[int, list[Any]] = {}
        self._times: list[int] = []

    def recover(self) -> None:
        for table in self._buckets.tables.values():
            table.end_scan()

    def file(self, filings: Filings) -> None:
        """Empties `filings`. A key's new time replaces the one it had in the same bucket."""
        for number, times in filings.items():
            self._buckets.at(number * self.width).changed.update(times)
            if number * self.width == self._sorted_bucket:
                self._sort_in(times.items())
        filings.clear()

    def next_due(self) -> int:
        starts = self._buckets.times
        if not starts:
            return NEVER
        return self._times[0] if starts[0] == self._sorted_bucket and self._times else starts[0]

    def due(self, watermark: int, limit: int, filings: Filings) -> Iterator[tuple[int, list[Any]]]:
        """Yields times with their keys, and files what the caller adds to `filings` before it falls due."""
        times, keys_at = self._times, self._keys_at
        while limit > 0 and self.next_due() <= watermark:
            start = self._buckets.times[0]
            if start != self._sorted_bucket:
                entries, complete = self._buckets.tables[start].scan(limit)
                self._sort_in(entries)
                self._sorted_bucket = start if complete else None
                limit -= len(entries) + 1
                continue
            number = start // self.width
            while times and times[0] <= watermark and limit > 0 and number not in filings:
                time = times[0]
                keys = keys_at[time]
                if len(keys) > limit:
                    keys = keys[-limit:]
                    del keys_at[time][-limit:]
                else:
                    del keys_at[heappop(times)]
                limit -= len(keys)
                yield time, keys
            self.file(filings)
            if not times:
                self._buckets.drop(start)
                self._sorted_bucket = None

    def _sort_in(self, entries: Iterable[tuple[Any, int]]) -> None:
        keys_at = self._keys_at
        for key, time in entries:
            if time in keys_at:
                keys_at[time].append(key)
            else:
                keys_at[time] = [key]
                heappush(self._times, time)
