"""What a file's suffix says: that it is compressed, and by which library, or that it is no file of lines."""

import os
import sys
import zlib
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple, Protocol

_ARCHIVES = {".zip", ".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst", ".7z", ".rar", ".jar"}
_OTHER_COMPRESSIONS = {".br", ".snappy", ".sz", ".lz", ".lzo", ".deflate", ".zlib", ".zz", ".z"}
_BINARY_TABLES = {".xlsx", ".xlsm", ".xlsb", ".ods", ".parquet", ".orc", ".avro", ".arrow", ".feather"}


class Decompressor(Protocol):
    """Reads one frame, as those of the standard library do."""

    @property
    def eof(self) -> bool: ...

    @property
    def needs_input(self) -> bool: ...

    @property
    def unused_data(self) -> bytes | None: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


class _Gzip:
    """zlib's is the one that leaves it to the caller to keep the input that it has not used yet."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 16)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        stream = self._zlib
        piece = stream.decompress(stream.unconsumed_tail + data, max_length)
        self.eof, self.needs_input, self.unused_data = stream.eof, not stream.unconsumed_tail, stream.unused_data
        return piece


class Compression(NamedTuple):
    name: str
    """It is stored in positions."""
    load: Callable[[], Callable[[], Decompressor]]
    """Imports only when it is needed, since Python can be built without some of these modules."""


_ZSTD_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
GZIP = Compression("gzip", lambda: _Gzip)
_BZIP2 = Compression("bzip2", lambda: import_module("bz2").BZ2Decompressor)
_XZ = Compression("xz", lambda: import_module("lzma").LZMADecompressor)
_ZSTD = Compression("zstd", lambda: import_module(_ZSTD_MODULE).ZstdDecompressor)
_LZ4 = Compression("lz4", lambda: import_module("lz4.frame").LZ4FrameDecompressor)
BY_SUFFIX = {
    **dict.fromkeys((".gz", ".gzip", ".bgz"), GZIP),
    **dict.fromkeys((".bz2", ".bzip2"), _BZIP2),
    **dict.fromkeys((".xz", ".lzma"), _XZ),
    **dict.fromkeys((".zst", ".zstd"), _ZSTD),
    ".lz4": _LZ4,
}


def compression_of(name: str) -> Compression | None:
    return BY_SUFFIX.get(os.path.splitext(name)[1].lower())


def without_compression(name: str) -> str:
    return os.path.splitext(name)[0] if compression_of(name) else name


def why_unreadable(name: str) -> str | None:
    """Read as lines, such a file would give only errors, and with on_error="skip" nothing at all."""
    suffix = os.path.splitext(without_compression(name))[1].lower()
    if suffix in _ARCHIVES:
        return f"is a {suffix} archive, which holds files and not lines: unpack it"
    if suffix in _OTHER_COMPRESSIONS:
        return f"is compressed as {suffix}, and only .gz, .bz2, .xz, .zst and .lz4 are read: decompress it"
    if suffix in _BINARY_TABLES:
        fix = "read it with ParquetSource" if suffix == ".parquet" else "save it as CSV"
        return f"is a {suffix} file, which is not text: {fix}"
    return None
