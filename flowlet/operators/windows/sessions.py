"""Session windows that fire once."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import reduce
from operator import itemgetter
from typing import Any

from flowlet.agg.aggregation import Aggregation
from flowlet.core.batch import Batch
from flowlet.core.results import WindowResult
from flowlet.state.table import StateTable
from flowlet.windows import Session

from ..base import Context
from ..fold import inputs_of
from ..guard import last_index
from ..key_by import keys_of
from .base import WindowOperator
from .expiry import Expiry, Filings

# Stored state depends on both.
_BUCKETS_PER_GAP = 16
_NARROWEST_BUCKET_MS = 250

_START, _END = itemgetter(0), itemgetter(1)


class SessionWindows(WindowOperator):
    """A key holds `(start, end, accumulator, earlier)`: its last session, and None or a list of those before it.

    Each key is filed for expiry no later than its first session's end. A session that grows is not filed again
    until that time comes. Firing can wait for the end of a batch, because a record never joins a session that
    its own watermark has closed.
    """

    def __init__(self, context: Context, assigner: Session, aggregator: Aggregation) -> None:
        super().__init__(context, aggregator)
        self._gap = assigner.gap_ms
        self._add = aggregator.add_input
        self._sessions = context.state.table("sessions", StateTable)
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
                            accumulator, earlier = add(create(), item), earlier or []
                            earlier.append(entry[:3])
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
        entry = self._sessions.peek(key)
        sessions = [] if entry is None else [*(entry[3] or ()), entry[:3]]
        start, end = time, time + self._gap
        first = bisect_right(sessions, max(time, watermark), key=_END)
        last = bisect_left(sessions, end, first, key=_START)
        if joined := sessions[first:last]:
            start, end = min(start, joined[0][0]), max(end, joined[-1][1])
        elif end <= watermark:
            return False
        parts, aggregator = [session[2] for session in joined], self._aggregator
        accumulator = parts[0] if len(parts) == 1 else reduce(aggregator.merge, parts, aggregator.create())
        sessions[first:last] = [(start, end, self._add(accumulator, item))]
        self._sessions.put(key, (*sessions.pop(), sessions or None))
        if not first and not joined:
            filings[end // self._expiry.width][key] = end
        return True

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
