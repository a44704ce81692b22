"""A bounded queue from one task to another. Its free capacity is the sender's credit."""

from collections import deque
from collections.abc import Callable
from enum import Enum
from itertools import takewhile
from typing import NamedTuple

from flowlet.core.batch import Batch
from flowlet.core.frame import Frame
from flowlet.core.sizer import Sizer
from flowlet.core.times import START_OF_TIME
from flowlet.plan.planner import ChannelId


class Signal(Enum):
    BARRIER = "barrier"
    END = "end"
    IDLE = "idle"
    ACTIVE = "active"


# An int is a watermark.
Element = Batch | int | Signal


class ChannelSnapshot(NamedTuple):
    watermark: int
    elements: list[Batch | int]


class Channel:
    """Owns the batches, watermarks and signals on their way to one task, in order, and the sender's credit.

    Putting never waits: what exceeds the credit stays as an overdraft, and the sender stops taking input.
    Credit is the number of records that fit both `capacity` and the sizer's bytes, if they are like the last ones.
    A frame's rows count as fewer records, by its `weight`. An empty channel always has credit.
    """

    def __init__(
        self, name: ChannelId, capacity: int, batch_size: int, gates_watermark: bool = True, sizer: Sizer | None = None
    ) -> None:
        self.id = name
        self.capacity = capacity
        self.credit = capacity
        self.queued = self.queued_bytes = 0
        self._consumed = 0
        self._sizer = sizer or Sizer(capacity)
        self.capacity_bytes = self._sizer.capacity_bytes
        # The bytes of one record of each queued batch, and of the batch that was put last.
        self._record_bytes: deque[int] = deque()
        self._latest_bytes = 1
        # How many records like the last ones it holds, by their bytes.
        self.fitting = self.capacity_bytes
        self.elements: deque[Element] = deque()
        self.gates_watermark = gates_watermark
        self.wake_receiver: Callable[[], None] = lambda: None
        self.wake_senders: list[Callable[[], None]] = []
        self._batch_size = batch_size
        # Less room than this is no credit. Senders cut batches to fit their credit, so if any room counted,
        # backpressure would grind batches down to single records.
        self._least_credit = max(1, min(batch_size, capacity // 2))
        # What the receiver has seen so far.
        self.watermark = START_OF_TIME
        self.idle = False
        self.ended = False

    def put(self, batch: Batch) -> None:
        record_bytes = 0
        if isinstance(batch, Frame):
            record_bytes = batch.bytes // batch.weight or 1
        elif held := batch.values or (batch.origin and list(batch.origin.failures)):
            record_bytes = int(self._sizer.bytes_per_record(held)) or 1
        if record_bytes:
            self._latest_bytes, self.fitting = record_bytes, self.capacity_bytes // record_bytes or 1
        size, most = len(batch.values), min(self._batch_size, self.fitting) * batch.ROWS_PER_CREDIT
        for part in (batch,) if size <= most else [batch.part(start, start + most) for start in range(0, size, most)]:
            self.elements.append(part)
            self._record_bytes.append(record_bytes)
        self._count(batch.weight, record_bytes)
        self.wake_receiver()

    def put_watermark(self, watermark: int) -> None:
        """Watermarks need no credit, because one with nothing after it is overwritten by the next."""
        elements = self.elements
        if elements and type(last := elements[-1]) is int:
            elements[-1] = max(last, watermark)
        else:
            elements.append(watermark)
            self.wake_receiver()

    def put_signal(self, signal: Signal) -> None:
        self.elements.append(signal)
        self.wake_receiver()

    @property
    def records(self) -> int:
        """`queued`, with all the rows of its frames."""
        return self.queued + sum(len(each) - each.weight for each in list(self.elements) if type(each) is Frame)

    def bytes_of(self, batch: Batch) -> int:
        """Of the one at the head."""
        return batch.weight * self._record_bytes[0]

    def consume(self, batch: Batch, records: int) -> None:
        """Removes the first records of the batch at the head."""
        record_bytes = self._record_bytes[0]
        if records >= len(batch.values):
            self.elements.popleft()
            self._record_bytes.popleft()
            records = batch.weight
        elif records:
            rest = self.elements[0] = batch.part(records)
            records = batch.weight - rest.weight
        had_credit = self.credit
        self._consumed += records
        self._count(-records, record_bytes)
        if self.credit and not had_credit:
            for wake in self.wake_senders:
                wake()

    def passing(self) -> Callable[[], bool]:
        """A test of whether the receiver has taken all that is here now."""
        consumed = self._consumed + self.queued
        last = takewhile(lambda element: not isinstance(element, Batch), reversed(self.elements))
        watermark = max((each for each in last if type(each) is int), default=START_OF_TIME)
        return lambda: self._consumed >= consumed and self.watermark >= watermark

    def withdraw_barrier(self) -> None:
        if Signal.BARRIER in self.elements:
            self.elements.remove(Signal.BARRIER)

    def snapshot(self) -> ChannelSnapshot:
        """Signals are left out. A barrier ends with its run, and senders give the others again after a restart."""
        return ChannelSnapshot(self.watermark, [each for each in self.elements if not isinstance(each, Signal)])

    def restore(self, snapshot: ChannelSnapshot) -> None:
        """Whatever its credit: a channel that is over it only keeps its sender waiting for longer."""
        self.watermark = snapshot.watermark
        for element in snapshot.elements:
            self.put_watermark(element) if isinstance(element, int) else self.put(element)

    def _count(self, records: int, record_bytes: int) -> None:
        self.queued += records
        self.queued_bytes += records * record_bytes
        room, free_bytes = self.capacity - self.queued, self.capacity_bytes - self.queued_bytes
        fitting = free_bytes // self._latest_bytes
        if room < self._least_credit or (fitting < self._least_credit and 2 * free_bytes < self.capacity_bytes):
            self.credit = 0
        else:
            self.credit = room if room <= fitting else fitting or int(not self.queued)
