"""The receiving end of a channel from another worker."""

import pickle
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from flowlet.core.batch import Batch
from flowlet.core.clock import Clock
from flowlet.core.conditions import Conditions
from flowlet.core.errors import StateError
from flowlet.core.frame import Frame, batch_from_stored
from flowlet.core.peer import Peer, Unreachable
from flowlet.core.retry import backoff_seconds
from flowlet.core.typevars import R
from flowlet.state import codec

from .channel import Channel, Signal
from .outgoing import Entry, Status
from .scheduler import Waker

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5
# A sender cuts each batch into a piece for every worker. A piece costs a turn of the task, so small ones are joined.
_JOINED_BYTES = 16 << 10


class IncomingSnapshot(NamedTuple):
    # The packet, and the entry in it, that comes next.
    packet: int
    entry: int
    status: Status


async def _persist(call: Callable[[], Awaitable[R]], clock: Clock, on_failure: Callable[[], None] = lambda: None) -> R:
    failures = 0
    while True:
        with suppress(Unreachable):
            return await call()
        failures += 1
        on_failure()
        await clock.sleep(backoff_seconds(_FIRST_PAUSE_SECONDS, failures, _LONGEST_PAUSE_SECONDS))


def joined(elements: list[Batch | int]) -> Iterator[Batch | int]:
    """Joins neighbouring batches. A watermark between two is left out if the column of the second says as much."""
    run: list[Batch] = []
    watermark: int | None = None
    for element in elements:
        if isinstance(element, int):
            watermark = element
            continue
        if not (run and _continues(run[-1], watermark, element)):
            yield from _closed(run, watermark)
            run = []
        run.append(element)
        watermark = None
    yield from _closed(run, watermark)


def _continues(before: Batch, watermark: int | None, after: Batch) -> bool:
    if isinstance(before, Frame) or isinstance(after, Frame):
        return False
    if [column is None for column in before.columns] != [column is None for column in after.columns]:
        return False
    if before.watermarks is None or after.watermarks is None:
        return watermark is None
    return before.watermarks[-1] <= after.watermarks[0] and (watermark is None or watermark <= after.watermarks[0])


def _closed(run: list[Batch], watermark: int | None) -> Iterator[Batch | int]:
    if run:
        yield Batch.join(run)
    if watermark is not None:
        yield watermark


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
        # The sender's `current_from`, while it can be reached.
        self._current_from: int | None = None
        self._announced_idle = False
        self._worker = worker
        self._limit_bytes = limit
        # Not since the last snapshot: only a checkpoint that was demanded is tried until it succeeds.
        self._bytes_since_demand = 0
        self._sealed: dict[int, int] = {}
        self._waker = waker
        self._conditions = conditions
        self._demand = demand
        channel.wake_senders.append(waker.wake)

    def snapshot(self) -> IncomingSnapshot:
        self.moved = False
        return IncomingSnapshot(self.packet, self._entry, replace(self._status))

    def restore(self, snapshot: IncomingSnapshot) -> None:
        """After its channel. The sender does not restart with it, so it says again what the sender has said."""
        self.packet, self._entry, self._status = snapshot
        self.durable = self.packet
        self.channel.put_watermark(self._status.watermark)
        if self._status.ended:
            self.channel.put_signal(Signal.END)

    def seal(self, checkpoint: int, packet: int) -> None:
        self._sealed[checkpoint] = packet

    def release(self, up_to: int) -> None:
        for checkpoint in [number for number in self._sealed if number <= up_to]:
            self.durable = self._sealed.pop(checkpoint)

    async def fetch(self, peer: Peer, clock: Clock) -> None:
        async def ask() -> list[bytes]:
            if self._current_from is None:
                self._note_contact(await peer.call("current_from", self.step, self._worker))
            # With the acknowledgement, which a sender that has restarted may have forgotten.
            return await peer.call("fetch", self.step, self._worker, self.durable, self.packet)  # type: ignore[no-any-return]

        while True:
            for packet in await _persist(ask, clock, partial(self._note_contact, None)):
                await self._admit(packet)

    async def acknowledge(self, peer: Peer, clock: Clock) -> None:
        told = self.durable
        while True:
            await self._conditions.until(lambda: self.durable > told)  # noqa: B023 (awaited at once)
            told = self.durable
            await _persist(lambda: peer.call("acknowledge", self.step, self._worker, self.durable), clock)

    def _note_contact(self, current_from: int | None) -> None:
        self._current_from = current_from
        self.unreachable = current_from is None
        self._announce_idleness()

    def _announce_idleness(self) -> None:
        """A peer that is down, or has not spoken since its restart, is not idle: its splits may have a backlog."""
        idle = self._status.idle and self._current_from is not None and self.packet >= self._current_from
        if idle != self._announced_idle and not self._status.ended:
            self._announced_idle = idle
            self.channel.put_signal(Signal.IDLE if idle else Signal.ACTIVE)

    async def _admit(self, packet: bytes) -> None:
        entries: list[Entry] = pickle.loads(packet)
        while self._entry < len(entries):
            if isinstance(entry := entries[self._entry], bytes) or self.channel.credit <= 0:
                await self._waker.turn(ready=self.channel.credit > 0)
                while self.channel.credit <= 0:
                    await self._waker.turn(ready=False)
            if isinstance(entry, bytes):
                self._entry += self._put_records(map(entries.__getitem__, range(self._entry, len(entries))))
            else:
                self._put_control(entry)
                self._entry += 1
            self.moved = True
        self.packet, self._entry = self.packet + 1, 0
        self._announce_idleness()
        self._bytes_since_demand += len(packet)
        if self._demand is None:
            self.durable = self.packet
        elif self.hurried or 2 * self._bytes_since_demand >= self._limit_bytes:  # The sender's credit runs low.
            self._bytes_since_demand = 0
            self._demand()
        self._conditions.notify()

    def _put_records(self, entries: Iterator[Entry]) -> int:
        """Says how many entries it took."""
        elements: list[Batch | int] = []
        room, free_bytes, watermark = self.channel.credit, _JOINED_BYTES, self._status.watermark
        for entry in entries:
            if isinstance(entry, str) or room <= 0 or free_bytes <= 0:
                break
            if isinstance(entry, int):
                elements.append(entry)
                watermark = entry
            else:
                elements.append(batch := self._decode(entry))
                room, free_bytes = room - batch.weight, free_bytes - len(entry)
        for element in joined(elements):
            self.channel.put_watermark(element) if isinstance(element, int) else self.channel.put(element)
        self._status.watermark = watermark
        return len(elements)

    def _decode(self, entry: bytes) -> Batch:
        try:
            return batch_from_stored(codec.decode(entry, self.step))
        except codec.UnloadableError as error:
            raise StateError(
                f"the records of step {self.step!r} cannot be loaded: {error.__cause__}. Bring back their class, "
                "and stop the job cleanly before you change it"
            ) from error.__cause__

    def _put_control(self, entry: int | str) -> None:
        if isinstance(entry, int):
            self._status.watermark = entry
            self.channel.put_watermark(entry)
        else:
            self._status.note(signal := Signal(entry))
            if signal is Signal.END:
                self.channel.put_signal(signal)
            self._announce_idleness()
