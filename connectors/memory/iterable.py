"""Sources over anything that a `for` or an `async for` loop takes."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Generic

from flowlet import Chunk, ConnectorError, FlowError, Source, SourceContext

from ..arguments import name_of, refuse_frame
from ..typevars import T

_SKIP_AT_ONCE = 10_000
# An iterator that never waits holds the event loop for this long at most.
_QUANTUM_SECONDS = 0.0005
# Items that suddenly take long to make may be large, so a chunk of them ends early.
_ITEMS_PER_LOOK = 32
_LONGEST_CHUNK_SECONDS = 0.002


class IterableSource(Source[T]):
    """The items of an iterable. It resumes by skipping as many as it had read, so they must repeat in order."""

    def __init__(self, items: Iterable[T]) -> None:
        refuse_frame(items, "IterableSource", "use IterableSource({})")
        if not isinstance(items, Iterable):
            hint = ": use AsyncIterableSource" if isinstance(items, AsyncIterable) else ""
            raise FlowError(f"IterableSource needs an iterable, not {type(items).__name__}{hint}")
        self._items = items
        self._spent = False
        self.rewindable = not isinstance(items, Iterator)

    def describe(self) -> Mapping[str, object]:
        return {"items": type(self._items).__name__}

    async def open(self, context: SourceContext) -> None:
        if self._spent:
            raise ConnectorError(
                "IterableSource was given an iterator, which an earlier run has read from and cannot repeat: "
                "give it a list, or an object whose __iter__ starts afresh"
            )

    async def read(self, context: SourceContext) -> AsyncIterator[Chunk[T]]:
        items = iter(self._items)
        resume_at, position = context.positions.get("", 0), 0
        while position < resume_at:
            self._spent = items is self._items
            skipped = sum(1 for _ in islice(items, min(_SKIP_AT_ONCE, resume_at - position)))
            if not skipped:
                raise ConnectorError(f"the checkpoint is at item {resume_at}, but the iterable now has {position}")
            position += skipped
            yield Chunk([])  # Lets the event loop in.
        at_hand = isinstance(self._items, list | tuple | range)
        while records := list(islice(items, context.limit)) if at_hand else _take(items, context.limit):
            self._spent = items is self._items
            position += len(records)
            if isinstance(self._items, Sized):
                context.report_backlog({"": len(self._items) - position + len(records)})
            yield Chunk(records, position)
        context.report_backlog({"": 0})


def _take(items: Iterator[T], most: int) -> list[T]:
    records: list[T] = []
    deadline = time.perf_counter() + _LONGEST_CHUNK_SECONDS
    for start in range(0, most, _ITEMS_PER_LOOK):
        records += islice(items, min(_ITEMS_PER_LOOK, most - start))
        if len(records) < start + _ITEMS_PER_LOOK or time.perf_counter() > deadline:
            break
    return records


class AsyncIterableSource(Source[T]):
    """The items of an async iterable, or of the one that a function returns at each start.

    It cannot go back: a crash loses the items that were taken since the last checkpoint.

    A stop loses none, because the checkpoint keeps what was taken but had no room. Without checkpoints, or with
    `drain=True`, those items are lost, which are at most a batch. Items that are ready move as one batch, and none
    waits for another. If the job can restart, pass the function, since a generator that a run has closed cannot be read
    again.
    """

    def __init__(self, items: AsyncIterable[T] | Callable[[], AsyncIterable[T]]) -> None:
        if not isinstance(items, AsyncIterable) and not callable(items):
            hint = ": use IterableSource" if isinstance(items, Iterable) else ""
            raise FlowError(
                f"AsyncIterableSource needs an async iterable or a function that returns one, "
                f"not {type(items).__name__}{hint}"
            )
        self._items = items
        self._spent = False
        self._pump: _Pump[T] | None = None

    def describe(self) -> Mapping[str, object]:
        return {"items": name_of(self._items)}

    async def open(self, context: SourceContext) -> None:
        if self._spent:
            raise ConnectorError(
                "AsyncIterableSource was given a generator, which an earlier run has closed: "
                "give it the function that makes the generator, without calling it"
            )
        items = self._items if isinstance(self._items, AsyncIterable) else self._items()
        if not isinstance(items, AsyncIterable):
            if asyncio.iscoroutine(items):
                items.close()
            raise ConnectorError(
                f"AsyncIterableSource's function must return an async iterable, not {type(items).__name__}: "
                "an `async def` needs a `yield`"
            )
        self._pump = _Pump(aiter(items))
        context.add_split("")

    async def read(self, context: SourceContext) -> AsyncIterator[Chunk[T]]:
        """The position is the items that have been taken but not yielded, so that a stop loses none."""
        pump = self._pump
        assert pump is not None
        self._spent = isinstance(self._items, AsyncGenerator)
        ready = pump.ready
        ready += context.positions.get("", ())
        try:
            while ready or await pump.fill(context.limit, lambda: context.report_backlog({"": 0})):
                records = ready[: context.limit]
                del ready[: len(records)]
                yield Chunk(records, tuple(ready))
        finally:
            pump.cancel()
            if ready:
                context.set_position("", tuple(ready))

    async def close(self) -> None:
        if self._pump is not None:
            pump, self._pump = self._pump, None
            await pump.join()


class _Pump(Generic[T]):
    """Iterates in one task of its own, so that a chunk can leave while the iterator waits for its next item."""

    def __init__(self, items: AsyncIterator[T]) -> None:
        self.ready: list[T] = []
        self._items = items
        self._room = 0
        self._wanted, self._news = asyncio.Event(), asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def fill(self, room: int, on_waiting: Callable[[], None]) -> bool:
        """Waits for one item, and takes as many more as come without waiting. Says False at the end."""
        if self._task is None:
            self._task = asyncio.create_task(self._run(), name="flowlet async iterable")
            self._task.add_done_callback(lambda _: self._news.set())
        if not self._task.done():
            self._room = room
            self._news.clear()
            self._wanted.set()
            await asyncio.sleep(0)
            if not self.ready:
                on_waiting()
                await self._news.wait()
            self._room = 0
        if not self.ready:
            self._task.result()
        return bool(self.ready)

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def join(self) -> None:
        if self._task is not None:
            await asyncio.gather(self._task, return_exceptions=True)

    async def _run(self) -> None:
        items, ready, now = self._items, self.ready, time.perf_counter
        quantum_ends = 0.0
        try:
            async for item in items:
                ready.append(item)
                if len(ready) == 1:
                    self._news.set()
                    quantum_ends = now() + _QUANTUM_SECONDS
                if len(ready) >= self._room or now() > quantum_ends:
                    self._wanted.clear()
                    await self._wanted.wait()
        finally:
            if isinstance(items, AsyncGenerator):
                await items.aclose()
