"""Session windows that fire once."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from operator import itemgetter
from typing import Any

from flowlet.agg.aggregation import Aggregation
from flowlet.core.batch import Batch
from flowlet.core.results import WindowResult
from flowlet.state.table import StateTable
from flowlet.state.timelines import Timelines
from flowlet.windows import Session

from ..base import Context
from ..fold import inputs_of
from ..guard import last_index
from ..key_by import keys_of
from .base import WindowOperator
from .expiry import Expiry, Filings, roundest_between
from .merging import MOST_JOINED, Span, merged_with

# Stored state depends on both.
_BUCKETS_PER_GAP = 16
_NARROWEST_BUCKET_MS = 250

# A key with more earlier sessions than this keeps them in pages.
_MOST_LISTED = 8
_PAGED = True

_START, _END = itemgetter(0), itemgetter(1)


class SessionWindows(WindowOperator):
    """A key holds `(start, end, accumulator, earlier)`: its last session, and None or a list of those before it.

    When they are many, `earlier` is `_PAGED`, and they are the `(end, start, accumulator)` of a timeline.

    Each key is filed for expiry no later than its first session's end. A session that grows is not filed again
    until that time comes. Firing can wait for the end of a batch, because a record never joins a session that
    its own watermark has closed.
    """

    def __init__(self, context: Context, assigner: Session, aggregator: Aggregation) -> None:
        super().__init__(context, aggregator)
        self._gap = assigner.gap_ms
        self._add = aggregator.add_input
        self._sessions = context.state.table("sessions", StateTable)
        self._paged = Timelines(context.state.table, "earlier")
        self._expiry = Expiry(context.state.slices("expiry"), max(self._gap // _BUCKETS_PER_GAP, _NARROWEST_BUCKET_MS))

    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        self._expiry.recover()

    def next_due(self) -> int:
        return self._expiry.next_due()

    def process(self, batch: Batch, port: int) -> None:
        batch, inputs = inputs_of(self._aggregator, batch, self.guard)
        assert batch.timestamps is not None
        table, keys = self._sessions, keys_of(batch)
        table.load(keys)
        changed, recent, older = table.changed, table.changed.get, table.saved.get
        create, add, gap, width = self._aggregator.create, self._add, self._gap, self._expiry.width
        filings: Filings = defaultdict(dict)
        late: list[int] = []
        remaining_keys = iter(keys)
        remaining = zip(remaining_keys, batch.timestamps, inputs, self._watermarks_of(batch))
        while True:
            try:
                for key, time, item, watermark in remaining:
                    reach = time + gap
                    entry = recent(key) or older(key)
                    if reach > watermark:
                        if entry is None:
                            changed[key] = (time, reach, add(create(), item), None)
                            filings[reach // width][key] = reach
                            continue
                        start, end, accumulator, earlier = entry
                        if time >= end:
                            accumulator = add(create(), item)
                            earlier = [entry[:3]] if earlier is None else self._with(key, earlier, [entry[:3]])
                            changed[key] = (time, reach, accumulator, earlier)
                            continue
                        if watermark < end and (start <= time or (earlier is None and start < reach)):
                            changed[key] = (
                                start if start < time else time,
                                end if end > reach else reach,
                                add(accumulator, item),
                                earlier,
                            )
                            continue
                    if not self._place(key, time, item, watermark, filings):
                        late.append(last_index(keys, remaining_keys))
                break
            except Exception as error:
                table.get(key)  # The aggregator may have changed it in place before it failed.
                self.guard.reject(batch.values[last_index(keys, remaining_keys)], error)
        self._expiry.file(filings)
        self._divert(batch.pick(late))

    def _place(self, key: Any, time: int, item: Any, watermark: int, filings: Filings) -> bool:
        """Adds a record anywhere among its key's sessions, unless it is late."""
        entry, floor = self._sessions.peek(key), max(time, watermark)
        paged = entry is not None and entry[3] is _PAGED
        if paged:
            near = self._paged.starting_at(key, floor + 1, MOST_JOINED)
            sessions = [*[(start, end, accumulator) for end, start, accumulator in near], entry[:3]]
        else:
            sessions = [] if entry is None else [*(entry[3] or ()), entry[:3]]
        start, end = time, time + self._gap
        first = bisect_right(sessions, floor, key=_END)
        last = bisect_left(sessions, end, first, key=_START)
        if joined := sessions[first:last]:
            start, end = min(start, joined[0][0]), max(end, joined[-1][1])
        elif end <= watermark:
            return False
        is_last = last == len(sessions)
        joined_earlier = joined[:-1] if is_last else joined
        try:
            placed = start, end, merged_with(self._aggregator, joined, self._add, item)
        except Exception:
            if paged:  # The aggregator may have changed them in place before it failed.
                self._replace_paged(key, joined_earlier, joined_earlier)
            raise
        if not paged:
            sessions[first:last] = [placed]
            self._sessions.put(key, (*sessions.pop(), self._with(key, [], sessions) or None))
            if not first and not joined:
                filings[end // self._expiry.width][key] = end
        elif is_last:
            self._replace_paged(key, joined_earlier, [] if joined else [entry[:3]])
            self._sessions.put(key, (*placed, _PAGED))
        else:
            self._replace_paged(key, joined, [placed])
            if not first and not joined and self._paged.earliest(key) == end:
                # Sessions that come newest first would otherwise each be filed in a bucket of their own.
                early = roundest_between(watermark, end)
                filings[early // self._expiry.width][key] = early
        return True

    def _with(self, key: Any, earlier: Any, sessions: list[Span]) -> Any:
        """What a key's `earlier` is with these sessions at its end."""
        if earlier is not _PAGED:
            earlier += sessions
            if len(earlier) <= _MOST_LISTED:
                return earlier
            sessions = earlier
        self._replace_paged(key, [], sessions)
        return _PAGED

    def _replace_paged(self, key: Any, old: list[Span], new: list[Span]) -> None:
        for _, end, _ in old:
            self._paged.remove(key, end)
        for start, end, accumulator in new:
            self._paged.add(key, (end, start, accumulator))

    def advance(self, watermark: int, limit: int) -> bool:
        if self.next_due() <= watermark:
            self._emit_on_time(self._close(watermark, limit))
        return self.next_due() > watermark and super().advance(watermark, limit)

    def _close(self, watermark: int, limit: int) -> list[WindowResult[Any, Any]]:
        """Closes sessions in the order of their ends, and files again the keys that have more."""
        table, result, width = self._sessions, self._aggregator.result, self._expiry.width
        changed, recent, older, delete = table.changed, table.changed.get, table.saved.get, table.delete
        results: list[WindowResult[Any, Any]] = []
        filings: Filings = defaultdict(dict)
        for time, keys in self._expiry.due(watermark, limit, filings):
            if table.on_disk:
                table.load(keys)
            for key in keys:
                entry = recent(key) or older(key)
                if entry is None:
                    continue
                start, end, accumulator, earlier = entry
                if earlier is _PAGED:
                    end = self._close_paged(key, entry, time, results)
                    filings[end // width][key] = end
                    continue
                if earlier is not None:
                    start, end, accumulator = earlier[0]
                if end <= time:
                    try:
                        results.append(WindowResult(key, result(accumulator), start, end))
                    except Exception as error:
                        self.guard.reject((key, accumulator), error)
                    if earlier is None:
                        delete(key)
                        continue
                    del earlier[0]
                    changed[key] = (entry[0], entry[1], entry[2], earlier or None)
                    end = earlier[0][1] if earlier else entry[1]
                filings[end // width][key] = end
        return results

    def _close_paged(self, key: Any, entry: Any, time: int, results: list[WindowResult[Any, Any]]) -> int:
        """Closes the key's first session if that is due, and returns the end of the one that is first then."""
        for end, start, accumulator in self._paged.take_before(key, time + 1, 1)[0]:
            try:
                results.append(WindowResult(key, self._aggregator.result(accumulator), start, end))
            except Exception as error:
                self.guard.reject((key, accumulator), error)
        if (first_end := self._paged.earliest(key)) is not None:
            return first_end
        self._sessions.put(key, (*entry[:3], None))
        last_end: int = entry[1]
        return last_end
