"""The source of Parquet files."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowlet import Chunk, FlowError, Source, SourceContext, run_blocking

from ..arguments import Frame, require_extra
from ..files.listing import FileQueue
from ..files.urls import locate, location_of
from ..typed import Converter, type_setting
from ..typevars import Row

if TYPE_CHECKING:
    from polars import DataFrame

    from .records import Records
    from .scan import Scan

# No file's split begins like this. Its position is the first file's columns and partitions, as an Arrow IPC schema.
_SCHEMA = "//schema"
# A thread decodes so many chunks of records at once.
_CHUNKS_AT_ONCE = 16
_DISK_POLL_SECONDS, _STORE_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.25, 2.0, 60.0
# A large lake is listed less often, so that this takes a tenth of the time.
_PAUSE_PER_LISTING = 9


class ParquetSource(Source[Row]):
    """The rows of a Parquet file, a folder, a pattern or a URL. Folders such as `day=2024-01-31` give columns of text.

    It gives frames, and reads only the columns that the flow uses. With `type` it gives records of that class, and a
    row that does not fit follows `on_error`. With `follow` it waits for new files.

    Each file is a split with its own watermark, and workers divide the files by name. Names that begin with `.` or `_`
    are passed over, unless `path` spells them out or they are partitions. Any other file must be Parquet, whatever its
    suffix.

    A partition's value is percent-decoded, and `__HIVE_DEFAULT_PARTITION__` is None. With `type` it takes the type of
    its field. If the file has a column of that name too, the file's counts.

    Categories are read as text, and a column that has only None fits any type. A UUID is 16 bytes, unless a `type` has
    it as a UUID. Spark's INT96 times are read to the microsecond, and nanoseconds are cut to microseconds in rows.
    Decimals of more than 38 digits or 256 bits, integers of 128 bits, and times whose zone is an offset with minutes
    cannot be read, so leave those columns out.

    A finished file may be removed. If a file is replaced, or an unfinished one is gone, the start is refused. A damaged
    file fails the job whatever `on_error` is, but damage among the values is sure to be noticed only if the writer
    stored checksums of its pages, as pyarrow does with `write_page_checksum=True`.

    A file that is renamed, or gets a hard link whose name sorts first, counts as new and is read again. A start is
    refused if the folder does not exist, but an empty folder or prefix counts as one whose files were removed. To
    resume, it decodes the row group that holds the position again, up to that row.

    With `follow`, a file is read once it has its footer. The source looks four times a second on a disk and every two
    seconds in a store, or less often if listing is slow. A file that was read and removed is forgotten, so it is read
    again if it is put back. The rows of a file that arrives after newer ones can be late, so allow for that in `delay`.

    Memory depends on the columns that are read, and not on the size of a file or its row groups. A frame has up to
    32,768 rows or about 8 MiB. Between 2 and 16 files are open at most, and each holds up to about 3 MiB for a column.
    """

    divisible = rewindable = True

    def __init__(
        self,
        path: str | Path,
        *,
        columns: Sequence[str] | None = None,
        type: type[Row] | None = None,
        follow: bool = False,
    ) -> None:
        require_extra("frames", "ParquetSource", "polars", "pyarrow")
        self._path = locate(path, "ParquetSource's path")
        self._columns = None if columns is None else _require_names(columns)
        self._converter = None if type is None else Converter(type, "ParquetSource's type")
        self._follow = follow
        self._scan: Scan | None = None
        self.chunk_record_type, self.uses_frames = type, type is None

    def describe(self) -> dict[str, object]:
        settings = {"path": str(self._path), "columns": self._columns, "follow": self._follow}
        return {**settings, **type_setting(self.chunk_record_type)}

    async def open(self, context: SourceContext) -> None:
        await run_blocking(import_module, ".scan", __package__)  # pyarrow takes a tenth of a second.
        from .records import Records
        from .scan import Scan
        from .table import Table

        self._records = None if self._converter is None else Records(self._converter, self._columns)
        table = self._records or Table(context.positions.get(_SCHEMA), self._columns, context.columns)
        self._location = location_of(self._path)
        await self._location.open(partial(setattr, self, "problem"))
        self._scan = Scan(self._location, table, context.owns, self._follow)
        await self._look(self._scan, context)

    async def read(self, context: SourceContext) -> AsyncIterator[Chunk[Row]]:
        scan, records = self._scan, self._records
        assert scan is not None
        rows_per_credit = Frame.ROWS_PER_CREDIT if records is None else _CHUNKS_AT_ONCE
        while True:
            queue, name = FileQueue(scan.due, context), ""
            while queue:
                if not scan.must_go_on(name):
                    name = queue.first()
                frame = await self._location.run(scan.take, name, rows_per_credit * context.limit)
                split = scan.due[name]
                _store_schema(scan, context)
                position, finished = tuple(split.position), split.position.finished
                if not len(frame):
                    yield Chunk([], position, split=name, finished=finished)
                elif records is None:
                    await asyncio.sleep(0)  # Or the thread's time could count as the loop's, and cut `limit`.
                    yield Chunk([], position, split=name, finished=finished, frame=frame)
                else:
                    for chunk in _chunks(records, frame, scan, name, context):
                        yield chunk
                        del chunk  # Or its records would stay in memory while the next are made.
                if finished:
                    queue.remove_first()
                    del scan.due[name]
                context.report_backlog({} if finished else {name: split.backlog})
            if not self._follow:
                return
            await asyncio.sleep(self._pause_seconds)
            await self._look(scan, context)

    async def close(self) -> None:
        scan, self._scan = self._scan, None
        if scan is not None:
            scan.files.close_all()

    async def _look(self, scan: "Scan", context: SourceContext) -> None:
        began = time.monotonic()
        changes = await self._location.run(scan.look, dict(context.positions))
        least = _DISK_POLL_SECONDS if isinstance(self._path, Path) else _STORE_POLL_SECONDS
        self._pause_seconds = min(max(least, _PAUSE_PER_LISTING * (time.monotonic() - began)), _LONGEST_POLL_SECONDS)
        for name, position in changes.items():
            if position is None:
                context.forget_split(name)
            else:
                context.set_position(name, tuple(position))
        # Also in a worker that reads no file, since a change in the number of workers may take this one's.
        _store_schema(scan, context)
        for name in scan.due:
            context.add_split(name)
        context.report_backlog({name: split.backlog for name, split in scan.due.items()})


def _store_schema(scan: "Scan", context: SourceContext) -> None:
    if scan.table.stored not in (None, context.positions.get(_SCHEMA)):
        context.set_position(_SCHEMA, scan.table.stored)


def _chunks(
    records: "Records", frame: "DataFrame", scan: "Scan", name: str, context: SourceContext
) -> Iterator[Chunk[Any]]:
    split, done = scan.due[name], 0
    end = split.position
    before = end.rows - len(frame)
    while done < len(frame):
        part = frame.slice(done, context.limit)
        made, failures = records.convert(part, split.file, before + done + 1)
        done += len(part)
        position = end._replace(rows=before + done, finished=end.finished and done == len(frame))
        yield Chunk(made, tuple(position), split=name, failures=failures, finished=position.finished)


def _require_names(columns: object) -> list[str]:
    names = list(columns) if isinstance(columns, list | tuple) else []
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise FlowError(f"ParquetSource's columns must be a list of different names, not {columns!r}")
    return names
