"""What all joins share: frozen records that wait, and work that falls due with the watermark."""

from abc import ABC, abstractmethod
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.times import END_OF_TIME, START_OF_TIME
from flowlet.state.timelines import Timelines
from flowlet.state.timers import TimerQueue

from ..base import Context, Operator
from ..key_by import keys_of
from ..key_zones import NoZone
from ..late import divert_late
from .frozen import Freezer

# The other side is 1.
LEFT = 0

# How much a call may do for each record it is offered. The task sizes its offers by the time they take.
_ROOM_PER_RECORD = 4
_LEAST_ROOM = 16


def both_sides(context: Context) -> tuple[Timelines, Timelines]:
    """An entry is a time, a frozen record, and whether it is still to be reported as unmatched."""
    return Timelines(context.state.table, "left"), Timelines(context.state.table, "right")


class Join(Operator, ABC):
    """A job too long for one call stays in the queue with a note of how far it has come.

    All that is due is done before the next record is taken, so a checkpoint can fall anywhere.
    """

    # By side: whether a late record is taken all the same.
    _takes_late = False, False

    def __init__(self, context: Context, queue: type[TimerQueue] = TimerQueue, lag_ms: int = 0) -> None:
        super().__init__(context)
        self._freezer = Freezer(context.step)
        self._due = context.state.table("agenda", queue)
        # How far the output's watermark trails the input's.
        self._lag_ms = lag_ms
        # How many more records this call may emit or clear.
        self._room = 0
        self._pairs: list[tuple[Any, Any]] = []
        self._times: list[int] = []
        # The input's watermark just before each pair.
        self._watermarks: list[int] = []

    @abstractmethod
    def _is_late(self, key: Any, time: int, watermark: int) -> bool: ...

    @abstractmethod
    def _take(self, side: int, key: Any, time: int, frozen: Any, watermark: int) -> None:
        """Takes a record that is not late, or whose side takes late ones."""

    @abstractmethod
    def _carry_out(self, key: Any, due: int, note: Any) -> Any:
        """Does at least some of a job. Returns the note to go on from, or None when it is done."""

    def recover(self, memo: Any, unfinished: list[Batch]) -> None:
        self.has_work = self._due.look() <= self.watermark

    def next_due(self) -> int:
        return self._due.next_ms

    def process(self, batch: Batch, port: int) -> int:
        assert batch.timestamps is not None
        size = len(batch)
        watermarks = batch.watermarks or [self.watermark] * size
        self._room = _LEAST_ROOM + _ROOM_PER_RECORD * size
        queue, is_late, take, freeze = self._due, self._is_late, self._take, self._freezer.freeze
        late: list[int] = []
        taken, takes_late = 0, self._takes_late[port]
        for record, key, time, watermark in zip(batch.values, keys_of(batch), batch.timestamps, watermarks):
            if self._room <= 0 or (watermark >= queue.next_ms and not self._catch_up(watermark)):
                break
            try:
                behind = is_late(key, time, watermark)
                frozen = freeze(record) if takes_late or not behind else None
            except TypeError as error:
                self.guard.reject(record, error)
            except NoZone as failure:
                self.guard.reject(record, failure.error)
            else:
                if behind:
                    late.append(taken)
                if takes_late or not behind:
                    take(port, key, time, frozen, watermark)
            taken += 1
        self._flush()
        if late:
            missed = [watermarks[index] for index in late]
            divert_late(self.context, batch.pick(late).with_watermarks(self._lagging(missed)), missed, used=takes_late)
        return taken

    def advance(self, watermark: int, limit: int) -> bool:
        self._room = limit
        done = self._catch_up(watermark)
        if done:
            self.watermark = watermark
        self._flush()
        if done:
            self.outputs.advance(watermark if watermark == END_OF_TIME else watermark - self._lag_ms)
        return done

    def work(self, limit: int) -> None:
        self.advance(self.watermark, limit)

    def _catch_up(self, watermark: int) -> bool:
        """Does what is due, as far as there is room, and says whether that was all."""
        queue = self._due
        while queue.next_ms <= watermark and (job := queue.due_by(watermark)) is not None:
            if self._room <= 0:
                return False
            note = self._carry_out(job[1], job[0], queue.peek(job))
            self._room -= 1
            if note is None:
                queue.delete(job)
            else:
                queue.put(job, note)
        return True

    def _emit(self, pairs: list[tuple[Any, Any]], times: list[int], watermark: int) -> None:
        self._pairs += pairs
        self._times += times
        self._watermarks += [watermark] * len(pairs)
        self._room -= len(pairs)

    def _flush(self) -> None:
        self.has_work = self._due.next_ms <= self.watermark
        if self._pairs:
            batch = Batch(self._pairs, self._times, None, self._lagging(self._watermarks))
            self._pairs, self._times, self._watermarks = [], [], []
            self.outputs.emit(batch)

    def _lagging(self, watermarks: list[int]) -> list[int] | None:
        if not self.context.watermarks_wanted:
            return None
        lag_ms = self._lag_ms
        return [max(watermark - lag_ms, START_OF_TIME) for watermark in watermarks] if lag_ms else watermarks
