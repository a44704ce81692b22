"""Makes records of the rows below one file's header."""

import re
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from flowlet import ConnectorError

from ..decoding import loads
from ..typed import Misfit
from .csv_fields import Fields
from .csv_header import Header, plain_field_name, plain_name
from .csv_types import Parser, parser_for

_MAY_BE_NULL = re.compile(r"\D{1,12}|#DIV/0!|0000-00-00.*")
_ROW_NAMES = ". pandas and R write their row names there, unless they are given index=False or row.names=FALSE"


class BadRow(Exception):
    """What is wrong with a row, for a message that begins with its file and line."""


class Layout:
    """A column that the user named gets the user's spelling. With `columns`, the others are left out."""

    def __init__(
        self,
        path: object,
        found: Header,
        columns: Sequence[str] | None,
        types: Mapping[str, Parser],
        decimal: str | None,
        nulls: frozenset[str],
        fields: Fields | None = None,
    ) -> None:
        self._fields = fields
        self._plain = plain_name if fields is None else plain_field_name
        self._path = path
        self._header = header = found.names
        self._separator = found.separator
        if fields is not None:
            types = {n: kind for n, kind in fields.types.items() if n not in fields.optional or self._places_of(n)}
            if not types:
                raise ConnectorError(f"{path} has none of the columns {list(fields.types)}: correct type=")
            columns = columns if columns or fields.sees_others else list(types)
        if columns is None:
            spelled = {self._place_of(name): name for name in types}
            kept = {spelled.get(place) or name: place for place, name in enumerate(header) if name}
            if len(spelled) < len(types):
                raise ConnectorError(f"{path} has one column for two of the names in types={list(types)}")
            if len(kept) < sum(map(bool, header)):
                raise self._twice(Counter(filter(None, header)).most_common(1)[0][0])
        else:
            kept = {name: self._place_of(name) for name in columns}
        self._last_named = max(place for place, name in enumerate(header) if name)
        self._names = list(kept)
        self._places = None if list(kept.values()) == list(range(len(header))) else list(kept.values())
        self._unnamed = [] if columns else [place for place, name in enumerate(header) if not name]
        self._nulls = nulls
        self._parsers = [
            (name, kind, parser_for(kind, decimal, found.may_have_commas(kept[name]), kept[name] in found.pointed))
            for name, kind in types.items()
            if kind is not str
        ]

    def record(self, cells: list[str]) -> Any:
        if len(cells) != len(self._header):
            raise BadRow(
                f" has {len(cells)} cells, but the header {reprlib.repr(self._header)} has {len(self._header)}. "
                f"Repair the row (a cell with {self._separator!r} in it needs quotes), "
                "or pass separator= or header_line= if that is not the header"
            )
        if cells[self._last_named].strip() == self._header[self._last_named] and self._is_header(cells):
            raise BadRow(" repeats the header: remove it, or keep the files that were joined apart")
        if self._places is not None:
            self._require_empty_where_unnamed(cells)
            cells = [cells[place] for place in self._places]
        if self._nulls:
            cells = ["" if cell.strip() in self._nulls else cell for cell in cells]
        record: dict[str, Any] = dict(zip(self._names, cells))
        for name, kind, parse in self._parsers:
            text = record[name].strip()
            try:
                record[name] = parse(text) if text else None
            except Exception as error:
                wanted = "JSON" if kind is loads else getattr(kind, "__name__", "its type")
                shown = reprlib.repr(text)
                hint = f". If it stands for an empty cell, pass nulls=[{shown}]" if _MAY_BE_NULL.fullmatch(text) else ""
                raise BadRow(f", column {name!r}: {shown} does not fit {wanted}: {error}{hint}") from None
        try:
            return record if self._fields is None else self._fields.record(record)
        except Misfit as error:
            raise BadRow(f": {error}") from None

    def _is_header(self, cells: list[str]) -> bool:
        """Files that were joined keep their BOMs, and a quote that follows one stays in its cell."""
        if cells[0].startswith("\ufeff"):
            cells = [cells[0][1:].strip('"'), *cells[1:]]
        return len(cells) > 1 and [cell.strip() for cell in cells] == self._header

    def _require_empty_where_unnamed(self, cells: list[str]) -> None:
        for place in self._unnamed:
            if cells[place].strip():
                raise BadRow(
                    f" has a value in column {place + 1}, which has no name in {reprlib.repr(self._header)}. "
                    "Name it, choose the others with columns=, or pass header_line= if that is not the header"
                    + ("" if place else _ROW_NAMES)
                )

    def _places_of(self, name: str) -> list[int]:
        places = [place for place, each in enumerate(self._header) if each == name]
        return places or [place for place, each in enumerate(self._header) if self._plain(each) == self._plain(name)]

    def _place_of(self, name: str) -> int:
        places = self._places_of(name)
        if not places:
            raise ConnectorError(f"{self._path} has no column {name!r}: correct the names in type=, columns= or types=")
        if len(places) > 1:
            raise self._twice(name)
        return places[0]

    def _twice(self, name: str) -> ConnectorError:
        return ConnectorError(
            f"{self._path} has a duplicate column {name!r} in its header: rename one, or choose others with columns="
        )
