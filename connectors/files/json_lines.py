"""Files with one JSON value on each line."""

import secrets
from decimal import Decimal
from pathlib import Path
from typing import Any

import orjson

from flowlet import ConnectorError

from .line_file import Lines
from .sink import FileSink
from .source import Failures, FileSource

# Many lines are parsed as one array, with this number between each two. If it comes back at every second
# place, each line was one whole value: `1,2` or a value over two lines would shift or swallow it.
_DIVIDER = 10**15 + secrets.randbelow(10**15)
_BETWEEN_LINES = b",%d," % _DIVIDER
_WRITING = orjson.OPT_APPEND_NEWLINE | orjson.OPT_NON_STR_KEYS


class JsonLinesSource(FileSource[Any]):
    """The values in a UTF-8 file, or in all that match a pattern. A malformed line follows `on_error`."""

    def _decode(self, lines: Lines, path: Path) -> tuple[list[Any], Failures]:
        try:
            values = orjson.loads(b"[%b]" % lines.text.replace(b"\n", _BETWEEN_LINES))
        except orjson.JSONDecodeError:
            return _decode_each(lines, path)
        if len(values) == 2 * lines.size - 1 and values[1::2].count(_DIVIDER) == lines.size - 1:
            return values[::2], []
        return _decode_each(lines, path)


def _decode_each(lines: Lines, path: Path) -> tuple[list[Any], Failures]:
    records: list[Any] = []
    failures: Failures = []
    for number, line in enumerate(lines.text.split(b"\n"), lines.first):
        if line.strip():
            try:
                records.append(orjson.loads(line))
            except orjson.JSONDecodeError as error:
                problem = f"{path}, line {number}, column {error.colno}: not one JSON value in UTF-8 ({error.msg})"
                failures.append((line.removesuffix(b"\r"), ConnectorError(problem)))
    return records, failures


class JsonLinesSink(FileSink[Any]):
    """Writes each record as a line of JSON, exactly once. `if_exists` is for content that this job did not write."""

    def encode(self, record: Any) -> bytes:
        return orjson.dumps(record, _as_json, _WRITING)


def _as_json(value: object) -> object:
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if isinstance(value, set | frozenset):
        return list(value)
    if isinstance(value, Decimal):
        return str(value)
    if isinstance(value, bytes):  # Dead letters hold undecodable input as bytes.
        return value.decode(errors="backslashreplace")
    raise TypeError
