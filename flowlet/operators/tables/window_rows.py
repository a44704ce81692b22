"""The table of a window's results."""

from collections.abc import Iterable
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.keys import encode_key
from flowlet.core.results import WindowResult
from flowlet.core.times import END_OF_TIME
from flowlet.state.table import StateTable
from flowlet.state.timers import NEVER, TimerQueue
from flowlet.store import addresses

from ..base import Context
from ..key_by import keys_of
from .base import TableOperator, store_rows

Result = WindowResult[Any, Any]

_TOLERATED_STALE = 4096
# The most that a start and the end of its tuple add to an encoded key.
_START_BYTES = 12


def settle_merges(retracted: tuple[int, ...] | None, result: Result) -> tuple[tuple[int, ...] | None, list[Result]]:
    """Holds a key's retractions until the session that replaces them comes, and passes on those of other rows."""
    if result.retracted:
        return (*(retracted or ()), result.start_ms), []
    gone = [start for start in retracted or () if start != result.start_ms]
    return None, [*(WindowResult(result.key, None, start, result.end_ms) for start in gone), result]


def row_key(result: Result) -> tuple[Any, int]:
    return result.key, result.start_ms


class Starts:
    """The starts of each key's rows in memory, and perhaps of others. A step's subtasks share it.

    It is kept only once a reader has asked for it, and is given up when most of its rows have left memory.
    """

    def __init__(self) -> None:
        self.complete = False
        self.tables: list[StateTable] = []
        self._by_key: dict[Any, set[int]] | None = None
        self._size = 0

    def of(self, key: Any) -> Iterable[int]:
        return (self._by_key or {}).get(key, ())

    def begin(self) -> object:
        """The caller adds the rows that are in memory now, and then calls `end` with what this returns."""
        if self._by_key is None:
            self._by_key, self._size = {}, 0
        return self._by_key

    def end(self, began: object) -> None:
        self.complete |= began is self._by_key

    def add(self, rows: list[tuple[Any, int]]) -> None:
        if (by_key := self._by_key) is None:
            return
        for key, start in rows:
            if start not in (starts := by_key.setdefault(key, set())):
                starts.add(start)
                self._size += 1
        if self._size > 2 * sum(each.resident_entries for each in self.tables) + _TOLERATED_STALE:
            self._by_key, self.complete = None, False


class WindowRows(TableOperator):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.starts: Starts = context.shared
        self.starts.tables.append(self.entries)

    def starts_on_disk(self, key: Any) -> set[int]:
        """A row's key group depends on its start too, so it takes a look in each."""
        disk, scope, encoded = self.entries.disk, self.context.state.scope, b"(" + encode_key(key)
        found: list[tuple[bytes, bytes]] = []
        for prefix in addresses.prefixes_of_keys(encoded, _START_BYTES):
            for group in scope.groups:
                found += scope.disk.scan(addresses.span_of(disk.prefix + bytes([group]) + prefix))
            spilling = disk.unwritten.values.items()
            found += [(at, data) for at, data in spilling if data and at.startswith(disk.prefix) and prefix in at]
        return {start for (own, start), _ in disk.decode(found) if own == key}

    def process(self, batch: Batch, port: int) -> int | None:
        self._store(batch.with_values([result.value for result in batch.values]))
        return None

    def _store(self, rows: Batch) -> None:
        self._publish(rows, store_rows(self.entries, keys_of(rows), rows.values), rows.values)
        self.starts.add(keys_of(rows))


class ExpiringWindowRows(WindowRows):
    """Deletes a row when the watermark is `keep_ms` past its window's end. The last watermark deletes none."""

    def __init__(self, context: Context, keep_ms: int) -> None:
        super().__init__(context)
        self._keep_ms = keep_ms
        # {(expiry, the row's key): None}
        self._due = context.state.table("agenda", TimerQueue)
        # {the row's key: expiry}, since a session that grows moves its row's expiry.
        self._expiries = context.state.table("expiries", StateTable)

    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        self._due.look()

    def next_due(self) -> int:
        return self._due.next_ms if self.watermark < END_OF_TIME else NEVER

    def process(self, batch: Batch, port: int) -> int:
        assert batch.timestamps is not None
        watermarks = batch.watermarks or [self.watermark] * len(batch)
        # The value, time, key and watermark of each.
        rows: list[tuple[Any, int, Any, int]] = []
        taken = 0
        for result, time, key, watermark in zip(batch.values, batch.timestamps, keys_of(batch), watermarks):
            if not self._expire(watermark, rows, 2 * len(watermarks)):
                break
            self._cancel_expiry(key)
            expiry = result.end_ms + self._keep_ms
            kept = result.value is not None and expiry > watermark
            if kept:
                self._due.put((expiry, key), None)
                self._expiries.put(key, expiry)
            rows.append((result.value if kept else None, time, key, watermark))
            taken += 1
        self._store_all(rows)
        return taken

    def advance(self, watermark: int, limit: int) -> bool:
        rows: list[tuple[Any, int, Any, int]] = []
        done = self._expire(watermark, rows, limit)
        self._store_all(rows)
        return done and super().advance(watermark, limit)

    def delete_rows(self, rows: Batch) -> None:
        for key in keys_of(rows):
            self._cancel_expiry(key)
        super().delete_rows(rows)

    def _cancel_expiry(self, key: Any) -> None:
        if (former := self._expiries.peek(key)) is not None:
            self._due.delete((former, key))
            self._expiries.delete(key)

    def _expire(self, watermark: int, rows: list[tuple[Any, int, Any, int]], most: int) -> bool:
        queue = self._due
        while queue.next_ms <= watermark < END_OF_TIME and (due := queue.due_by(watermark)) is not None:
            if len(rows) >= most:
                return False
            queue.delete(due)
            self._expiries.delete(due[1])
            rows.append((None, due[0] - 1, due[1], due[0] - 1))
        return True

    def _store_all(self, rows: list[tuple[Any, int, Any, int]]) -> None:
        if rows:
            values, times, keys, watermarks = map(list, zip(*rows))
            self._store(Batch(values, times, keys, watermarks if self.context.watermarks_wanted else None))
