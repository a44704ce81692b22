"""Removes expired state that no call comes back for."""

from collections.abc import Container

from flowlet.state.keyed import KeyedState
from flowlet.state.timers import NEVER

from .handles import Handle, Value
from .key_context import KeyContext
from .lists import List
from .maps import Map

KINDS: dict[str, type[Handle]] = {"value": Value, "list": List, "map": Map}


class Sweeper:
    def __init__(self, state: KeyedState, in_use: Container[object] = ()) -> None:
        """The keys `in_use` have calls running, and the sweep waits for them."""
        self.key_context = KeyContext(state.table)
        self.handles: dict[str, Handle] = {}
        self._in_use = in_use

    def next_ms(self, *, in_event_time: bool) -> int:
        """When there is something to do."""
        due = self.key_context.expiries[in_event_time].due_by(NEVER)
        return NEVER if due is None or due[1][0] in self._in_use else due[0]

    def sweep(self, now_ms: int, watermark: int, limit: int) -> None:
        key_context = self.key_context
        key_context.start(now_ms)
        key_context.position_ms = watermark
        for in_event_time, time in ((False, now_ms), (True, watermark)):
            queue = key_context.expiries[in_event_time]
            while (due := queue.due_by(time)) and limit > 0 and due[1][0] not in self._in_use:
                limit -= 1
                key_context.key, place = due[1]
                self._handle(place[0])._revisit(place[1])

    def _handle(self, name: str) -> Handle:
        if name not in self.handles:
            self.handles[name] = KINDS[name.partition(" ")[0]](self.key_context, name, None)
        return self.handles[name]
