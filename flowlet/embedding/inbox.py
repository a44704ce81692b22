"""A source that the surrounding program sends records to."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any

from flowlet.core.errors import FlowError, brief, message_of, type_name
from flowlet.core.records import field_names
from flowlet.core.selectors import Field, Selector
from flowlet.core.source import Chunk, Source, SourceContext, leaves_of
from flowlet.core.status import JobStatus
from flowlet.core.times import Duration, to_ms, to_seconds
from flowlet.core.typevars import R, T
from flowlet.state.unpickling import loads

from .errors import NoReply
from .intake import Intake
from .offers import pack
from .replies import Replies


class Inbox(Source[T]):
    """Takes records from tasks on the job's event loop. Its position is the number that it has accepted.

    With `id`, a field or a function, a record whose id was accepted within `remember` does not count again.
    A durable send that no checkpoint confirms within `confirm_timeout` raises InboxUnconfirmed.

    An id is any key but None. A repeat's `send` returns as the first did. It is dropped even if its contents differ,
    or the first became a dead letter. `remember` counts by the wall clock from the first acceptance, and a repeat does
    not prolong it. Ids are the source's state, so they spill to disk and go into savepoints and to a remote. `id` can
    be added to an inbox that has stored state, and `drop_state` on the source forgets the ids, but no record.

    Waiting senders share one checkpoint, which starts at once. While sends follow each other, most checkpoints store
    only the new records. State, output and the progress of other sources are then stored within a second, whatever
    `min_pause` is, and after a crash the steps run again on that second's records.

    In a job with checkpoints the inbox takes a copy of each record. Several jobs can share a process, each with its
    own directory and inboxes.

    With checkpoints, `send` raises a ConnectorError for a record nested more deeply than pickle takes, a little under
    500 levels on Python 3.11.
    """

    embedded = True

    def __init__(
        self,
        *,
        id: Callable[[T], Any] | Field | None = None,
        remember: Duration = timedelta(days=1),
        confirm_timeout: Duration = 10,
    ) -> None:
        if (remember_ms := to_ms(remember, "remember")) < 1:
            raise FlowError(f"remember must be at least a millisecond, not {remember}")
        selector = None if id is None else Selector(id, "an inbox's id")
        self._intake = Intake(self, selector, remember_ms, to_seconds(confirm_timeout, "confirm_timeout"))

    async def send(self, record: T, timeout: Duration | None = None, durable: bool = True) -> None:
        """Waits for credit, and then, if `durable`, until the record would survive a crash.

        `timeout` covers only the wait for credit, or for a process to run a shared job. A sender that is cancelled
        cannot know whether its record counts, but it counts at most once.

        With `durable=False` it returns once the record is accepted, which is all that a job without checkpoints offers.
        """
        await self._sending([record], timeout, durable)

    async def send_many(self, records: Iterable[T], timeout: Duration | None = None, durable: bool = True) -> None:
        """As `send`, for all of the records or none, with one checkpoint."""
        await self._sending(listed(records), timeout, durable)

    async def ask(self, record: T, replies: Replies[R], timeout: Duration = 10) -> R:
        """Sends, and returns the first record with the same id to reach `replies`, once it would survive a crash.

        `timeout` covers the waits for credit and for the answer. NoReply says that the record counts all the same.

        It also raises what `send` does. No answer comes if a step filters the record out or fails on it, or if
        `replies` was added to the flow after the id was accepted.

        With `Inbox(id=)` a repeated question gets the same answer, even if the first was a plain `send`. Without it,
        the question's id is read as the answers' is, each question counts, and no answer is kept. A job without
        checkpoints answers too, but nothing is durable.
        """
        seconds = to_seconds(timeout, "ask's timeout")
        if not isinstance(replies, Replies):
            raise FlowError(f"ask needs the Replies into which the flow sinks its answers, not {brief(replies)}")
        if (forwarder := self._intake.forwarder) is not None and forwarder.needed:
            answer = await forwarder.ask(pack([record]), replies, seconds)
        else:
            answer = await self._intake.ask([record], replies, seconds)
        try:
            return loads(answer)  # type: ignore[no-any-return]
        except Exception as error:  # As during a deploy.
            raise NoReply(f"the record counts, but this process cannot load its answer: {message_of(error)}") from error

    async def close(self) -> None:
        """Ends the stream after the sends that have begun. A job whose sources have all ended is finished for good.

        Once the job is stopping this does nothing, so tidying up cannot end a stream that the next start needs.
        """
        if (forwarder := self._intake.forwarder) is not None and forwarder.needed:
            await forwarder.close()
        else:
            self._intake.close()

    def describe(self) -> Mapping[str, object]:
        intake = self._intake
        ids = {} if intake.id is None else {"id": intake.id.definition, "remember": intake.remember_ms / 1000}
        return {"confirm_timeout": intake.confirm_timeout, **ids}

    def on_status(self, status: JobStatus, failure: BaseException | None) -> None:
        self._intake.follow(status, failure)

    async def open(self, context: SourceContext) -> None:
        self._intake.open(context)

    def read(self, context: SourceContext) -> AsyncIterator[Chunk[T]]:
        return self._intake.read(context)

    async def commit(self, positions: Mapping[str, Any]) -> None:
        self._intake.confirm(positions)

    async def close_for_job(self) -> None:
        self._intake.disconnect()

    def _sending(self, records: list[T], timeout: Duration | None, durable: bool) -> Awaitable[None]:
        seconds = None if timeout is None else to_seconds(timeout, "send's timeout")
        if (forwarder := self._intake.forwarder) is not None and forwarder.needed:
            return forwarder.send(pack(records), seconds, durable)
        return self._intake.send(records, seconds, durable)


def intake_of(inbox: Inbox[Any]) -> Intake:
    """For flowlet's own packages. A method of Inbox would be a promise to users."""
    return inbox._intake


def inboxes_in(connector: object) -> list[Inbox[Any]]:
    """Itself, or those that it is made of."""
    return [leaf for leaf in leaves_of(connector) if isinstance(leaf, Inbox)] if isinstance(connector, Source) else []


def listed(records: Iterable[T]) -> list[T]:
    if isinstance(records, str | bytes | Mapping) or not isinstance(records, Iterable) or field_names(type(records)):
        raise FlowError(f"send_many needs a list of records, not a {type_name(records)}: for one record, use send")
    return list(records)
