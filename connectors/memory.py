"""Sources and sinks over Python objects."""

from collections.abc import AsyncIterator, Iterable, Sized
from itertools import islice
from typing import TypeVar

from flowlet import Chunk, ConnectorError, FlowError, Sink, Source, SourceContext

__all__ = ["IterableSource", "ListSink"]

T = TypeVar("T")

_SKIP_AT_ONCE = 10_000


class IterableSource(Source[T]):
    """The items of an iterable. It resumes by skipping as many as it had read, so they must repeat in order."""

    def __init__(self, items: Iterable[T]) -> None:
        if not isinstance(items, Iterable):
            raise FlowError(f"IterableSource needs an iterable, not {type(items).__name__}")
        self._items = items
        self._spent = False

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
        while records := list(islice(items, context.limit)):
            self._spent = items is self._items
            position += len(records)
            if isinstance(self._items, Sized):
                context.report_backlog({"": len(self._items) - position + len(records)})
            yield Chunk(records, position)
        context.report_backlog({"": 0})


class ListSink(Sink[T]):
    """Appends every record to `items`."""

    def __init__(self) -> None:
        self.items: list[T] = []

    async def write(self, records: list[T]) -> None:
        self.items += records
