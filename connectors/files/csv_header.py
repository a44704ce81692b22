"""Finds a CSV file's separator and header, or says which option would settle a doubt."""

import csv
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

from flowlet import ConnectorError

from .content import not_in_encoding

_SEPARATORS = ",;\t|"
_SAMPLE_ROWS = 100
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?\1*\s*', re.IGNORECASE)
_NUMBER_OR_DATE = re.compile(r"\W*\d[\W\dTZ]*")
_SURE_FRACTION = re.compile(r"[-+]?(\d+\.(\d\d?|\d{4,})|(0|\d{4,})\.\d+)")
_SURE_COMMA = re.compile(r"\d,(\d\d?|\d{4,})\b|\b0,\d")
_BETWEEN_WORDS = re.compile(r"[\s_-]+")
# Spreadsheets write these in places where 1.234 is over a thousand.
_WITH_DECIMAL_COMMAS = ";\t"
# The csv module has one class for all its errors.
ENDS_IN_A_QUOTE = "unexpected end of data"


class Header(NamedTuple):
    names: list[str]
    separator: str
    spaced: bool
    """A space follows each separator, and is no part of a cell."""
    line: int
    last_line: int
    pointed: set[int]
    """The columns whose first rows have a point that can only be a decimal one."""
    with_commas: tuple[int, ...] = ()
    """Those that have such a comma, where the separator does not suggest it."""

    @property
    def stored(self) -> tuple[Any, ...]:
        return tuple(self if self.with_commas else self[:-1])

    def may_have_commas(self, column: int) -> bool:
        return self.separator in _WITH_DECIMAL_COMMAS or column in self.with_commas


class Row(NamedTuple):
    cells: list[str]
    line: int
    last_line: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class Guess(NamedTuple):
    separator: str
    titles: list[Row]
    header: Row
    below: list[Row]

    @property
    def merit(self) -> tuple[float, int]:
        """The share of rows that are as wide as the header, and then how near the top it is."""
        fitting = sum(len(row.cells) == len(self.header.cells) for row in self.below)
        return fitting / len(self.below) if self.below else float(not self.titles), -self.header.line


def plain_name(name: str) -> str:
    return " ".join(name.split()).casefold()


def plain_field_name(name: str) -> str:
    """A field cannot be spelt "Unit price", so `unit_price` stands for that."""
    return _BETWEEN_WORDS.sub("", name).casefold()


def reader_of(lines: Iterable[str], separator: str, spaced: bool) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)


class HeaderSearch:
    """Looks at the first rows of one file. `wanted` are the names that the user gave."""

    def __init__(
        self,
        path: object,
        lines: list[bytes],
        wanted: Sequence[str],
        more_to_come: bool,
        plain: Callable[[str], str] = plain_name,
    ) -> None:
        self._plain = plain
        self._path = path
        self._lines = lines
        self._wanted = wanted
        self._more_to_come = more_to_come

    def find(self, separator: str | None, header_line: int | None) -> Header | None:
        """None if the file has no header, or none yet."""
        hint = _EXCEL_HINT.fullmatch(self._text(0)) if self._lines else None
        separators = separator or (hint[1] if hint else _SEPARATORS)
        skipped = header_line - 1 if header_line else int(bool(hint))
        tables = {each: [row for row in self._rows(each, skipped) if row.filled] for each in separators}
        if not any(tables.values()):
            self._refuse_a_late_header(skipped, comments=False)
            return None
        guess = self._best(tables, anywhere=header_line is None, by_name=header_line != 0)
        if header_line == 0:
            return self._header_of(guess)._replace(names=list(self._wanted), line=0, last_line=skipped)
        if self._more_to_come and not self._is_decided(guess, tables):
            return None
        if header_line is None and (guess.header.filled == 1 or guess.merit[0] < 1):
            self._refuse_a_late_header(skipped, comments=True)
        self._refuse_doubts(guess, header_line)
        return self._header_of(guess)

    def find_after_a_hole(self, separator: str | None, header_line: int | None, before: Header | None) -> Header | None:
        """The header went with what was cut off, unless it has been written again. `before` is the one from then."""
        if before is not None:
            rows = list(islice(self._rows(before.separator, 0), before.last_line + 1))
            again = next((row for row in rows if [cell.strip() for cell in row.cells] == before.names), None)
            return before._replace(last_line=again.last_line if again else 0) if rows else None
        found = self.find(separator, header_line)
        if found and not self._wanted and any(map(_NUMBER_OR_DATE.fullmatch, found.names)):
            raise self._error(
                found.line, "follows the NUL bytes of a truncation and is no header: pass header_line=0 and columns="
            )
        return found

    def _text(self, index: int) -> str:
        try:
            text = self._lines[index].decode()
        except UnicodeDecodeError as error:
            raise not_in_encoding(f"{self._path}, line {index + 1}", "utf-8", error) from None
        if "\0" in text and index == 0:
            raise self._error(1, "has NUL bytes. The file is not CSV, or needs encoding='utf-16-le' or 'utf-16-be'")
        return text

    def _rows(self, separator: str, skipped: int) -> Iterator[Row]:
        reader = reader_of(map(self._text, range(skipped, len(self._lines))), separator, separator != " ")
        for _ in range(_SAMPLE_ROWS):
            first = skipped + reader.line_num
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if str(error) == ENDS_IN_A_QUOTE and self._more_to_come:
                    return
                cells = [self._text(first)]  # A title may hold any quotes. A header or record is read again.
            yield Row(cells, first + 1, skipped + reader.line_num)

    def _refuse_a_late_header(self, skipped: int, comments: bool) -> None:
        """For a sample that has only empty rows, or with `comments` one that may have only those too."""
        start = skipped if comments else skipped + _SAMPLE_ROWS
        lines = enumerate(islice(self._lines, start, None), start)
        first = next((i for i, line in lines if not (line.isspace() or (comments and line.startswith(b"#")))), 0)
        if first >= skipped + _SAMPLE_ROWS:
            raise self._error(skipped + 1, f"is the first of {_SAMPLE_ROWS} rows with no header: pass header_line=")

    def _best(self, tables: dict[str, list[Row]], anywhere: bool, by_name: bool) -> Guess:
        def guesses(is_header: Callable[[Row], bool]) -> Iterator[Guess]:
            for separator, rows in tables.items():
                index = next((i for i, row in enumerate(rows if anywhere else rows[:1]) if is_header(row)), None)
                if index is not None:
                    yield Guess(separator, rows[:index], rows[index], rows[index + 1 :])

        if by_name and self._wanted:
            # A title of one word can be a column's name too.
            named = list(guesses(lambda row: row.filled > 1 and not self._missing_in(row)))
            if named := named or list(guesses(lambda row: not self._missing_in(row))):
                return max(named, key=lambda guess: (-guess.header.line, len(guess.header.cells)))
        wide = list(guesses(lambda row: row.filled > 1))
        wide = [guess for guess in wide if not (guess.titles and guess.below and guess.merit[0] < 0.5)]
        if not wide:
            return max(guesses(lambda row: True), key=lambda guess: (len(guess.header.cells) > 1) * guess.merit[0])
        best = max(wide, key=lambda guess: guess.merit)
        rivals = [guess.separator for guess in wide if guess.merit == best.merit]
        if len(rivals) > 1 and (best.below or not self._more_to_come):
            raise self._error(best.header.line, f"can be split at {' or at '.join(map(repr, rivals))}: pass separator=")
        return best

    def _missing_in(self, row: Row) -> list[str]:
        names = set(map(self._plain, row.cells))
        return [name for name in self._wanted if self._plain(name) not in names]

    def _is_decided(self, guess: Guess, tables: dict[str, list[Row]]) -> bool:
        """In a file that is still being written, what looks like a header may turn out to be a title."""
        if guess.below or (self._wanted and not self._missing_in(guess.header)):
            return True
        splits = sum(rows[0].filled > 1 for rows in tables.values() if rows)
        return not self._wanted and not guess.titles and guess.header.filled > 1 and splits == 1

    def _refuse_doubts(self, guess: Guess, header_line: int | None) -> None:
        header, shown = guess.header, reprlib.repr(guess.header.cells)
        if missing := self._missing_in(header):
            raise self._error(
                header.line,
                f"has the columns {shown}, but not {', '.join(map(repr, missing))}. "
                "Correct the names in type=, columns= or types=, or pass separator= or header_line=",
            )
        if self._wanted or header_line is not None:
            return
        if guess.titles and not _stands_out(guess):
            line = guess.titles[0].line
            raise self._error(
                line,
                f"may be a title above the header {shown}, or a header with names missing. "
                f"Pass header_line={header.line} or header_line={line}, or name the columns with columns=",
            )
        if header.filled == 1 and len(guess.below) > 1 and _has_one_gap_below(guess):
            raise self._error(
                header.line,
                f"may be a title or the header of the only column: pass header_line={guess.below[0].line} "
                f"or header_line={header.line}",
            )
        if rival := self._rival_of(guess):
            raise self._error(
                header.line,
                f"may be a title above the header {reprlib.repr(rival.cells)}, or the header itself. "
                f"Pass header_line={rival.line} or header_line={header.line}, or name the columns with columns=",
            )
        if all(_NUMBER_OR_DATE.fullmatch(cell) for cell in header.cells):
            raise self._error(
                header.line,
                f"has only numbers, {shown}. If it is the header, pass header_line={header.line}. "
                "If there is none, pass header_line=0 and columns=",
            )

    def _rival_of(self, guess: Guess) -> Row | None:
        """A title with a separator in it splits like a header. The real one is then a row of words, set apart."""
        rows, commented = [guess.header, *guess.below], guess.header.cells[0].startswith("#")
        for index, (above, row) in enumerate(pairwise(rows), 1):
            if _has_gap(above, row) or (commented and not row.cells[0].startswith("#")):
                below = rows[index + 1 :]
                if row.filled < 2 or _has_numbers(row) or not below or _has_gap(row, below[0]):
                    return None
                in_prose = [f"{guess.separator} " in self._text(each.line - 1) for each in (guess.header, row)]
                return row if _is_above_numbers(row, below) or (index == 1 and in_prose == [True, False]) else None
        return None

    def _header_of(self, guess: Guess) -> Header:
        row, separator = guess.header, guess.separator
        texts = list(map(self._text, range(row.line - 1, row.last_line)))
        try:
            names = next(reader_of(texts, separator, separator != " "))
        except csv.Error as error:
            raise self._error(
                row.line, f"is no header ({error}): repair it, or pass separator= or header_line="
            ) from None
        spaced = separator != " " and "".join(texts).count(f"{separator} ") >= len(names) - 1 > 0
        spaced = spaced and next(csv.reader(texts, delimiter=separator)) != names
        pointed = {i for below in guess.below for i, cell in enumerate(below.cells) if _SURE_FRACTION.fullmatch(cell)}
        unusual = guess.below if separator not in f",{_WITH_DECIMAL_COMMAS}" else []
        commas = {i for below in unusual for i, cell in enumerate(below.cells) if _SURE_COMMA.search(cell)}
        names = [name.strip() for name in names]
        return Header(names, separator, spaced, row.line, row.last_line, pointed, tuple(sorted(commas)))

    def _error(self, line: int, problem: str) -> ConnectorError:
        return ConnectorError(f"{self._path}, line {line} {problem}")


def _stands_out(guess: Guess) -> bool:
    """Whether the row below a title cannot be a record: it is all words, after a gap or a `#`, or above numbers."""
    if _has_numbers(guess.header):
        return False
    if _has_gap(guess.titles[-1], guess.header) or all(map(_is_comment, guess.titles)):
        return True
    return _is_above_numbers(guess.header, guess.below)


def _has_numbers(row: Row) -> bool:
    return any(map(_NUMBER_OR_DATE.fullmatch, row.cells))


def _is_above_numbers(row: Row, below: list[Row]) -> bool:
    columns = zip(*(each.cells for each in below if len(each.cells) == len(row.cells)))
    return any(name.strip() and all(map(_NUMBER_OR_DATE.fullmatch, cells)) for name, cells in zip(row.cells, columns))


def _has_gap(above: Row, row: Row) -> bool:
    return row.line > above.last_line + 1


def _is_comment(row: Row) -> bool:
    return len(row.cells) == 1 and row.cells[0].startswith("#")


def _has_one_gap_below(guess: Guess) -> bool:
    first, second = guess.below[:2]
    return _has_gap(guess.header, first) and not _has_gap(first, second)
