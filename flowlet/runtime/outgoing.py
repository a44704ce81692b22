"""The sending end of a channel to another worker."""

import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from flowlet.core.batch import Batch
from flowlet.core.errors import StateError
from flowlet.core.times import START_OF_TIME
from flowlet.state import codec
from flowlet.state.classes import PROTOCOL

from .channel import Signal

# What a reply to one fetch holds at most, unless its first packet is larger.
_MOST_BYTES_AT_ONCE = 4 << 20
_SIGNAL_BYTES = 16

# An encoded batch, a watermark, or the value of a Signal. A packet is a pickled list of these.
Entry = bytes | int | str


@dataclass(slots=True)
class Status:
    """What the entries so far have said, apart from their records."""

    watermark: int = START_OF_TIME
    idle: bool = False
    ended: bool = False

    def note(self, signal: Signal) -> bool:
        """Says whether it is news."""
        before = self.idle, self.ended
        if signal is Signal.END:
            self.ended = True
        elif signal is not Signal.BARRIER:
            self.idle = signal is Signal.IDLE
        return before != (self.idle, self.ended)


class OutgoingSnapshot(NamedTuple):
    # The number of the first packet.
    first: int
    packets: list[bytes]
    status: Status


def limit_bytes(capacity_bytes: int, receivers: int) -> int:
    """One end's credit. All ends of an exchange together hold as much as two channels."""
    return max(1, 2 * capacity_bytes // max(1, receivers - 1))


class Outgoing:
    """Owns what one worker has for one peer on one exchange, until that peer has made it durable. It never waits.

    To its task it is a channel, with credit in bytes. Entries are staged, cut with the task, sealed into that
    checkpoint's packet, released once the checkpoint is durable, and dropped when the peer acknowledges them.
    So a packet never changes, and no crash takes back what a peer has seen. Without checkpoints a fetch seals.
    """

    def __init__(
        self, step: str, capacity: int, limit: int, demand: Callable[[], None] | None, on_staged: Callable[[], None]
    ) -> None:
        self.step = step
        self.credit = self._capacity = capacity
        self.limit_bytes = limit
        self.wake_senders: list[Callable[[], None]] = []
        self.bytes = self.sent_bytes = self.sent_records = 0
        # Packets from `first` on are kept, and those before `released` may be fetched.
        self.first = self.released = 0
        # What the packets before this one say of idleness is from before a restart, and may no longer hold.
        self.current_from = 0
        self._packets: deque[bytes] = deque()
        # By checkpoint, the number after its packet.
        self._sealed: dict[int, int] = {}
        self._staged: list[Entry] = []
        self._cut: list[Entry] = []
        self._staged_bytes = self._cut_bytes = 0
        self._status, self._status_at_cut = Status(), Status()
        self._demand = demand
        self._on_staged = on_staged

    @property
    def next(self) -> int:
        return self.first + len(self._packets)

    @property
    def unsealed(self) -> bool:
        return bool(self._staged or self._cut)

    @property
    def empty(self) -> bool:
        return not (self._packets or self.unsealed)

    @property
    def ended(self) -> bool:
        return self._status.ended

    # For its task

    def put(self, batch: Batch) -> None:
        if self._status.ended:
            raise StateError(
                f"step {self.step!r} has new records, but has told the other workers that its input has ended. "
                "Change the flow back, and start it once with another number of workers before you change it again"
            )
        data = codec.encode(batch.to_stored(), self.step, "records")
        self.sent_records += len(batch)
        self._stage(data, len(data))

    def put_watermark(self, watermark: int) -> None:
        if watermark > self._status.watermark:
            self._status.watermark = watermark
            if self._staged and type(self._staged[-1]) is int:
                self._staged[-1] = watermark
            else:
                self._stage(watermark, _SIGNAL_BYTES)

    def put_signal(self, signal: Signal) -> None:
        """A barrier stays in its worker. Nothing follows the end, since the peer may have finished."""
        if not self._status.ended and self._status.note(signal):
            self._stage(signal.value, _SIGNAL_BYTES)
            # Until a peer hears of a waking, its watermark goes on without this worker.
            if signal is not Signal.IDLE and self._demand is not None:
                self._demand()

    # For checkpoints

    def cut(self) -> None:
        self._cut += self._staged
        self._cut_bytes += self._staged_bytes
        self._staged, self._staged_bytes, self._status_at_cut = [], 0, replace(self._status)

    def seal(self, checkpoint: int) -> None:
        if self._cut:
            self._packets.append(packet := pickle.dumps(self._cut, PROTOCOL))
            self._sealed[checkpoint] = self.next
            self._resize(len(packet) - self._cut_bytes)
            self._cut, self._cut_bytes = [], 0

    def release(self, up_to: int) -> None:
        for checkpoint in [number for number in self._sealed if number <= up_to]:
            self.released = self._sealed.pop(checkpoint)

    def snapshot(self) -> OutgoingSnapshot:
        return OutgoingSnapshot(self.first, list(self._packets), self._status_at_cut)

    def restore(self, snapshot: OutgoingSnapshot) -> None:
        self.first, self._packets, self._status_at_cut = snapshot.first, deque(snapshot.packets), snapshot.status
        self.released, self._status = self.next, replace(snapshot.status)
        self.current_from = self.next + snapshot.status.idle
        self._resize(sum(map(len, snapshot.packets)))
        self.put_signal(Signal.ACTIVE)  # As every task is at first.

    # For the peer

    def has(self, number: int) -> bool:
        return number < self.released or (self._demand is None and self.unsealed)

    def packets_from(self, number: int) -> list[bytes]:
        if self._demand is None:
            self.cut()
            self.seal(0)
            self.release(0)
        packets: list[bytes] = []
        room = _MOST_BYTES_AT_ONCE
        for index in range(number - self.first, self.released - self.first):
            room -= len(packet := self._packets[index])
            if packets and room < 0:
                break
            packets.append(packet)
        return packets

    def acknowledge(self, number: int) -> None:
        """The peer will never again ask for a packet before this one."""
        while self.first < number:
            self.first += 1
            self.sent_bytes += (size := len(self._packets.popleft()))
            self._resize(-size)

    def _stage(self, entry: Entry, size: int) -> None:
        self._staged.append(entry)
        self._staged_bytes += size
        self._resize(size)
        if self._demand is None:
            self._on_staged()
        elif 4 * self._staged_bytes >= self.limit_bytes or not self.credit:
            self._demand()

    def _resize(self, change: int) -> None:
        self.bytes += change
        had_credit, self.credit = self.credit, self._capacity if self.bytes < self.limit_bytes else 0
        if self.credit and not had_credit:
            for wake in self.wake_senders:
                wake()
