"""One file that a sink appends to. What it already has of the bytes that it is given is checked, not written."""

import fcntl
import os
from pathlib import Path
from typing import BinaryIO

from flowlet import ConnectorError

from .fingerprint import fingerprint, read_before


def claim(path: Path) -> BinaryIO:
    """Two writers would each take the other's equal lines for their own, and overwrite the rest."""
    if path.exists() and not path.is_file():
        raise ConnectorError(f"{path} is a folder, a pipe or a device: this sink needs a regular file")
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise in_use(path) from None
    return file


def in_use(path: Path) -> ConnectorError:
    return ConnectorError(f"another sink is writing to {path}: give each a file of its own")


def changed(path: Path, how: str, fix: str = "Put the file back as it was") -> ConnectorError:
    return ConnectorError(
        f"{path} {how}, so this job cannot go on writing to it exactly once. "
        f"{fix}, or start it anew with drop_state for this sink"
    )


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Part:
    def __init__(self, path: Path, offset: int, expected: int) -> None:
        self.path = path
        self.offset = offset
        try:
            self._file = path.open("r+b")
        except FileNotFoundError:
            raise changed(path, "is gone") from None
        self.size = self._file.seek(0, os.SEEK_END)
        """As it was found."""
        if self.size < offset or fingerprint(read_before(self._file, offset)) != expected:
            self.close()
            raise changed(path, "has been shortened or replaced")

    def append(self, piece: bytes) -> None:
        present = self._file.read(len(piece))
        if not piece.startswith(present):
            fix = f"Cut it back to its first {self.offset} bytes"
            raise changed(self.path, "has content that this job did not write", fix)
        self._file.write(piece[len(present) :])
        self.offset += len(piece)

    def flush(self, durable: bool) -> int:
        """Returns the fingerprint at the offset."""
        self._file.flush()
        if durable:
            os.fsync(self._file.fileno())
        return fingerprint(read_before(self._file, self.offset))

    def require_in_place(self) -> None:
        """An open file can be written to after it has lost its name."""
        if not self.path.exists() or not os.path.samestat(self.path.stat(), os.fstat(self._file.fileno())):
            raise changed(self.path, "was removed, moved or replaced while it was being written")

    def close(self) -> None:
        self._file.close()


class CollectedPart:
    """A full part that was taken away before its commit was confirmed. Its records are counted off."""

    size = 0

    def __init__(self, offset: int) -> None:
        self.offset = offset

    def append(self, piece: bytes) -> None:
        self.offset += len(piece)

    def flush(self, durable: bool) -> int:
        return 0

    def close(self) -> None:
        pass
