"""`process` with a function that does not await.

`self.watermark` is how far event time has come here. It moves to each timer in turn, so what a call sees does
not depend on which watermarks were merged on the way.
"""

from itertools import repeat
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.errors import StateError
from flowlet.core.times import END_OF_TIME
from flowlet.operators.base import Context
from flowlet.operators.guard import last_index
from flowlet.operators.key_by import keys_of
from flowlet.state.timers import TimerQueue

from .base import ProcessOperator
from .call import Call
from .function import Function, refuse_coroutine

# How many timers a batch may fire between its records, beyond one for each.
_SPARE_FIRINGS = 16


class _DirectCall(Call):
    """One serves all the calls of a subtask, and works on the state itself."""

    def sweep(self, limit: int) -> None:
        self._step.sweeper.sweep(self.now_ms, self.position_ms, limit)


class Process(ProcessOperator):
    def __init__(self, context: Context, function: Function) -> None:
        super().__init__(context, function)
        self._call = _DirectCall(self, context.state.table, self.timers)
        self._firings_left = 0

    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        if unfinished:
            raise StateError(
                f"the checkpoint holds unfinished async calls of step {self.context.step!r}, whose function is no "
                "longer async. Keep on_record an `async def` until the job has been stopped cleanly"
            )
        # An async function takes a watermark before it fires the timers. They are owed from its output's on.
        self.watermark = min(self.watermark, self.outputs.watermark)
        self._call.ending = memo is True or self.watermark == END_OF_TIME
        self._review()

    def memo(self) -> bool | None:
        return self._call.ending or None

    def process(self, batch: Batch, port: int) -> int | None:
        if port and self.function.broadcast:
            self._take_broadcast(batch.values)
            return None
        self._start(len(batch) + _SPARE_FIRINGS)
        taken = self._take(batch, port)
        self._flush()
        return taken

    def advance(self, watermark: int, limit: int) -> bool:
        self._start(limit)
        self._call.ending = ending = watermark == END_OF_TIME
        done = self._fire(self.timers.event, watermark)
        if done and ending:  # Before the watermark passes, so that their output is not late.
            done = self._fire(self.timers.processing, END_OF_TIME)
        if done:
            self.watermark = watermark
        self._flush()
        return done

    def work(self, limit: int) -> None:
        self._start(limit)
        if self._fire(self.timers.event, self.watermark):
            self._fire(self.timers.processing, self._call.now_ms)
        self.sweeper.sweep(self._call.now_ms, self.watermark, limit)
        self._flush()

    def _take(self, batch: Batch, port: int) -> int | None:
        method, call, queue = self.function.on_input[port], self._call, self.timers.event
        rows, strict, values = call.rows, self.context.strict, iter(batch.values)
        walks, watermarks = call.walks, batch.watermarks or repeat(self.watermark)
        columns = zip(values, keys_of(batch), batch.timestamps or repeat(None), watermarks)
        for value, key, timestamp, watermark in columns:
            if watermark >= queue.next_ms:
                # First the timers that the last record set in its own past.
                self.watermark = max(self.watermark, call.position_ms)
                if not self._fire(queue, watermark):
                    return last_index(batch.values, values)
            call.key = key
            call.timestamp_ms = timestamp
            call.position_ms = watermark
            before = len(rows)
            try:
                if (returned := method(value, call)) is not None:
                    refuse_coroutine(returned)
                if walks:
                    walks.finish()
                if strict:
                    call.check_output(before, value)
            except Exception as error:
                del rows[before:], walks[:]
                self.guard.reject(value, error)
        self.watermark = call.position_ms
        self._fire(queue, self.watermark)
        return None

    def _fire(self, queue: TimerQueue, until: int) -> bool:
        """Says whether all that is due has fired."""
        call, timers = self._call, self.timers
        while self._firings_left > 0:
            due = timers.take(queue, until)
            if due is None:
                return True
            self._firings_left -= 1
            timer = due[0]
            if queue is timers.event and timer.at_ms > self.watermark:
                self.watermark = timer.at_ms
            call.key, call.position_ms = timer.key, self.watermark
            call.timestamp_ms = self._timestamp_of(timer, due[1], self.watermark)
            before = len(call.rows)
            try:
                if (returned := self._on_timer(timer, call)) is not None:
                    refuse_coroutine(returned)
                if call.walks:
                    call.walks.finish()
                if self.context.strict:
                    call.check_output(before, None)
            except Exception as error:
                del call.rows[before:], call.walks[:]
                self.guard.reject(timer, error)
            if queue is timers.processing and not call.ending and not self._fire(timers.event, self.watermark):
                return False
        return queue.look() > until

    def _start(self, firings: int) -> None:
        self._firings_left = firings
        self._call.start(self.context.clock.now_ms())

    def _flush(self) -> None:
        rows, self._call.rows = self._call.rows, []
        self._emit(rows, with_watermarks=self.context.watermarks_wanted)
        self.outputs.advance(self.watermark)
        self._review()

    def _review(self) -> None:
        self.accepting = self.timers.event.look() > self.watermark
        self.has_work = not self.accepting or self.sweeper.next_ms(in_event_time=True) <= self.watermark
        self._set_alarm()
