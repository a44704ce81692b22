"""Drops a record if an equal one, less than some time away, has been let through."""

from bisect import bisect_right
from dataclasses import replace
from itertools import repeat
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.comparable import comparable
from flowlet.core.frame import to_list
from flowlet.core.selectors import Selector
from flowlet.state.kinds import PairTable
from flowlet.state.table import StateTable
from flowlet.state.timers import PairTimerQueue, TimerQueue

from .base import Context, Operator
from .key_by import KeyBy
from .remembered import alarm_for


class KeyByValue(KeyBy):
    """Its keys are what `distinct` compares. Failures bear the name of that step, since the user declared no other."""

    def __init__(self, context: Context, selector: Selector, step: str) -> None:
        super().__init__(context, selector)
        self.guard = replace(context.guard, step=step)

    def _keys_of_rows(self, batch: Batch) -> tuple[Batch, Any]:
        return self.guard.select_keys(self._selector, batch, comparable)


class Distinct(Operator):
    """`seen` has the time at which a value was let through, or a sorted list of them. Each entry has one timer.

    No record counts as earlier than its watermark, so a time that has expired matches none, swept or not.
    """

    def __init__(self, context: Context, selector: Selector | None, within_ms: int, timed: bool) -> None:
        """With a `selector`, an entry is under `(key, value)`. Without one, the keys are the values."""
        super().__init__(context)
        self._values = None if selector is None else KeyByValue(context, selector, context.step)
        self._within_ms = within_ms
        self._timed = timed
        self._seen = context.state.table("seen", PairTable if selector else StateTable)
        # {(when one of its times expires, the entry's key in `seen`): None}
        self._expiries = context.state.table("expiries", PairTimerQueue if selector else TimerQueue)

    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        self._expiries.look()
        self._review()

    def follows_clock(self) -> bool:
        return not self._timed

    def process(self, batch: Batch, port: int) -> None:
        if self._values is None:
            ids = _listed(batch.keys)
        else:
            batch, values = self._values.keys_for(batch)
            ids = list(zip(_listed(batch.keys), _listed(values)))
        now = self._now()
        self._forget(now, 2 * len(ids))  # However busy it is, values go faster than they come.
        times = _listed(batch.timestamps) if self._timed else repeat(now)
        watermarks = _listed(batch.watermarks) if self._timed and batch.watermarks is not None else repeat(now)
        self._seen.load(ids)
        changed, older, within, expire = self._seen.changed, self._seen.saved.get, self._within_ms, self._expiries.put
        passed = []
        for index, (each, time, watermark) in enumerate(zip(ids, times, watermarks)):
            if time < watermark:
                time = watermark
            if (known := changed.get(each)) is None:
                known = older(each)
            if known is None:
                changed[each] = time
                expire((time + within, each), None)
            elif type(known) is int:
                if -within < time - known < within:
                    continue
                changed[each] = time if known + within <= watermark else sorted((known, time))
            else:
                at = bisect_right(known, time - within)
                if at < len(known) and known[at] < time + within:
                    continue
                known.insert(at, time)
                del known[: bisect_right(known, watermark - within)]
                changed[each] = known
            passed.append(index)
        self.outputs.emit(batch if len(passed) == len(ids) else batch.pick(passed))
        self._review()

    def advance(self, watermark: int, limit: int) -> bool:
        super().advance(watermark, limit)
        self._review()
        return True

    def work(self, limit: int) -> None:
        self._forget(self._now(), limit)
        self._review()

    def _now(self) -> int:
        return self.watermark if self._timed else self.context.clock.now_ms()

    def _forget(self, now: int, limit: int) -> None:
        seen, expiries = self._seen, self._expiries
        ids: list[Any] = []
        while len(ids) < limit and expiries.next_ms <= now and (due := expiries.due_by(now)) is not None:
            expiries.delete(due)
            ids.append(due[1])
        seen.load(ids)
        for each in ids:
            known = seen.peek(each)
            if (until := (known if type(known) is int else known[-1]) + self._within_ms) > now:
                expiries.put((until, each), None)
            else:
                seen.delete(each)

    def _review(self) -> None:
        if self._timed:
            self.has_work = self._expiries.next_ms <= self.watermark
        else:
            self.alarm_ms = alarm_for(self._expiries)


def _listed(column: Any) -> list[Any]:
    """A frame's columns are Series."""
    return column if isinstance(column, list) else to_list(column)
