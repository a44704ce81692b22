"""Writes whole Parquet files, exactly once."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from io import BytesIO
from typing import Any
from zlib import crc32

from flowlet import ConnectorError, FlowError, SinkContext, Transaction, TransactionalSink, connector_log, run_blocking

from ..arguments import (
    is_url,
    local_path,
    needs_extra,
    require_count,
    require_option,
    require_record_class,
    require_text,
    require_url,
    to_seconds,
)
from ..outages import Health

with needs_extra("frames", "Parquet"):
    import polars as pl

    from ..objects import RemoteFailure, open_bucket
    from .sink_columns import Columns, Schema, dump_schema, load_schema
    from .sink_files import Item, files_of, joined, require_partitions
    from .sink_staging import Roll, Staging, Target, together

# Hive, Spark and Arrow pass over names that begin like this, and no key in it ends in `.parquet`.
_STAGING = "_flowlet"
# The schema that the first writer has proposed, until there is a file to take it from.
_PROPOSAL = f"{_STAGING}/columns"
_PARTITION_NAME = re.compile(r"[^\W_][\w-]*")


class ParquetSink(TransactionalSink[Any]):
    """Writes whole Parquet files exactly once, in a folder or under a URL.

    Rows wait in `_flowlet/` for at most `roll` seconds, or until they would take more than `max_bytes` in memory.
    `partition_by` names the fields whose values become folders, as in `channel=web/`. The columns are those of
    `type`, or else of the folder's files, or else of the records before the first file.

    Files are compressed with zstd, and each worker writes its own. At full speed the sink needs five to eight times
    `max_bytes` in memory. With glibc a good part of that is freed memory which the allocator keeps for each thread, and
    `MALLOC_ARENA_MAX=2` in the environment avoids that.

    A field that a record lacks is null. Without `type`, and until the first file is made, a new key adds a column and a
    float among ints makes a column of floats. After that they are refused, unless the key's value is None or the float
    is whole. A column that had only None becomes text. If `type` changes, or workers without one accept rows that are
    at odds before the first file, the files differ in their columns. DuckDB reads such a folder with `union_by_name`.

    - Numbers have 64 bits, and times and durations are in microseconds. A time of day with a zone is refused.
    - A Decimal has 38 digits, 9 of them after the point. For others, write `Annotated[Decimal, pl.Decimal(38, 18)]`.
    - A field annotated as `datetime` is in UTC, and a naive value is taken to be in UTC. For a naive column, write
      `Annotated[datetime, pl.Datetime()]`, or use `msgspec.Meta(tz=False)` or pydantic's `NaiveDatetime`. In a dict, a
      naive datetime stays naive.
    - A UUID is text, and an enum or Literal has the type of its values. The `record` of a Failure is its JSON, as text.
    - A list, set or `tuple[X, ...]` is a list, and any other tuple is a struct of `field_0`, `field_1` and so on.
    - A record class, or a dict with text for keys, is a struct, but `type` takes no `dict[K, V]`. A Struct's tag gets
      no column. A dict that never had a key gets the null field `_empty`, since Parquet has no empty struct.
    - Frames keep their types, except that categories become text, arrays lists, and 128-bit integers decimals.

    A partition's value is text, an int, a bool, a date or None, and is percent-encoded in the path. DuckDB guesses its
    type from the path unless it is given `hive_types_autocast=false`.

    A bucket must honour conditional writes. Another job may write to the same folder under another flow or step name,
    and a job without checkpoints adds files with each run. A start from an older savepoint fails with a MarkerError if
    rows have been committed since. To go back all the same, rename the step and give its old name to `drop_state`.
    Those rows are then written again.
    """

    uses_frames = True
    divisible = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        partition_by: str | Iterable[str] = (),
        roll: float | timedelta = 60,
        max_bytes: int = 128 << 20,
        type: type | None = None,
    ) -> None:
        what = "ParquetSink's path"
        self._path = str(require_url(path, what) if is_url(path) else local_path(path, what).absolute())
        self._url = self._path if is_url(path) else local_path(self._path, what).as_uri()
        self.staging_seconds = to_seconds(roll, "ParquetSink's roll")
        self._max_bytes = require_count(max_bytes, "ParquetSink's max_bytes")
        if type is not None:
            require_record_class(type, "ParquetSink's type")
        self._type, self._columns = type, Columns(type)
        is_one = isinstance(partition_by, str) or not isinstance(partition_by, Iterable)
        wanted = "a field's name of letters, digits, `-` and `_` that begins with a letter or a digit"
        self._partition_by = tuple(
            require_text(name, "ParquetSink's partition_by", wanted, _PARTITION_NAME.fullmatch)
            for name in dict.fromkeys([partition_by] if is_one else partition_by)
        )
        if type is not None:
            for name in self._partition_by:
                require_option(name, f"partition_by={name!r}", self._columns.schema, f"a field of {type.__name__}")
            try:
                require_partitions(pl.DataFrame(schema=self._columns.schema), self._partition_by, self._path)
            except ValueError as error:
                raise FlowError(f"ParquetSink: {error}") from None

    def describe(self) -> Mapping[str, object]:
        return {
            "path": self._path,
            "partition_by": list(self._partition_by),
            "roll": self.staging_seconds,
            "max_bytes": self._max_bytes,
            "type": self._type and self._type.__name__,
        }

    async def open(self, context: SinkContext) -> None:
        name = context.name.removesuffix(f"#{context.worker}") if context.worker else context.name
        self._step = f"{_STAGING}/{re.sub('[^A-Za-z0-9]+', '-', name)[:60]}-{crc32(name.encode()):08x}"
        # A run without checkpoints has no marker, and must leave that of a job with checkpoints alone.
        self._worker = f"{context.worker}" + ("" if context.checkpointing else "u")
        self._marked, self._waiting_bytes, self._has_warned = context.checkpointing, 0, False
        drafts = f"{self._step}/{self._worker}/drafts"
        try:
            bucket = await run_blocking(open_bucket, self._url, writing=True, drafts=drafts)
        except RemoteFailure as failure:
            raise ConnectorError(str(failure)) from None
        self._target = Target(bucket, Health(partial(setattr, self, "problem")))
        self._staging = Staging(self._target, f"{self._step}/{self._worker}")
        await self._staging.find_head()
        if self._marked:
            context.check_marker(self._staging.head.marker)
        await self._target.delete(list(await self._target.sizes(drafts)))
        # After a crash the job may have fewer workers, so the first sees to what any has left.
        self._left_over = [] if context.worker else await self._other_workers()
        await self._restore_columns(context)
        self._target.wait_out_outages()

    async def markers_of_other_workers(self) -> dict[int, str | None]:
        stagings = {int(each): self._staging_of(each) for each in self._left_over if each.isdecimal()}
        for staging in stagings.values():
            await staging.find_head()
        return {worker: staging.head.marker for worker, staging in stagings.items()}

    def encode_batch(self, records: "list[Any] | pl.DataFrame") -> Any:
        columns = self._columns
        frame = columns.frame(records)
        for name in self._partition_by:
            if name not in columns.schema and (columns.fixed or name not in frame.columns):
                raise ValueError(f"there is no column {name!r} to partition by")
        require_partitions(frame, self._partition_by, self._path)
        return tuple(Item.of(columns.fit(frame), self._partition_by))

    async def commit(self, transaction: Transaction) -> bytes | None:
        before = self._staging.head.marker

        def is_published(marker: str | None) -> bool:
            if self._marked:
                return transaction.is_published(marker)
            if marker not in (before, transaction.marker):
                raise ConnectorError(f"another job with the same flow and step names is writing to {self._path}")
            return marker == transaction.marker

        if not is_published(before):
            items = await run_blocking(joined, (Item(*each) for batch in transaction.batches() for each in batch))
            size = sum(item.size for item in items)
            if self._waiting_bytes and self._waiting_bytes + size > self._max_bytes:
                await self.publish_staged()
            await self._staging.append(transaction.marker, items, is_published)
            self._waiting_bytes += size
        if self._waiting_bytes >= self._max_bytes:
            await self.publish_staged()
        return dump_schema(self._columns.schema) if self._columns.fixed else None

    async def publish_staged(self) -> None:
        for worker in [self._worker, *self._left_over]:
            await self._staging_of(worker).roll(self._max_bytes, self._fixed_schema, partial(self._write, worker))
        self._waiting_bytes, self._left_over = 0, []

    async def _write(self, worker: str, roll: Roll, load: int, items: list[Item]) -> None:
        files = await run_blocking(files_of, items, load_schema(roll.schema), roll.max_bytes)
        # Names differ also between partitions, whose folders a file system may not tell apart by case.
        stem = f"part-{worker}-{roll.first:010}-{roll.token}-{load:03}"
        keys = [f"{file.folder}{stem}-{index:05}.parquet" for index, file in enumerate(files)]
        await together(partial(self._target.create, key, file.data) for key, file in zip(keys, files))
        await self._target.delete([_PROPOSAL])
        odd = next((key for key, file in zip(keys, files) if file.has_own_columns), None)
        if odd is not None and not self._has_warned:
            self._has_warned = True
            connector_log.warning(
                "%s/%s has other columns than the rest, since its rows were accepted before those were known. "
                "Read the folder with union_by_name, and give ParquetSink a type",
                self._path,
                odd,
            )

    async def _restore_columns(self, context: SinkContext) -> None:
        """As they were when the last record was accepted, so that no new record is at odds with one that waits."""
        self._columns = Columns(self._type)
        if self._columns.fixed:
            return
        if known := load_schema(context.position) if context.position else await self._schema_of_folder():
            self._columns.fix(known)
            return
        await self._learn_from([self._worker])
        for batch in context.unconfirmed():
            await self._learn([Item(*each) for each in batch])

    async def _fixed_schema(self) -> bytes:
        """Writers agree on it through one object, which only the first can create."""
        columns = self._columns
        if not columns.fixed:
            await self._learn_from(await self._other_workers())
            columns.fix(columns.schema)
            await self._target.create(_PROPOSAL, dump_schema(columns.schema))
            columns.fix(await self._schema_of_folder() or columns.schema)
        return dump_schema(columns.schema)

    async def _schema_of_folder(self) -> Schema | None:
        """The proposal is read first, because it is deleted when there is a file."""
        proposal = await self._target.get(_PROPOSAL)
        sizes = await self._target.sizes("")
        keys = (key for key in sizes if key.endswith(".parquet") and not re.search("(^|/)[_.]", key) and sizes[key])
        for key in sorted(keys, key=sizes.__getitem__):
            if (data := await self._target.get(key, sizes[key])) is not None:
                try:
                    return dict(await run_blocking(pl.read_parquet_schema, BytesIO(data)))
                except pl.exceptions.PolarsError as error:
                    raise ConnectorError(f"cannot take the columns from {self._path}/{key}: {error}") from None
        return None if proposal is None else load_schema(bytes(proposal))

    async def _learn_from(self, workers: list[str]) -> None:
        for worker in workers:
            async for items in self._staging_of(worker).waiting():
                await self._learn(items)

    async def _learn(self, items: list[Item]) -> None:
        for item in items:
            frame = await run_blocking(item.frame)
            with suppress(ValueError):  # It will get a file with its own columns.
                self._columns.fit(frame)

    async def _other_workers(self) -> list[str]:
        parts = (key.split("/") for key in await self._target.sizes(self._step))
        return sorted({each[2] for each in parts if each[3:4] in (["pieces"], ["rolls"], ["done"])} - {self._worker})

    def _staging_of(self, worker: str) -> Staging:
        return self._staging if worker == self._worker else Staging(self._target, f"{self._step}/{worker}")
