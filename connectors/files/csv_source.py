"""Reads CSV files by their header, as dicts or as records of a class."""

import csv
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from flowlet import ConnectorError, FlowError

from ..arguments import name_of, require_choice, require_count
from ..typed import type_setting
from ..typevars import Row
from .content import not_in_encoding
from .csv_fields import Fields
from .csv_header import ENDS_IN_A_QUOTE, Header, HeaderSearch, plain_field_name, plain_name, reader_of
from .csv_layout import BadRow, Layout
from .line_file import Block, LineFile
from .options import require_columns, require_separator
from .source import MAX_LINE_BYTES, POLL_SECONDS, Failures, FileSource

Piece = tuple[list[Any], Failures]

# Under a millisecond of parsing. The job's limit alone would not keep to that: it cannot time a chunk that follows
# a read. A row, and a cell's type, each cost about as much as four cells.
_CELLS_IN_A_CHUNK = 3000


class CsvSource(FileSource[Row]):
    """A dict for each row of a file, a folder or all files that match a pattern. A bad row follows `on_error`.

    Cells are text, except in the columns that `types` names. The separator and the header's line are found for
    each file unless they are given. `header_line=0` is for files with no header, whose cells `columns` names.
    `nulls` are further spellings of an empty cell, such as "NA". With `type` each row is a record of that class,
    whose fields name the columns and their types.

    The separator is what a first line such as `sep=;` says, or whichever of comma, semicolon, tab and `|` splits the
    first 100 rows evenly. `header_line` counts from 1. `columns` are the columns to keep, and the others may then have
    duplicate or empty names. Names in `types` and `columns` are found in any letter case and spacing, and records get
    your spelling.

    The header is the first row that has all those names, or without any, the first with two cells filled. A title above
    it is skipped if an empty row follows it, it begins with `#`, or a column below the header holds numbers or dates. A
    title that fills as many cells as the table has columns can pass for the header, and a row of totals looks like a
    record.

    A row with no cell filled gives no record. Spaces around a cell are kept, unless the header has one after every
    separator. A row follows `on_error`, with its text as the record, if it has too few or too many cells, has a value
    in an unnamed column, repeats the header or fails a type. An unclosed quote fails the job, since the next row cannot
    be found.

    - `float` and `Decimal` take `12.5`, `1e3`, `nan` and `inf`. They take `12,50` and `1.234,5` between semicolons or
      tabs, or if the column's first rows show such a comma. `1,234` needs `decimal`, and so does `1.234` where it is in
      doubt. With `decimal`, the other mark, a space or `'` may stand between thousands.
    - `int` takes the same spellings of a whole number, such as `1.0`. It refuses `1.2E+11` and above, which a
      spreadsheet may have rounded.
    - `bool` takes true, false, t, f, yes, no, y, n, 1, 0, 1.0 and 0.0, in any case.
    - `date`, `datetime` and `time` take the spellings of timestamps, but not digits alone. A datetime without a zone is
      naive, and a date with a time other than midnight is refused.
    - A function gets the cell without the spaces around it.

    An empty cell, or one of `nulls`, is "" in a column of text and None in any other. `help(flowlet.connectors.files)`
    covers paths, encodings, following, workers and URLs.

    With `type`, a column that is no field is left out, unless the class allows or forbids extra fields. A renamed field
    is looked for under its other name. An empty cell follows `on_error` if its field takes no None, is no `str` and has
    no default. `int | float` gives an int if the cell has no point or exponent. An enum or Literal is read from its
    value's text, and a list, dict or nested record from JSON. A function in `types`, or a pydantic validator that runs
    before the type's own, gets the text. With `header_line=0` the cells are in the order of the fields, or of
    `columns`.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        type: type[Row] | None = None,
        types: Mapping[str, Callable[[str], Any]] | None = None,
        columns: Sequence[str] | None = None,
        separator: str | None = None,
        header_line: int | None = None,
        decimal: Literal[".", ","] | None = None,
        follow: bool = False,
        encoding: str = "utf-8",
        max_line_bytes: int = MAX_LINE_BYTES,
        poll_interval: float | timedelta = POLL_SECONDS,
        nulls: Collection[str] = (),
    ) -> None:
        super().__init__(
            path, follow=follow, encoding=encoding, max_line_bytes=max_line_bytes, poll_interval=poll_interval
        )
        types = {} if types is None else types
        if not isinstance(types, Mapping) or not all(isinstance(n, str) and callable(t) for n, t in types.items()):
            raise FlowError(f"types must give a type or a function by column name, as {{'n': int}} does, not {types!r}")
        require_choice(decimal, "decimal", (None, ".", ","))
        if isinstance(nulls, str) or not isinstance(nulls, Collection) or not all(isinstance(n, str) for n in nulls):
            raise FlowError(f"nulls must be a list of spellings, such as ['NA'], not {nulls!r}")
        self._nulls = frozenset(spelling.strip() for spelling in nulls)
        self._types = dict(types)
        self._decimal = decimal
        self._columns = None if columns is None else require_columns(columns)
        self._separator = None if separator is None else require_separator(separator)
        self._header_line = None if header_line is None else require_count(header_line, "header_line", least=0)
        self._first_record_line = 1 if header_line == 0 else 2
        self._fields = None if type is None else Fields(type, types, self._columns)
        self.chunk_record_type = type
        if self._columns is None and header_line == 0 and self._fields is not None:
            self._columns = tuple(self._fields.types)
        if self._columns is None and header_line == 0:
            raise FlowError("header_line=0 means that there is no header, so columns= must name the cells")
        if (
            type is None
            and self._columns is not None
            and (unknown := [name for name in types if name not in self._columns])
        ):
            raise FlowError(f"types names {unknown}, which columns leaves out")

    def describe(self) -> dict[str, object]:
        types = {name: name_of(kind) for name, kind in self._types.items()}
        layout = {"separator": self._separator, "header_line": self._header_line, "decimal": self._decimal}
        nulls = {"nulls": sorted(self._nulls)} if self._nulls else {}
        typed = type_setting(self.chunk_record_type)
        return {**super().describe(), "types": types, "columns": self._columns, **layout, **nulls, **typed}

    def _cut(self, file: LineFile, block: Block, limit: Callable[[], int]) -> Iterator[Piece]:
        lines, start = block.data[block.start :].splitlines(keepends=True), block.start
        header = self._header_of(file, lines, block)
        if header is None:
            if block.last:
                file.move(block, len(block.data), len(lines))
                yield [], []
            return
        layout = Layout(file.path, header, self._columns, self._types, self._decimal, self._nulls, self._fields)
        typed = len(self._types if self._fields is None else self._fields.types)
        rows = _Rows(file, lines, header, block.last)
        moved, most = 0, 1 + _CELLS_IN_A_CHUNK // (len(header.names) + 4 * (1 + typed))
        while True:
            piece = rows.take(min(limit(), most), layout)
            start += sum(map(len, lines[moved : rows.done]))
            file.move(block, start, rows.done - moved)
            moved = rows.done
            yield piece
            if rows.exhausted:
                return

    def _decode(self, piece: Piece, file: LineFile) -> Piece:
        return piece

    def _header_of(self, file: LineFile, lines: list[bytes], block: Block) -> Header | None:
        """It is found at the top of a file, and kept in its position from then on."""
        if not file.offset:
            wanted, plain = list(self._types), plain_name
            if (fields := self._fields) is not None:
                wanted, plain = [name for name in fields.types if name not in fields.optional], plain_field_name
            search = HeaderSearch(file.path, lines, self._columns or wanted, not block.last, plain)
            before = Header(*file.notes["header"]) if "header" in file.notes else None
            if file.hole:
                found = search.find_after_a_hole(self._separator, self._header_line, before)
            else:
                found = search.find(self._separator, self._header_line)
            if found:
                file.notes["header"] = found.stored
            return found
        if not lines and "header" not in file.notes:
            return None
        header = Header(*file.notes["header"]) if "header" in file.notes else None
        if (
            not header
            or self._separator not in (None, header.separator)
            or self._header_line not in (None, header.line)
        ):
            raise ConnectorError(
                f"{file.path} was begun with another separator or header_line, or not as CSV: "
                "undo the change, or read it all again with drop_state for this source"
            )
        return header


class _Rows:
    """The rows in a block's lines. `done` is how many lines belong to whole rows that have been taken."""

    def __init__(self, file: LineFile, lines: list[bytes], header: Header, last: bool) -> None:
        self._file = file
        self._lines = lines
        self._lines_before_block = file.line
        self._skipped = self.done = 0 if file.offset else header.last_line
        self._last = last
        self._reader = reader_of(map(bytes.decode, islice(lines, self.done, None)), header.separator, header.spaced)
        self._stopped_in_a_quote = False

    @property
    def exhausted(self) -> bool:
        return self._stopped_in_a_quote or self.done == len(self._lines)

    def take(self, most: int, layout: Layout) -> Piece:
        records: list[Any] = []
        failures: Failures = []
        reader = self._reader
        try:
            for cells in islice(reader, most):
                end = self._skipped + reader.line_num
                if end > self.done + 1:
                    self._require_within_limit(end)
                try:
                    if "".join(cells).strip():
                        records.append(layout.record(cells))
                except BadRow as problem:
                    failures.append(self._failure(end, str(problem)))
                self.done = end
        except UnicodeDecodeError as error:
            line = self._lines_before_block + self._skipped + reader.line_num + 1
            raise not_in_encoding(f"{self._file.path}, line {line}", "utf-8", error) from None
        except csv.Error as error:
            failures += self._after_error(str(error), self._skipped + reader.line_num)
        return records, failures

    def _after_error(self, error: str, end: int) -> Failures:
        """A row can be set aside only if it is plain where the next one begins."""
        where = f"{self._file.path}, line {self._line}"
        if error == ENDS_IN_A_QUOTE:
            if self._last:
                raise ConnectorError(f'{where} opens a quote that is never closed: close it, or write it as ""')
            self._require_within_limit(end)
            self._stopped_in_a_quote = True
            return []
        if "field limit" in error:
            raise ConnectorError(
                f"{where} has a cell of more than {csv.field_size_limit()} characters, or a quote that is not closed. "
                "If the cell is that long, call csv.field_size_limit() with a larger number before the job starts"
            )
        problem = ' has text after a closing quote, or a quote that is not closed. Write a quote inside a cell as ""'
        if end > self.done + 1 or self._lines[self.done].count(b'"') % 2:
            raise ConnectorError(where + problem)
        failure = self._failure(end, problem)
        self.done = end
        return [failure]

    @property
    def _line(self) -> int:
        return self._lines_before_block + self.done + 1

    def _require_within_limit(self, end: int) -> None:
        if len(self._text(end)) > self._file.reading.max_line_bytes:
            raise self._file.too_long(self._line)

    def _text(self, end: int) -> bytes:
        return b"".join(self._lines[self.done : end]).rstrip(b"\r\n")

    def _failure(self, end: int, problem: str) -> tuple[str, Exception]:
        return self._text(end).decode(), ConnectorError(f"{self._file.path}, line {self._line}{problem}")
