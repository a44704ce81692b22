"""Writes records as the rows of a CSV file."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from flowlet import ConnectorError, SinkContext, Transaction, connector_log, run_blocking

from ..payloads import Fields, fields_of
from .content import not_in_encoding
from .csv_cells import as_text, cell_of
from .options import require_columns, require_encoding, require_separator
from .sink import FileSink, IfExists, Position

Columns = tuple[str, ...]
Keys = tuple[str | None, ...]
# A row's bytes, and the columns that it was made for. A batch's pickle holds those once.
Row = tuple[bytes, Columns]
# With the header's cells, once they are known, and the separator and encoding that the file is in.
CsvPosition = tuple[Position, Columns | None, tuple[str, str]]

_MOST_HEADER_CHARACTERS = 1 << 20


class CsvSink(FileSink[Any]):
    """Writes each dict or typed record as a row, exactly once, below a header.

    Without `columns`, they are those of the file that is appended to, or else of the first record. A field
    that a record lacks is an empty cell, and a record with a field that has no column follows `on_error`.
    `encode` makes such a row of any other record.

    Rows end in CRLF. None is an empty cell, a bool is `true` or `false`, and lists, dicts and nested records are JSON.
    Other values are written as in JSON without its quotes, except that NaN is `nan`.

    `escape_formulas` puts `'` before a cell or name that begins with `=`, `+`, `-`, `@`, a tab or a line break, unless
    it is a number. `encoding="utf-8-sig"` adds the BOM by which Excel knows UTF-8. A job that resumes must keep its
    columns, separator and encoding. `if_exists` and `max_bytes` are as for JsonLinesSink, and each part has the header.
    """

    def __init__(
        self,
        path: str | Path,
        if_exists: IfExists = "fail",
        *,
        columns: Sequence[str] | None = None,
        separator: str = ",",
        encoding: str = "utf-8",
        escape_formulas: bool = True,
        max_bytes: int | None = None,
        encode: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(path, if_exists, max_bytes=max_bytes, encode=encode)
        self._given = None if columns is None else require_columns(columns)
        self._separator = require_separator(separator)
        self._encoding = require_encoding(encoding)
        self._escape_formulas = escape_formulas
        self._bom = "".encode(encoding)
        self._line_breaks = tuple(self._bytes(text) for text in ("\r\n", "\n", "\r"))
        # `writerow` returns what `write` does.
        self._format = csv.writer(SimpleNamespace(write=str), delimiter=separator).writerow
        self._header: Columns | None = None
        # The keys of the last record that had every column.
        self._keys: Keys = ()
        self._left_out: set[str] = set()

    def describe(self) -> dict[str, object]:
        text = {"separator": self._separator, "encoding": self._encoding, "escape_formulas": self._escape_formulas}
        return {**super().describe(), "columns": self._given, **text}

    async def open(self, context: SinkContext) -> CsvPosition:
        self._durable, self._header, self._keys = context.checkpointing, None, ()
        position, dialect = None, (self._separator, self._encoding)
        if context.position is not None:
            position, self._header, stored = context.position if len(context.position) == 3 else (None, None, None)
            if stored != dialect:
                raise ConnectorError(
                    f"{self._path} was begun in another format, separator or encoding: "
                    "undo the change, or start it anew with drop_state for this sink"
                )
            self._require_header(self._header)
        if self._given is not None:
            self._header = self._escaped(self._given)
        position = await run_blocking(self._open, position, self._header_bytes(self._header) if self._header else b"")
        return position, self._header, dialect

    def encode(self, record: Any) -> Row:
        record = record if self._user_encode is None else self._user_encode(record)
        fields = fields_of(record, mode="json")
        if fields is None:
            kind = type(record).__name__
            raise ConnectorError(
                f"a CSV row is made of a dict, a dataclass, a named tuple, a Struct or a pydantic model, not a {kind}"
            )
        header, keys = self._header, self._keys
        if header is None or not keys or len(fields) != len(keys) or not all(map(fields.__contains__, keys)):
            header = header or self._header_of_first(fields)
            keys = self._keys_in_order_of(header, fields, is_dataclass(record))
            cells = ["" if key is None else cell_of(fields[key]) for key in keys]
        else:
            cells = [cell_of(fields[key]) for key in keys]
        row = self._bytes(self._format(map(as_text, cells) if self._escape_formulas else cells))
        # Only now: a record that fails does not set the columns.
        self._header = header
        if None not in keys:
            self._keys = keys
        return row, header

    async def commit(self, transaction: Transaction) -> CsvPosition:
        position, header, dialect = transaction.position
        if header is None and (first := next(transaction.batches(), None)):
            header = first[0][1]
        if header is None:
            return position, None, dialect
        if self._header != header:  # Before any wait: a restarted job is about to encode its next record.
            self._header, self._keys = header, ()

        def rows() -> Iterator[list[bytes]]:
            return (list(self._in_order_of(header, batch)) for batch in transaction.batches())

        return await self._publish(position, rows, self._header_bytes(header)), header, dialect

    def _header_of_first(self, fields: Fields) -> Columns:
        if not fields or not all(isinstance(key, str) and key.strip() for key in fields):
            raise ConnectorError(f"a CSV file's columns need names, which {list(fields)} are not")
        header = self._escaped(tuple(fields))
        self._header_bytes(header)  # The encoding may lack one of its letters.
        return header

    def _keys_in_order_of(self, header: Columns, fields: Fields, of_dataclass: bool) -> Keys:
        """None stands for a column that the record lacks."""
        if not all(isinstance(key, str) for key in fields):
            raise self._other_columns(header, list(fields))
        by_cell = dict(zip(self._escaped(tuple(fields)), fields))
        keys = tuple([by_cell.pop(cell, None) for cell in header])
        if len(keys) - keys.count(None) < len(fields):
            extra = [key for key in fields if key not in keys]
            # A header may stem from a release that left such fields out, and a job must be able to go on below it.
            if not (of_dataclass and all(key.startswith("_") for key in extra)):
                raise self._other_columns(tuple(key or cell for key, cell in zip(keys, header)), list(fields))
            if not self._left_out.issuperset(extra):
                self._left_out.update(extra)
                connector_log.warning("the header of %s has no column for %s, which is left out", self._path, extra)
        return keys

    def _in_order_of(self, header: Columns, batch: list[Row]) -> Iterator[bytes]:
        """A sink that wraps this one can hold back the commit that tells what the first record's order was."""
        for row, columns in batch:
            if columns != header:
                if not set(columns) <= set(header):
                    raise self._other_columns(header, list(columns))
                text = io.StringIO((self._bom + row).decode(self._encoding), newline="")
                cells = dict(zip(columns, next(csv.reader(text, delimiter=self._separator))))
                row = self._bytes(self._format(cells.get(name, "") for name in header))
            yield row

    def _accept_content(self, path: Path) -> None:
        with path.open("rb") as file:
            if len(self._line_breaks[-1]) > 1 and file.read(len(self._bom)) != self._bom:
                raise ConnectorError(f"{path} lacks the BOM of encoding={self._encoding!r}: pass the one that it is in")
        try:
            with path.open(encoding=self._encoding, newline="") as text:
                top = io.StringIO(text.read(_MOST_HEADER_CHARACTERS).removeprefix("\ufeff"), newline="")
            header = tuple(next(csv.reader(top, delimiter=self._separator, strict=True), ()))
        except UnicodeError as error:
            raise not_in_encoding(path, self._encoding, error) from None
        except csv.Error as error:
            raise ConnectorError(f"{path} has no header with separator={self._separator!r} ({error})") from None
        if not header or len(set(header)) < len(header):
            raise ConnectorError(f"{path} does not begin with a header of distinct names, so no row can be appended")
        self._require_header(header)
        self._header = header

    def _require_header(self, header: Columns | None) -> None:
        if header is not None and self._given is not None and header != self._escaped(self._given):
            raise ConnectorError(
                f"{self._path} has another header, {list(header)}, than columns={list(self._given)}: "
                "pass the file's columns and separator, or write to another file"
            )

    def _other_columns(self, columns: Columns, found: list[Any]) -> ConnectorError:
        missing, extra = [key for key in columns if key not in found], [key for key in found if key not in columns]
        return ConnectorError(
            f"the record does not fit the header of {self._path} (missing: {missing}, unexpected: {extra}). "
            "Take the unexpected fields out of the record, or write a new file with all of them in columns="
        )

    def _escaped(self, names: Columns) -> Columns:
        return tuple(map(as_text, names)) if self._escape_formulas else names

    def _header_bytes(self, header: Columns) -> bytes:
        return self._bom + self._bytes(self._format(header))

    def _bytes(self, text: str) -> bytes:
        try:
            return text.encode(self._encoding)[len(self._bom) :]
        except UnicodeEncodeError as error:
            letter = error.object[error.start]
            raise ConnectorError(f"{self._path}: {letter!r} cannot be written in encoding={self._encoding!r}") from None
