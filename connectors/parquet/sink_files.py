"""How encoded rows become files, each in the folder of its partition."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from io import BytesIO
from itertools import groupby
from math import ceil
from typing import Any, NamedTuple
from urllib.parse import quote

import polars as pl

from .sink_columns import Schema, conform, writable

_NULL = "__HIVE_DEFAULT_PARTITION__"
_PARTITION_TYPES = (pl.String, pl.Categorical, pl.Enum, pl.Boolean, pl.Date, pl.Null)
_LONGEST_NAME = 255
# S3's keys have at most 1,024 bytes, and a file's name needs some.
_LONGEST_FOLDER = 950
_SMALL_ITEM_BYTES = 64 << 10
_ROWS_IN_GROUP = 122_880
_VIEW_BYTES = 16


class Item(NamedTuple):
    """An encoded batch. It is stored as a plain tuple."""

    data: bytes | memoryview
    size: int
    """Of its rows in memory."""
    partition_by: tuple[str, ...]

    @classmethod
    def of(cls, frame: pl.DataFrame, partition_by: tuple[str, ...]) -> "Item":
        views = sum(dtype in (pl.String, pl.Binary, pl.Null) for dtype in frame.dtypes)
        size = int(frame.estimated_size()) + len(frame) * views * _VIEW_BYTES
        return cls(frame.write_ipc_stream(None, compression="lz4").getvalue(), size, partition_by)

    def frame(self) -> pl.DataFrame:
        return pl.read_ipc_stream(bytes(self.data))


class File(NamedTuple):
    folder: str
    data: bytes
    has_own_columns: bool


def require_partitions(frame: pl.DataFrame, names: tuple[str, ...], root: str) -> None:
    """Refuses a value that no path under the root could give back."""
    for name in names:
        if (column := frame.get_column(name, default=None)) is None:
            continue
        if not (column.dtype.is_integer() or column.dtype in _PARTITION_TYPES):
            raise ValueError(f"the partition {name!r} is {column.dtype}: it must be text, an int, a bool or a date")
        longest = min(_LONGEST_NAME, (_LONGEST_FOLDER - len(root.encode())) // len(names) - 1)
        for value in column.unique().cast(pl.String).to_list():
            if value == _NULL:
                raise ValueError(f"the partition {name!r} is {_NULL!r}, which readers take for None")
            if len(name) + 1 + 12 * len(value or _NULL) > longest and len(_folder(name, value).encode()) > longest:
                raise ValueError(f"the partition {name!r} is too long: with its name and escapes, {longest} bytes fit")


def joined(items: Iterable[Item]) -> list[Item]:
    """With those of a trickle made into fewer, since each has a header of a kilobyte."""
    result: list[Item] = []
    for (is_small, partition_by), run in groupby(items, lambda each: (each.size < _SMALL_ITEM_BYTES, each[2])):
        if not is_small:
            result += run
            continue
        for _, frames in groupby(map(Item.frame, run), lambda frame: frame.schema):
            result.append(Item.of(pl.concat(frames, rechunk=True), partition_by))
    return result


def files_of(items: list[Item], schema: Schema, max_bytes: int) -> list[File]:
    """The same items always give files with the same rows, in the same order."""
    tables: defaultdict[Any, list[pl.DataFrame]] = defaultdict(list)
    for item in items:
        frame, has_own_columns = item.frame(), False
        if list(frame.schema.items()) != list(schema.items()):
            try:
                frame = conform(frame, schema)
            except ValueError:  # It was accepted under another type, or by a worker that knew no better.
                frame, has_own_columns = conform(frame, writable(frame.schema)), True
        tables[item.partition_by, has_own_columns, tuple(frame.schema.items())].append(frame)
    rows = sum(len(frame) for frames in tables.values() for frame in frames)
    most_rows = ceil(rows / (ceil(sum(item.size for item in items) / max_bytes) or 1)) or 1
    files = []
    for (partition_by, has_own_columns, _), frames in tables.items():
        for folder, partition in _partitions(pl.concat(frames, rechunk=False), partition_by):
            for part in partition.iter_slices(most_rows):
                part.write_parquet(
                    buffer := BytesIO(), compression="zstd", compression_level=1, row_group_size=_ROWS_IN_GROUP
                )
                files.append(File(folder, buffer.getvalue(), has_own_columns))
    return files


def _partitions(frame: pl.DataFrame, names: tuple[str, ...]) -> Iterator[tuple[str, pl.DataFrame]]:
    """In the order of their first rows."""
    if not names:
        yield "", frame
        return
    keys = [pl.col(name) if name in frame.columns else pl.lit(None) for name in names]
    texts = {f"\0{name}": key.cast(pl.String) for name, key in zip(names, keys)}
    for values, part in frame.with_columns(**texts).partition_by(list(texts), include_key=False, as_dict=True).items():
        yield "".join(f"{_folder(name, value)}/" for name, value in zip(names, values)), part


def _folder(name: str, value: str | None) -> str:
    return f"{name}={_NULL if value is None else quote(value, safe='')}"
