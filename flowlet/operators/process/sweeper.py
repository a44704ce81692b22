"""Removes expired state that no call comes back for."""

from collections.abc import Container

from flowlet.state.agenda import NEVER
from flowlet.state.keyed import KeyedState

from .handles import KINDS, Handle
from .scope import Scope


class Sweeper:
    def __init__(self, state: KeyedState, in_use: Container[object] = ()) -> None:
        """The keys `in_use` have calls running, and the sweep waits for them."""
        self.scope = Scope(state.table)
        self.handles: dict[str, Handle] = {}
        self._in_use = in_use

    def next_ms(self, *, in_event_time: bool) -> int:
        """When there is something to do."""
        due = self.scope.expiries[in_event_time].due_by(NEVER)
        return NEVER if due is None or due[1][0] in self._in_use else due[0]

    def sweep(self, now_ms: int, watermark: int, limit: int) -> None:
        scope = self.scope
        scope.start(now_ms)
        scope.position_ms = watermark
        for in_event_time, time in ((False, now_ms), (True, watermark)):
            agenda = scope.expiries[in_event_time]
            while (due := agenda.due_by(time)) and limit > 0 and due[1][0] not in self._in_use:
                limit -= 1
                scope.key, place = due[1]
                found = scope.deadline(place)
                assert found is not None
                if found[0] <= time:
                    self._handle(place[0])._remove(place[1])
                else:
                    agenda.delete(due)
                    scope.file(place, found[0], in_event_time)

    def _handle(self, name: str) -> Handle:
        if name not in self.handles:
            self.handles[name] = KINDS[name.partition(" ")[0]](self.scope, name, None)
        return self.handles[name]
