"""Files with one JSON value on each line."""

import reprlib
import secrets
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from flowlet import ConnectorError

from ..decoding import Decode, lines_may_hide_faults, lines_too_deep, load_plain_items, loads
from ..payloads import encode_line, to_bytes
from ..typed import Converter, type_setting
from ..typevars import V
from .line_file import Block, LineFile, Lines
from .sink import FileSink, IfExists
from .source import MAX_LINE_BYTES, POLL_SECONDS, Failures, FileSource

# Many lines are parsed as one array, with this number between each two. If it comes back at every second
# place, each line was one whole value: `1,2` or a value over two lines would shift or swallow it.
_DIVIDER = 10**15 + secrets.randbelow(10**15)
_BETWEEN_LINES = b",%d," % _DIVIDER
# Where no line has an array, any divider will do, since neither an object nor a string can hold this one.
_BETWEEN_FLAT_LINES = b",null,\n"


class JsonLinesSource(FileSource[V]):
    """The values in a file, a folder or all files that match a pattern. A malformed line follows `on_error`.

    With `type` each is a record of that class, and a line that does not fit follows `on_error` too.

    Lines end in LF or CRLF, and blank ones are passed over. The record of a line that fails is its bytes.
    `help(flowlet.connectors.files)` covers paths, encodings, following, workers and URLs.
    """

    _CR_ENDS_LINES = False

    def __init__(
        self,
        path: str | Path,
        follow: bool = False,
        *,
        type: type[V] | None = None,
        encoding: str = "utf-8",
        max_line_bytes: int = MAX_LINE_BYTES,
        poll_interval: float | timedelta = POLL_SECONDS,
    ) -> None:
        super().__init__(path, follow, encoding=encoding, max_line_bytes=max_line_bytes, poll_interval=poll_interval)
        self._converter = None if type is None else Converter(type, "JsonLinesSource's type")
        self.chunk_record_type = type

    def describe(self) -> dict[str, object]:
        return super().describe() | type_setting(self.chunk_record_type)

    def _cut(self, file: LineFile, block: Block, limit: Callable[[], int]) -> Iterator[Lines]:
        return file.cut(block, limit, lambda text: _BETWEEN_LINES if b"[" in text else _BETWEEN_FLAT_LINES)

    def _decode(self, lines: Lines, file: LineFile) -> tuple[list[Any], Failures]:
        flat, converter = lines.divider == _BETWEEN_FLAT_LINES, self._converter
        if converter is None:
            records = _plain_values(lines, flat)
        elif lines_may_hide_faults(lines.text, flat=flat):
            records = None
        else:
            records = converter.load_lines(lines.text, b"[%b]" % lines.divided if flat else None, lines.size)
        if records is not None:
            return records, []
        return _decode_each(lines, file.path, loads if converter is None else converter.loads)


def _plain_values(lines: Lines, flat: bool) -> list[Any] | None:
    """None if any line needs `loads`."""
    values = load_plain_items(b"[%b]" % lines.divided) or []
    if len(values) != 2 * lines.size - 1 or not (flat or values[1::2].count(_DIVIDER) == lines.size - 1):
        return None
    del values[1::2]
    return None if lines_too_deep(values, lines.text, flat=flat) else values


def _decode_each(lines: Lines, path: object, decode: Decode) -> tuple[list[Any], Failures]:
    records: list[Any] = []
    failures: Failures = []
    for number, line in enumerate(lines.text.split(b"\n"), lines.first):
        if line.strip():
            try:
                records.append(decode(line))
            except ValueError as error:
                failure = ConnectorError(f"{path}, line {number}: {_explain(line, error)}")
                failure.__cause__ = error.__cause__  # What a validator of the user's has raised.
                failures.append((line.removesuffix(b"\r"), failure))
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
    """Writes each record as a line of JSON, exactly once. `if_exists` is for content that this job did not write.

    `encode` gives a record's line in place of that, as bytes or text.

    Missing folders are created. An advisory lock refuses a second sink on the same file, also while a frozen copy of
    the job holds it. Without checkpoints, records are appended as they come and are not synced. `if_exists="append"`
    adds a last newline to a file that lacks one.

    With `max_bytes` it writes numbered parts, and only a part with one record can be larger than that.
    `if_exists="append"` goes on in the newest part, and "replace" removes them all. The value of `max_bytes` can change
    between runs, but adding or removing the option needs `drop_state`.
    """

    encode = encode_line

    def __init__(
        self,
        path: str | Path,
        if_exists: IfExists = "fail",
        *,
        max_bytes: int | None = None,
        encode: Callable[[Any], bytes | str] | None = None,
    ) -> None:
        super().__init__(path, if_exists, max_bytes=max_bytes, encode=encode)
        if encode is not None:
            self.encode = partial(_line_by, encode)  # type: ignore[method-assign]


def _line_by(encode: Callable[[Any], bytes | str], record: Any) -> bytes:
    line = (to_bytes(encode(record), "what encode returned") or b"").removesuffix(b"\n")
    if not line or b"\n" in line:
        raise ConnectorError(f"JsonLinesSink's encode must return one line, not {reprlib.repr(line or None)}")
    return line + b"\n"
