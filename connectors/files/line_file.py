"""Reads one file as blocks of whole lines, from a position that can be stored."""

from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from flowlet import ConnectorError

from .fingerprint import FINGERPRINT_BYTES, fingerprint, read_before

_BLOCK_BYTES = 4 << 20

# Bytes read, lines read, the fingerprint there, and whether that is the end of the file.
Position = tuple[int, int, int, bool]


class Lines(NamedTuple):
    """Whole lines, without the last line break. `first` counts from 1."""

    text: bytes
    first: int
    size: int


class LineFile:
    """It holds no handle between blocks, so a thousand files need no more handles than one."""

    def __init__(self, path: Path, position: Position | None, max_line_bytes: int) -> None:
        self.path = path
        self.position = position or (0, 0, fingerprint(b""), False)
        self.size = 0
        self._max_line_bytes = max_line_bytes
        self._bytes_per_line = 1.0

    @property
    def finished(self) -> bool:
        return self.position[3]

    @property
    def backlog(self) -> int:
        return 0 if self.finished else max(1, self.size - self.position[0])

    def check(self) -> None:
        """Blocks. Raises if the file is not the one that the position was in."""
        self._read(0)

    def read_block(self) -> tuple[bytes, bytes, bool]:
        """Blocks. Returns the bytes before the position, whole lines after it, and whether they end the file."""
        size = _BLOCK_BYTES
        while True:
            before, block = self._read(size)
            too_long = self._find_long_line(block)
            if too_long == 0:
                raise ConnectorError(
                    f"{self.path}, line {self.position[1] + 1} is longer than {self._max_line_bytes} bytes. "
                    "If the file does have one record on each line, raise max_line_bytes"
                )
            if too_long is None and len(block) < size:
                return before, block, True
            if end := too_long or block.rfind(b"\n") + 1:
                return before, block[:end], False
            size = min(2 * size, self._max_line_bytes + 1)

    def _find_long_line(self, block: bytes) -> int | None:
        """Where the first line past the limit starts. It moves in strides of the limit, and not line by line."""
        start = 0
        while len(block) - start > self._max_line_bytes:
            line_break = block.rfind(b"\n", start, start + self._max_line_bytes + 1)
            if line_break < 0:
                return start
            start = line_break + 1
        return None

    def cut(self, before: bytes, block: bytes, last: bool, limit: Callable[[], int]) -> Iterator[Lines]:
        """Cuts a block into pieces of at most `limit()` lines, and moves the position past each as it is yielded."""
        base, line = self.position[:2]
        start = len(BOM_UTF8) if base == 0 and block.startswith(BOM_UTF8) else 0
        while True:
            end, count = self._end_of_lines(block, start, limit())
            tail = block[end - FINGERPRINT_BYTES : end] if end >= FINGERPRINT_BYTES else before + block[:end]
            self.position = (base + end, line + count, fingerprint(tail), last and end == len(block))
            yield Lines(block[start : end - block.endswith(b"\n", start, end)], line + 1, count)
            if end == len(block):
                return
            start, line = end, line + count

    def _end_of_lines(self, block: bytes, start: int, most: int) -> tuple[int, int]:
        """Aims by the length of earlier lines, since splitting into lines would cost a tenth of parsing them."""
        while True:
            aim = start + int(0.98 * most * self._bytes_per_line)
            end = len(block)
            if aim < end:
                end = block.rfind(b"\n", start, aim) + 1 or block.find(b"\n", aim) + 1 or end
            # `replace` finds a byte in half the time that `count` takes.
            breaks = end - start - len(block[start:end].replace(b"\n", b""))
            count = breaks + (not block.endswith(b"\n", start, end))
            self._bytes_per_line = max(1.0, (end - start) / count)
            if count <= most:
                return end, count

    def _read(self, size: int) -> tuple[bytes, bytes]:
        offset, _, expected, _ = self.position
        with self.path.open("rb") as file:
            self.size = file.seek(0, 2)
            before = read_before(file, offset)
            if self.size < offset or fingerprint(before) != expected:
                raise ConnectorError(
                    f"{self.path} has been shortened or replaced since its first {offset} bytes were read. "
                    "Put the old file back, or read it all again with drop_state for this source"
                )
            return before, file.read(size)
