"""What all sources over files of lines have in common."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar

from flowlet import Chunk, ConnectorError, Source, SourceContext, run_blocking

from ..arguments import local_path, require_count, to_seconds
from ..typevars import T
from .content import Changed
from .followed import Followed
from .follower import Follower
from .line_file import Block, LineFile, Position, Reading
from .listing import FileQueue, Pattern
from .options import require_encoding

Failures = list[tuple[Any, Exception]]

MAX_LINE_BYTES = 16 << 20
POLL_SECONDS = 0.25


class FileSource(Source[T]):
    """Each file is a split. A thread reads a block, and the event loop cuts and decodes it a chunk at a time."""

    _CR_ENDS_LINES: ClassVar[bool] = True

    def __init__(
        self,
        path: str | Path,
        follow: bool = False,
        *,
        encoding: str = "utf-8",
        max_line_bytes: int = MAX_LINE_BYTES,
        poll_interval: float | timedelta = POLL_SECONDS,
    ) -> None:
        self._poll_seconds = to_seconds(poll_interval, "poll_interval", zero=False)
        encoding = require_encoding(encoding).removesuffix("-sig")  # A BOM is dropped in any case.
        self._reading = Reading(encoding, follow, require_count(max_line_bytes, "max_line_bytes"), self._CR_ENDS_LINES)
        self._path = local_path(path, f"{type(self).__name__}'s path")
        self._due: dict[str, LineFile] = {}
        self._gone: dict[str, Followed] = {}
        self._follower: Follower | None = None

    @abstractmethod
    def _cut(self, file: LineFile, block: Block, limit: Callable[[], int]) -> Iterator[Any]:
        """Pieces of at most `limit()` records. The file's position is past each as it is yielded."""

    @abstractmethod
    def _decode(self, piece: Any, file: LineFile) -> tuple[list[T], Failures]: ...

    def describe(self) -> dict[str, object]:
        encoding, follow, max_line_bytes, _ = self._reading
        settings = {"path": str(self._path), "encoding": encoding, "max_line_bytes": max_line_bytes, "follow": follow}
        return {**settings, "poll_interval": self._poll_seconds} if follow else settings

    async def open(self, context: SourceContext) -> None:
        pattern = await run_blocking(Pattern, self._path)
        if self._reading.follow:
            self._follower = await run_blocking(Follower, pattern, context.positions, self._reading)
            await self._look(self._follower, context)
        else:
            self._announce(await run_blocking(self._find_unfinished, pattern, context.positions), context)

    async def read(self, context: SourceContext) -> AsyncIterator[Chunk[T]]:
        while True:
            for split, followed in self._gone.items():
                context.forget_split(split)
                yield Chunk([], split=split, failures=_left_unread(followed), finished=True)
            queue, behind = FileQueue(self._due, context), False
            while queue:
                split = queue.first()
                file = self._due[split]
                if (block := await self._read_block(split, file)) is None:
                    break
                if block.data or block.last:
                    for piece in self._cut(file, block, lambda: context.limit):
                        yield self._chunk(piece, split, file)
                    file.release()
                if block.reached_end:
                    queue.remove_first()
                    del self._due[split]
                    if self._is_retired(split):
                        yield Chunk([], split=split, finished=True)
                elif self._follower and file.taken >= self._follower.files[split].size:
                    queue.remove_first()  # It grew during this round, and must not keep the others waiting.
                    behind = True
                if not file.finished or self._follower:
                    context.report_backlog({split: 0 if block.reached_end else file.backlog})
            if self._follower is None:
                return
            await asyncio.sleep(0 if behind else self._poll_seconds)
            await self._look(self._follower, context)

    def _chunk(self, piece: Any, split: str, file: LineFile) -> Chunk[T]:
        """Apart from `read`, whose locals would keep one chunk's records alive while the next is parsed."""
        records, failures = self._decode(piece, file)
        return Chunk(records, file.position, split=split, failures=failures, finished=file.finished)

    async def _read_block(self, split: str, file: LineFile) -> Block | None:
        """None if a followed file has been rotated since the last look."""
        try:
            return await run_blocking(file.read_block)
        except (Changed, FileNotFoundError) as error:
            if self._follower is not None:
                self._follower.files[split].look_again()
                return None
            raise error if isinstance(error, Changed) else self._missing(split, file.offset) from None
        except OSError as error:
            raise ConnectorError(f"{file.path} cannot be read: {error.strerror}") from error

    def _is_retired(self, split: str) -> bool:
        """A rotated file is still read if it grows, but no longer holds back the watermark."""
        return self._follower is not None and (followed := self._follower.files[split]).name != followed.origin

    async def _look(self, follower: Follower, context: SourceContext) -> None:
        self._gone = await run_blocking(follower.look)
        due = {split: each.file for split, each in follower.files.items() if each.changed or split in self._due}
        for split, file in due.items():
            follower.files[split].changed = False
            context.set_position(split, file.position)
        self._announce(due, context)
        context.report_backlog(dict.fromkeys(self._gone, 0))

    def _announce(self, due: dict[str, LineFile], context: SourceContext) -> None:
        self._due = due
        for split in due:
            context.add_split(split)
        context.report_backlog({split: file.backlog for split, file in due.items()})

    def _find_unfinished(self, pattern: Pattern, positions: Mapping[str, Position]) -> dict[str, LineFile]:
        names = pattern.matches()
        if not names and not positions:
            raise pattern.nothing_found()
        for split, (offset, _, _, finished, *notes) in positions.items():
            if notes and notes[0].get("name", split) != split:
                raise ConnectorError(f"{split} was rotated while it was followed: keep follow=True, or use drop_state")
            if not finished and split not in names:
                raise self._missing(split, offset)
        files = {name: LineFile(pattern.root / name, positions.get(name), self._reading) for name in names}
        for file in files.values():
            file.check()
        return {split: file for split, file in files.items() if not file.finished}

    def _missing(self, split: str, offset: int) -> ConnectorError:
        return ConnectorError(
            f"{split} was read up to byte {offset} and is no longer found by {self._path}. "
            "Put it back, or start over with drop_state for this source"
        )


def _left_unread(followed: Followed) -> Failures:
    if followed.file.taken >= followed.size:
        return []
    problem = (
        f"{followed.file.path} was removed, but only {followed.file.line} lines of it had been read, and more "
        "followed, if only a line without its line break. Put it back, or let on_error give up the rest"
    )
    return [(str(followed.file.path), ConnectorError(problem))]
