"""Fetches the workers' figures and log records while they run, and once more before they go."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio

from flowlet.core.clock import Clock
from flowlet.core.conditions import Conditions
from flowlet.core.peer import Peer, Unreachable
from flowlet.observe.cluster import ClusterObserver

from .logs import relay
from .member import Member
from .together import together
from .worker import Worker

# A job with no more steps and series than this, over all workers, is also asked between its samples.
_SMALL = 200
_SHARE_OF_A_SAMPLE = 0.3
_RETRY_SECONDS = 0.1


class Watch:
    """Of one launch. Each worker has calls of its own, so one that is frozen holds up no other.

    What workers count that run only `briefly` goes to those of the job's own layout. As the observer takes no
    samples on a clock that a test has replaced, so this makes no calls.
    """

    def __init__(self, observer: ClusterObserver, handles: Sequence[Peer], *, briefly: bool) -> None:
        self._observer = observer
        self._handles = handles
        self._briefly = briefly
        self._feeds = observer.new_feeds(len(handles)) if briefly else observer.feeds
        self._local = handles[0] if isinstance(handles[0], Worker) and len(handles) == 1 else None
        direct = self._local is not None and not briefly
        self._asked = range(len(handles) if type(observer.clock) is Clock and not direct else 0)
        self._turns = [asyncio.Lock() for _ in handles]
        self._log_receipts = [""] * len(handles)
        self._samples = 0
        self._sampled = Conditions()
        self._complained = False
        if direct:
            observer.read_directly(self._member)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if not self._briefly:
            self._observer.watch(self._on_sample)
        chores = (self._keep_asking, self._keep_relaying)
        tasks = [asyncio.create_task(chore(index)) for index in self._asked for chore in chores]
        try:
            yield
        finally:
            patience = [feed.patience for feed in self._feeds]
            self._observer.watch(None)
            for task in tasks:
                task.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.gather(*tasks, return_exceptions=True)
                await together(*[partial(self._hear_the_last, index, patience[index]) for index in self._asked])
            heirs = self._observer.feeds
            for index, feed in enumerate(self._feeds if self._briefly else ()):
                heirs[index % len(heirs)].inherit(feed.metrics)

    async def refresh(self) -> None:
        """So that the figures show what has just happened. It does not wait for a worker that is silent."""

        async def ask(index: int) -> None:
            with anyio.move_on_after(self._feeds[index].patience):
                await self._ask(index)

        await together(*[partial(ask, index) for index in self._asked])

    def note_death(self, index: int, failure: Exception) -> None:
        self._observer.note_death(self._feeds[index], failure)

    def _member(self) -> Member | None:
        with suppress(Unreachable):
            return self._local.member if self._local else None
        return None

    def _on_sample(self) -> None:
        self._samples += 1
        self._sampled.notify()

    async def _keep_asking(self, index: int) -> None:
        while True:
            await self._ask(index)
            metrics, seen = self._feeds[index].metrics, self._samples
            small = len(self._feeds) * (len(metrics.steps) + len(metrics.user)) <= _SMALL
            with anyio.move_on_after(_SHARE_OF_A_SAMPLE * self._observer.sample_seconds if small else None):
                await self._sampled.until(lambda: self._samples > seen)  # noqa: B023 (awaited at once)

    async def _ask(self, index: int) -> None:
        feed, observer = self._feeds[index], self._observer
        async with self._turns[index]:
            feed.note_call()
            try:
                observer.take(feed, await self._handles[index].call("report", feed.receipt, observer.sample_seconds))
            except Unreachable:
                pass  # It is not set up yet, or has died, which its supervisor hears by itself.
            except Exception:  # A connector's `problem` and a key's hash are the user's code.
                if not self._complained:
                    observer.environment.log.for_worker(feed.index).exception("could not sample its metrics")
                self._complained = True
            feed.note_answer()  # Not if the call was cancelled.

    async def _keep_relaying(self, index: int) -> None:
        while True:
            try:
                if not await self._relay(index, last=False):
                    return
            except Unreachable:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _relay(self, index: int, *, last: bool) -> bool:
        """Says whether more may come."""
        if (delivery := await self._handles[index].call("logs", self._log_receipts[index], last)) is None:
            return False
        self._log_receipts[index], entries = delivery
        for entry in entries:
            relay(entry, self._feeds[index].index)
        return True

    async def _hear_the_last(self, index: int, patience: float) -> None:
        with anyio.move_on_after(patience) as waiting, suppress(Unreachable):
            await self._ask(index)
            while await self._relay(index, last=True):
                waiting.deadline = anyio.current_time() + patience
