"""Reads one file as blocks of whole lines, from a position that can be stored."""

import errno
import os
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from flowlet import ConnectorError

from .compression import compression_of
from .content import Changed, Conversion
from .fingerprint import FINGERPRINT_BYTES, fingerprint, read_before
from .listing import Identity, Readable, identity_of

HEAD_BYTES = 512
_BLOCK_BYTES = 4 << 20
# A block in which CR ends lines too is split into lines in one call, on the event loop.
_SPLIT_BLOCK_BYTES = 128 << 10
_NULS = bytes(256 << 10)

# Bytes read, lines read, the fingerprint there, and whether that is the end of the file. A dict of notes may follow:
# - header: a CSV file's `Header.stored`.
# - kind, anchor: for a file that is converted, its `(compression, encoding)` and an `Anchor`. The compression is
#   False, True for gzip, or its name.
# - hole: how many NUL bytes it begins with. The offset counts from their end.
# - identity: `(device, inode)`, if it is followed or has several names.
# - name, origin, head, size, since_ns: if it is followed, its name now, the name that it was written under, its first
#   HEAD_BYTES, its size on disk, and when following began.
# - link: `(the absolute path as given, the real path)`, if it is followed through a symbolic link.
Position = tuple[Any, ...]
START: Position = (0, 0, fingerprint(b""), False)


def notes_in(position: Position | None) -> dict[str, Any]:
    return position[4] if position and position[4:] else {}


class Reading(NamedTuple):
    """How a source reads all of its files."""

    encoding: str
    follow: bool
    max_line_bytes: int
    cr_ends_lines: bool


class Block(NamedTuple):
    """Whole lines from `offset` on, the first of which begins at `start`."""

    data: bytes
    before: bytes
    offset: int
    start: int
    reached_end: bool
    last: bool
    """No more will come, which a followed file's present end does not show."""


class Lines(NamedTuple):
    """Whole lines, without the last line break. `first` counts from 1."""

    text: bytes
    first: int
    size: int
    divided: bytes
    """The text with `divider` in the place of each line break."""
    divider: bytes


def _next_data(file: BinaryIO, place: int) -> int:
    """Steps over what the file system has not stored, however many gigabytes that is."""
    end = file.seek(0, os.SEEK_END)
    try:
        return file.seek(place, os.SEEK_DATA)
    except OSError as error:
        return max(place, end) if error.errno == errno.ENXIO else place


class LineFile:
    """It holds no handle between blocks, so a thousand files need no more handles than one.

    A file that is truncated under its writer begins with a hole of NUL bytes. Offsets count from the end of that.
    """

    def __init__(self, path: Readable, position: Position | None, reading: Reading) -> None:
        self.path = path
        self.reading = reading
        self.size = 0
        self.identity: Identity | None = None
        """If set, another file under the same path is not read."""
        self._place: tuple[int, int, int, bool] = (position or START)[:4]
        self.notes: dict[str, Any] = dict(notes_in(position))
        if not self.offset:  # The hole is measured anew.
            self.notes.pop("hole", None)
            self.notes.pop("anchor", None)
        self.compression = compression_of(path.name)
        self._conversion: Conversion | None = None
        if self.compression is not None or reading.encoding != "utf-8":
            self._conversion = Conversion(self.compression, reading.encoding, reading.follow, self.notes)
        self._bytes_per_line = 1.0
        # The offset and size of the last read, if that did not reach the end.
        self._tried = (-1, 0)

    @property
    def position(self) -> Position:
        if self._conversion is not None:
            self.notes.update(kind=self._conversion.kind, anchor=self._conversion.anchor(self.hole + self.offset))
        return (*self._place, self.notes.copy()) if self.notes else self._place

    @property
    def offset(self) -> int:
        return self._place[0]

    @property
    def hole(self) -> int:
        return int(self.notes.get("hole", 0))

    @property
    def line(self) -> int:
        """How many lines have been read."""
        return self._place[1]

    @property
    def finished(self) -> bool:
        return self._place[3]

    @property
    def taken(self) -> int:
        """How many of the bytes on disk are surely done with."""
        place = self.hole + self.offset
        return place if self._conversion is None else self._conversion.anchor(place)[2]

    @property
    def backlog(self) -> int:
        return max(1, self.size - self.taken)

    def check(self) -> None:
        """Blocks. Raises if the file is not the one that the position was in."""
        self.read(0)

    def read(self, size: int) -> tuple[bytes, bytes]:
        """Blocks. Returns the bytes before the position, and up to `size` after it."""
        offset, _, expected, _ = self._place
        with self.path.open("rb") as file:
            self._require_identity(file)
            file_size = file.seek(0, os.SEEK_END)
            if not offset and size:
                before, data = b"", self._read_after_the_hole(file, size)
            else:
                before, data = self._read_at(file, self.hole + offset, size)
                before = before[max(0, len(before) - offset) :]
        if len(before) < min(offset, FINGERPRINT_BYTES) or fingerprint(before) != expected:
            raise Changed(self.path, offset)
        # Near the top, what is before the offset may be a header that the next generation has too.
        if self.reading.follow and not data.startswith(self.notes.get("head", b"")[offset : offset + size]):
            raise Changed(self.path, offset)
        self.size = file_size
        return before, data

    def read_head(self, size: int) -> bytes:
        """Blocks. What follows the hole, which is not measured again once lines have been read."""
        top = LineFile(self.path, None, self.reading)
        top.identity = self.identity
        if not self.offset:
            return top.read(size)[1]
        with self.path.open("rb") as file:
            self._require_identity(file)
            return top._read_at(file, self.hole, size)[1]

    def read_block(self) -> Block:
        """Blocks. If the last block held no whole record, this one is larger."""
        size = _SPLIT_BLOCK_BYTES if self.reading.cr_ends_lines else _BLOCK_BYTES
        most = self.reading.max_line_bytes
        if self._tried[0] == self.offset:
            # A BOM and a CRLF do not count towards the limit.
            if self._tried[1] > most + len(BOM_UTF8) + 1:
                raise self.too_long(self.line + 1)
            size = min(2 * self._tried[1], most + len(BOM_UTF8) + 2)
        before, data = self.read(size)
        if self.reading.follow and self.offset <= len(head := self.notes.get("head", b"")) < HEAD_BYTES:
            # It may have grown since the last look, and workers divide the files by how those that were read begin.
            self.notes["head"] = max(head, head[: self.offset] + data[: HEAD_BYTES - self.offset], key=len)
        long_line = self._find_long_line(data)
        # A writer leaves a hole only by writing after it. With nothing there, the file is damaged or unfinished.
        if long_line == 0 or (self.hole > most and not before and not data and not self.reading.follow):
            raise self.too_long(self.line + 1)
        reached_end = long_line is None and len(data) < size
        last = reached_end and (not self.reading.follow or (self._conversion is not None and self._conversion.sealed))
        self._tried = (-1, 0) if reached_end else (self.offset, size)
        if not last:
            data = data[: long_line or self._last_break(data, 0, len(data)) + 1]
        return Block(data, before, self.offset, self._first_line_start(before, data), reached_end, last)

    def too_long(self, line: int) -> ConnectorError:
        return ConnectorError(
            f"{self.path}, line {line} is longer than {self.reading.max_line_bytes} bytes, or opens a quote that "
            "is not closed within them. If the record is that long, raise max_line_bytes"
        )

    def move(self, block: Block, end: int, lines: int) -> None:
        """Puts the position at `end` in the block, which is so many lines further."""
        data = block.data
        tail = data[end - FINGERPRINT_BYTES : end] if end >= FINGERPRINT_BYTES else block.before + data[:end]
        self._place = (block.offset + end, self._place[1] + lines, fingerprint(tail), block.last and end == len(data))

    def skip_to_end(self) -> None:
        """Blocks."""
        while (found := self.read(_BLOCK_BYTES))[1]:
            before, data = found
            self.move(Block(data, before, self.offset, 0, False, False), len(data), data.count(b"\n"))

    def release(self) -> None:
        if self._conversion is not None:
            self._conversion.release(self.hole + self.offset)

    def cut(self, block: Block, limit: Callable[[], int], divider_for: Callable[[bytes], bytes]) -> Iterator[Lines]:
        """Cuts a block into pieces of at most `limit()` lines, and moves the position past each as it is yielded."""
        start = block.start
        while True:
            end, lines = self._next_lines(block.data, start, limit(), divider_for)
            self.move(block, end, lines.size)
            yield lines
            if end == len(block.data):
                return
            start = end

    def _require_identity(self, file: BinaryIO) -> None:
        if self.identity is not None and self.identity != identity_of(os.fstat(file.fileno())):
            raise Changed(self.path, self.offset)

    def _read_at(self, file: BinaryIO, place: int, size: int) -> tuple[bytes, bytes]:
        if self._conversion is None:
            return read_before(file, place), file.read(size)
        return self._conversion.read(file, place, size)

    def _read_after_the_hole(self, file: BinaryIO, size: int) -> bytes:
        hole = 0 if self._conversion is None else self.hole  # A conversion cannot go back, and notices a change itself.
        while (data := self._read_at(file, hole, size)[1]).startswith(b"\0"):
            if self._conversion is None:
                hole = _next_data(file, hole)
            while (data := self._read_at(file, hole, len(_NULS))[1]) == _NULS:
                hole += len(data)
            hole += len(data) - len(data.lstrip(b"\0"))
        self.notes.pop("hole", None)
        if hole:
            self.notes["hole"] = hole
        return data

    def _next_lines(
        self, block: bytes, start: int, most: int, divider_for: Callable[[bytes], bytes]
    ) -> tuple[int, Lines]:
        """Aims by the length of earlier lines, since splitting into lines would cost a tenth of parsing them."""
        while True:
            aim = start + int(0.98 * most * self._bytes_per_line)
            end = len(block)
            if aim < end:
                end = block.rfind(b"\n", start, aim) + 1 or block.find(b"\n", aim) + 1 or end
            text = block[start : end - block.endswith(b"\n", start, end)]
            divided = text.replace(b"\n", divider := divider_for(text))
            count = 1 + (len(divided) - len(text)) // (len(divider) - 1)
            self._bytes_per_line = max(1.0, (end - start) / count)
            if count <= most:
                return end, Lines(text, self.line + 1, count, divided, divider)

    def _first_line_start(self, before: bytes, data: bytes) -> int:
        if not before:
            return len(BOM_UTF8) if data.startswith(BOM_UTF8) else 0
        # The block before ended in the middle of a CRLF.
        return int(self.reading.cr_ends_lines and before.endswith(b"\r") and data.startswith(b"\n"))

    def _last_break(self, data: bytes, start: int, end: int) -> int:
        found = data.rfind(b"\n", start, end)
        return max(found, data.rfind(b"\r", max(start, found), end)) if self.reading.cr_ends_lines else found

    def _find_long_line(self, data: bytes) -> int | None:
        """Where the first line past the limit starts. It moves in strides of the limit, and not line by line."""
        start, most = 0, self.reading.max_line_bytes
        while len(data) - start > most:
            line_break = self._last_break(data, start, start + most + 1)
            if line_break < 0:
                return start
            start = line_break + 1
        return None
