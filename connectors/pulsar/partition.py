"""One partition of a source: its consumer, where the job is in it, and what the broker must keep."""

import asyncio
import time
from typing import Any

from _pulsar import MessageId

from ..brokers import report_loss
from .gaps import Gaps, StoredGaps, resume_from
from .ids import BEGINNING, ends_its_entry, entry_of, id_of, spell
from .link import Link
from .rewinding import last_before
from .scan import SideLink
from .second_look import SecondLook
from .subscription import Subscription, arrived, last_id, leave, move
from .witness import Unconfirmed

# A job that keeps up would otherwise open a reader for each transaction.
_BETWEEN_LOOKS_SECONDS = 0.1

Position = tuple[bytes, int | None, bytes | None, StoredGaps]
"""The last message read, its publish time, the last of a bounded read, and open gaps. Its shape is fixed for good.

Ids are as the client serializes them. Until a message has been read, the first can be that of the entry before the
partition's first message, whose number can be -1.
"""


class Partition:
    """The job passes from one message to the next only if their ids leave no gap, or after a second look at the gap.

    The subscription stays just before the last message that a checkpoint covers, or before an open gap. So the broker
    keeps that message, and as long as it has it, it has all that follow.
    """

    def __init__(
        self, topic: str, split: str, subscription: Subscription, stored: Position | None, side: SideLink
    ) -> None:
        self.topic, self.split = topic, split
        self.number = -1 if split == topic else int(split.rpartition("-")[2])
        self.consumer: Any = None
        self.suspect = False
        """The consumer has missed something. Nothing more is taken from it."""
        self.from_latest = False
        self.from_ms: int | None = None
        """The publish time at which a job that is rewound begins."""
        self.reported_finished = self.has_given = False
        self.listed_to = BEGINNING
        """The messages up to this one were published before the partitions were last listed."""
        self.poll_at, self.empty_polls = 0.0, 0
        self._subscription, self._config, self._new = subscription, side.config, stored is None
        self._published_ms: int | None
        read, self._published_ms, stop, gaps = stored or (BEGINNING.serialize(), None, None, ())
        self._read = self._end = MessageId.deserialize(read)
        self._durable, self._gaps = resume_from(read, gaps), Gaps(gaps)
        self._stop = MessageId.deserialize(stop) if stop and subscription.bounded else None
        self._side = side
        self._held: list[Any] = []
        self._confirmed = BEGINNING
        """Nothing is missing among the held messages up to this one."""
        self._second_look = SecondLook(side, split, subscription, self._vacate)
        self._looking: asyncio.Task[None] | None = None
        self._look_at, self._moved_at = 0.0, time.monotonic()
        self._starved_at: float | None = None
        self._renewed_for: object = None

    @property
    def position(self) -> Position:
        stop = None if self._stop is None else self._stop.serialize()
        return self._read.serialize(), self._published_ms, stop, self._gaps.stored

    @property
    def needs_consumer(self) -> bool:
        return (self.consumer is None or self.suspect) and self._looking is None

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
        self._link = link
        await self._vacate()
        # What a second look has rescued stays, since the new consumer may drop it again.
        self._held = [each for each in self._held if not self._confirmed < each.message_id()]
        scout = await self._subscription.join(link, self.split, 1)
        end = await last_id(link, self.split, scout)
        if self.from_ms and end != BEGINNING:
            before = await last_before(self._side, self.split, self._subscription, self.from_ms, end)
            self._read = self._durable = before
        self._locate(end)
        sought = self._durable
        await move(link, self.split, scout, sought)
        self.consumer = await self._subscription.join(link, self.split, link.config.tuning.receiver_queue_size)
        self.suspect, self._starved_at = False, None
        self._second_look.caught_up_at = None
        if sought < self._durable:  # It was released meanwhile, when there was no consumer to tell the broker.
            self._acknowledge()

    def forget_consumer(self) -> None:
        self.consumer = None
        if self._looking is not None and not self._looking.cancelling():
            self._looking.cancel()

    async def stop_looking(self) -> None:
        self.forget_consumer()
        if self._looking is not None:
            await asyncio.gather(self._looking, return_exceptions=True)
            self._looking = None

    def raise_failure(self) -> None:
        if self._looking is not None and self._looking.done():
            self._looking.result()

    def pin(self) -> bool:
        """Moves a job that has read nothing to just before the first message, so that its deletion will show."""
        if self._read != BEGINNING or self._end == BEGINNING or self.finished or not self._free:
            return False
        self._held = self._held or self._receive(1)
        if not self._held:
            return False
        if self._confirmed == BEGINNING:
            self._look()
            return False
        ledger, entry = entry_of(self._held[0].message_id())
        self._note_gap(BEGINNING, self._held[0])
        self._read = id_of((ledger, entry - 1), self.number)
        return True

    async def find_end(self, link: Link) -> None:
        """Also notices a gap that no message follows."""
        if self.consumer is None:
            return
        dropped = self._second_look.dropped(self._read)
        end = await last_id(link, self.split, self.consumer)
        if not end < self._end:  # Otherwise the broker has deleted everything, and what was unread must stay in view.
            self._end = end
            self._second_look.forget_foreign(dropped, end)
            if not self._read < end:
                self._second_look.caught_up_at = entry_of(end)
        if self._free and not self.finished and not self._held:
            dropped = self._second_look.dropped(self._read, self._goal)
            self._held = self._receive(1)
            if dropped and not self._held:
                self._look()
            elif not self._held and self._second_look.expects_more(self._read, self._goal):
                self._starve()

    def newest(self) -> Any:
        """The last id that it knows of."""
        return max(self._end, self._held[-1].message_id()) if self._held else self._end

    def holds_unlisted(self, limit: int) -> bool | None:
        """Whether `take` would give a message that is newer than the list of partitions. None if it has none."""
        if self._free and not self._held:
            self._held = self._receive(limit)
        return bool(self.listed_to < self._held[:limit][-1].message_id()) if self._held else None

    def take(self, limit: int) -> list[Any] | None:
        """The unread among up to `limit` messages that have arrived, or None if none has. It does not wait."""
        if not self._free:
            return None
        messages, self._held = self._held[:limit] or self._receive(limit), self._held[limit:]
        if not messages:
            return None
        unread = self._unread(messages)
        if unread:
            self._moved_at, self.has_given = time.monotonic(), True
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

    @property
    def _free(self) -> bool:
        return self.consumer is not None and not self.suspect and self._looking is None

    @property
    def _goal(self) -> Any:
        return self._end if self._stop is None else self._stop

    async def _vacate(self) -> None:
        former, self.consumer = self.consumer, None
        if former is not None:
            await leave(self._link, self.split, former)

    def _receive(self, limit: int) -> list[Any]:
        if messages := arrived(self.consumer.receive, limit):
            self._starved_at, self.empty_polls = None, 0  # They may be held, and then are asked for again soon.
        return messages

    def _acknowledge(self) -> None:
        ledger, entry = entry_of(self._durable)
        self.consumer.acknowledge_cumulative_async(
            id_of((ledger, max(entry - 1, -1)), self.number), lambda result: None
        )

    def _unread(self, messages: list[Any]) -> list[Any]:
        """Whenever the client connects, the broker starts again from the subscription."""
        unread: list[Any] = []
        read, stop = self._read, self._stop
        ledger, entry = entry_of(read)
        # A reconnection empties the client's queue, which can cut a batch short.
        following = entry + ends_its_entry(read)
        for message in messages:
            identity = message.message_id()
            if read < identity:
                last_ledger, ledger, entry = ledger, identity.ledger_id(), identity.entry_id()
                if ledger != last_ledger or entry > following:
                    if self._confirmed < identity:
                        self._held[:0] = messages[messages.index(message) :]
                        self._look()
                        break
                    self._note_gap(read, message)
                if stop is not None and stop < identity:
                    read, self._published_ms = stop, None
                    break
                read, following = identity, entry + 1
                unread.append(message)
            elif not (unread or identity < read) and self._published_ms not in (None, message.publish_timestamp()):
                self._lose(
                    f"has another message under the id {spell(read)}, at which this job is: is it a new cluster?"
                )
                self._published_ms = None
        self._read = read
        return unread

    def _note_gap(self, before: Any, message: Any) -> None:
        if self._subscription.expect_chunks:
            self._gaps.add(before, message.publish_timestamp())

    def _look(self) -> None:
        self._looking = asyncio.create_task(self._look_again())

    async def _look_again(self) -> None:
        """If it fails, `_looking` stays, so that the job cannot pass the gap."""
        if self._held and not self._held[-1].message_id() < self._end:
            await asyncio.sleep(self._look_at - time.monotonic())
        held = self._held + self._receive(self._config.tuning.receiver_queue_size - len(self._held))
        self._held = []
        try:
            verdict = await self._second_look.confirm(
                self._read, held, self._stop, entry_of(self._durable), time.monotonic() - self._moved_at
            )
        except Unconfirmed:
            self.suspect = True
        else:
            self._held, self._confirmed = verdict
            if not self._held and self._stop is not None and not self._second_look.expects_more(self._read, self._stop):
                self._read, self._published_ms = self._stop, None
        self._looking, self._look_at = None, time.monotonic() + _BETWEEN_LOOKS_SECONDS
        self.poll_at, self.empty_polls = 0.0, 0

    def _starve(self) -> None:
        """The broker has more, and sends nothing: it has moved the subscription, or all that is left is chunks."""
        now, stretch = time.monotonic(), (entry_of(self._read), entry_of(self._goal))
        self._starved_at = self._starved_at or now
        if now - self._starved_at < self._config.client["operation_timeout_seconds"]:
            return
        self._starved_at = None
        if self._renewed_for != stretch:
            self._renewed_for, self.suspect = stretch, True
        elif self._stop is not None:
            # The client drops chunks that it gets twice, and so shows that it has come to the end.
            self.consumer.redeliver_unacknowledged_messages()

    def _locate(self, end: Any) -> None:
        self._end = end
        if self._new and end != BEGINNING:
            self._second_look.begin_amid(end if self.from_latest else self._read)
        if self.from_latest:
            self._read = self._durable = end
        self._new, self.from_latest, self.from_ms = False, False, None
        if self._subscription.bounded and self._stop is None:
            self._stop, needed = end, self._read
        else:
            needed = BEGINNING if self.finished else self._read if self._stop is None else self._stop
        if end < needed:
            self._lose(f"no longer has the message {spell(needed)}: its messages were deleted, or it is a new topic")
            if end < self._read:
                self._read = self._durable = self._confirmed = self.listed_to = BEGINNING
                self._published_ms, self._gaps, self._held = None, Gaps(), []
                self._second_look.start_over()
            if self._stop is not None:
                self._stop = end

    def _lose(self, what: str) -> None:
        report_loss(self.split, what, self._subscription.skip_lost)
