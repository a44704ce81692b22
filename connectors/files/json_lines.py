"""Files with one JSON value on each line."""

import secrets
from collections.abc import Callable, Iterator
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from flowlet import ConnectorError

from ..decoding import lines_too_deep, load_plain_items, loads
from ..payloads import encode_line
from .line_file import Block, LineFile, Lines
from .sink import FileSink
from .source import Failures, FileSource

# Many lines are parsed as one array, with this number between each two. If it comes back at every second
# place, each line was one whole value: `1,2` or a value over two lines would shift or swallow it.
_DIVIDER = 10**15 + secrets.randbelow(10**15)
_BETWEEN_LINES = b",%d," % _DIVIDER
# Where no line has an array, any divider will do, since neither an object nor a string can hold this one.
_BETWEEN_FLAT_LINES = b",0,\n"


class JsonLinesSource(FileSource[Any]):
    """The values in a file, a folder or all files that match a pattern. A malformed line follows `on_error`."""

    _CR_ENDS_LINES = False

    def _cut(self, file: LineFile, block: Block, limit: Callable[[], int]) -> Iterator[Lines]:
        return file.cut(block, limit, _BETWEEN_LINES if b"[" in block.data else _BETWEEN_FLAT_LINES)

    def _decode(self, lines: Lines, file: LineFile) -> tuple[list[Any], Failures]:
        flat = lines.divider == _BETWEEN_FLAT_LINES
        values = load_plain_items(b"[%b]" % lines.divided) or []
        if len(values) == 2 * lines.size - 1 and (flat or values[1::2].count(_DIVIDER) == lines.size - 1):
            del values[1::2]
            if not lines_too_deep(values, lines.text, flat=flat):
                return values, []
        return _decode_each(lines, file.path)


def _decode_each(lines: Lines, path: Path) -> tuple[list[Any], Failures]:
    records: list[Any] = []
    failures: Failures = []
    for number, line in enumerate(lines.text.split(b"\n"), lines.first):
        if line.strip():
            try:
                records.append(loads(line))
            except ValueError as error:
                problem = f"{path}, line {number}: {_explain(line, error)}"
                failures.append((line.removesuffix(b"\r"), ConnectorError(problem)))
    return records, failures


def _explain(line: bytes, error: ValueError) -> str:
    if not isinstance(error, JSONDecodeError):
        return str(error)
    try:
        text = line.decode()
    except UnicodeDecodeError as undecodable:
        byte = f"byte {undecodable.start + 1} is {line[undecodable.start]:#04x}"
        return f"not UTF-8 ({byte}). Pass the file's encoding=, or end its name in .gz if it is compressed"
    if "\0" in text:
        return "has NUL bytes. The file is damaged or in UTF-16, which needs encoding='utf-16-le' or 'utf-16-be'"
    if "\r" in text.strip():
        return "not one JSON value, and has a CR inside. Lines must end in LF or CRLF"
    if text.strip() in ("[", "{"):
        return "not one JSON value. The file seems to be one JSON document: write each record on a line of its own"
    return f"not one JSON value ({error.msg}, at column {error.colno})"


class JsonLinesSink(FileSink[Any]):
    """Writes each record as a line of JSON, exactly once. `if_exists` is for content that this job did not write."""

    encode = encode_line
