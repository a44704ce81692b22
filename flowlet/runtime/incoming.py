"""The receiving end of a channel from another worker."""

import pickle
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from flowlet.core.batch import Batch
from flowlet.core.clock import Clock
from flowlet.core.conditions import Conditions
from flowlet.core.errors import StateError
from flowlet.core.peer import Peer, Unreachable
from flowlet.core.retry import backoff_seconds
from flowlet.state import codec

from .channel import Channel, Signal
from .outgoing import Entry, Status
from .scheduler import Waker

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5


class IncomingSnapshot(NamedTuple):
    # The packet, and the entry in it, that comes next.
    packet: int
    entry: int
    status: Status


class Incoming:
    """Fetches a peer's packets into a channel, as a reader does a source's chunks. Its position is a packet's number.

    An entry enters the channel and the position moves in one step. It asks for packets by number, so a message that
    is lost, late or repeated changes nothing. It acknowledges a packet once a checkpoint beyond it is durable.
    """

    def __init__(
        self,
        channel: Channel,
        worker: int,
        limit: int,
        waker: Waker,
        conditions: Conditions,
        demand: Callable[[], None] | None,
    ) -> None:
        assert channel.id.sender is not None
        self.channel = channel
        self.step: str = channel.id.sender
        self.peer = channel.id.sender_subtask
        self.packet = self.durable = 0
        self.unreachable = False
        # Whether each packet demands a checkpoint, so that its sender soon knows it to be safe.
        self.hurried = False
        # Whether the position has moved since the last snapshot.
        self.moved = False
        self._entry = 0
        self._status = Status()
        self._worker = worker
        self._limit_bytes = limit
        self._bytes_since_snapshot = 0
        self._sealed: dict[int, int] = {}
        self._waker = waker
        self._conditions = conditions
        self._demand = demand
        channel.wake_senders.append(waker.wake)

    def snapshot(self) -> IncomingSnapshot:
        self.moved, self._bytes_since_snapshot = False, 0
        return IncomingSnapshot(self.packet, self._entry, replace(self._status))

    def restore(self, snapshot: IncomingSnapshot) -> None:
        """After its channel. The sender does not restart with it, so it says again what the sender has said."""
        self.packet, self._entry, self._status = snapshot
        self.durable = self.packet
        self.channel.put_watermark(self._status.watermark)
        for signal, given in ((Signal.IDLE, self._status.idle), (Signal.END, self._status.ended)):
            if given:
                self.channel.put_signal(signal)

    def seal(self, checkpoint: int, packet: int) -> None:
        self._sealed[checkpoint] = packet

    def release(self, up_to: int) -> None:
        for checkpoint in [number for number in self._sealed if number <= up_to]:
            self.durable = self._sealed.pop(checkpoint)

    async def fetch(self, peer: Peer, clock: Clock) -> None:
        while True:
            # With the acknowledgement, which a sender that has restarted may have forgotten.
            for packet in await self._call(peer, clock, "fetch", lambda: (self.durable, self.packet)):
                await self._admit(packet)

    async def acknowledge(self, peer: Peer, clock: Clock) -> None:
        told = self.durable
        while True:
            await self._conditions.until(lambda: self.durable > told)  # noqa: B023 (awaited at once)
            told = self.durable
            await self._call(peer, clock, "acknowledge", lambda: (self.durable,))

    async def _call(self, peer: Peer, clock: Clock, method: str, numbers: Callable[[], tuple[int, ...]]) -> Any:
        failures = 0
        while True:
            try:
                reply = await peer.call(method, self.step, self._worker, *numbers())
            except Unreachable:
                failures, self.unreachable = failures + 1, True
                await clock.sleep(backoff_seconds(_FIRST_PAUSE_SECONDS, failures, _LONGEST_PAUSE_SECONDS))
            else:
                self.unreachable = False
                return reply

    async def _admit(self, packet: bytes) -> None:
        entries: list[Entry] = pickle.loads(packet)
        for entry in entries[self._entry :]:
            if isinstance(entry, bytes) or self.channel.credit <= 0:
                await self._waker.turn(ready=self.channel.credit > 0)
                while self.channel.credit <= 0:
                    await self._waker.turn(ready=False)
            self._put(entry)
            self._entry, self.moved = self._entry + 1, True
        self.packet, self._entry = self.packet + 1, 0
        self._bytes_since_snapshot += len(packet)
        if self._demand is None:
            self.durable = self.packet
        elif self.hurried or 2 * self._bytes_since_snapshot >= self._limit_bytes:  # The sender's credit runs low.
            self._demand()
        self._conditions.notify()

    def _put(self, entry: Entry) -> None:
        if isinstance(entry, bytes):
            try:
                self.channel.put(Batch.from_stored(codec.decode(entry, self.step)))
            except codec.UnloadableError as error:
                raise StateError(
                    f"the records of step {self.step!r} cannot be loaded: {error.__cause__}. Bring back their class, "
                    "and stop the job cleanly before you change it"
                ) from error.__cause__
        elif isinstance(entry, int):
            self._status.watermark = entry
            self.channel.put_watermark(entry)
        else:
            self._status.note(signal := Signal(entry))
            self.channel.put_signal(signal)
