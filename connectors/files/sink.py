"""What all sinks to a file have in common: it only ever grows, by committed records, exactly once."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Literal, get_args

from flowlet import ConnectorError, FlowError, SinkContext, Transaction, TransactionalSink, connector_log, run_blocking

from ..arguments import local_path, name_of, require_choice, require_count, require_function
from ..outages import Health, Outage
from ..typevars import T
from .compression import compression_of, why_unreadable
from .fingerprint import fingerprint, read_before
from .part import CollectedPart, Part, changed, claim, in_use, sync_folder

IfExists = Literal["fail", "append", "replace"]
# The bytes that are confirmed, and the fingerprint there. A sink that rolls adds the part's number and max_bytes.
Position = tuple[int, ...]


class FileSink(TransactionalSink[T]):
    """`encode` gives a record's bytes. A commit that is repeated appends only what the files still lack.

    With `max_bytes` it writes numbered parts. A part is synced before the next is made, and is never renamed.
    """

    def __init__(
        self,
        path: str | Path,
        if_exists: IfExists = "fail",
        *,
        max_bytes: int | None = None,
        encode: Callable[[Any], Any] | None = None,
    ) -> None:
        if encode is not None:
            require_function(encode, f"{type(self).__name__}'s encode")
        self._user_encode = encode
        require_choice(if_exists, "if_exists", get_args(IfExists))
        self._path = local_path(path, f"{type(self).__name__}'s path")
        if compression_of(self._path.name) or why_unreadable(self._path.name):
            raise FlowError(
                f"{path} would not be compressed, but plain text: "
                f"drop the {self._path.suffix}, and compress the parts of max_bytes= later"
            )
        self._if_exists = if_exists
        self._max_bytes = None if max_bytes is None else require_count(max_bytes, "max_bytes")
        self._durable = True
        self._claim: BinaryIO | None = None
        self._newest = 1
        self._line_breaks: tuple[bytes, ...] = (b"\n",)
        """What a file may end in. The first is added to one that does not."""

    def describe(self) -> dict[str, object]:
        settings = {"path": str(self._path), "if_exists": self._if_exists, "max_bytes": self._max_bytes}
        return {**settings, "encode": name_of(self._user_encode)} if self._user_encode else {**settings}

    async def open(self, context: SinkContext) -> Any:
        self._durable = context.checkpointing
        return await run_blocking(self._open, context.position)

    async def commit(self, transaction: Transaction) -> Any:
        return await self._publish(transaction.position, transaction.batches)

    async def close(self) -> None:
        held, self._claim = self._claim, None
        if held is not None:
            held.close()
            if not await run_blocking(os.path.exists, path := self._path_of(self._newest)):
                connector_log.warning("%s was removed or moved while the job ran, with what was written to it", path)

    async def _publish(
        self, position: Position, batches: Callable[[], Iterable[list[bytes]]], header: bytes = b""
    ) -> Position:
        """Waits out a full disk. Each attempt adds what the one before has left out, as after a crash."""

        def attempt() -> Position:
            with self._needing_room():
                return self._append(position, batches(), header)

        health = Health(partial(setattr, self, "problem"))
        return await health.persist(str(self._path), partial(run_blocking, attempt))

    @contextmanager
    def _needing_room(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise Outage(f"{self._path} cannot be written until its disk has room: {error.strerror}") from error

    def _accept_content(self, path: Path) -> None:
        """Blocks. Raises if records cannot follow what the file holds."""

    def _path_of(self, number: int) -> Path:
        if self._max_bytes is None:
            return self._path
        return self._path.with_name(f"{self._path.stem}-{number:06}{self._path.suffix}")

    def _numbers(self) -> list[int]:
        if self._max_bytes is None or not self._path.parent.is_dir():
            return [1] * self._path_of(1).exists()
        name = re.compile(rf"{re.escape(self._path.stem)}-(\d{{6}}|[1-9]\d{{6}}){re.escape(self._path.suffix)}")
        return sorted(int(match[1]) for match in map(name.fullmatch, os.listdir(self._path.parent)) if match)

    def _open(self, position: Position | None, header: bytes = b"") -> Position:
        if position is not None and (len(position) > 2) != (self._max_bytes is not None):
            raise ConnectorError(
                f"max_bytes has been added to or taken from the sink for {self._path}, which changes its files' names: "
                "undo that, or start it anew with drop_state for this sink"
            )
        with self._needing_room():
            numbers = self._numbers()
            if position is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            elif not numbers:
                raise changed(self._path_of(_number_in(position)), "is gone")
            self._take_claim(max(numbers, default=1))
            if self._numbers()[-1] != self._newest:  # The other sink rolled meanwhile.
                raise in_use(self._path)
            return self._append(position or self._start(numbers, header), [], header)

    def _take_claim(self, number: int) -> None:
        """Makes the file if it is missing."""
        older, self._claim, self._newest = self._claim, claim(self._path_of(number)), number
        if older is not None:
            older.close()
        if self._durable:
            sync_folder(self._path.parent)

    def _start(self, numbers: list[int], header: bytes) -> Position:
        first = self._path_of(1)
        # A start that crashed before its first checkpoint has left no more than this.
        if self._newest == 1 and first.stat().st_size <= len(header) and header.startswith(first.read_bytes()):
            return self._position(0, fingerprint(b""), 1)
        filled = [path for path in map(self._path_of, numbers) if path.stat().st_size]
        if filled and self._if_exists == "fail":
            raise ConnectorError(
                f"{filled[0]} has content that this job did not write: "
                "remove the file, or pass if_exists='append' or 'replace'"
            )
        if self._if_exists == "replace":
            if self._newest != 1:
                self._take_claim(1)
            for number in set(numbers) - {1}:
                self._path_of(number).unlink()
            os.truncate(first, 0)
            if self._durable:
                sync_folder(self._path.parent)
        elif filled:
            self._accept_content(filled[-1])
        with self._path_of(self._newest).open("a+b") as file:
            if file.tell() and not read_before(file, file.tell()).endswith(self._line_breaks):
                file.write(self._line_breaks[0])
            size = file.seek(0, os.SEEK_END)
            return self._position(size, fingerprint(read_before(file, size)), self._newest)

    def _position(self, offset: int, seal: int, number: int) -> Position:
        return (offset, seal) if self._max_bytes is None else (offset, seal, number, self._max_bytes)

    def _append(self, position: Position, batches: Iterable[list[bytes]], header: bytes = b"") -> Position:
        number, same_limit = _number_in(position), position[3:] == (self._max_bytes,)
        part = self._part(number, position[0], position[1], same_limit)
        try:
            if not part.offset:
                part.append(header)
            for batch in batches:
                start = 0
                while True:
                    end = self._end_of_fitting(batch, start, part, number, len(header))
                    part.append(b"".join(batch[start:end]))
                    if end == len(batch):
                        break
                    self._flush(part, number)
                    part.close()
                    start, number = end, number + 1
                    if number > self._newest:
                        self._take_claim(number)
                    part = self._part(number, 0, fingerprint(b""), same_limit)
                    part.append(header)
            return self._position(part.offset, self._flush(part, number), number)
        finally:
            part.close()

    def _flush(self, part: Part | CollectedPart, number: int) -> int:
        seal = part.flush(self._durable)
        if number == self._newest and isinstance(part, Part):  # An older part may be taken away at any time.
            part.require_in_place()
        return seal

    def _part(self, number: int, offset: int, expected: int, same_limit: bool) -> Part | CollectedPart:
        path = self._path_of(number)
        if number < self._newest and same_limit and not path.exists():
            return CollectedPart(offset)
        return Part(path, offset, expected)

    def _end_of_fitting(
        self, batch: list[bytes], start: int, part: Part | CollectedPart, number: int, header_bytes: int
    ) -> int:
        """A repeated commit rolls where the files show that it did, whatever `max_bytes` is now."""
        if self._max_bytes is None:
            return len(batch)
        closed = number < self._newest and isinstance(part, Part)
        offset = part.offset
        for index in range(start, len(batch)):
            after = offset + len(batch[index])
            if offset >= part.size and (closed or (after > self._max_bytes and offset > header_bytes)):
                return index
            offset = after
        return len(batch)


def _number_in(position: Position) -> int:
    return position[2] if len(position) > 2 else 1
