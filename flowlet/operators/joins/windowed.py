"""Pairs all of a key's left and right records in a window, when the watermark ends it."""

from flowlet.core.times import START_OF_TIME
from flowlet.windows import Calendar, Session, Sliding, Tumbling, window_finder

from ..base import Context
from ..key_zones import KeyZones
from .base import Join, both_sides

# A job's note: the window's start, and the positions that the pairing has reached on each side.
Note = tuple[int, int, int]

# In place of the left position, once only the clearing is left.
_PAIRED = -1


class WindowJoin(Join):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sides = both_sides(context)

    def _carry_out(self, key: object, due: int, note: Note) -> Note | None:
        start, left_at, right_at = note
        if left_at != _PAIRED:
            left_at, right_at = self._pair_up(key, start, due, left_at, right_at)
        if left_at == _PAIRED and self._clear(key, start, due):
            return None
        return start, left_at, right_at

    def _pair_up(self, key: object, start: int, end: int, left_at: int, right_at: int) -> tuple[int, int]:
        """Emits some pairs, each left with every right in turn, and returns where to go on."""
        left, right = self._sides
        rights, rest_of_rights = right.read(key, start, end, right_at, self._room)
        if not rights:
            return _PAIRED, 0
        rows = 1 if right_at or rest_of_rights else self._room // len(rights)
        lefts, rest_of_lefts = left.read(key, start, end, left_at, rows)
        thaw = self._freezer.thaw
        pairs = [(thaw(one[1]), thaw(other[1])) for one in lefts for other in rights]
        # Later steps see the time just before the window's end, whichever watermark happened to close it.
        self._emit(pairs, [end - 1] * len(pairs), end - 1)
        return (left_at, rest_of_rights) if lefts and rest_of_rights else (rest_of_lefts or _PAIRED, 0)

    def _clear(self, key: object, start: int, end: int) -> bool:
        """Drops some of the records that no later window holds, and says whether that was all."""
        return self._drop_before(key, end)

    def _drop_before(self, key: object, stop: int) -> bool:
        for side in self._sides:
            dropped, more = side.take_before(key, stop, max(1, self._room))
            self._room -= len(dropped)
            if more:
                return False
        return True


class TumblingJoin(WindowJoin):
    def __init__(self, context: Context, assigner: Tumbling | Calendar) -> None:
        super().__init__(context)
        self._windows_of = window_finder(assigner)
        # The window of the record in hand, which most likely is that of the next too.
        self._start = self._end = 0

    def _is_late(self, key: object, time: int, watermark: int) -> bool:
        if not self._start <= time < self._end:
            [(self._start, self._end)] = self._windows_of(time)
        return watermark >= self._end

    def _take(self, side: int, key: object, time: int, frozen: object, watermark: int) -> None:
        if key is not None:
            self._sides[side].add(key, (time, frozen, False))
            self._due.put((self._end, key), (self._start, 0, 0))


class ZonedJoin(TumblingJoin):
    """Calendar windows in each key's own zone."""

    def __init__(self, context: Context, assigner: Calendar) -> None:
        super().__init__(context, assigner)
        self._zones = KeyZones(context, assigner)

    def _is_late(self, key: object, time: int, watermark: int) -> bool:
        if key is None:  # It matches nothing, and has no zone.
            return False
        self._start, self._end, _ = self._zones.window_of(key, time, watermark)
        return watermark >= self._end

    def advance(self, watermark: int, limit: int) -> bool:
        if done := super().advance(watermark, limit):
            self._zones.forget(watermark)
        return done


class SlidingJoin(WindowJoin):
    """A record is stored once, and schedules only its first open window. Each window schedules the next."""

    def __init__(self, context: Context, assigner: Sliding) -> None:
        super().__init__(context)
        self._size = assigner.size_ms
        self._every = assigner.every_ms

    def _is_late(self, key: object, time: int, watermark: int) -> bool:
        return time < self._last_start(time) + self._size <= watermark

    def _take(self, side: int, key: object, time: int, frozen: object, watermark: int) -> None:
        start = self._first_start(max(time, watermark))
        if key is not None and start <= time:
            self._sides[side].add(key, (time, frozen, False))
            self._due.put((start + self._size, key), (start, 0, 0))

    def _clear(self, key: object, start: int, end: int) -> bool:
        if not self._drop_before(key, start + self._every):
            return False
        earliest = [time for side in self._sides if (time := side.earliest(key)) is not None]
        if earliest:
            # Windows that hold one side only are skipped, up to the one that clears a record.
            start = self._last_start(min(earliest))
            if len(earliest) == 2:
                start = min(start, self._first_start(max(end, *earliest)))
            self._due.put((start + self._size, key), (start, 0, 0))
        return True

    def _first_start(self, time: int) -> int:
        """Of the windows that end after `time`."""
        return self._last_start(time - self._size) + self._every

    def _last_start(self, time: int) -> int:
        return time - time % self._every


class SessionJoin(WindowJoin):
    """Sessions are not stored: one ends `gap` after a record that no other follows within that time."""

    def __init__(self, context: Context, assigner: Session) -> None:
        super().__init__(context)
        self._gap = assigner.gap_ms

    def _is_late(self, key: object, time: int, watermark: int) -> bool:
        # All that waits is in an open session, so a record that has a neighbour joins one.
        return time + self._gap <= watermark and not self._has_any(key, time - self._gap + 1, time + self._gap)

    def _take(self, side: int, key: object, time: int, frozen: object, watermark: int) -> None:
        if key is not None:
            self._sides[side].add(key, (time, frozen, False))
            if time + self._gap > watermark:
                self._due.put((time + self._gap, key), (START_OF_TIME, 0, 0))

    def _carry_out(self, key: object, due: int, note: Note) -> Note | None:
        return None if self._has_any(key, due - self._gap + 1, due) else super()._carry_out(key, due, note)

    def _has_any(self, key: object, start: int, stop: int) -> bool:
        return any(side.read(key, start, stop, 0, 1)[0] for side in self._sides)
