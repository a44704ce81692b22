"""Pairs each left record with the version of its key that was in force at its time."""

from typing import Any

from flowlet.state.table import StateTable
from flowlet.state.timelines import Timelines
from flowlet.state.timers import NEVER

from ..base import Context
from .base import LEFT, Join

# What is due for one key at one time: the left records of the millisecond before, whether earlier ones of those
# are in the overflow, and the version that then comes into force, as a tuple of one or none.
Note = tuple[tuple[Any, ...], bool, tuple[Any, ...]]

_NOTHING: Note = (), False, ()
# A note is copied for each record and stored whole, so it stays small.
_MOST_IN_A_NOTE = 16


class AsofJoin(Join):
    """Both sides wait in the queue, which replays them in time order. So a key has one version behind the watermark."""

    _takes_late = False, True

    def __init__(self, context: Context, tolerance_ms: int | None) -> None:
        super().__init__(context)
        self._tolerance = tolerance_ms
        # Each key's version in force: its time, its frozen record, and when the queue next looks at its age, or NEVER.
        self._versions = context.state.table("versions", StateTable)
        # Of `(their time, a full tuple of left records)`.
        self._overflow = Timelines(context.state.table, "overflow")

    def _is_late(self, key: Any, time: int, watermark: int) -> bool:
        return time < watermark

    def _take(self, side: int, key: Any, time: int, frozen: Any, watermark: int) -> None:
        queue = self._due
        if key is None:
            if side == LEFT:
                self._emit([(self._freezer.thaw(frozen), None)], [time], watermark)
        elif side == LEFT:
            lefts, overflowed, version = queue.peek(job := (time + 1, key), _NOTHING)
            if len(lefts) >= _MOST_IN_A_NOTE:
                self._overflow.add(key, (time, lefts))
                lefts, overflowed = (), True
            queue.put(job, ((*lefts, frozen), overflowed, version))
        elif time > watermark:
            lefts, overflowed, _ = queue.peek(job := (time, key), _NOTHING)
            queue.put(job, (lefts, overflowed, (frozen,)))
        elif self._tolerance is None or time + self._tolerance >= watermark:
            # No left record that waits is before the watermark, so this is in time for them all.
            self._install(key, time, frozen, self._versions.peek(key))

    def _carry_out(self, key: Any, due: int, note: Note) -> Note | None:
        lefts, overflowed, version = note
        current = self._versions.peek(key)
        if overflowed:
            [(_, earlier)], more = self._overflow.take_before(key, due, 1)
            self._pair_up(earlier, current, due - 1)
            return lefts, more, version
        if lefts:
            self._pair_up(lefts, current, due - 1)
        if version:
            self._install(key, due, version[0], None if current is None or current[2] <= due else current)
        elif current is not None and current[2] <= due:
            assert self._tolerance is not None
            if current[0] + self._tolerance < due:
                self._versions.delete(key)
            else:
                self._install(key, current[0], current[1], None)
        return None

    def _pair_up(self, lefts: tuple[Any, ...], current: Any, time: int) -> None:
        thaw, version = self._freezer.thaw, None if current is None else current[1]
        # Later steps see the pairs' own time, whichever watermark happened to bring them.
        self._emit([(thaw(left), thaw(version)) for left in lefts], [time] * len(lefts), time)

    def _install(self, key: Any, time: int, frozen: Any, current: Any) -> None:
        """It inherits the look that `current` is waiting for, so a key's versions do not cost a timer each."""
        if current is not None:
            if time >= current[0]:
                self._versions.put(key, (time, frozen, current[2]))
        elif self._tolerance is None:
            self._versions.put(key, (time, frozen, NEVER))
        else:
            expiry = time + self._tolerance + 1
            self._versions.put(key, (time, frozen, expiry))
            self._due.put((expiry, key), self._due.peek((expiry, key), _NOTHING))
