"""One source after another, as one stream."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, aclosing
from typing import Any, Literal

import anyio

from flowlet import Chunk, ConnectorError, FlowError, JobStatus, Source, SourceContext

from ..arguments import require_choice
from ..typevars import T
from .half import Backfill, Half

_FIRST, _THEN = "first/", "then/"
# This split has a position once `first` has ended.
_SEAM = "seam"
# The position of this one names the class of each half.
_KINDS = "kinds"
_BEFORE_ALL_TIME_MS = -(2**62)
# Commits to `then` wait meanwhile.
_CLOSE_SECONDS = 10


class Concat(Source[T]):
    """All of `first` and then all of `then`, with no final watermark between: a backfill, and then live records.

    Both open when the job starts. Once a checkpoint has passed the seam, `first` is closed and never opened again.
    A job's source keeps its position when it is wrapped in a Concat. If both halves are of its class, `resumes` says
    which of them it is.

    - `then` opens first, so a wrong address fails the start, and Kafka's `start="latest"` means the job's first start.
    - `then` takes over the watermark that `first` reached, so its records can be late.
    - Frames pass through. Expressions work if each half gives frames or records of the same `type`. A Python function
      gets dicts from frames, so give both halves the `type` if it needs the class.
    - `preload=True` reads all of `first`, and `then` to its present end.
    - Give it source objects that no other step uses, since the flow's check for that does not look inside it.
    - One worker reads all of it. For more than two sources, nest it: `Concat(a, Concat(b, c))`.

    A source can go into a Concat or come out of one under the same step name. It keeps its position, its watermarks,
    its queued records and an inbox's ids. Sources are matched by their class and order, so the nesting may change
    freely. With several workers, stop the job cleanly first.

    - From `a` to `Concat(a, b)`: `a` goes on to its end, and `b` follows.
    - From `b` to `Concat(a, b)`: all of `a` is read, and then `b` goes on. The records of `a` meet the old watermark.
    - From `Concat(a, b)` to `b` or `Concat(b, c)`: `b` goes on. Taking a source out before the seam is refused.
    - From `Concat(a, b)` to `Concat(x, b)`, after the seam: `x` counts as over, and is not read. For a new backfill, go
      to `b` in one start, and wrap it in the next.
    - A Concat whose halves still have the stored classes counts as unchanged. So if all three have one class, go from
      `Concat(a, b)` to `b` in one start, and to `Concat(b, c, resumes="first")` in the next.
    - The end of a source closes the windows after it for good, so a further half is then refused unless those steps are
      in `drop_state`. A job that has finished takes a further half only with `rewind_to`.
    """

    def __init__(self, first: Source[T], then: Source[T], *, resumes: Literal["first", "then"] | None = None) -> None:
        require_choice(resumes, "Concat's resumes", (None, "first", "then"))
        for source in (first, then):
            if not isinstance(source, Source):
                raise FlowError(f"Concat needs two sources, not {type(source).__name__}")
        if first.own_watermarks != then.own_watermarks:
            own, other = (type(each).__name__ for each in ((first, then) if first.own_watermarks else (then, first)))
            raise FlowError(
                f"Concat cannot join {own}, which has own_watermarks, and {other}, which has not: "
                "make both send watermarks, or neither"
            )
        self.own_watermarks = first.own_watermarks
        self.resumes = resumes
        self.rewindable = first.rewindable and then.rewindable
        self.embedded = first.embedded or then.embedded
        self.uses_frames = first.uses_frames or then.uses_frames
        self.chunk_record_type = _record_type(first, then)
        self.inner_sources = first, then
        if len(set(map(id, self._leaves()))) < len(list(self._leaves())):
            raise FlowError("Concat was given the same source object twice: make one for each part")
        self._halves: tuple[Backfill[T], Half[T]] | None = None

    @property
    def problem(self) -> str | None:  # type: ignore[override]
        problems = [half.source.problem for half in self._halves or () if half.is_open]
        return "; ".join(filter(None, problems)) or None

    def describe(self) -> Mapping[str, object]:
        halves = zip(("first", "then"), self.inner_sources)
        return {name: {"source": type(source).__name__, **source.describe()} for name, source in halves}

    def on_status(self, status: JobStatus, failure: BaseException | None) -> None:
        first, then = self.inner_sources
        if status is not JobStatus.STARTING:
            try:
                first.on_status(status, failure)
            finally:
                then.on_status(status, failure)
            return
        first.on_status(status, failure)
        try:
            then.on_status(status, failure)
        except Exception as refusal:  # The job tells nothing more to a connector that has refused it.
            first.on_status(JobStatus.FAILED, refusal)
            raise

    async def open(self, context: SourceContext) -> None:
        first, then = Backfill(self.inner_sources[0], _FIRST, context), Half(self.inner_sources[1], _THEN, context)
        self._halves = first, then
        then.current = _SEAM in context.positions
        first.current = not then.current
        _claim_positions([first, then], context)
        # If `then` starts at "now" and `first` ends at "now", this order leaves no gap between them.
        await then.open()
        if first.current:
            await first.open()
            _keep_watermarks(first, then, context)
        else:
            first.forget()

    async def read(self, context: SourceContext) -> AsyncIterator[Chunk[T]]:
        assert self._halves is not None
        first, then = self._halves
        if first.current:
            async with aclosing(first.read()) as chunks:
                async for chunk in chunks:
                    yield chunk
                    del chunk
            for chunk in _hand_over(first, then):
                yield chunk
            context.set_position(_SEAM, True)
            if context.checkpointing:
                context.request_checkpoint()
            else:
                await _retire(first)
        async with aclosing(then.read()) as chunks:
            async for chunk in chunks:
                yield chunk
                del chunk

    async def commit(self, positions: Mapping[str, Any]) -> None:
        assert self._halves is not None
        first, then = self._halves
        await then.source.commit(then.own(positions))
        if first.is_open:
            await first.source.commit(first.own(positions))
            if _SEAM in positions:
                await _retire(first)

    async def close(self) -> None:
        async with AsyncExitStack() as stack:
            for half in reversed(self._halves or ()):
                stack.push_async_callback(half.close)

    def _leaves(self) -> Iterator[Source[T]]:
        for source in self.inner_sources:
            yield from source._leaves() if isinstance(source, Concat) else [source]


def _record_type(*sources: Source[Any]) -> type | None:
    """A half that gives only frames has no say."""
    of_rows = [each.chunk_record_type for each in sources if not each.uses_frames or each.chunk_record_type is not None]
    if not of_rows or of_rows[0] is of_rows[-1] is not None:
        return of_rows[0] if of_rows else None
    return object if any(each.uses_frames for each in sources) else None


def _claim_positions(halves: list[Half[T]], context: SourceContext) -> None:
    """One kind of source must not be handed the positions of another. The job sees only the Concat."""
    stored = context.positions.get(_KINDS, {})
    kinds = {half.prefix: type(half.source).__name__ for half in halves}
    for half in halves if halves[0].current else halves[1:]:
        if half.positions and stored[half.prefix] != kinds[half.prefix]:
            raise ConnectorError(
                f"Concat's `{half.prefix[:-1]}` has changed from {stored[half.prefix]} to {kinds[half.prefix]}, and "
                "has a stored position. Change it back, or start over with drop_state for this source"
            )
    if kinds != stored:
        context.set_position(_KINDS, kinds)


def _keep_watermarks(first: Backfill[T], then: Half[T], context: SourceContext) -> None:
    """Those that `then` had before it was wrapped. Its next records go on from there, so the backfill stays behind."""
    known = [split for split in then.splits or then.positions if then.watermark_ms(split) is not None]
    for split in known:
        context.add_split(then.prefix + split)
    if known and not first.splits:
        first.add_split("")


def _hand_over(first: Backfill[T], then: Half[T]) -> Iterator[Chunk[T]]:
    """Passes the watermark from the splits of one half to those of the other.

    Chunks do it, because they wait their turn behind the backfill's last records, which `add_split` would overtake.
    """
    first.current = False
    announced = set(then.splits)
    for split in announced:
        yield Chunk([], split=then.prefix + split, watermark_ms=_BEFORE_ALL_TIME_MS)
    # The job can also know a split from before a restart, and a source need not mark any as finished.
    for split in dict.fromkeys([*first.splits, *first.positions, ""]):
        yield first.relabel(Chunk([], split=split, finished=True))
    then.current = True
    for split in then.splits.keys() - announced:
        then.add_split(split)
    then.pass_on_backlog()


async def _retire(first: Backfill[T]) -> None:
    with anyio.move_on_after(_CLOSE_SECONDS):
        await first.close()
        first.forget()
