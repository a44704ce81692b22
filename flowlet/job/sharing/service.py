"""What the process that runs a shared job does for the others."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Collection
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio

from flowlet.checkpoint.history import CheckpointInfo
from flowlet.core.errors import JobError, StateError
from flowlet.core.options import Place
from flowlet.core.peer import Unreachable
from flowlet.core.sockets import accept, listen, serve
from flowlet.core.status import JobStatus
from flowlet.core.typevars import R
from flowlet.embedding.errors import InboxClosed, InboxUnconfirmed, NoReply, not_accepted
from flowlet.embedding.feed import Feed
from flowlet.embedding.inbox import inboxes_in, intake_of
from flowlet.embedding.intake import Intake
from flowlet.embedding.relay import RelaySender
from flowlet.embedding.replies import Replies
from flowlet.operators.asynchronous.caller import being_cancelled
from flowlet.plan.planner import Plan
from flowlet.store.lock import in_place

from ..readers import Readers
from ..supervisor import Supervisor
from .mirror import Figures, News, Publisher
from .protocol import FOLDER, SOCKET, VERSION, Moved, socket_path

_LEAVING = (JobStatus.STOPPING, JobStatus.STOPPED, JobStatus.FAILED)


class Steps:
    """A flow's inboxes, feeds and replies, by the name of their step."""

    def __init__(self, plan: Plan) -> None:
        connectors = {name: step.node.connector for name, step in plan.steps.items()}
        self.inboxes: dict[str, Intake] = {}
        for name, connector in connectors.items():
            for number, inbox in enumerate(inboxes_in(connector), 1):
                self.inboxes[name if number == 1 else f"{name}#{number}"] = intake_of(inbox)
        # For so many seconds a record can safely be sent to these again.
        self.remembers = {name: each.remember_ms / 1000 for name, each in self.inboxes.items() if each.id is not None}
        self.feeds = {name: each for name, each in connectors.items() if isinstance(each, Feed)}
        self.replies = {name: each for name, each in connectors.items() if isinstance(each, Replies)}


class Service:
    """Owns the socket. Only the holder of the directory's lock makes one."""

    def __init__(self, runner: Supervisor, steps: Steps) -> None:
        self.runner = runner
        self.steps = steps
        self.publisher = Publisher(runner)

    @asynccontextmanager
    async def listening(self, directory: Path) -> AsyncIterator[None]:
        """The job should have ended when the block does, so that every call has its outcome."""
        closing: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        tasks: set[asyncio.Task[None]] = set()

        async def attend(sock: socket.socket) -> None:
            session = Session(self)
            try:
                await serve(session, sock, closing)
            finally:
                session.close()

        async def admit() -> None:
            while True:
                tasks.add(task := asyncio.create_task(attend(await accept(listener))))
                task.add_done_callback(tasks.discard)

        with _listen(directory) as listener:
            own = (path := directory / FOLDER / SOCKET).stat()
            admitting = asyncio.create_task(admit())
            try:
                yield
            finally:
                admitting.cancel()
                closing.set_result(None)
                with suppress(OSError):  # A tool that copies the directory may stumble over a socket.
                    if in_place(path, own):  # The directory may have been moved, and another job started there.
                        path.unlink()
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([admitting, *tasks])


def _listen(directory: Path) -> socket.socket:
    """Calls are pickles, so whoever can connect can run code. The folder's mode keeps other users out."""
    folder = directory / FOLDER
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.geteuid() or folder.is_symlink():
            raise StateError(f"{folder} is a link or belongs to another user, who could reach the job: remove it")
        folder.chmod(0o700)
        with socket_path(directory) as path:
            return listen(path)
    except OSError as error:
        raise StateError(f"cannot make the socket of a shared job in {folder}: {error}") from error


class Session:
    """Owns what one other process has open. Its async methods are calls, and begin in the order of their sending."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._runner = runner = service.runner
        self._steps = service.steps
        self._readers = Readers(lambda: runner.tables)
        self._relays: dict[str, RelaySender] = {}

    def close(self) -> None:
        for relay in self._relays.values():
            relay.close()

    async def hello(self) -> int:
        return VERSION

    async def remembers(self) -> dict[str, float]:
        return self._steps.remembers

    async def pulse(self, status: JobStatus | None, with_figures: bool) -> tuple[JobStatus, Figures | None]:
        return await self._service.publisher.pulse(status, with_figures)

    async def figures(self) -> Figures:
        return self._service.publisher.figures(at_most_old=0.1)

    async def news(self, after: int) -> News:
        return self._service.publisher.news(after)

    async def send(self, inbox: str, pickles: list[bytes], durable: bool, timeout: float | None) -> None:
        await self._offering(self._intake(inbox).send(tuple(pickles), timeout, durable))

    async def ask(self, inbox: str, pickled: bytes, replies: str, timeout: float) -> bytes:
        if replies not in self._steps.replies:
            raise InboxClosed(not_accepted(f"the flow that is running has no Replies named {replies!r}"))
        intake = self._intake(inbox)
        try:
            return await self._offering(intake.ask((pickled,), self._steps.replies[replies], timeout))
        except NoReply:
            if self._leaving and intake.id is not None:
                raise Unreachable("the job has ended before it could answer") from None
            raise

    async def close_inbox(self, inbox: str) -> None:
        self._require_staying()
        self._intake(inbox).close()

    async def table(self, method: str, *arguments: Any) -> Any:
        """To a reader a job that ends here has only moved."""
        try:
            return await getattr(self._readers, method)(*arguments)
        finally:
            if self._runner.ended and not being_cancelled():
                self._require_staying()

    async def want(self, feed: str, more: list[Any], fewer: list[Any], blocking: bool) -> None:
        if feed in self._steps.feeds:
            if feed not in self._relays:
                self._relays[feed] = RelaySender(self._steps.feeds[feed])
            self._relays[feed].want(more, fewer, blocking)

    async def take(self, feed: str) -> tuple[bytes, int]:
        """A feed that the running flow lacks has no records."""
        return await (self._relays[feed].take() if feed in self._relays else asyncio.Future())

    async def checkpoint(self) -> CheckpointInfo:
        self._require_staying()
        return await self._runner.checkpoint()

    async def savepoint(self, place: Place) -> None:
        self._require_staying()
        await self._runner.savepoint(place)

    async def erase(self, key: Any, steps: Collection[str] | None) -> list[str]:
        try:
            return await self._runner.erase(key, steps)
        except JobError:
            self._require_staying()
            raise

    async def drain(self, timeout: float) -> None:
        self._require_staying()
        await asyncio.shield(self._runner.stop(True, timeout))

    @property
    def _leaving(self) -> bool:
        return self._runner.status in _LEAVING

    def _require_staying(self) -> None:
        if self._leaving:
            raise Moved(f"the status of the job in process {os.getpid()} is {self._runner.status}")

    def _intake(self, inbox: str) -> Intake:
        if inbox not in self._steps.inboxes:
            raise InboxClosed(
                not_accepted(f"the running flow has no inbox {inbox!r}, only {list(self._steps.inboxes)}")
            )
        return self._steps.inboxes[inbox]

    async def _offering(self, call: Awaitable[R]) -> R:
        try:
            return await call
        except InboxUnconfirmed:
            raise
        except InboxClosed as refusal:
            if self._leaving:
                raise Moved(str(refusal).removeprefix(not_accepted(""))) from None
            raise
