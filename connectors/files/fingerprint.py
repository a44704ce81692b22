"""Tells whether a file is still the one that a stored offset was in."""

from typing import BinaryIO
from zlib import crc32

# The bytes just before the offset. Those at the start of a file are often a header that many files share.
FINGERPRINT_BYTES = 256


def fingerprint(before_offset: bytes) -> int:
    return crc32(before_offset[-FINGERPRINT_BYTES:])


def read_before(file: BinaryIO, offset: int) -> bytes:
    file.seek(max(0, offset - FINGERPRINT_BYTES))
    return file.read(min(offset, FINGERPRINT_BYTES))
