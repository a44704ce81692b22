"""What `process` needs whether its function is plain or async."""

from collections.abc import Container
from copy import deepcopy
from types import MappingProxyType
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.keys import KEY_GROUPS
from flowlet.core.process import Timer
from flowlet.operators.base import Context, Operator
from flowlet.operators.guard import Misuse
from flowlet.state.keyed import KeyedState
from flowlet.state.kinds import BroadcastTable, PairTable
from flowlet.state.timers import NEVER, TimerQueue

from .function import Function, refuse_coroutine
from .handles import BroadcastState
from .sweeper import Sweeper

# A value, its timestamp, key and watermark, and its port.
Row = tuple[Any, int | None, Any, int, str]


class Timers:
    """One key's timers for one time fire in the order they were set."""

    def __init__(self, state: KeyedState) -> None:
        # {(time, key): {tag: the event time of the call that set it}}
        self.event = state.table("event timers", TimerQueue)
        self.processing = state.table("processing timers", TimerQueue)
        # {(key, tag): (time, whether in event time)}
        self._tagged = state.table("timer tags", PairTable)

    def set(self, key: Any, tag: Any, at_ms: int, in_event_time: bool, timestamp_ms: int | None) -> None:
        if tag is not None:
            if (old := self._tagged.peek((key, tag))) is not None:
                self._remove(key, tag, *old)
            self._tagged.changed[key, tag] = (at_ms, in_event_time)
        queue = self.event if in_event_time else self.processing
        tags = queue.peek((at_ms, key), {})
        tags.setdefault(tag, timestamp_ms)
        queue.put((at_ms, key), tags)

    def cancel(self, key: Any, tag: Any) -> None:
        if (old := self._tagged.peek((key, tag))) is not None:
            self._remove(key, tag, *old)
            self._tagged.delete((key, tag))

    def take(self, queue: TimerQueue, time: int) -> tuple[Timer, int | None] | None:
        """Removes the first timer if it is due at `time`, and gives it with the event time it was set at."""
        due = queue.due_by(time)
        if due is None:
            return None
        (at_ms, key), in_event_time = due, queue is self.event
        tag, timestamp_ms = next(iter(queue.peek(due).items()))
        self._remove(key, tag, at_ms, in_event_time)
        if tag is not None:
            self._tagged.delete((key, tag))
        return Timer(key, at_ms, "event" if in_event_time else "processing", tag), timestamp_ms

    def _remove(self, key: Any, tag: Any, at_ms: int, in_event_time: bool) -> None:
        queue = self.event if in_event_time else self.processing
        tags = queue.peek((at_ms, key))
        if len(tags) == 1:
            queue.delete((at_ms, key))
        else:
            del tags[tag]
            queue.put((at_ms, key), tags)


class ProcessOperator(Operator):
    def __init__(self, context: Context, function: Function, keys_in_use: Container[object] = ()) -> None:
        super().__init__(context)
        self.function = function
        self._parallel = len(context.state.scope.groups) < KEY_GROUPS
        self.owns_keys = function.keyed or not self._parallel
        self.takes_timers = self.owns_keys and function.on_timer is not None
        self.state_names: set[str] = set()
        self.timers = Timers(context.state)
        self.sweeper = Sweeper(context.state, keys_in_use)
        self.broadcast_table = context.state.table("broadcast", BroadcastTable)
        self.broadcast_view = MappingProxyType(self.broadcast_table.entries)
        self._warned_of_last_timers = False

    def next_due(self) -> int:
        return min(self.timers.event.next_ms, self.sweeper.key_context.expiries[True].next_ms)

    def follows_clock(self) -> bool:
        return self.takes_timers or super().follows_clock()

    def ignore_last_timer(self) -> None:
        if not self._warned_of_last_timers:
            self._warned_of_last_timers = True
            self.context.log.warning(
                "a timer was set after the input had ended, and will not fire. "
                "A call that finds ctx.watermark_ms == 2**62 should finish its work at once"
            )

    def _on_timer(self, timer: Timer, ctx: Any) -> Any:
        if self.function.on_timer is None:
            raise Misuse("a stored timer is due, but the method on_timer(timer, ctx) is gone: bring it back")
        return self.function.on_timer(timer, ctx)

    def _timestamp_of(self, timer: Timer, set_at_ms: int | None, position_ms: int) -> int | None:
        """A processing-time timer has no event time of its own, and gets the earliest that is not late."""
        if timer.time == "event":
            return timer.at_ms
        if not self.function.timed:
            return None
        return position_ms if set_at_ms is None else max(set_at_ms, position_ms)

    def _take_broadcast(self, records: list[Any]) -> None:
        method, state = self.function.on_input[1], BroadcastState(self.broadcast_table)
        for record in records:
            try:
                refuse_coroutine(method(self._own_copy(record), state))
            except Exception as error:
                self.guard.reject(record, error)

    def _own_copy(self, broadcast_record: Any) -> Any:
        """The subtasks receive one object, and each may store it and change it."""
        return deepcopy(broadcast_record) if self._parallel else broadcast_record

    def _set_alarm(self, *, for_timers: bool = True) -> None:
        timer_ms = self.timers.processing.look() if for_timers else NEVER
        at_ms = min(timer_ms, self.sweeper.next_ms(in_event_time=False))
        self.alarm_ms = None if at_ms == NEVER else at_ms

    def _emit(self, rows: list[Row], *, with_watermarks: bool) -> None:
        if not rows:
            return
        values, timestamps, keys, watermarks, ports = zip(*rows)
        timed = self.function.timed
        batch = Batch(
            list(values),
            list(timestamps) if timed else None,
            list(keys) if self.function.keyed else None,
            list(watermarks) if timed and with_watermarks else None,
        )
        if ports.count(ports[0]) == len(ports):
            self.outputs.emit(batch, ports[0])
            return
        for port in dict.fromkeys(ports):
            self.outputs.emit(batch.select([each == port for each in ports]), port)
