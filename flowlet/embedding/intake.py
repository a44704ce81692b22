"""The work behind an Inbox, in the process that runs its job."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Protocol

from flowlet.core.errors import ConnectorError, message_of
from flowlet.core.keys import checked_key
from flowlet.core.selectors import Selector
from flowlet.core.source import Chunk, IdentifiedChunk, Source, SourceContext
from flowlet.core.status import ENDED, JobStatus
from flowlet.operators.answers import Question

from .errors import InboxClosed, InboxUnconfirmed, NoReply, not_accepted, unconfirmed
from .offers import Line, Offer, Original, Pickles, Receipts, copied, unpack
from .replies import Replies

_CLOSED = "the inbox has been closed, now or in an earlier run on this state"
REFUSALS = {
    JobStatus.CREATED: "the inbox's job has not been started: send inside `async with job`",
    JobStatus.STARTING: "the inbox's job is still starting",
    JobStatus.STOPPING: "the inbox's job is stopping",
    JobStatus.STOPPED: "the inbox's job has stopped",
    JobStatus.FINISHED: "the inbox's job has finished. To run it again, give it an empty state directory",
    JobStatus.FAILED: "the inbox's job has failed",
}
# An answer that comes within this time shares one checkpoint with its question.
_SHARED_CHECKPOINT_SECONDS = 0.02


class Forwarder(Protocol):
    """The way from an inbox to the process that runs its shared job."""

    @property
    def needed(self) -> bool:
        """False while that is this process."""

    async def send(self, pickled: bytes, timeout: float | None, durable: bool) -> None: ...

    async def ask(self, pickled: bytes, replies: Replies[Any], timeout: float) -> bytes: ...

    async def close(self) -> None: ...


class Intake:
    """Owns an inbox's offers, across its job's restarts. Records are a list, or pickles from another process."""

    def __init__(self, source: Source[Any], id: Selector | None, remember_ms: int, confirm_timeout: float) -> None:
        self.id = id
        self.remember_ms = remember_ms
        self.confirm_timeout = confirm_timeout
        self.forwarder: Forwarder | None = None
        self._source = source
        self._line = Line()
        self._receipts = Receipts(confirm_timeout)
        self._status = JobStatus.CREATED
        self._failure: BaseException | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._checkpointing = False
        # Of the run that has it open.
        self._request_checkpoint: Callable[[], None] | None = None
        self._closed = False
        self._arrival = asyncio.Event()

    # The senders' side

    async def send(self, records: list[Any] | Pickles, timeout: float | None, durable: bool) -> None:
        offer = self._offer(records, durable)
        if offer.records:
            self._join(offer, timeout)
            try:
                await offer.outcome
            finally:
                self._line.leave(offer)

    async def ask(self, record: list[Any] | Pickles, replies: Replies[Any], timeout: float) -> bytes:
        offer, loop = self._offer(record, self._checkpointing), asyncio.get_running_loop()
        if replies._loop is not loop:
            raise no_such_replies()
        request = (offer.ids or _ids(replies._id, offer.records))[0]
        offer.urgent, timer = False, loop.call_later(min(timeout, _SHARED_CHECKPOINT_SECONDS), self._hurry, offer)
        try:
            with replies._questions.asking(request, self._source) as question:
                return await self._answer(question, offer, timeout)
        finally:
            timer.cancel()
            self._line.leave(offer)
            if not offer.outcome.cancel() and not offer.outcome.cancelled():
                offer.outcome.exception()  # Or asyncio would log it.

    def close(self) -> None:
        if self._status not in (JobStatus.STOPPING, *ENDED):
            self._closed = True
            self._arrival.set()

    async def _answer(self, question: Question, offer: Offer, timeout: float) -> bytes:
        loop = asyncio.get_running_loop()
        deadline, offered = loop.time() + timeout, False
        while True:
            if not question.arrival.done():  # One whose answer is remembered need not be put again.
                if not offered:
                    if self._status in REFUSALS:
                        raise InboxUnconfirmed(unconfirmed(REFUSALS[self._status])) from self._failure
                    self._join(offer, timeout)
                    offered = True
                await asyncio.wait([question.arrival, offer.outcome], return_when=asyncio.FIRST_COMPLETED)
            if not question.arrival.done():
                offer.outcome.result()
                await asyncio.wait([question.arrival], timeout=max(0, deadline - loop.time()))
            confirmed = question.answer is not None and await question.confirm(self.confirm_timeout)
            if confirmed is None:  # A restart may take the answer back.
                question.ask_again()
                continue
            if offered and not (confirmed and self.id is not None and question.known):
                await offer.outcome
            if confirmed and question.answer is not None:
                return question.answer
            if not offered:
                raise InboxUnconfirmed(unconfirmed(f"no checkpoint has succeeded within {self.confirm_timeout:g} s"))
            why = "before the job ended" if self._status in REFUSALS else f"within {timeout:g} s"
            raise NoReply(f"the record counts, but no answer to it was durable {why}")

    def _offer(self, records: list[Any] | Pickles, durable: bool) -> Offer:
        refusal = _CLOSED if self._closed else REFUSALS.get(self._status)
        if refusal := refusal or (self._receipts.trouble if durable else None):
            raise InboxClosed(not_accepted(refusal, self._failure)) from self._failure
        if (loop := asyncio.get_running_loop()) is not self._loop:
            raise other_loop()
        original: Original = records
        if isinstance(records, tuple):
            records = unpack(records)
        elif self._checkpointing:
            records, original = copied(records)
        elif durable:
            raise ConnectorError(
                "a job without checkpoints cannot make a record durable: "
                "send it with durable=False, or give the job checkpoints=Checkpoints(directory)"
            )
        ids = None if self.id is None else _ids(self.id, records)
        return Offer(records, ids, original if durable else None, loop.create_future())

    def _join(self, offer: Offer, timeout: float | None) -> None:
        self._line.join(offer, timeout)
        self._arrival.set()

    def _hurry(self, offer: Offer) -> None:
        offer.urgent = True
        if offer.taken and not offer.outcome.done() and self._request_checkpoint is not None:
            self._request_checkpoint()

    # The job's side

    def forward(self, forwarder: Forwarder | None) -> None:
        """From the start of a shared job in this process to its end."""
        self.forwarder = forwarder

    def require_free(self) -> None:
        if self.forwarder is not None or self._status not in (JobStatus.CREATED, *ENDED):
            raise _in_use()

    def follow(self, status: JobStatus, failure: BaseException | None) -> None:
        if status is JobStatus.STARTING and self._status not in (JobStatus.CREATED, *ENDED):
            raise _in_use()
        self._status, self._failure = status, failure
        if status is JobStatus.RUNNING and self._request_checkpoint is None:
            # A job opens every source but those whose end is in its checkpoint, with all that came before.
            self._closed = True
            self._receipts.confirm(math.inf)
            self._line.refuse(_CLOSED)
        elif status in REFUSALS:
            self._line.refuse(REFUSALS[status], failure)
        if status in ENDED:
            self._closed = False
            self._receipts.give_up(failure)

    def open(self, context: SourceContext) -> None:
        self._loop, self._arrival = asyncio.get_running_loop(), asyncio.Event()
        self._request_checkpoint, self._checkpointing = context.request_checkpoint, context.checkpointing
        context.add_split("")
        # After a restart, the recovered position tells which of the waiting senders' records it kept.
        self.confirm(context.positions)
        self._line.put_back(self._receipts.recall())

    async def read(self, context: SourceContext) -> AsyncIterator[Chunk[Any]]:
        position = context.positions.get("", 0)
        while True:
            context.report_backlog({"": len(self._line)})
            if offers := self._line.take(context.limit):
                records = [record for offer in offers for record in offer.records]
                position += len(records)
                self._accept(offers, position, context)
                if self.id is None:
                    yield Chunk(records, position)
                else:
                    ids = [each for offer in offers for each in offer.ids or ()]
                    yield IdentifiedChunk(records, position, ids=ids, remember_ms=self.remember_ms)
            elif self._closed:
                return
            else:
                context.report_backlog({"": 0})
                self._arrival.clear()
                await self._arrival.wait()

    def confirm(self, positions: Mapping[str, Any]) -> None:
        self._receipts.confirm(positions.get("", 0))

    def disconnect(self) -> None:
        self._request_checkpoint = None

    def identified(self, chunk: Chunk[Any]) -> Chunk[Any]:
        """For a source that stands in for the inbox."""
        if self.id is None:
            return chunk
        ids, times = _ids(self.id, chunk.records), chunk.timestamps
        return IdentifiedChunk(
            chunk.records, split=chunk.split, timestamps=times, ids=ids, remember_ms=self.remember_ms
        )

    def _accept(self, offers: list[Offer], position: int, context: SourceContext) -> None:
        """The chunk is the job's before any sender or checkpoint runs."""
        durable = []
        for offer in offers:
            offer.taken = True
            if offer.original is None:
                offer.outcome.set_result(None)
            else:
                durable.append(offer)
        if durable:
            self._receipts.add(position, durable)
            if any(offer.urgent for offer in durable):
                context.request_checkpoint()


def other_loop() -> ConnectorError:
    return ConnectorError(
        "an Inbox takes records only on its job's event loop: from a thread, "
        "use anyio.from_thread.run or asyncio.run_coroutine_threadsafe"
    )


def no_such_replies() -> ConnectorError:
    return ConnectorError(not_accepted("its Replies is no sink of a running job: give it to `sink`"))


def _in_use() -> ConnectorError:
    return ConnectorError("this Inbox is already the source of a running job: make one for each job")


def _ids(selector: Selector, records: list[Any]) -> list[Any]:
    """Read here, so that a record without one is its sender's failure and not the job's."""
    try:
        ids = [checked_key(selector.get(record)) for record in records]
    except Exception as error:
        problem = f"its id cannot be used: {type(error).__name__}: {message_of(error)}"
        raise ConnectorError(not_accepted(problem)) from error
    if None in ids:
        raise ConnectorError(not_accepted("its id is None, and all such records would count as one"))
    return ids
