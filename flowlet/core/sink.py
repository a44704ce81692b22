"""The contracts of a sink: at least once, and exactly once."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, Protocol

from .connector import Connector
from .typevars import T_contra

if TYPE_CHECKING:
    from polars import DataFrame


class Sink(Connector, ABC, Generic[T_contra]):
    """Delivers each record at least once: after a crash, what followed the last checkpoint comes again.

    An error in `write` applies the step's `retry`, and then its `on_error`, to the whole batch. With `uses_frames =
    True` it gets frames in `write_frame`. With `divisible = True` it opens in every worker and gets that worker's
    records, so the target must take several writers.
    """

    divisible: bool = False
    """True opens it in every worker. Otherwise one worker gets all its records."""

    async def open(self) -> None:
        """Connects. An error here fails the job's start."""

    @abstractmethod
    async def write(self, records: list[T_contra]) -> None:
        """Returns when the records are safe. It must not change them: a checkpoint may be storing them.

        Calls come in order and do not overlap, unless the step has a parallelism above 1.
        """

    async def write_frame(self, frame: "DataFrame") -> None:
        """What a sink with `uses_frames` gets in place of `write` while its stream is in frames."""
        raise NotImplementedError

    async def close(self) -> None:
        """Releases what `open` took. It is also called when `open` has failed."""


class SinkContext(Protocol):
    """What a transactional sink learns when it opens."""

    @property
    def name(self) -> str:
        """`flow/step`, with `#N` in a worker other than 0. It is the same in every run, so a marker can go under it."""

    @property
    def worker(self) -> int:
        """The number of the worker in which it opens. The first, or the only one, is 0."""

    @property
    def checkpointing(self) -> bool:
        """Whether the job takes checkpoints. If not, no transaction comes twice and markers are needless."""

    @property
    def position(self) -> Any:
        """What the last confirmed `commit` returned, or else the first `open`. None on a fresh start."""

    def check_marker(self, marker: str | None) -> None:
        """Raises MarkerError unless the target's marker (None if it has none) fits the job's state."""

    def unconfirmed(self) -> Iterator[list[Any]]:
        """The batches that an earlier run has encoded, and that `commit` will be given."""


class Transaction(Protocol):
    """The output of one checkpoint, or of several if the sink is behind. A marker always names the same records."""

    @property
    def marker(self) -> str:
        """Names the store and the checkpoint. Write it in the same outside transaction as the records."""

    @property
    def position(self) -> Any:
        """What the `commit` before this one returned, or else the first `open`."""

    def batches(self) -> Iterator[list[Any]]:
        """What `encode` returned, in order. It can be called again, and decodes one batch at a time."""

    def is_published(self, marker: str | None) -> bool:
        """Whether a target with this marker has the transaction already. Raises as `check_marker` does."""


class TransactionalSink(Connector, ABC, Generic[T_contra]):
    """Delivers each record exactly once.

    Records are encoded as they arrive and stored by the next checkpoint. Once that is durable they are handed
    to `commit`, one transaction at a time and in order, and again after a crash until one call has returned.

    - A target with no room for a marker, such as a file, can use positions. What `commit` returns is the next
      `transaction.position`, and the sink appends what the target lacks beyond that.
    - `eager = True` commits without waiting for a checkpoint, which is sooner but only at least once.
    - A sink that wants output larger than one checkpoint's, as ParquetSink does, stages it durably in `commit`, sets
      `staging_seconds` and defines `publish_staged`.
    - With `uses_frames = True` it gets both records and frames in `encode_batch`, which should return a frame as Arrow
      IPC bytes.
    - With `divisible = True` it opens in every worker, so the target must take several writers. `context.name` differs
      between workers, so a marker that is filed under it needs no more care. Whatever else a writer must have to
      itself, such as a lock or a producer's id, takes `context.name` or `context.worker` too. If the sink defines
      `markers_of_other_workers`, a start with fewer workers also checks the markers of those that are gone.
    """

    divisible: bool = False
    """True opens it in every worker, each with a marker and a position of its own. Otherwise one gets all records."""

    eager: bool = False
    """True commits without waiting for a checkpoint, which is sooner but only at least once."""

    staging_seconds: float | None = None
    """For a sink whose `commit` only stages records durably: how long they may wait for `publish_staged`."""

    async def open(self, context: SinkContext) -> Any:
        """Connects. On a fresh start, what it returns is the first position. An error fails the start."""

    def encode(self, record: T_contra) -> Any:
        """Turns a record into something that pickles, and raises if the target would refuse it.

        An error follows the step's `on_error`, before anything is stored.
        """
        return record

    def encode_batch(self, records: "list[T_contra] | DataFrame") -> Any:
        """What a sink with `uses_frames` gets in place of `encode`: it makes one item of many records, or of a frame.

        If it raises, it is called again with each half, until the records that it refuses are found.
        """
        raise NotImplementedError

    @abstractmethod
    async def commit(self, transaction: Transaction) -> Any:
        """Publishes whatever part of the transaction the target lacks, and returns the next position.

        To know that part, compare `transaction.position` or a marker with the target.
        """

    async def markers_of_other_workers(self) -> Mapping[int, str | None]:
        """Those that the target has, by worker. It is called after `open` in worker 0 of a job with checkpoints.

        A worker that the job does not have checks no marker, so only this shows that it has gone beyond the state.
        """
        return {}

    async def publish_staged(self) -> None:
        """Shows readers what `commit` has staged, in this run or an earlier one. It never overlaps a `commit`.

        With `staging_seconds` it is called that long after a commit, and also when a run starts and before it ends.
        """

    async def close(self) -> None:
        """Releases what `open` took. It is also called when `open` has failed."""
