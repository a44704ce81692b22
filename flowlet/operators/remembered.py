"""State that is kept by a request's id until a set time: the ids that an inbox has seen, and the answers to them."""

from typing import Any

from flowlet.state.keyed import KeyedState
from flowlet.state.table import StateTable
from flowlet.state.timers import NEVER, TimerQueue

# So that a busy step wakes for expired ids once a second, and not for each.
_GRAIN_MS = 1000
# Timers are read back from disk a page at a time.
_IDS_PER_TIMER = 64
_FORGOTTEN_AT_ONCE = 256


def alarm_for(expiries: TimerQueue) -> int | None:
    due_ms = expiries.next_ms
    return None if due_ms == NEVER else due_ms + -due_ms % _GRAIN_MS


class Remembered:
    """`entries` is `{id: until_ms}` or `{id: (until_ms, value)}`. Ids that come together share a timer.

    A timer lies under `(until_ms, its first id)`, and holds None or a list of the other ids.
    """

    def __init__(self, state: KeyedState, name: str) -> None:
        self.entries = state.table(name, StateTable)
        self._expiries = state.table("expiries", TimerQueue)

    def recover(self) -> None:
        self._expiries.look()

    def alarm_ms(self) -> int | None:
        """When to call `forget`. Timers that have spilled stay on disk until then, or they would spill again."""
        return alarm_for(self._expiries)

    def expire(self, ids: list[Any], until_ms: int) -> None:
        """They have just been put, each for the first time with this end."""
        for start in range(0, len(ids), _IDS_PER_TIMER):
            self._expiries.put((until_ms, ids[start]), ids[start + 1 : start + _IDS_PER_TIMER] or None)

    def forget(self, now_ms: int, limit: int = _FORGOTTEN_AT_ONCE) -> None:
        entries, expiries = self.entries, self._expiries
        while limit > 0 and expiries.next_ms <= now_ms and (due := expiries.due_by(now_ms)) is not None:
            until_ms, first = due
            ids = [first, *(expiries.peek(due) or ())]
            expiries.delete(due)
            entries.load(ids)
            for each in ids:
                entry = entries.peek(each)
                if (entry[0] if type(entry) is tuple else entry) == until_ms:  # Or the id has been used again.
                    entries.delete(each)
            limit -= len(ids)
