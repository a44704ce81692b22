"""The receiving end of a task's channels: whose turn it is, and their common watermark."""

from collections.abc import Hashable
from operator import attrgetter

from flowlet.core.batch import Batch
from flowlet.core.frame import Frame
from flowlet.core.times import END_OF_TIME, START_OF_TIME

from .barriers import BarrierAligner, BarrierState
from .channel import Channel, Signal

# It is asked several times for each batch, and a generator would cost three calls.
_ENDED = attrgetter("ended")
_WATERMARK = attrgetter("watermark")


class Inputs:
    """Owns the order in which a task reads its channels, and the watermark and barriers that they deliver."""

    def __init__(self) -> None:
        self.channels: list[Channel] = []
        # What makes each channel's watermarks. A channel is not idle while another shows that its origins are not:
        # after a quiet spell, a record on the longer of two paths must not be overtaken by a watermark on the shorter.
        self.origins: dict[Channel, frozenset[Hashable]] = {}
        # The least of the channels' watermarks. It never goes back, even when an idle channel returns.
        self.watermark = START_OF_TIME
        self.barriers = BarrierAligner()
        # During a fill: whether the task may have more to send whatever its channels say, and those it does not read.
        self.kept_open = False
        self.held: list[Channel] = []
        self._next = 0

    @property
    def ended(self) -> bool:
        return all(map(_ENDED, self.channels)) and not self.kept_open

    @property
    def idle(self) -> bool:
        open_ones = [channel.idle for channel in self._timed() if not channel.ended]
        return bool(open_ones) and all(open_ones)

    @property
    def empty(self) -> bool:
        return not any(channel.elements for channel in self.channels)

    def next_ready(self, *, barriers_only: bool = False) -> Channel | None:
        """Takes the channels in turn, so that none can starve another."""
        channels = self.channels
        for _ in channels:
            self._next = (self._next + 1) % len(channels)
            channel = channels[self._next]
            if not channel.elements or channel in self.barriers.paused or channel in self.held:
                continue
            if not barriers_only or channel.elements[0] is Signal.BARRIER:
                return channel
        return None

    def hurry(self, reason: str, wanted: bool) -> None:
        """While there is a reason, no record that could be taken is left waiting."""

    def take_control(self, channel: Channel) -> None:
        """Takes the watermark or signal at the head of a channel."""
        element = channel.elements.popleft()
        if element is Signal.BARRIER:
            self.barriers.arrive(channel)
        elif element is Signal.END:
            channel.ended = True
            self.raise_watermark(channel, END_OF_TIME)
        elif isinstance(element, int):
            self.raise_watermark(channel, element)
        else:
            channel.idle = element is Signal.IDLE
            self.raise_watermark(channel, channel.watermark)

    def raise_watermark(self, channel: Channel, watermark: int) -> None:
        channel.watermark = max(channel.watermark, watermark)
        least = self.least()
        if least == END_OF_TIME:
            least = self._furthest_idle()
        self.watermark = max(self.watermark, least)

    def least(self, besides: Channel | None = None) -> int:
        least = END_OF_TIME
        active: list[Channel] | None = None
        for channel in self.channels:
            if channel.watermark < least and channel.gates_watermark and channel is not besides:
                if channel.idle:
                    if active is None:
                        active = [each for each in self._timed() if not each.idle]
                    if not any(self._wakes(each, channel) for each in active):
                        continue
                least = channel.watermark
        return least

    def gather(self, first: Channel, most: int, *, leaves_frames: bool) -> Batch:
        """Joins the values of the batches at the heads of the channels, up to `most`, and to one channel's bytes."""
        parts: list[Batch] = []
        channel: Channel | None = first
        room, free_bytes = most, first.capacity_bytes
        while channel is not None and room > 0 and isinstance(batch := channel.elements[0], Batch):
            size = len(batch.values)
            free_bytes -= channel.bytes_of(batch)
            if parts and (size > room or free_bytes < 0 or (leaves_frames and isinstance(batch, Frame))):
                break
            parts.append(Batch((batch if size <= room else batch.part(0, room)).rows().values))
            channel.consume(batch, room)
            channel, room = self.next_ready(), room - size
        return Batch.join(parts)

    def _furthest_idle(self) -> int:
        """Idle origins have not ended. Each follows the clock, and the furthest leads."""
        by_origin: dict[Hashable, int] = {}
        for channel in self._timed():
            if channel.watermark < by_origin.get(self._origin(channel), END_OF_TIME):
                by_origin[self._origin(channel)] = channel.watermark
        return max(by_origin.values(), default=END_OF_TIME if self._timed() or self.ended else START_OF_TIME)

    def _wakes(self, active: Channel, idle: Channel) -> bool:
        speaking, quiet = self._origin(active), self._origin(idle)
        return speaking == quiet or (not active.ended and speaking < quiet)

    def _origin(self, channel: Channel) -> frozenset[Hashable]:
        return self.origins.get(channel) or frozenset({channel})

    def _timed(self) -> list[Channel]:
        return [channel for channel in self.channels if channel.gates_watermark]


class InputsInTimeOrder(Inputs):
    """Merges the workers' records by their watermarks, for a step that is much slower on records far out of order.

    The worker's own would be ahead by a checkpoint interval, so they wait for as long as their channel has room.
    """

    def __init__(self, worker: int) -> None:
        super().__init__()
        self._worker = worker
        self._reasons: set[str] = set()

    def hurry(self, reason: str, wanted: bool) -> None:
        self._reasons.add(reason) if wanted else self._reasons.discard(reason)

    def next_ready(self, *, barriers_only: bool = False) -> Channel | None:
        if barriers_only or self._reasons or self.barriers.state is not BarrierState.IDLE:
            return super().next_ready(barriers_only=barriers_only)
        ready = [channel for channel in self.channels if channel.elements]
        if not ready:
            return None
        if (own := self.channels[self._worker]).elements and not own.credit:
            return super().next_ready()
        first = min(ready, key=_WATERMARK)
        return None if ready == [own] and own.watermark > self.least(besides=own) else first
