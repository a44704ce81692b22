"""One partition of a source: its consumer, where the job is in it, and what the broker must keep."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

import _pulsar
from _pulsar import MessageId

from ..brokers import report_loss
from .gaps import Gaps, Intake, StoredGaps, resume_from
from .link import Link

BEGINNING = MessageId.earliest

# A topic can end with something that the client does not deliver, such as a transaction's marker.
_FIRST_MESSAGE_SECONDS = 1.0
_FIRST_MESSAGE_PAUSE_SECONDS = 0.002
_PASSED_OVER_AT_ONCE = 100

Position = tuple[bytes, int | None, bytes | None, StoredGaps]
"""The last message read, its publish time, the last of a bounded read, and open gaps. Its shape is fixed for good."""


@dataclass(frozen=True)
class Subscription:
    name: str
    topics: list[str]
    from_latest: bool
    bounded: bool
    skip_lost: bool
    expect_chunks: bool = True


class Partition:
    """The subscription stays just before the last message that a checkpoint covers, or before an open gap.

    So the broker keeps that message, and delivers it again at each start, which proves that none after it is gone.
    """

    def __init__(self, topic: str, split: str, subscription: Subscription, stored: Position | None) -> None:
        self.topic, self.split = topic, split
        self.number = -1 if split == topic else int(split.rpartition("-")[2])
        self.consumer: Any = None
        self.suspect = False
        """The consumer may have dropped a message in chunks. Nothing more is taken until another is attached."""
        self.from_latest = False
        self.reported_finished = False
        self.poll_at, self.empty_polls = 0.0, 0
        self._subscription = subscription
        self._proven = self._replaying = False
        self._held: list[Any] = []
        self._published_ms: int | None
        read, self._published_ms, stop, gaps = stored or (BEGINNING.serialize(), None, None, ())
        self._read = self._end = MessageId.deserialize(read)
        self._durable, self._gaps = resume_from(read, gaps), Gaps(gaps)
        self._stop = MessageId.deserialize(stop) if stop and subscription.bounded else None

    @property
    def position(self) -> Position:
        stop = None if self._stop is None else self._stop.serialize()
        return self._read.serialize(), self._published_ms, stop, self._gaps.stored

    @property
    def readable(self) -> bool:
        return self.consumer is not None and not self.suspect

    @property
    def finished(self) -> bool:
        return self._stop is not None and not self._read < self._stop

    @property
    def backlog(self) -> int:
        """At least this many of the producers' batches are unread. Ids say nothing of the ledgers between them."""
        read, end = self._read, self._end if self._stop is None else self._stop
        if not read < end:
            return 0
        return max(1, int(end.entry_id() - (read.entry_id() if read.ledger_id() == end.ledger_id() else -1)))

    async def attach(self, link: Link) -> None:
        if self.consumer is not None:
            former, self.consumer = self.consumer, None
            await link.call(f"leave the subscription of {self.split}", former.close_async)
        # A seek races with what its consumer has prefetched, so another consumer does the reading.
        scout = await self._subscribe(link, 1)
        self._locate(await self._last_id(link, scout))
        sought = self._durable
        await link.call(f"move the subscription of {self.split}", scout.seek_async, sought)
        await link.call(f"leave the subscription of {self.split}", scout.close_async)
        queue_size = link.config.tuning.receiver_queue_size
        self.consumer = await self._subscribe(link, queue_size)
        self._delivered, self._intake, self._held = BEGINNING, Intake(queue_size), []
        self._proven, self._replaying = False, True
        if sought < self._durable:  # It was released meanwhile, when there was no consumer to tell the broker.
            self._acknowledge()
        self.suspect = True
        await self._hold_first()
        self.suspect = False

    async def look_ahead(self) -> None:
        """Passes over what the job has had, and holds the next message, however seldom the job asks for one.

        Otherwise a slow job would stall each new consumer on its way back to a gap, and never get past it.
        """
        for passed in range(1, self._intake.queue_size + 1):
            if self.finished or not (self._replaying and self.readable and self._hold()):
                return
            if self._read < self._held[0].message_id():
                return
            self.take(1)
            if passed % _PASSED_OVER_AT_ONCE == 0:
                await asyncio.sleep(0)

    async def find_end(self, link: Link) -> None:
        self._end = await self._last_id(link, self.consumer)

    def take(self, limit: int) -> list[Any] | None:
        """The unread among up to `limit` messages that have arrived, or None if none has. It does not wait."""
        messages, self._held = self._held or self._receive(limit), []
        if not messages:
            return None
        if not self._proven:
            self._prove(messages[0].message_id())
        unread = self._unread(messages)
        if unread:
            self._replaying = False
            self._published_ms = published_ms = unread[-1].publish_timestamp()
            self._gaps.close_old(published_ms)
        return unread

    def release(self, position: Position) -> None:
        """Lets the broker delete what comes before a durable position. If this is lost, the next one makes up."""
        durable = resume_from(position[0], position[3])
        if self._durable < durable and not self._read < durable:
            self._durable = durable
            if self.consumer is not None:
                self._acknowledge()

    async def _hold_first(self) -> None:
        """A reconnection shows only as a step back, which takes a message that left the client's queue before it."""
        deadline = time.monotonic() + _FIRST_MESSAGE_SECONDS
        while self._end > BEGINNING and not self._hold() and time.monotonic() < deadline:
            await asyncio.sleep(_FIRST_MESSAGE_PAUSE_SECONDS)

    def _hold(self) -> bool:
        self._held = self._held or self._receive(1)
        return bool(self._held)

    def _receive(self, limit: int) -> list[Any]:
        """The client's asynchronous receive costs a callback for each message, and can overtake a queued one."""
        receive, messages = self.consumer.receive, []
        try:
            for _ in range(limit):
                messages.append(receive(0))
        except _pulsar.Timeout:
            pass
        self._intake.count(len(messages), emptied=len(messages) < limit)
        return messages

    def _acknowledge(self) -> None:
        before = MessageId(self.number, self._durable.ledger_id(), self._durable.entry_id() - 1, -1)
        self.consumer.acknowledge_cumulative_async(before, lambda result: None)

    def _unread(self, messages: list[Any]) -> list[Any]:
        """Whenever the client connects, the broker starts again from the subscription."""
        unread: list[Any] = []
        read, stop, delivered = self._read, self._stop, self._delivered
        ledger, entry = read.ledger_id(), read.entry_id()
        for message in messages:
            identity = message.message_id()
            if read < identity:
                last_ledger, last_entry, ledger, entry = ledger, entry, identity.ledger_id(), identity.entry_id()
                if (ledger != last_ledger or entry > last_entry + 1) and self._subscription.expect_chunks:
                    if self._intake.stalled:
                        self.suspect = True
                        break
                    self._gaps.add(read, message.publish_timestamp())
                if stop is not None and stop < identity:
                    read, self._published_ms = stop, None
                    break
                read = identity
                unread.append(message)
            elif not delivered < identity:
                # The client has connected again by itself, and drops a message of which it had a part.
                self.suspect = True
                break
            elif not (unread or identity < read) and self._published_ms not in (None, message.publish_timestamp()):
                self._lose(
                    f"has another message under the id {spell(read)}, at which this job is: is it a new cluster?"
                )
                self._published_ms = None
            delivered = identity
        self._read, self._delivered = read, delivered
        return unread

    def _prove(self, first: Any) -> None:
        """The broker deletes whole ledgers, so nothing is missing within one."""
        if BEGINNING < self._read < first and first.ledger_id() != self._read.ledger_id():
            self._lose(
                f"no longer has the message {spell(self._read)}, at which this job is, "
                f"and begins at {spell(first)}: unread messages may have been deleted"
            )
        self._proven = True

    def _locate(self, end: Any) -> None:
        self._end = end
        if self.from_latest:
            self._read = self._durable = end
            self.from_latest = False
        if self._subscription.bounded and self._stop is None:
            self._stop, needed = end, self._read
        else:
            needed = BEGINNING if self.finished else self._read if self._stop is None else self._stop
        if end < needed:
            self._lose(f"no longer has the message {spell(needed)}: its messages were deleted, or it is a new topic")
            if end < self._read:
                self._read = self._durable = BEGINNING
                self._published_ms, self._gaps = None, Gaps()
            if self._stop is not None:
                self._stop = end

    def _lose(self, what: str) -> None:
        if not self._subscription.skip_lost:
            self.suspect = True  # If the watcher meets the loss, the job must not read past it before it fails.
        report_loss(self.split, what, self._subscription.skip_lost)

    async def _subscribe(self, link: Link, queue_size: int) -> Any:
        settings = _pulsar.ConsumerConfiguration()
        settings.consumer_type(_pulsar.ConsumerType.Exclusive)
        settings.subscription_initial_position(_pulsar.InitialPosition.Earliest)
        settings.receiver_queue_size(queue_size)
        settings.max_pending_chunked_message(0)  # No limit: past one, the client drops the oldest in silence.
        # Otherwise the client passes over an encrypted message in silence.
        settings.crypto_failure_action(_pulsar.ConsumerCryptoFailureAction.CONSUME)
        name = self._subscription.name
        action = f"subscribe to {self.split} as {name!r}"
        return await link.call(action, link.client.subscribe_async, self.split, name, settings)

    async def _last_id(self, link: Link, consumer: Any) -> Any:
        last = await link.call(f"find the end of {self.split}", consumer.get_last_message_id_async)
        return BEGINNING if last.entry_id() < 0 else last


def spell(identity: Any) -> str:
    return f"{identity.ledger_id()}:{identity.entry_id()}:{identity.batch_index()}"
