"""The part of a source's step that drops the records whose id its inbox has accepted before."""

import asyncio
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.clock import Alarm
from flowlet.core.times import START_OF_TIME

from .base import Context, Operator
from .remembered import Remembered

_IDS = "ids"


class Repeats:
    """A record is judged by the time at which it was accepted, so neither a queue nor a crash changes the verdict.

    The step's own alarm is for its watermark, so this asks for a turn through `has_work`.
    """

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._context: Context = operator.context
        self._seen: Remembered | None = None
        self._running = False
        self._alarm: Alarm | None = None
        self._alarm_ms: int | None = None

    def until_ms(self, request: Any) -> int | None:
        """Until when this id is remembered. That may have passed."""
        return None if self._seen is None else self._seen.entries.peek(request)

    def recover(self) -> None:
        """Ids outlast the `id` that gave them."""
        if any(name == _IDS for name, _ in self._context.state.scope.catalog.tables):
            self._seen = Remembered(self._context.state, _IDS)
            self._seen.recover()
            self._alarm_ms = self._seen.alarm_ms()

    def drop(self, batch: Batch, accepted_ms: int, until_ms: int) -> Batch:
        ids, records = zip(*batch.values)
        seen = self._seen = self._seen or Remembered(self._context.state, _IDS)
        seen.forget(accepted_ms, 2 * len(batch))  # However busy it is, ids go faster than they come.
        seen.entries.load(ids)
        changed, older = seen.entries.changed, seen.entries.saved.get
        new, repeated = [], []
        for index, request in enumerate(ids):
            if (changed.get(request) or older(request, START_OF_TIME)) > accepted_ms:
                repeated.append(index)
            else:
                changed[request] = until_ms
                new.append(request)
        seen.expire(new, until_ms)
        self._set_alarm(seen.alarm_ms())
        return batch.with_values(list(records)).without(repeated)

    def forget(self) -> None:
        """A piece at a time, with a rest between, so that a stop need not wait for all."""
        assert self._seen is not None
        waiting = (batch.origin.ids_ms for batch in self._context.host.waiting() if batch.origin)
        self._seen.forget(min([self._context.clock.now_ms(), *(times[0] for times in waiting if times)]))
        self._operator.has_work = False
        self._set_alarm(self._seen.alarm_ms())

    async def run(self) -> None:
        """Keeps the alarm for the life of the run."""
        self._running, at_ms, self._alarm_ms = True, self._alarm_ms, None
        try:
            self._set_alarm(at_ms)
            await asyncio.Future()
        finally:
            self._set_alarm(None)
            self._running = False

    def _set_alarm(self, at_ms: int | None) -> None:
        if at_ms != self._alarm_ms:
            if self._alarm is not None:
                self._alarm.cancel()
            armed = self._running and at_ms is not None
            self._alarm_ms, self._alarm = at_ms, self._context.clock.call_at(at_ms or 0, self._ring) if armed else None

    def _ring(self) -> None:
        self._alarm = self._alarm_ms = None
        self._operator.has_work = True
        self._context.host.wake()
