"""The contract of a source."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, Protocol

from .connector import Connector
from .typevars import T


@dataclass(slots=True)
class Chunk(Generic[T]):
    """Records read from one split, and the position from which to go on after them.

    The job owns the lists and the position from the moment the chunk is yielded.
    """

    records: list[T]
    position: Any = None
    """Anything that pickles. None leaves the split's position as it was."""
    _: KW_ONLY
    split: str = ""
    timestamps: Sequence[int | None] | None = None
    """Epoch milliseconds, one for each record, for `EventTime()` without a function."""
    watermark_ms: int | None = None
    """The split's watermark after these records. See `Source.own_watermarks`."""
    failures: Sequence[tuple[Any, Exception]] = ()
    """Input before `position` that could not be decoded, each with its error. It follows `on_error`."""
    finished: bool = False
    """The split has ended, and no longer holds back the watermark."""
    frame: Any = None
    """From a source with `uses_frames`, in place of `records`: a Polars DataFrame, with up to 32 times `limit` rows."""


@dataclass(slots=True, kw_only=True)
class IdentifiedChunk(Chunk[T]):
    """An inbox's. The source's step drops each record whose id it has let through within `remember_ms`."""

    ids: list[Any]
    remember_ms: int


class SourceContext(Protocol):
    """What a running job offers its source. No method waits."""

    @property
    def positions(self) -> Mapping[str, Any]:
        """The position of each split: at first as recovered, later as last yielded."""

    @property
    def limit(self) -> int:
        """How many records the next chunk should hold at most. It changes with credit and speed."""

    @property
    def checkpointing(self) -> bool:
        """Whether the job takes checkpoints. It is also true in a `collect`, which never calls `commit`."""

    @property
    def columns(self) -> frozenset[str] | None:
        """For a source with `uses_frames`, all that the flow may read, or None if that is unknown. It may lack some."""

    @property
    def rewind_ms(self) -> int | None:
        """In a job that has been rewound, the epoch milliseconds from which to read a split that has no position.

        0 asks for all that there is. Earlier records may come too: a step with an EventTime skips them.
        """

    def owns(self, split: str) -> bool:
        """Whether this worker reads the split. Exactly one does, and that does not change while the job runs."""

    def add_split(self, split: str) -> None:
        """Makes a split hold back the watermark before its first chunk.

        A source that adds splits in `open` adds all that it is still to read: the rest are taken as finished.
        """

    def set_position(self, split: str, position: Any) -> None:
        """Stores a position with no chunk, such as where "latest" was at `open`: a job can stop before it reads."""

    def forget_split(self, split: str) -> None:
        """Removes the stored position of a finished split that will never be seen again."""

    def report_backlog(self, backlog: Mapping[str, int]) -> None:
        """Tells how much of these splits is left after the chunks yielded so far, in any one unit.

        A split with a backlog is never idle. A preloaded source has reached its present end when it reports
        and no split has a backlog.
        """

    def watermark_ms(self, split: str) -> int | None:
        """The split's own watermark, if it has one yet. Reading the split that is furthest behind keeps state small."""

    def request_checkpoint(self) -> None:
        """Asks for a checkpoint of all that has been yielded, without waiting for the interval."""


class Source(Connector, ABC, Generic[T]):
    """Where records come from.

    A job calls `open`, iterates over `read`, and calls `close`. After a crash it does so again, with the
    positions of its last checkpoint, and the source yields what follows them.

    Every method runs on the job's event loop, so a call that can block for long belongs in `run_blocking`. Positions
    are pickled, so a class that is in one can never move. A source can also do the following.

    - For several partitions or files, it calls `context.add_split` for all of them in `open`, names one in each
      `Chunk(split=)`, and sends `finished=True` at a split's end.
    - To start at "now", it calls `context.set_position` and `context.request_checkpoint` in `open`, since a job can
      stop before it reads.
    - It hands input that it cannot decode to `on_error` with `Chunk(failures=[(raw, error)])`.
    - It supplies event times with `Chunk(timestamps=)`, and watermarks with `Chunk(watermark_ms=)`. With
      `own_watermarks = True`, only the latter move the watermark.
    - It supports `preload` and `idle_after` by calling `context.report_backlog`.
    - With `rewindable = True` a job can be rewound. Opened without positions, the source must then give its records
      again, at least from `context.rewind_ms` on, or raise in `open` if they are gone.
    - With `chunk_record_type = Bid`, field names are checked against that class when the flow is built.
    - With `uses_frames = True` it may yield `Chunk([], position, frame=frame)`, without timestamps. The Polars
      DataFrame has at least one column and up to 32 times `context.limit` rows, and pays off when it is large and in
      one piece. `context.columns` tells which columns are wanted. It can be empty, and can name columns that a later
      step makes.
    - While it waits for its server, it sets `self.problem` to a sentence, and afterwards to None. The job is unhealthy
      meanwhile. `flowlet.connector_log` is a logger that names the job and the step, and masks secrets. Sinks have both
      too.
    - If the program around the job calls it, it sets `embedded = True`, and a Cluster refuses it. If it wraps an Inbox,
      it lists that in `inner_sources`, so that a shared job finds it.

    Among several workers only one opens it, unless it sets `divisible = True`. It then opens in all of them, and adds
    and reads only the splits that `context.owns`:

    - Splits that were added before the job was divided are dealt evenly, so ask `owns` about the names that you add. A
      worker may own none, and its `read` then waits or ends.
    - When the number of workers changes, each position is taken from the worker that owns its name, and every new
      worker gets them all. So keep all that is known of a split in its own position.
    - The positions of other workers' splits are stale. Do not check them against the input, or acknowledge them in
      `commit`.
    - Workers restart one at a time, and see a change in the input at different moments. So whether a worker reads
      something must not depend on what it has seen before.
    - A job's first start opens the source once in a worker that owns everything, so all splits share one "now". A
      source that is added later, or has no checkpoints, starts in each worker with no positions.
    """

    divisible: bool = False
    """True opens it in every worker, where it adds and reads only the splits that `context.owns`.

    It also sees the positions of the others, as they were when the number of workers last changed. At the next such
    change each position is taken from its owner, so all that is known of a split belongs in that split's position.
    """

    rewindable: bool = False
    """True lets a job be rewound. Opened without positions, it gives its records again: all of them, or those from
    `context.rewind_ms` on. If some of those are gone, `open` raises, and the job's state stays as it was.
    """

    chunk_record_type: type | None = None
    """The class of its records, against which field names are checked, and which gives expressions their columns.

    With `uses_frames`, None says that it gives only frames, and `object` that it also has records of no class.
    """

    own_watermarks: bool = False
    """True if only `Chunk.watermark_ms` moves the watermark, and timestamps do not."""

    inner_sources: "Sequence[Source[Any]]" = ()
    """For a source that is made of others. A shared job finds an Inbox among them."""

    async def open(self, context: SourceContext) -> None:
        """Connects, and adds the splits. An error here fails the job's start."""

    @abstractmethod
    def read(self, context: SourceContext) -> AsyncIterator[Chunk[T]]:
        """An async generator of chunks, whose end is the end of the input.

        A chunk is the job's as soon as it is yielded. The generator is resumed only when there is credit,
        and is cancelled when the job stops: release resources in `close`.
        """

    async def commit(self, positions: Mapping[str, Any]) -> None:
        """Learns that a checkpoint of these positions is durable. Calls do not overlap `commit` or `close`.

        It runs beside `read`, and a slow call makes the job skip to the newest positions.
        """

    async def close(self) -> None:
        """Releases what `open` took. It is also called when `open` has failed."""

    def previewing(self) -> AbstractContextManager[object]:
        """Is entered around a `collect`, for a source whose mere reading would leave a trace on its server."""
        return nullcontext()

    async def close_for_job(self) -> None:
        """The job calls `close` through this. Override it to keep `close` for the source's users, as Inbox does."""
        await self.close()


def leaves_of(source: Source[Any]) -> list[Source[Any]]:
    return [leaf for inner in source.inner_sources for leaf in leaves_of(inner)] or [source]
