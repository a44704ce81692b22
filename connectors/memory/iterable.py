"""A source over anything that a `for` loop takes."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping, Sized
from itertools import islice

from flowlet import Chunk, ConnectorError, FlowError, Source, SourceContext

from ..typevars import T

_SKIP_AT_ONCE = 10_000


class IterableSource(Source[T]):
    """The items of an iterable. It resumes by skipping as many as it had read, so they must repeat in order."""

    def __init__(self, items: Iterable[T]) -> None:
        if not isinstance(items, Iterable):
            hint = ": use AsyncIterableSource" if isinstance(items, AsyncIterable) else ""
            raise FlowError(f"IterableSource needs an iterable, not {type(items).__name__}{hint}")
        self._items = items
        self._spent = False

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
        while records := list(islice(items, context.limit)):
            self._spent = items is self._items
            position += len(records)
            if isinstance(self._items, Sized):
                context.report_backlog({"": len(self._items) - position + len(records)})
            yield Chunk(records, position)
        context.report_backlog({"": 0})
