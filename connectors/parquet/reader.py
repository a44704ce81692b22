"""Reads one Parquet file as frames, from any row. Importing this needs Polars and pyarrow.

pyarrow decodes, a page at a time and on the calling thread. Polars would hold a whole row group in memory.
"""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO
from zlib import crc32

import polars as pl
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from flowlet import ConnectorError

from ..files.location import File, version_of

_MAGIC = b"PAR1"
_TRAILER_BYTES = 8
# Two small files can have equal footers.
_BEFORE_FOOTER_BYTES = 16 << 10
_BUFFER_BYTES = 128 << 10
_FRAME_BYTES, _FRAME_ROWS = 8 << 20, 1 << 16
# A footer does not tell how large values are once they have left their dictionary, so batches begin small.
_FIRST_ROWS, _GROWTH = 16, 64


class Incomplete(ConnectorError):
    """The file has no footer yet, or has gone, as one does that is written under another name."""


class Replaced(ConnectorError):
    def __init__(self, file: File) -> None:
        super().__init__(
            f"{file} has been changed or replaced since the job began to read it. "
            "Put the old file back, or read it all again with drop_state for this source"
        )


class Reader:
    """It owns an open file. Every method but `close` blocks, and every failure names the file."""

    def __init__(self, file: File, fingerprint: int | None = None) -> None:
        """With a `fingerprint`, a file that has another is refused."""
        self.file = file
        self.skipped = 0
        """The rows that were decoded only to reach the first that was asked for."""
        self._held: list[pa.RecordBatch] = []
        with self.failing():
            self._handle = file.path.open("rb")
        try:
            with self.failing():
                self._version = self._present_version()
                self.fingerprint = _fingerprint(self._handle)
                if fingerprint not in (None, self.fingerprint):
                    raise Replaced(file)
                if self.fingerprint is None:
                    raise Incomplete(f"{file} is cut short or is not Parquet: get a whole copy of it, or move it away")
                self._parquet = ParquetFile(
                    self._handle,
                    buffer_size=_BUFFER_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                    # As nanoseconds, Spark's times after the year 2262 would wrap around.
                    coerce_int96_timestamp_unit="us",
                    # JSON and UUIDs are then plain text and bytes, on which expressions work.
                    arrow_extensions_enabled=False,
                )
                self.rows: int = self._parquet.metadata.num_rows
                self.schema: pa.Schema = self._parquet.schema_arrow.remove_metadata()
        except BaseException:
            self.close()
            raise

    def start(self, row: int, columns: Mapping[str, pa.DataType]) -> None:
        """Those of the columns that the file has are read. One that has no type there gets the given one."""
        self._casts: dict[Any, pl.DataType] = {
            name: dtype_of(columns[name])
            for name, own in zip(self.schema.names, self.schema.types)
            if name in columns and (pa.types.is_dictionary(own) or pa.types.is_null(own))
        }
        metadata = self._parquet.metadata
        self._left, first = self.rows - row, 0
        while first < metadata.num_row_groups and row >= (rows := metadata.row_group(first).num_rows):
            row, first = row - rows, first + 1
        self.skipped = row
        # By number, since a name with a dot would be taken for a path.
        leaves = [number for number, path in enumerate(self._parquet.reader.column_paths) if path[0] in columns]
        self.width = len(leaves)
        self._batches = self._decode(range(first, metadata.num_row_groups), leaves, row)

    def take(self, most: int) -> pl.DataFrame:
        """So many rows in one chunk, or fewer if they are large or the last."""
        with self.failing():
            held, most = self._held, min(most, self._left)
            while sum(map(len, held)) < most and sum(each.nbytes for each in held) < _FRAME_BYTES / 2:
                if (batch := next(self._batches, None)) is None:
                    raise ValueError("it has fewer rows than its footer says")
                held.append(batch)
            if self._present_version() != self._version:
                raise Replaced(self.file)
            count, last = sum(map(len, held)), held.pop()
            cut = len(last) - max(0, count - most)
            self._held = [last.slice(cut)] if cut < len(last) else []
            self._left -= min(count, most)
            if not last.num_columns:
                return pl.DataFrame(height=min(count, most))
            frame = pl.DataFrame(pa.concat_batches([*held, last.slice(0, cut)]) if held else last.slice(0, cut))
            return frame.cast(self._casts) if self._casts else frame

    def close(self) -> None:
        self._handle.close()

    def _decode(self, groups: range, leaves: list[int], skip: int) -> Iterator[pa.RecordBatch]:
        reader, most = self._parquet.reader, self._rows_that_fit(groups, leaves)
        columns = map(self._parquet.schema.column, leaves)
        vary = any(each.physical_type == "BYTE_ARRAY" or each.max_repetition_level or each.length for each in columns)
        size = min(most, _FIRST_ROWS) if vary else most
        for batch in reader.iter_batches(size, groups, leaves, use_threads=False):
            if vary:
                batch.validate(full=True)  # Or text that is not UTF-8 would make Polars panic in a later step.
                size = max(1, min(most, size * _GROWTH, _FRAME_BYTES * len(batch) // max(1, batch.nbytes)))
                reader.set_batch_size(size)
            if skip < len(batch):
                yield batch.slice(skip)
            skip = max(0, skip - len(batch))

    def _rows_that_fit(self, groups: range, leaves: list[int]) -> int:
        """In a frame, by the row group whose rows are largest."""
        row_bytes = max(1, 8 * len(leaves))
        for group in map(self._parquet.metadata.row_group, groups):
            if group.total_byte_size > max(_FRAME_BYTES, row_bytes * group.num_rows):
                size = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
                row_bytes = max(row_bytes, size // max(1, group.num_rows))
        return max(1, min(_FRAME_ROWS, _FRAME_BYTES // row_bytes))

    def _present_version(self) -> str | None:
        """An object has none, since each request for it checks."""
        with suppress(io.UnsupportedOperation):
            return version_of(os.fstat(self._handle.fileno()))
        return None

    @contextmanager
    def failing(self) -> Iterator[None]:
        try:
            yield
        except (
            OSError,
            ValueError,
            pa.ArrowException,
            pl.exceptions.PolarsError,
            pl.exceptions.PanicException,
        ) as error:
            if reason := getattr(error, "strerror", None):
                kind = Incomplete if isinstance(error, FileNotFoundError) else ConnectorError
                raise kind(f"{self.file} cannot be read: {reason}") from None
            reason = str(error).strip().partition("\n")[0]
            raise ConnectorError(
                f"{self.file} is damaged, or holds what cannot be read ({reason}): get a whole copy of it, "
                "or leave the column out"
            ) from None


def dtype_of(arrow: pa.DataType) -> pl.DataType:
    """Whether text was kept as categories is the writer's choice, and may differ from file to file."""
    plain = arrow.value_type if pa.types.is_dictionary(arrow) else arrow
    return pl.DataFrame(pa.record_batch([pa.nulls(0, plain)], ["column"])).dtypes[0]


def _fingerprint(handle: BinaryIO) -> int | None:
    """Of the footer, which has the place and the statistics of every column. None if there is none."""
    size = handle.seek(0, os.SEEK_END)
    handle.seek(max(0, size - _TRAILER_BYTES))
    trailer = handle.read(_TRAILER_BYTES)
    footer = int.from_bytes(trailer[:4], "little") + _TRAILER_BYTES
    if trailer[4:] != _MAGIC or footer + len(_MAGIC) > size:
        return None
    start = handle.seek(max(0, size - footer - _BEFORE_FOOTER_BYTES))
    return crc32(handle.read(size - start))
