"""Files of plain text, a line at a time."""

from collections.abc import Callable, Iterator

from flowlet import ConnectorError

from .content import not_in_encoding
from .line_file import Block, LineFile
from .source import Failures, FileSource


class LinesSource(FileSource[str]):
    """Each line of a file, a folder or all files that match a pattern, without its line break.

    LF, CRLF and CR end a line. Empty lines and spaces are kept, and a line with a NUL byte follows `on_error`.
    `help(flowlet.connectors.files)` covers paths, encodings, following, workers and URLs.
    """

    def _cut(self, file: LineFile, block: Block, limit: Callable[[], int]) -> Iterator[list[bytes]]:
        lines, end, done = block.data[block.start :].splitlines(keepends=True), block.start, 0
        while True:
            piece = lines[done : done + limit()]
            end, done = end + sum(map(len, piece)), done + len(piece)
            file.move(block, end, len(piece))
            yield piece
            if done == len(lines):
                return

    def _decode(self, lines: list[bytes], file: LineFile) -> tuple[list[str], Failures]:
        records: list[str] = []
        failures: Failures = []
        for number, line in enumerate(lines, file.line - len(lines) + 1):
            line = line.rstrip(b"\r\n")
            try:
                text = line.decode()
            except UnicodeDecodeError as error:
                failures.append((line, not_in_encoding(f"{file.path}, line {number}", "utf-8", error)))
                continue
            if "\0" in text:
                problem = "has NUL bytes. The file is damaged, or needs encoding='utf-16-le' or 'utf-16-be'"
                failures.append((line, ConnectorError(f"{file.path}, line {number} {problem}")))
            else:
                records.append(text)
        return records, failures
