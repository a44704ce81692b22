"""For a process that has no flow, such as Django's, Celery's or cron's: it reaches a shared job by its directory.

A client never runs the job. It follows the job from one process to the next, as every process with a shared `Job` does.

When the job moves:

- The process that holds the directory's lock runs the job, and the others try the lock every 50 ms. A takeover lasts as
  long as loading the state that was in memory. A process that hangs keeps the lock until its server kills it.
- A call to a process that has been silent for 10 s is treated as if that process had been killed. A send is then
  repeated while the inbox remembers its id, and otherwise raises InboxUnconfirmed.
- A read waits up to 10 s for the job. Listings and watches go on with the next process. A view keeps its last values
  only if the job has finished.

During a deploy:

- A record's class may gain a field with a default, but an old process cannot load the new form. Until it has gone, such
  a record raises InboxClosed on its way there, such an answer NoReply, and such a table value JobError.
- Releases of flowlet with different versions of the protocol do not call each other. Each finds the other's job absent.

`help(Job)` says how a shared `Job` behaves in a process that has entered it.
"""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal

from flowlet.checkpoint.options import require_path
from flowlet.core.errors import JobError
from flowlet.core.times import Duration, to_seconds
from flowlet.core.typevars import R
from flowlet.embedding.inbox import listed
from flowlet.embedding.offers import pack
from flowlet.job.peer_tables import PeerRows
from flowlet.job.sharing.forwarder import InboxForwarder
from flowlet.job.sharing.link import Link
from flowlet.job.views import TableView

__all__ = ["AsyncClient", "AsyncClientInbox", "Client", "ClientInbox", "ClientTable", "connect", "connect_async"]

_ROWS_AT_ONCE = 256
_CLOSED = "the client has been closed"


@asynccontextmanager
async def connect_async(directory: str | Path) -> AsyncIterator["AsyncClient"]:
    """Reaches the shared job that has this state directory, whichever process runs it, now or later."""
    path = require_path(directory, "connect")
    link = Link(str(path), path)
    link.open()
    keeping = asyncio.create_task(link.keep(), name="flowlet client")
    try:
        await link.until_tried()
        yield AsyncClient(link)
    finally:
        link.refuse(_CLOSED)
        link.close(None)
        keeping.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.wait([keeping])


@contextmanager
def connect(directory: str | Path) -> Iterator["Client"]:
    """As `connect_async`, with calls that block. Threads may share the client, and it survives a fork."""
    client = Client(require_path(directory, "connect"))
    try:
        yield client
    finally:
        client._close()


class AsyncClient:
    """What `connect_async` gives."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._inboxes: dict[str, AsyncClientInbox] = {}

    def inbox(self, step: str) -> "AsyncClientInbox":
        """The Inbox that is the source with this name."""
        return self._inboxes.setdefault(step, AsyncClientInbox(self._link, step))

    def table(self, step: str) -> TableView[Any, Any]:
        """A view of the table with this name."""
        return TableView(PeerRows(self._link, step, 1))

    async def erase(self, key: object, steps: Collection[str] | None = None) -> list[str]:
        """As `Job.erase`."""
        return await self._link.erase(key, steps)


class AsyncClientInbox:
    """Its calls and their errors are those of `flowlet.connectors.app.Inbox`."""

    def __init__(self, link: Link, step: str) -> None:
        self._forwarder = InboxForwarder(link, step, {})

    async def send(self, record: Any, timeout: Duration | None = None, durable: bool = True) -> None:
        await self.send_many([record], timeout, durable)

    async def send_many(self, records: Iterable[Any], timeout: Duration | None = None, durable: bool = True) -> None:
        seconds = None if timeout is None else to_seconds(timeout, "send's timeout")
        await self._forwarder.send(pack(listed(records)), seconds, durable)


class Client:
    """What `connect` gives. In each process that uses it, it runs an AsyncClient on a thread."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._closed = False
        # By process id. A fork has its parent's entries, but not their threads, and must leave them alone.
        self._locks: dict[int, threading.Lock] = {}
        self._open: dict[int, tuple[ExitStack, BlockingPortal, AsyncClient]] = {}

    def inbox(self, step: str) -> "ClientInbox":
        """The Inbox that is the source with this name."""
        return ClientInbox(self, step)

    def table(self, step: str) -> "ClientTable":
        """The table with this name."""
        return ClientTable(self, step)

    def erase(self, key: object, steps: Collection[str] | None = None) -> list[str]:
        """As `Job.erase`."""
        return self._call(lambda client: client.erase(key, steps))

    def _call(self, call: Callable[[AsyncClient], Awaitable[R]]) -> R:
        with self._locks.setdefault(pid := os.getpid(), threading.Lock()):
            if self._closed:
                raise JobError(f"{_CLOSED}: use it inside `with connect(directory)`")
            if pid not in self._open:
                with ExitStack() as stack:
                    portal = stack.enter_context(start_blocking_portal())
                    client = stack.enter_context(portal.wrap_async_context_manager(connect_async(self._directory)))
                    self._open[pid] = stack.pop_all(), portal, client
            _, portal, client = self._open[pid]
        outcome = portal.start_task_soon(call, client)
        try:
            return outcome.result()
        finally:
            outcome.cancel()  # After Ctrl-C, or Celery's time limit.

    def _close(self) -> None:
        with self._locks.setdefault(pid := os.getpid(), threading.Lock()):
            self._closed = True
        if pid in self._open:
            self._open.pop(pid)[0].close()


class ClientInbox:
    """Its calls and their errors are those of `flowlet.connectors.app.Inbox`, and they block."""

    def __init__(self, client: Client, step: str) -> None:
        self._client = client
        self._step = step

    def send(self, record: Any, timeout: Duration | None = None, durable: bool = True) -> None:
        self.send_many([record], timeout, durable)

    def send_many(self, records: Iterable[Any], timeout: Duration | None = None, durable: bool = True) -> None:
        records = listed(records)  # On this thread, since it may be a query of Django's.
        self._client._call(lambda client: client.inbox(self._step).send_many(records, timeout, durable))


class ClientTable:
    """Its calls are those of `TableView`, and they block."""

    def __init__(self, client: Client, step: str) -> None:
        self._client = client
        self._step = step

    def get(self, key: Any, *, fresh: bool = False) -> Any:
        return self._client._call(lambda client: client.table(self._step).get(key, fresh=fresh))

    def items(self, *, fresh: bool = False) -> Iterator[tuple[Any, Any]]:
        async def begin(client: AsyncClient) -> AsyncGenerator[tuple[Any, Any], None]:
            return client.table(self._step).items(fresh=fresh)

        rows = self._client._call(begin)
        try:
            while page := self._client._call(partial(_next_page, rows)):
                yield from page
        finally:
            with suppress(JobError, RuntimeError):  # The client is closed, or an interrupted page still runs.
                self._client._call(lambda _: rows.aclose())


async def _next_page(rows: AsyncIterator[R], _: AsyncClient) -> list[R]:
    page = []
    async for row in rows:
        page.append(row)
        if len(page) == _ROWS_AT_ONCE:
            break
    return page
