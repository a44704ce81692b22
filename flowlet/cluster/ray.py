"""Workers as actors on a Ray cluster, which places them, restarts them and carries their calls."""

import asyncio
import logging
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import anyio

from flowlet.core.calls import answer, encode_call, outcome_of, result_of
from flowlet.core.errors import FlowError, JobError, brief, message_of
from flowlet.core.extras import needs_extra
from flowlet.core.peer import Unreachable
from flowlet.core.threads import run_blocking

from .launcher import Handle, Make
from .scratch import take_folder
from .together import together

with needs_extra("ray", "running on Ray"):
    import ray
    from ray.exceptions import ActorDiedError, ActorUnavailableError, RayError

_CONNECT_SECONDS = 5.0
# An actor that is silent for so long is taken to be frozen.
_ANSWER_SECONDS = 2.0
_RETRY_SECONDS = 0.1
_FINAL_DEATHS = 3
_LOG_SECONDS = 5.0
# Long polls must never use up an actor's calls, of which Ray allows 1,000 by itself.
_MOST_CALLS = 100_000

_log = logging.getLogger("flowlet")
_connecting = threading.Lock()


class RayActors:
    """A Launcher. Its actors belong to this process, so Ray ends them when that dies."""

    def __init__(self, make: Make, address: str) -> None:
        host, _, port = address.rpartition(":")
        if address != "auto" and not (host and "/" not in host and port.isdecimal() and int(port) < 2**16):
            raise FlowError(f"Ray's address must be 'auto' or the HOST:PORT of its head, not {brief(address)}")
        self._make = make
        self._address = address

    @asynccontextmanager
    async def launch(self, count: int, *, briefly: bool = False) -> AsyncIterator[Sequence[Handle]]:
        await run_blocking(_connect, self._address)
        # Ray has put a handler for crashes before Python's, which aborts the process three seconds after a SIGTERM.
        with suppress(ValueError, TypeError):  # Off the main thread, or if the handler is not Python's.
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        setup = _Setup(uuid4().hex[:12], pickle.dumps(self._make), os.getcwd(), list(sys.path), [])
        try:
            await run_blocking(_create, setup.actors, count, 0 if briefly else 1)
            handles = [_ActorHandle(index, setup) for index in range(count)]
            reporting = asyncio.create_task(_report_waiting(handles))
            try:
                await together(*[handle.replace for handle in handles])
                yield handles
            finally:
                reporting.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await _end(setup.actors)


def _connect(address: str) -> None:
    """For the rest of the process, since other jobs may share the connection."""
    with _connecting:
        if ray.is_initialized():
            return
        try:
            if address != "auto":  # Ray itself would try for minutes.
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
            ray.init(address, logging_level=logging.ERROR)
        except Exception as error:
            raise JobError(
                f"cannot join the Ray cluster at {address!r}: {message_of(error).rstrip('.')}. "
                "Start the job on one of its nodes, or with `ray job submit`"
            ) from error


def _create(actors: list[Any], count: int, cpus: int) -> None:
    # A call is never sent again, so one that a death has cut short cannot reach the restarted actor.
    options = {"max_restarts": -1, "max_task_retries": 0, "max_concurrency": _MOST_CALLS, "enable_task_events": False}
    kind: Any = ray.remote(FlowletWorker)
    for _ in range(count):
        actors.append(kind.options(num_cpus=cpus, scheduling_strategy="SPREAD", **options).remote())


async def _report_waiting(handles: "list[_ActorHandle]") -> None:
    before: set[int] = set()
    reported: set[int] = set()
    while True:
        waiting = {index for index, handle in enumerate(handles) if handle.replacing.locked()}
        if (still := waiting & before) - reported:
            message = "waiting for Ray to start %d of %d workers. Each needs a free CPU: see `ray status`"
            _log.warning(message, len(still), len(handles))
        before, reported = waiting, still
        await asyncio.sleep(_LOG_SECONDS)


async def _end(actors: list[Any]) -> None:
    ending, actors[:] = list(actors), []
    try:
        with anyio.move_on_after(_ANSWER_SECONDS):
            await asyncio.gather(*(_result(actor.clear.remote()) for actor in ending), return_exceptions=True)
    finally:
        await run_blocking(lambda: [ray.kill(actor) for actor in ending])


async def _result(reference: Any) -> Any:
    try:
        return await reference
    except asyncio.CancelledError:
        # Not recursive: to Ray, all that a call's tasks ever send are that call's children.
        ray.cancel(reference, recursive=False)
        raise


@dataclass
class _Setup:
    """What each actor of a launch is told. `actors` is empty once the launch is over."""

    launch: str
    make: bytes
    folder: str
    path: list[str]
    actors: list[Any]


class _ActorPeer:
    def __init__(self, index: int, setup: _Setup) -> None:
        self._index = index
        self._actor = setup.actors[index]

    async def call(self, method: str, *arguments: Any) -> Any:
        return await self._ask(self._actor.call, method, b"".join(encode_call(method, arguments)))

    async def _ask(self, entry: Any, method: str, *arguments: Any) -> Any:
        try:
            outcome = await _result(entry.remote(*arguments))
        except RayError as error:
            raise Unreachable(f"worker {self._index} has gone: {_reason(error)}") from None
        if outcome is None:
            raise Unreachable(f"worker {self._index} has died, and its new process is not set up yet")
        return result_of(method, outcome)


class _ActorHandle(_ActorPeer):
    """Tells the actor's processes apart by their `life`, and sets each up once."""

    def __init__(self, index: int, setup: _Setup) -> None:
        super().__init__(index, setup)
        self._setup = setup
        self._life: str | None = None
        self.replacing = asyncio.Lock()

    async def replace(self) -> None:
        async with self.replacing:
            self._life = await self._next_life()
            await self._ask(self._actor.start, "start", self._index, self._setup)

    async def _next_life(self) -> str:
        """It asks before it kills, since Ray may have restarted the actor already."""
        may_run, deaths = self._life is not None, 0
        while self._setup.actors:
            life = self._life
            try:
                with anyio.move_on_after(_ANSWER_SECONDS if may_run else None):
                    life = await _result(self._actor.life.remote())
            except RayError as error:
                # One that Ray is restarting is only unavailable, except to a call that was under way.
                deaths = deaths + 1 if isinstance(error, ActorDiedError) else 0
                if deaths == _FINAL_DEATHS:
                    raise Unreachable(f"Ray does not restart worker {self._index}: {_reason(error)}") from None
            else:
                if life is not None and life != self._life:
                    return life
                if may_run:
                    await run_blocking(ray.kill, self._actor, no_restart=False)
                    may_run = False
            await asyncio.sleep(_RETRY_SECONDS)
        raise Unreachable(f"worker {self._index} has been ended for good")


def _reason(error: RayError) -> str:
    """Without Ray's lines of ids. Of an unavailable actor it knows no more yet, and prints the cause when it does."""
    if isinstance(error, ActorUnavailableError):
        return "its process or its node has died, or is cut off"
    return " ".join(line for line in message_of(error).splitlines() if not line.startswith("\t"))


class FlowletWorker:
    """The actor, by the name that Ray shows. After a restart it has no worker until the supervisor calls `start`."""

    def __init__(self) -> None:
        self._life = uuid4().hex
        self._worker: object = None
        self._cache: Path | None = None

    async def life(self) -> str:
        return self._life

    async def start(self, index: int, setup: _Setup) -> bytes:
        return b"".join(await outcome_of("start", self._make_worker(index, setup)))

    async def _make_worker(self, index: int, setup: _Setup) -> None:
        context = ray.get_runtime_context()
        # Ray has put the actor into its own copy of a `working_dir`.
        if not context.runtime_env.get("working_dir"):
            with suppress(OSError):
                os.chdir(setup.folder)
            sys.path += [entry for entry in setup.path if entry not in sys.path]
        root = Path(context.get_temp_dir(), f"flowlet-{os.getuid()}")
        self._cache = await run_blocking(take_folder, root, setup.launch, f"{index}-{context.get_node_id()[:12]}")
        peers = [_ActorPeer(each, setup) for each in range(len(setup.actors))]
        self._worker = pickle.loads(setup.make)(peers, self._cache)

    async def call(self, call: bytes) -> bytes | None:
        return None if self._worker is None else b"".join(await answer(self._worker, call))

    async def clear(self) -> None:
        if self._cache is not None:
            await run_blocking(shutil.rmtree, self._cache, ignore_errors=True)
