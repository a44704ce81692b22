"""A source that the surrounding program sends records to."""

import asyncio
import math
import pickle
from collections.abc import AsyncIterator, Mapping
from datetime import timedelta
from typing import Any

from flowlet import Chunk, ConnectorError, JobStatus, Source, SourceContext

from ..arguments import to_seconds
from ..typevars import T
from .errors import InboxClosed
from .offers import Line, Offer, Receipts, not_accepted

_CLOSED = "the inbox has been closed"
_REFUSALS = {
    JobStatus.CREATED: "the inbox's job has not been started: send inside `async with job`",
    JobStatus.STARTING: "the inbox's job is still starting",
    JobStatus.STOPPING: "the inbox's job is stopping",
    JobStatus.STOPPED: "the inbox's job has stopped",
    JobStatus.FINISHED: "the inbox's job has finished. To run it again, give it an empty state directory",
    JobStatus.FAILED: "the inbox's job has failed",
}
_ENDED = (JobStatus.STOPPED, JobStatus.FINISHED, JobStatus.FAILED)


class Inbox(Source[T]):
    """Takes records from tasks on the job's event loop. Its position is the number that it has accepted.

    A durable send that no checkpoint confirms within `confirm_timeout` raises InboxUnconfirmed.
    """

    embedded = True

    def __init__(self, *, confirm_timeout: timedelta | float = 10) -> None:
        self._line = Line()
        self._confirm_timeout = to_seconds(confirm_timeout, "confirm_timeout")
        self._receipts = Receipts(self._confirm_timeout)
        self._status = JobStatus.CREATED
        self._failure: BaseException | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._checkpointing = False
        self._connected = False
        self._closed = False
        self._arrival = asyncio.Event()

    async def send(self, record: T, timeout: timedelta | float | None = None, durable: bool = True) -> None:
        """Waits for credit, and then, if `durable`, until the record would survive a crash.

        `timeout` covers only the wait for credit. A sender that is cancelled cannot know whether its record
        counts, but it counts at most once.
        """
        seconds = None if timeout is None else to_seconds(timeout, "send's timeout")
        offer = self._offer(record, durable)
        self._line.join(offer, seconds)
        self._arrival.set()
        try:
            await offer.outcome
        finally:
            self._line.leave(offer)

    async def close(self) -> None:
        """Ends the stream after the sends that have begun. A job whose sources have all ended is finished for good.

        Once the job is stopping this does nothing, so tidying up cannot end a stream that the next start needs.
        """
        if self._status not in (JobStatus.STOPPING, *_ENDED):
            self._closed = True
            self._arrival.set()

    def describe(self) -> Mapping[str, object]:
        return {"confirm_timeout": self._confirm_timeout}

    def on_status(self, status: JobStatus, failure: BaseException | None) -> None:
        if status is JobStatus.STARTING and self._status not in (JobStatus.CREATED, *_ENDED):
            raise ConnectorError("this Inbox is already the source of a running job: make one for each job")
        self._status, self._failure = status, failure
        if status is JobStatus.RUNNING and not self._connected:
            # A job opens every source but those whose end is in its checkpoint, with all that came before.
            self._closed = True
            self._receipts.confirm(math.inf)
            self._line.refuse(_CLOSED)
        elif status in _REFUSALS:
            self._line.refuse(_REFUSALS[status], failure)
        if status in _ENDED:
            self._closed = False
            self._receipts.give_up(failure)

    async def open(self, context: SourceContext) -> None:
        self._loop, self._arrival = asyncio.get_running_loop(), asyncio.Event()
        self._connected, self._checkpointing = True, context.checkpointing
        context.add_split("")
        # After a restart, the recovered position tells which of the waiting senders' records it kept.
        await self.commit(context.positions)
        self._line.put_back(self._receipts.recall())

    async def read(self, context: SourceContext) -> AsyncIterator[Chunk[T]]:
        position = context.positions.get("", 0)
        while True:
            context.report_backlog({"": len(self._line)})
            if offers := self._line.take(context.limit):
                position += len(offers)
                self._accept(offers, position, context)
                yield Chunk([offer.record for offer in offers], position)
            elif self._closed:
                return
            else:
                context.report_backlog({"": 0})
                self._arrival.clear()
                await self._arrival.wait()

    async def commit(self, positions: Mapping[str, Any]) -> None:
        self._receipts.confirm(positions.get("", 0))

    async def close_for_job(self) -> None:
        self._connected = False

    def _offer(self, record: T, durable: bool) -> Offer:
        refusal = _CLOSED if self._closed else _REFUSALS.get(self._status)
        if refusal := refusal or (self._receipts.trouble if durable else None):
            raise InboxClosed(not_accepted(refusal, self._failure)) from self._failure
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            raise ConnectorError(
                "an Inbox takes records only on its job's event loop: from a thread, "
                "use anyio.from_thread.run or asyncio.run_coroutine_threadsafe"
            )
        if self._checkpointing:
            copy, pickled = _through_pickle(record)
            return Offer(copy, pickled if durable else None, loop.create_future())
        if durable:
            raise ConnectorError(
                "a job without checkpoints cannot make a record durable: "
                "send it with durable=False, or give the job checkpoints=Checkpoints(directory)"
            )
        return Offer(record, None, loop.create_future())

    def _accept(self, offers: list[Offer], position: int, context: SourceContext) -> None:
        """The chunk is the job's before any sender or checkpoint runs."""
        durable = []
        for offer in offers:
            if offer.pickled is None:
                offer.outcome.set_result(None)
            else:
                durable.append(offer)
        if durable:
            self._receipts.add(position, durable)
            context.request_checkpoint()


def _through_pickle(record: T) -> tuple[T, bytes]:
    """A record that did not make the trip would fail the next checkpoint, or worse, the recovery from it."""
    try:
        pickled = pickle.dumps(record, pickle.HIGHEST_PROTOCOL)
        return pickle.loads(pickled), pickled
    except Exception as error:
        raise ConnectorError(
            f"the record was not accepted: a checkpoint could not store this {type(record).__name__}, because it "
            f"does not pickle ({error}). Use plain data, or classes defined at the top of a module"
        ) from error
