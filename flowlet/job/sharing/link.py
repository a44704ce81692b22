"""The way from any process to the one that runs a shared job, whichever that is by now."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio

from flowlet.core.errors import FlowletError, JobError
from flowlet.core.peer import Unreachable
from flowlet.core.sockets import Caller, ConnectionLost, connect
from flowlet.core.status import JobStatus
from flowlet.embedding.errors import InboxClosed, InboxFull, InboxUnconfirmed, not_accepted, unconfirmed
from flowlet.plan.erasure import erasable_key

from ..peer_tables import PeerTables
from .protocol import FOLDER, VERSION, Moved, socket_path

if TYPE_CHECKING:
    from .mirror import Figures

# How long a call without a timeout waits for some process to run the job, and how long that may be silent.
PATIENCE_SECONDS = 10.0
_FIRST_TRY_SECONDS = 1.0
_RETRY_SECONDS = 0.05


class Absent(JobError):
    """No process runs the job, or none that this one can talk to."""


class Connection:
    """A Peer: one process that runs the job, for as long as it does. With `session` it is this one."""

    def __init__(self, remembers: dict[str, float], caller: Caller | None = None, session: object = None) -> None:
        self.remembers = remembers
        self.caller = caller
        self.status = JobStatus.RUNNING
        self.has_moved = False
        self._session = session

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            if self.caller is None:
                return await getattr(self._session, method)(*arguments)
            return await self.caller.call(method, *arguments)
        except Moved:
            self.has_moved = True
            raise
        except ConnectionLost as lost:
            self.has_moved = True
            kind = Unreachable if lost.begun else Moved
            raise kind("the process that ran the job has gone, or has stopped answering") from None


class Link(PeerTables):
    """Owns the connection, and repeats a call at the next process where that cannot make a record count twice.

    Every call that waits has a caller who waits, and none waits for an absent job beyond its timeout.
    """

    def __init__(self, job: str, directory: Path) -> None:
        super().__init__(job)
        self.connection: Connection | None = None
        # Whether this process runs the job, or did when it ended.
        self.ends_here = False
        # Whether it has yet to find out if there is a job.
        self.trying = True
        # Why calls are refused without a try.
        self.refusal: str | None = "the job has not been started"
        self.calls = 0
        self.directory = directory
        self._absence = "it is still starting"
        self._denied = False

    def open(self) -> None:
        super().open()
        self.connection, self.ends_here, self.trying, self.refusal = None, False, True, None

    def refuse(self, reason: str) -> None:
        self.refusal = reason
        self.end_watches()
        self.changes.notify()

    def use(self, connection: Connection | None) -> None:
        self.connection, self.trying = connection, False
        self._denied &= connection is None
        self.changes.notify()

    async def until_tried(self) -> None:
        with anyio.move_on_after(_FIRST_TRY_SECONDS):
            await self.changes.until(lambda: not self.trying)

    async def keep(self, attend: Callable[[Connection], Awaitable[None]] | None = None) -> None:
        """Connects to whichever other process runs the job, until it is cancelled. `attend` serves each in turn."""
        while True:
            self._denied = False
            try:
                with socket_path(self.directory) as path:
                    caller = connect(path)
            except PermissionError:
                self._absence = f"only the user who runs it can reach {self.directory / FOLDER}"
                self._denied = True
            except OSError:
                self._absence = f"no process is running it on {self.directory}, as a shared job"
            else:
                try:
                    with suppress(ConnectionLost, FlowletError, TimeoutError):
                        await self._hold(caller, attend or self.follow)
                finally:
                    self.use(None)
                    with anyio.CancelScope(shield=True):
                        await caller.close()
            self.use(None)
            await asyncio.sleep(_RETRY_SECONDS)

    async def follow(self, connection: Connection, note: "Callable[[Figures | None], None] | None" = None) -> None:
        """Makes the connection the one to use, until it is lost or falls silent."""
        status: JobStatus | None = None
        while True:
            async with asyncio.timeout(PATIENCE_SECONDS):
                status, figures = await connection.call("pulse", status, note is not None)
            connection.status = status
            if note is not None:
                note(figures)
            self.use(connection)

    async def _hold(self, caller: Caller, attend: Callable[[Connection], Awaitable[None]]) -> None:
        self._absence = f"the process that runs it on {self.directory} does not answer"
        async with asyncio.timeout(PATIENCE_SECONDS):
            if (version := await caller.call("hello")) == VERSION:
                connection = Connection(await caller.call("remembers"), caller)
        if version == VERSION:
            await attend(connection)
        else:
            self._absence = (
                f"it is run by a release of flowlet that speaks version {version} of the protocol, and this one "
                f"speaks {VERSION}. Calls go through once both are the same"
            )
            self.use(None)
            await asyncio.sleep(_FIRST_TRY_SECONDS)

    # Calls

    async def connected(self, timeout: float | None = None) -> Connection:
        timeout = PATIENCE_SECONDS if timeout is None else timeout
        if not self._settled():
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self.changes.until(self._settled)
        if self.refusal is not None:
            raise Absent(f"the job cannot be reached: {self.refusal}") from self.failure
        if self._denied:
            raise Absent(f"the job cannot be reached: {self._absence}")
        if self.connection is None or self.connection.has_moved:
            raise Absent(f"the job could not be reached within {timeout:.3g} s: {self._absence}")
        return self.connection

    async def call(self, method: str, *arguments: Any) -> Any:
        """For one that can be made twice."""
        while True:
            with suppress(Unreachable):
                return await (await self.connected()).call(method, *arguments)

    async def erase(self, key: object, steps: Collection[str] | None) -> list[str]:
        names = steps if steps is None or isinstance(steps, str) else list(steps)  # Not every collection pickles.
        return await self.call("erase", erasable_key(key), names)  # type: ignore[no-any-return]

    async def offer(self, method: str, inbox: str, *arguments: Any, timeout: float | None) -> Any:
        """A `send` or an `ask`. Each try gets what is left of the timeout."""
        loop, left, may_count = asyncio.get_running_loop(), timeout, False
        began, safe_until = loop.time(), math.inf
        deadline = math.inf if timeout is None else began + timeout
        self.calls += 1
        try:
            while True:
                try:
                    connection = await self.connected(left)
                    until = deadline
                    if may_count:  # The record must be accepted before its id is forgotten.
                        safe_until = min(safe_until, began + connection.remembers.get(inbox, 0))
                        if loop.time() >= safe_until:
                            raise InboxClosed("the inbox may no longer have known its id")
                        until = min(deadline, safe_until)
                    seconds = None if until == math.inf else max(0.0, round(until - loop.time(), 3))
                    return await connection.call(method, inbox, *arguments, seconds)
                except Moved:
                    pass
                except Unreachable as error:
                    connection.has_moved = may_count = True
                    safe_until = min(safe_until, began + connection.remembers.get(inbox, 0))
                    if loop.time() >= safe_until:
                        raise InboxUnconfirmed(unconfirmed(str(error))) from None
                except (Absent, InboxFull, InboxClosed) as error:
                    if may_count and not isinstance(error, InboxUnconfirmed):
                        reason = str(error).removeprefix(not_accepted(""))
                        raise InboxUnconfirmed(unconfirmed(f"its reply was lost, and then {reason}")) from None
                    if isinstance(error, Absent):
                        raise InboxClosed(not_accepted(str(error), self.failure)) from self.failure
                    raise
                if timeout is not None:
                    left = max(0.0, deadline - loop.time())
        finally:
            self.calls -= 1
            if not self.calls and self.refusal is not None:
                self.changes.notify()

    def _settled(self) -> bool:
        return (
            self.refusal is not None or self._denied or (self.connection is not None and not self.connection.has_moved)
        )

    # Tables

    async def reach(self, index: int) -> Connection | None:
        """A job that has finished here keeps its connection, for its last values."""
        try:
            return await self.connected()
        except Absent:
            if self.refusal is None:
                raise
        return None if self.connection is None or self.connection.has_moved else self.connection

    @property
    def has_last_values(self) -> bool:
        return False

    def last_rows(self, name: str, index: int) -> dict[Any, bytes | None]:
        raise JobError(f"the tables of {self.job!r} cannot be read: {self.refusal}") from self.failure
