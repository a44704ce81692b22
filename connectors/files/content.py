"""A file's content as UTF-8, which is all that the readers see. Offsets count the bytes of that content."""

import codecs
from collections import deque
from typing import Any, BinaryIO

from flowlet import ConnectorError

from .compression import GZIP, Compression, Decompressor
from .fingerprint import FINGERPRINT_BYTES, fingerprint, read_before

# Small enough that converting one piece keeps the GIL for well under a millisecond.
_PIECE_BYTES = 64 << 10

# Where a conversion can start anew: the content's offset and the bytes before it, the file's offset and the
# fingerprint there, and the decoder's state.
Anchor = tuple[int, bytes, int, int, tuple[bytes, int]]


class Changed(ConnectorError):
    def __init__(self, path: object, offset: int) -> None:
        super().__init__(
            f"{path} has been shortened or replaced since its first {offset} bytes were read. "
            "Put the old file back, or read it all again with drop_state for this source"
        )


def not_in_encoding(where: object, encoding: str, error: UnicodeError) -> ConnectorError:
    cause = f"byte {error.object[error.start]:#04x}: {error.reason}" if isinstance(error, UnicodeDecodeError) else error
    return ConnectorError(
        f"{where} is not text in encoding={encoding!r} ({cause}). Pass the encoding that it was saved in, such as "
        "'cp1252', or 'utf-16' for Excel's Unicode text. A compressed file's name must end in a suffix such as .gz, "
        "and a workbook must be saved as CSV"
    )


class Conversion:
    """The content of a file that is compressed or in another encoding. It is read forwards, and holds no handle."""

    def __init__(self, compression: Compression | None, encoding: str, follow: bool, notes: dict[str, Any]) -> None:
        self.kind = (compression is GZIP or (compression is not None and compression.name), encoding)
        self._compression = compression
        self._encoding = encoding
        self._follow = follow
        self._decoder = codecs.getincrementaldecoder(encoding)()
        self._frame: Decompressor | None = None
        anchor: Anchor = (0, b"", 0, fingerprint(b""), self._decoder.getstate())
        if notes.get("kind") == self.kind and "anchor" in notes:
            anchor = notes["anchor"]
        offset, before, self._taken, self._fingerprint, state = anchor
        self._decoder.setstate(state)
        self._anchors = deque([anchor])
        self._buffer = bytearray(before)
        self._start = offset - len(before)

    @property
    def sealed(self) -> bool:
        """Whether a compressed frame has ended here, so that its last line is whole even in a followed file."""
        return self._compression is not None and self._frame is None and self._taken > 0

    def anchor(self, offset: int) -> Anchor:
        """The last one at or before an offset, which never goes back."""
        while len(self._anchors) > 1 and self._anchors[1][0] <= offset:
            self._anchors.popleft()
        return self._anchors[0]

    def read(self, file: BinaryIO, offset: int, size: int) -> tuple[bytes, bytes]:
        """The bytes before the offset, and up to `size` after it."""
        if fingerprint(read_before(file, self._taken)) != self._fingerprint:
            raise Changed(file.name, self._taken)
        try:
            while (missing := offset + size - self._start - len(self._buffer)) > 0:
                if not self._convert(file, min(missing + FINGERPRINT_BYTES, _PIECE_BYTES)):
                    break
                self.release(offset)
        except UnicodeError as error:
            raise not_in_encoding(file.name, self._encoding, error) from None
        self._fingerprint = fingerprint(read_before(file, self._taken))
        split, view = offset - self._start, memoryview(self._buffer)
        return bytes(view[max(0, split - FINGERPRINT_BYTES) : split]), bytes(view[split : split + size])

    def release(self, offset: int) -> None:
        """Lets go of what has been read, so that a thousand open-ended files do not each keep a block."""
        count = min(offset - self._start, len(self._buffer)) - FINGERPRINT_BYTES
        if count > 0:
            del self._buffer[:count]
            self._start += count

    def _convert(self, file: BinaryIO, size: int) -> bool:
        """Adds a piece to the buffer, or returns False at the file's end."""
        file.seek(self._taken)
        if self._compression is None:
            piece = file.read(size) or None
            self._taken = file.tell()
        else:
            piece = self._decompress(self._compression, file, size)
        if piece is None:
            if not self._follow:
                if self._compression is not None and not self.sealed:
                    name = self._compression.name
                    raise ConnectorError(f"{file.name} is cut short: its {name} stream has no end. Get a whole copy")
                self._decoder.decode(b"", final=True)
            return False
        self._buffer += piece if self._encoding == "utf-8" else self._decoder.decode(piece).encode()
        if self._frame is None:
            offset, before = self._start + len(self._buffer), bytes(self._buffer[-FINGERPRINT_BYTES:])
            seal = fingerprint(read_before(file, self._taken))
            self._anchors.append((offset, before, self._taken, seal, self._decoder.getstate()))
        return True

    def _decompress(self, compression: Compression, file: BinaryIO, most: int) -> bytes | None:
        """None at the file's end. The libraries' `open` would keep a handle, and cannot wait for the rest of a file."""
        wants_input = self._frame is None or self._frame.needs_input
        raw = file.read(most) if wants_input else b""
        at_the_end = wants_input and not raw
        self._taken += len(raw)
        if self._frame is None:
            raw = raw.lstrip(b"\0") if self._taken > len(raw) else raw  # Padding may follow a frame.
            if not raw:
                return None if at_the_end else b""
            self._frame = compression.load()()
        try:
            piece = self._frame.decompress(raw, most)
        except Exception as error:  # Each library has its own, from OSError to RuntimeError.
            if "requires too much memory" in str(error):
                limit = "has a window of more than 128 MiB, which is the limit"
                raise ConnectorError(f"{file.name} {limit}: compress it again without zstd's --long") from None
            problem = f"is damaged or not {compression.name} ({error})"
            raise ConnectorError(f"{file.name} {problem}: get a whole copy of it") from None
        if self._frame.eof:
            self._taken -= len(self._frame.unused_data or b"")
            self._frame = None
            return piece
        return None if at_the_end and not piece else piece
