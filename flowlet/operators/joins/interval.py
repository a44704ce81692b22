"""Pairs a record, as it comes, with those of the other side that are near it in time."""

from typing import Any

from flowlet.state.timers import PairTimerQueue

from ..base import Context
from .base import LEFT, Join, both_sides

# A job in the queue is to clear one side of a key, or else to emit the matches that did not fit in one call.
_MORE_MATCHES = 2


class IntervalJoin(Join):
    def __init__(self, context: Context, lower_ms: int, upper_ms: int, outer: tuple[bool, bool]) -> None:
        # By side: a record at t matches the other side's in `[t + start, t + stop)`, so it expires at `t + stop`.
        self._reach = (lower_ms, upper_ms + 1), (-upper_ms, -lower_ms + 1)
        # By side: whether its records that find no match are emitted.
        self._outer = outer
        # A pair has a record that is on time. Only a record without a match is emitted after its time has passed.
        waits = [stop - 1 for (_, stop), emitted in zip(self._reach, outer) if emitted]
        super().__init__(context, PairTimerQueue, lag_ms=max([0, *waits]))
        self._sides = both_sides(context)

    def _is_late(self, key: Any, time: int, watermark: int) -> bool:
        return time < watermark

    def _take(self, side: int, key: Any, time: int, frozen: Any, watermark: int) -> None:
        if key is None:
            if self._outer[side]:
                self._emit_unmatched(side, [(time, frozen, True)], watermark)
            return
        matches, position = self._pair_up(side, key, time, frozen, 0, watermark)
        entry = time, frozen, self._outer[side] and not matches
        expiry = time + self._reach[side][1]
        if expiry > watermark:
            self._sides[side].add(key, entry)
            self._due.put((expiry, (key, side)), ())
        elif entry[2]:
            self._emit_unmatched(side, [entry], watermark)
        if position:
            self._due.put((watermark, (key, _MORE_MATCHES)), (side, time, frozen, position))

    def _carry_out(self, key: Any, due: int, note: Any) -> Any:
        key, job = key
        if job != _MORE_MATCHES:
            return None if self._expire(job, key, due) else note
        side, time, frozen, position = note
        _, position = self._pair_up(side, key, time, frozen, position, due)
        return (side, time, frozen, position) if position else None

    def _pair_up(self, side: int, key: Any, time: int, frozen: Any, position: int, watermark: int) -> tuple[int, int]:
        """Emits some of a record's matches. Returns how many, and the position of the rest."""
        start, stop = self._reach[side]
        other = 1 - side
        matches, position = self._sides[other].read(
            key, time + start, time + stop, position, max(1, self._room), self._outer[other]
        )
        if matches:
            thaw = self._freezer.thaw
            if side == LEFT:
                pairs = [(thaw(frozen), thaw(match[1])) for match in matches]
            else:
                pairs = [(thaw(match[1]), thaw(frozen)) for match in matches]
            self._emit(pairs, [max(time, match[0]) for match in matches], watermark)
        return len(matches), position

    def _expire(self, side: int, key: Any, due: int) -> bool:
        expired, more = self._sides[side].take_before(key, due - self._reach[side][1] + 1, max(1, self._room))
        if expired:
            unmatched = [entry for entry in expired if entry[2]]
            self._room -= len(expired) - len(unmatched)
            if unmatched:
                # Later steps see the time just before the expiry, whichever watermark happened to bring it.
                self._emit_unmatched(side, unmatched, due - 1)
        return not more

    def _emit_unmatched(self, side: int, entries: list[tuple[int, Any, bool]], watermark: int) -> None:
        records = [self._freezer.thaw(entry[1]) for entry in entries]
        pairs = [(record, None) if side == LEFT else (None, record) for record in records]
        self._emit(pairs, [entry[0] for entry in entries], watermark)
