"""The timers of a `process` step."""

from typing import Any

from flowlet.core.process import Timer
from flowlet.state.keyed import KeyedState
from flowlet.state.nested import PairTable
from flowlet.state.timers import TimerQueue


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
