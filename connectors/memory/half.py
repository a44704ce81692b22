"""One of a Concat's two sources, and the context that it sees."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, nullcontext
from dataclasses import replace
from typing import Any, Generic

from flowlet import Chunk, ConnectorError, Source, SourceContext

from ..typevars import T
from ..workers import rewind_ms_of


class Half(Generic[T]):
    """Puts a prefix before the source's splits. Only the `current` half tells the job of splits and backlogs."""

    def __init__(self, source: Source[T], prefix: str, context: SourceContext) -> None:
        self.source = source
        self.prefix = prefix
        self.positions = self.own(context.positions)
        self.is_open = False
        self.current = False
        self.splits: dict[str, None] = {}
        """Those that have not finished."""
        self.request_checkpoint = context.request_checkpoint
        self._context = context
        self._unreported: dict[str, int] | None = None

    # What the source sees

    @property
    def limit(self) -> int:
        return self._context.limit

    @property
    def checkpointing(self) -> bool:
        return self._context.checkpointing

    @property
    def columns(self) -> frozenset[str] | None:
        return self._context.columns

    @property
    def rewind_ms(self) -> int | None:
        return rewind_ms_of(self._context)

    def owns(self, split: str) -> bool:
        """A Concat is not divided, so the worker that opens it reads all of it."""
        return True

    def add_split(self, split: str) -> None:
        self.splits[split] = None
        if self.current:
            self._context.add_split(self.prefix + split)

    def set_position(self, split: str, position: Any) -> None:
        self.positions[split] = position
        self._context.set_position(self.prefix + split, position)

    def forget_split(self, split: str) -> None:
        self.positions.pop(split, None)
        self._context.forget_split(self.prefix + split)

    def report_backlog(self, backlog: Mapping[str, int]) -> None:
        self.splits.update((split, None) for split, amount in backlog.items() if amount)
        if self._unreported is None:
            self._unreported = {}
        self._unreported.update(backlog)
        self.pass_on_backlog()

    def watermark_ms(self, split: str) -> int | None:
        return self._context.watermark_ms(self.prefix + split)

    # What Concat does

    def own(self, positions: Mapping[str, Any]) -> dict[str, Any]:
        prefix = self.prefix
        return {split.removeprefix(prefix): each for split, each in positions.items() if split.startswith(prefix)}

    def pass_on_backlog(self) -> None:
        if self.current and self._unreported is not None:
            backlog, self._unreported = self._unreported, None
            self._context.report_backlog({self.prefix + split: amount for split, amount in backlog.items()})

    async def open(self) -> None:
        self.is_open = True
        await self.source.open(self)

    async def read(self) -> AsyncGenerator[Chunk[T]]:
        chunks = self.source.read(self)
        async with aclosing(chunks) if isinstance(chunks, AsyncGenerator) else nullcontext():
            async for chunk in chunks:
                yield self.relabel(chunk)
                del chunk  # Or its records would stay in memory while the next are made.

    def relabel(self, chunk: Chunk[T]) -> Chunk[T]:
        if not isinstance(chunk, Chunk):
            raise ConnectorError(f"{type(self.source).__name__}.read must yield Chunks, not {type(chunk).__name__}")
        if chunk.position is not None:
            self.positions[chunk.split] = chunk.position
        if chunk.finished:
            self._finish(chunk.split)
        elif chunk.records or chunk.frame is not None or chunk.failures or chunk.watermark_ms is not None:
            self.splits[chunk.split] = None
        return replace(chunk, split=self.prefix + chunk.split)

    async def close(self) -> None:
        """A call that is cancelled is made again when the job closes the Concat."""
        if self.is_open:
            try:
                await self.source.close_for_job()
            except Exception:
                self.is_open = False
                raise
            self.is_open = False

    def _finish(self, split: str) -> None:
        self.splits.pop(split, None)
        if self._unreported is not None:
            self._unreported.pop(split, None)


class Backfill(Half[T]):
    """The first half. It never reports that nothing is left, which would end a preload or let the stream go idle."""

    def __init__(self, source: Source[T], prefix: str, context: SourceContext) -> None:
        super().__init__(source, prefix, context)
        self._behind: set[str] = set()

    def report_backlog(self, backlog: Mapping[str, int]) -> None:
        self._behind.difference_update(backlog)
        self._behind.update(split for split, amount in backlog.items() if amount)
        super().report_backlog(backlog)

    def pass_on_backlog(self) -> None:
        if self._behind:
            super().pass_on_backlog()

    def forget(self) -> None:
        for split in list(self.positions):
            self.forget_split(split)

    def _finish(self, split: str) -> None:
        super()._finish(split)
        self._behind.discard(split)
