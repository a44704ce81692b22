"""The columns that all files of a source share, with those that their folders' names give."""

import os
from collections.abc import Collection, Sequence
from itertools import takewhile
from urllib.parse import unquote

import polars as pl
import pyarrow as pa

from flowlet import ConnectorError

from .reader import Reader, dtype_of

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

Columns = dict[str, pa.DataType]
Partitions = dict[str, str | None]


def partitions_of(root: object, name: str) -> Partitions:
    """From folders such as `day=2024-01-31`: all below the root, and those that the root itself ends in."""
    last = takewhile(lambda folder: "=" in folder, reversed(str(root).split(os.sep)))
    pairs = (folder.partition("=") for folder in [*reversed(list(last)), *name.split("/")[:-1]])
    return {unquote(key): None if text == _NULL_PARTITION else unquote(text) for key, is_, text in pairs if key and is_}


class Table:
    """The first file settles the columns and their types. A later one must agree in those that are read."""

    def __init__(self, stored: bytes | None, chosen: Sequence[str] | None, in_use: Collection[str] | None) -> None:
        self.stored = stored
        """The schema in Arrow's format, for a position."""
        self._types: Columns = {}
        if stored is not None:
            self._types = {each.name: each.type for each in pa.ipc.read_schema(pa.py_buffer(stored))}
        self._chosen = chosen
        self._in_use = in_use

    @property
    def settled(self) -> bool:
        return self.stored is not None

    def admit(self, reader: Reader, partitions: Partitions) -> Columns:
        """The columns to give of a file, which are the same for all."""
        types = types_of(reader, partitions)
        require_columns(reader, types, self._chosen or ())
        if not self.settled:
            self._settle(types)
        wanted = self._chosen or {**self._types, **types}
        names = [name for name in wanted if self._in_use is None or name in self._in_use]
        if not names:  # Rows are counted by a column, and a narrow one costs least.
            known_ones = self._chosen or list(self._types)
            names = [min(known_ones, key=lambda name: not pa.types.is_primitive(self._types.get(name, pa.null())))]
        for name in names:
            if (found := types.get(name)) != (known := self._types.get(name)):
                self._reconcile(reader, name, found, known)
        return {name: self._types[name] for name in names}

    def complete(self, frame: pl.DataFrame, columns: Columns, partitions: Partitions) -> pl.DataFrame:
        """Adds the columns of the folders, and puts all in their order."""
        if frame.columns == list(columns):
            return frame
        found = dict(zip(frame.columns, frame.get_columns()))
        for name in columns.keys() - found.keys():
            found[name] = pl.Series(name, [partitions[name]], pl.String).new_from_index(0, len(frame))
        return pl.DataFrame([found[name] for name in columns])

    def _reconcile(self, reader: Reader, name: str, found: pa.DataType | None, known: pa.DataType | None) -> None:
        """pandas gives no type to a column that has only None, and writers have several for the same text."""
        if found is None:
            problem = f"lacks the column {name!r} of the first file"
        elif known is None:
            problem = f"has a column {name!r} that the first file lacks"
        elif pa.types.is_null(known):
            return self._settle(self._types | {name: found})
        elif pa.types.is_null(found) or dtype_of(found) == dtype_of(known):
            return None
        else:
            problem = f"has {name!r} as {dtype_of(found)}, but the first file has it as {dtype_of(known)}"
        raise ConnectorError(
            f"the schema has changed: {reader.file} {problem}. Write the file again, leave the column out with "
            "columns=, or give a type= that fits both"
        )

    def _settle(self, types: Columns) -> None:
        self._types, self.stored = types, pa.schema(types).serialize().to_pybytes()


def types_of(reader: Reader, partitions: Partitions) -> Columns:
    """A column inside the file counts before a folder of its name, which has the same value but no type."""
    types = dict(zip(reader.schema.names, reader.schema.types))
    if len(types) < len(reader.schema):
        raise ConnectorError(f"{reader.file} has two columns of the same name: write it again without one")
    return types | {name: pa.string() for name in partitions if name not in types}


def require_columns(reader: Reader, types: Collection[str], names: Collection[str]) -> None:
    for name in names:
        if name not in types:
            listed = ", ".join(map(repr, list(types)[:30]))
            raise ConnectorError(f"{reader.file} has no column {name!r}: its columns are {listed}")
