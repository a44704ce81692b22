"""What a worker's process answers to its supervisor and its peers."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from flowlet.checkpoint.history import CheckpointInfo
from flowlet.core.heap import tune_collector
from flowlet.core.peer import Peer, Unreachable
from flowlet.core.share import Share
from flowlet.core.status import JobStatus
from flowlet.job.options import JobSettings
from flowlet.job.readers import Readers
from flowlet.observe.dispatch import Dispatch
from flowlet.plan.division import divide
from flowlet.plan.graph import Graph
from flowlet.runtime.exchanges import Exchanges
from flowlet.store.base import Store

from .alignment import Standing
from .logs import Delivery, LogBuffer, log_levels
from .member import Member, Opening, Orders, Prepared, Rest


@dataclass(frozen=True)
class Assignment:
    load: Callable[[], Graph]
    share: Share
    settings: JobSettings
    # Its checkpoint comes from an earlier layout of this same start.
    continues: bool = False
    opens_sources: bool = True
    # Those of the supervisor's loggers, by name.
    log_levels: Mapping[str, int] = field(default_factory=log_levels)


class Worker:
    """Its async methods are the calls, and each may come twice. It is blank until `open`, and serves one job.

    With a `cache`, its state directory lies there. With a `store`, it runs on that, in its supervisor's process.
    """

    def __init__(self, peers: Sequence[Peer], cache: Path | None, store: Store | None = None) -> None:
        self._peers = peers
        self._cache = cache
        self._store = store
        self._member: Member | None = None
        self._opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._admitted = asyncio.Event()
        self._readers = Readers(lambda: self.member.tables)

    @property
    def member(self) -> Member:
        if self._member is None:
            raise Unreachable("the worker has not been set up")
        return self._member

    async def call(self, method: str, *arguments: Any) -> Any:
        """So that one in the same process is a Peer."""
        return await getattr(self, method)(*arguments)

    # For the supervisor

    async def open(self, assignment: Assignment) -> None:
        """Takes its store, which fences any older copy of this worker, and does nothing more until `prepare`."""
        if self._member is None:
            settings, options = assignment.settings, assignment.settings.checkpoints
            if self._cache is not None and options is not None:
                directory = self._cache.joinpath(*Path(options.directory).parts[-2:])
                settings = replace(settings, checkpoints=replace(options, directory=directory))
            graph = divide(assignment.load(), assignment.share)
            self._member = Member(graph, settings, self._gated, assignment.continues, assignment.opens_sources)
            self._member.environment.join(self._peers)
            self._starting = asyncio.create_task(self._member.start())
        await self._unless_it_fails(self._opened)

    async def prepare(self) -> Prepared:
        """Restores its state and opens its connectors. It stores and publishes nothing until `start`."""
        member = self.member
        self._admitted.set()
        await self._unless_it_fails(member.prepared)
        return member.prepared.result()

    async def start(self, orders: Orders) -> None:
        self.member.follow(orders)
        await asyncio.shield(self._starting)

    async def wait(self) -> JobStatus:
        await self.member.wait()
        return self.member.status

    async def watch(self) -> None:
        """Never returns, so that its caller hears of the process's death also after the job's end."""
        await asyncio.Event().wait()

    async def follow(self, orders: Orders) -> None:
        self.member.follow(orders)

    async def preloaded(self) -> None:
        await self.member.preloaded()

    async def settle(self, published: bool) -> Rest:
        return await self.member.settle(published)

    async def ended(self) -> None:
        await self.member.reach_the_end()

    async def align(self, others: Standing) -> Standing | None:
        return self.member.align(others)

    async def checkpoint(self) -> CheckpointInfo:
        return await self.member.checkpoint()

    async def erase(self, key: Any, steps: list[str]) -> set[str]:
        if (held := await self.member.erase_in_stages(key, [steps])) is None:
            raise Unreachable(f"the worker has {self.member.status}")
        return held

    async def table(self, method: str, *arguments: Any) -> Any:
        return await getattr(self._readers, method)(*arguments)

    async def report(self, taken: str, sample_seconds: float) -> Dispatch:
        return self.member.observer.dispatch(taken, sample_seconds)

    async def logs(self, taken: str, last: bool) -> Delivery | None:
        """None, since it shares its process's logging with others."""
        return None

    async def stop(self, timeout: float) -> None:
        await self.member.stop(timeout=timeout)

    async def abort(self) -> None:
        if self._member is not None:
            await self._member.abort_and_join()
            await asyncio.gather(self._starting, return_exceptions=True)

    # For its peers

    async def fetch(self, step: str, peer: int, durable: int, number: int) -> list[bytes]:
        try:
            return await self._exchanges.fetch(step, peer, durable, number)
        except Unreachable:
            # A peer that has yet to stop would no longer count it as idle, and say so in a packet that nobody fetches.
            if self.member.stop_request.made and not self.member.stop_request.overdue:
                await asyncio.Event().wait()
            raise

    async def current_from(self, step: str, peer: int) -> int:
        return self._exchanges.current_from(step, peer)

    async def acknowledge(self, step: str, peer: int, durable: int) -> None:
        self._exchanges.acknowledge(step, peer, durable)

    @property
    def _exchanges(self) -> Exchanges:
        if (run := self.member.run) is None:
            raise Unreachable("the worker is starting")
        return run.execution.exchanges

    async def _unless_it_fails(self, stage: asyncio.Future[Any]) -> None:
        await asyncio.wait([stage, self._starting], return_when=asyncio.FIRST_COMPLETED)
        if not stage.done():
            self._starting.result()
            raise Unreachable("the worker was stopped while it started")

    @asynccontextmanager
    async def _gated(self, opening: Opening) -> AsyncIterator[Store | None]:
        async with opening if self._store is None else nullcontext(self._store) as store:
            self._opened.set_result(None)
            await self._admitted.wait()
            yield store


class HostedWorker(Worker):
    """It has its process to itself."""

    def __init__(self, peers: Sequence[Peer], cache: Path | None) -> None:
        super().__init__(peers, cache)
        self._logs = LogBuffer()

    async def open(self, assignment: Assignment) -> None:
        # Polars would start a thread for each core in each worker. It reads this when the flow imports it.
        os.environ.setdefault("POLARS_MAX_THREADS", "1")
        load = partial(self._logs.take_over, assignment.log_levels, assignment.load)
        await super().open(replace(assignment, load=load))
        tune_collector()

    async def logs(self, taken: str, last: bool) -> Delivery | None:
        return await self._logs.deliver(taken, last)
