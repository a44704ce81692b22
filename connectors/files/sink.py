"""What all sinks to a file have in common: it only ever grows, by committed records, exactly once."""

import fcntl
import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Literal, TypeVar, get_args

from flowlet import ConnectorError, FlowError, SinkContext, Transaction, TransactionalSink, run_blocking

from .fingerprint import fingerprint, read_before

T = TypeVar("T")

IfExists = Literal["fail", "append", "replace"]
# The bytes that are confirmed, and the fingerprint there.
Position = tuple[int, int]


class FileSink(TransactionalSink[T]):
    """`encode` gives a record's bytes. A commit that is repeated appends only what the file still lacks."""

    def __init__(self, path: str | Path, if_exists: IfExists = "fail") -> None:
        if if_exists not in get_args(IfExists):
            raise FlowError(f"if_exists must be 'fail', 'append' or 'replace', not {if_exists!r}")
        self._path = Path(path).expanduser()
        self._if_exists = if_exists
        self._durable = True
        self._claim: BinaryIO | None = None

    async def open(self, context: SinkContext) -> Position:
        self._durable = context.checkpointing
        return await run_blocking(self._open, context.position)

    async def commit(self, transaction: Transaction) -> Position:
        return await run_blocking(self._append, transaction.position, map(b"".join, transaction.batches()))

    async def close(self) -> None:
        if self._claim is not None:
            self._claim.close()

    def _open(self, position: Position | None) -> Position:
        if self._path.exists() and not self._path.is_file():
            raise ConnectorError(f"{self._path} is a folder, a pipe or a device: this sink needs a regular file")
        if position is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        elif not self._path.exists():
            raise self._changed("is gone")
        # Two writers would each take the other's equal lines for their own, and overwrite the rest.
        self._claim = self._path.open("ab")
        try:
            fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConnectorError(f"another sink is writing to {self._path}: give each a file of its own") from None
        return self._start() if position is None else self._append(position, [])

    def _start(self) -> Position:
        with self._path.open("a+b") as file:
            if file.tell() and self._if_exists == "fail":
                raise ConnectorError(
                    f"{self._path} has content that this job did not write: "
                    "remove the file, or pass if_exists='append' or 'replace'"
                )
            if self._if_exists == "replace":
                file.truncate(0)
            elif read_before(file, file.tell())[-1:] not in (b"", b"\n"):
                file.write(b"\n")
            position = self._synced(file, file.seek(0, os.SEEK_END))
        if self._durable:
            folder = os.open(self._path.parent, os.O_RDONLY)
            os.fsync(folder)
            os.close(folder)
        return position

    def _append(self, position: Position, pieces: Iterable[bytes]) -> Position:
        offset, expected = position
        if not self._path.exists():
            raise self._changed("is gone")
        with self._path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) < offset or fingerprint(read_before(file, offset)) != expected:
                raise self._changed("has been shortened or replaced")
            for piece in pieces:
                present = file.read(len(piece))
                if not piece.startswith(present):
                    raise self._changed(
                        "has content that this job did not write", f"Cut it back to its first {offset} bytes"
                    )
                file.write(piece[len(present) :])
                offset += len(piece)
            return self._synced(file, offset)

    def _synced(self, file: BinaryIO, offset: int) -> Position:
        file.flush()
        if self._durable:
            os.fsync(file.fileno())
        return offset, fingerprint(read_before(file, offset))

    def _changed(self, how: str, fix: str = "Put the file back as it was") -> ConnectorError:
        return ConnectorError(
            f"{self._path} {how}, so this job cannot go on writing to it exactly once. "
            f"{fix}, or start it anew with drop_state for this sink"
        )
