"""Opens a divisible source as several workers would, and passes its positions on as a rescale does."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, nullcontext
from copy import deepcopy
from typing import Any

from flowlet.core.share import Share
from flowlet.core.source import Chunk, Source
from flowlet.core.status import JobStatus

from .probes import records_in
from .trial import Breach, Trial

_STEP = "source"


class _Worker:
    """A source, and the context that it sees."""

    # Small, so that the workers together read little more than they are asked for.
    limit = 2
    checkpointing = True
    columns = rewind_ms = None

    def __init__(self, trial: Trial, source: Source[Any], share: Share, positions: Mapping[str, Any]) -> None:
        self.source = source
        self.positions = deepcopy(dict(positions))
        self.unfinished: set[str] = set()
        self._trial = trial
        self._share = share

    def owns(self, split: str) -> bool:
        return self._share.owner(_STEP, split) == self._share.worker

    def add_split(self, split: str) -> None:
        self._require_owned(split, "added")
        self.unfinished.add(split)

    def set_position(self, split: str, position: Any) -> None:
        self.positions[split] = position

    def forget_split(self, split: str) -> None:
        self.positions.pop(split, None)

    def report_backlog(self, backlog: Mapping[str, int]) -> None:
        for split in filter(backlog.get, backlog):
            self._require_owned(split, "reported a backlog for")

    def watermark_ms(self, split: str) -> int | None:
        return None

    def request_checkpoint(self) -> None:
        pass

    async def read(self, take: Callable[[Chunk[Any]], None], enough: Callable[[], bool]) -> None:
        chunks = self.source.read(self)
        async with aclosing(chunks) if isinstance(chunks, AsyncGenerator) else nullcontext():
            async for chunk in chunks:
                if records_in(chunk):
                    self._require_owned(chunk.split, "read")
                    self.unfinished.add(chunk.split)
                if chunk.position is not None:
                    self.positions[chunk.split] = chunk.position
                if chunk.finished:
                    self.unfinished.discard(chunk.split)
                take(chunk)
                if enough():
                    return
                await asyncio.sleep(0)

    def _require_owned(self, split: str, did: str) -> None:
        if not self.owns(split):
            raise self._trial.breach(f"a worker {did} the split {split!r}, for which context.owns is false")


class Division:
    """Owns the positions between two numbers of workers. The last worker gets none of the splits that are known."""

    def __init__(
        self,
        trial: Trial,
        make: Callable[[], Source[Any]],
        positions: Mapping[str, Any],
        watch: Callable[[Chunk[Any]], None],
    ) -> None:
        self.positions = dict(positions)
        self._trial = trial
        self._make = make
        self._watch = watch
        self._splits: list[str] = []

    async def run(
        self, count: int, lacking: Callable[[list[Any]], str], *, to_the_end: bool = False, crash: bool = False
    ) -> list[Any]:
        """Returns what so many workers have read once nothing is `lacking`, or once all have ended if `to_the_end`."""
        dealt = {_STEP: {split: rank % max(1, count - 1) for rank, split in enumerate(self._splits)}}
        workers = [_Worker(self._trial, self._make(), Share(n, count, dealt), self.positions) for n in range(count)]
        try:
            async with AsyncExitStack() as stack:
                for worker in workers:
                    worker.source.on_status(JobStatus.STARTING, None)
                    stack.push_async_callback(self._close, worker.source)
                    await self._trial.within(worker.source.open(worker), "open() did not return")
                    worker.source.on_status(JobStatus.RUNNING, None)
                records = await self._read(workers, lacking, to_the_end) if to_the_end or lacking([]) else []
                for worker in () if crash else workers:
                    await self._trial.within(worker.source.commit(dict(worker.positions)), "commit() did not return")
        except Breach:
            raise
        except Exception as error:
            raise self._trial.breach(f"one of {count} workers failed: {error!r}") from error
        if not crash:
            owned = (item for each in workers for item in each.positions.items() if each.owns(item[0]))
            self.positions = dict(owned)
            self._splits = sorted(split for each in workers for split in each.unfinished)
        return records

    async def _read(self, workers: list[_Worker], lacking: Callable[[list[Any]], str], to_the_end: bool) -> list[Any]:
        records: list[Any] = []

        def take(chunk: Chunk[Any]) -> None:
            self._watch(chunk)
            records.extend(records_in(chunk))

        def enough() -> bool:
            return not to_the_end and not lacking(records)

        def over() -> bool:
            return enough() or all(task.done() for task in tasks) or any(t.done() and t.exception() for t in tasks)

        tasks = [asyncio.create_task(worker.read(take, enough)) for worker in workers]
        try:
            await self._trial.until(over, lambda: lacking(records) or "read() did not end in every worker")
        finally:
            for task in tasks:
                task.cancel()
            await self._trial.within(asyncio.wait(tasks), "read() went on: does the source ignore cancellation?")
        for error in [task.exception() for task in tasks if not task.cancelled()]:
            if error is not None:
                raise error
        if problem := lacking(records):
            raise self._trial.breach(f"read() ended in all {len(workers)} workers, and {problem}")
        return records

    async def _close(self, source: Source[Any]) -> None:
        await self._trial.within(source.close_for_job(), "close() did not return")
        source.on_status(JobStatus.STOPPED, None)
