"""What all sources over files of lines have in common."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from flowlet import Chunk, ConnectorError, FlowError, Source, SourceContext, connector_log, run_blocking

from ..arguments import require_count, to_seconds
from ..typevars import T
from ..workers import owns
from .content import Changed
from .divided_follower import DividedFollower
from .division import Division, divide_by_name, is_alone, refuse_if_followed_by_several, was_divided
from .followed import Followed
from .follower import Follower
from .line_file import Block, LineFile, Reading
from .listing import FileQueue
from .options import require_encoding
from .pattern import Pattern
from .resuming import Resumption, is_void, missing, resume_objects
from .urls import locate, objects_at

Failures = list[tuple[Any, Exception]]

MAX_LINE_BYTES = 16 << 20
POLL_SECONDS = 0.25
# A long block waits halfway for a file that is further behind. Records far out of order make state large.
_LONG_BYTES, _MOST_BEGUN = 256 << 10, 8


class FileSource(Source[T]):
    """Each file is a split. A thread reads a block, and the event loop cuts and decodes it a chunk at a time."""

    divisible = rewindable = True
    _CR_ENDS_LINES: ClassVar[bool] = True
    # No record can end before this line does.
    _first_record_line = 1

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
        self._path = locate(path, f"{type(self).__name__}'s path")
        if follow and not isinstance(self._path, Path):
            raise FlowError(
                f"{type(self).__name__} cannot follow {self._path}, since objects neither grow nor rotate as files do. "
                "Leave out follow=True to read those that are there"
            )
        self._run: Callable[[Callable[[], Block]], Awaitable[Block]] = run_blocking
        self._due: dict[str, LineFile] = {}
        self._gone: dict[str, Followed] = {}
        self._follower: Follower | None = None
        self._division: Division | None = None
        # The splits that hold back the watermark for files of no worker yet, and those that have ceased to.
        self._undecided: set[str] = set()
        self._decided: set[str] = set()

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
        if not isinstance(self._path, Path):
            await self._open_objects(self._path, context)
            return
        pattern = await run_blocking(Pattern, self._path)
        for split in [split for split, position in context.positions.items() if is_void(split, position)]:
            context.forget_split(split)
        if self._reading.follow:
            self._follower = await self._follow(pattern, context)
            await self._look(self._follower, context)
        else:
            refuse_if_followed_by_several(context)
            found = await run_blocking(Resumption, pattern, context.positions, self._reading, partial(owns, context))
            self._resume(found.files, found.moved, context)
        self._warn_of_no_match(await run_blocking(pattern.unmatched))

    async def _open_objects(self, url: str, context: SourceContext) -> None:
        refuse_if_followed_by_several(context)
        objects = objects_at(url)
        await objects.open(partial(setattr, self, "problem"))
        self._run = objects.run
        owned = partial(owns, context)
        files, unmatched = await objects.run(resume_objects, objects, context.positions, self._reading, owned)
        self._resume(files, [], context)
        self._warn_of_no_match(unmatched)

    async def _follow(self, pattern: Pattern, context: SourceContext) -> Follower:
        self._division, self._undecided, self._decided = None, set(), set()
        if is_alone(context) and not was_divided(context):
            return await run_blocking(Follower, pattern, context.positions, self._reading)
        division = Division(context, self._first_record_line)
        if division.alone:
            known = division.since_ns, division.origins
            return await run_blocking(Follower, pattern, division.positions, self._reading, *known)
        self._division = division
        return await run_blocking(DividedFollower, pattern, division, self._reading)

    def _resume(self, files: dict[str, LineFile], moved: list[str], context: SourceContext) -> None:
        divide_by_name(context)
        for split in moved:
            context.forget_split(split)
        for split, file in files.items():
            if (file.offset or file.finished) and (position := file.position) != context.positions.get(split):
                context.set_position(split, position)
        self._announce({split: file for split, file in files.items() if not file.finished}, context)

    async def read(self, context: SourceContext) -> AsyncIterator[Chunk[T]]:
        while True:
            for split, followed in self._gone.items():
                context.forget_split(split)
                yield Chunk([], split=split, failures=_left_unread(followed), finished=True)
            for split in self._decided:
                yield Chunk([], split=split, finished=True)
            queue, behind = FileQueue(self._due, context), False
            begun: dict[str, tuple[Block, Iterator[Any]]] = {}
            while queue:
                split = queue.first()
                file = self._due[split]
                if split in begun:
                    block, pieces = begun.pop(split)
                elif (fresh := await self._read_block(split, file)) is not None:
                    block, pieces = fresh, self._cut(file, fresh, lambda: context.limit)
                else:
                    break
                if block.data or block.last:
                    may_wait = not self._follower and len(block.data) > _LONG_BYTES and len(begun) < _MOST_BEGUN
                    for piece in pieces:
                        yield self._chunk(piece, split, file)
                        if may_wait and queue.first() != split:
                            begun[split] = block, pieces
                            break
                    if split in begun:
                        continue
                    file.release()
                    if file.hole and not block.offset and (file.offset or file.finished):
                        connector_log.warning(
                            "%s begins with %d NUL bytes, which are passed over", file.path, file.hole
                        )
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
            return await self._run(file.read_block)
        except (Changed, FileNotFoundError) as error:
            if self._follower is not None:
                self._follower.files[split].look_again()
                return None
            raise error if isinstance(error, Changed) else missing(self._path, split, file.offset) from None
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
        if self._division is not None:
            self._division.save()
            for split in follower.undecided - self._undecided:
                context.add_split(split)
            self._decided = self._undecided - follower.undecided - follower.files.keys()
            self._undecided = follower.undecided

    def _announce(self, due: dict[str, LineFile], context: SourceContext) -> None:
        self._due = due
        for split in due:
            context.add_split(split)
        context.report_backlog({split: file.backlog for split, file in due.items()})

    def _warn_of_no_match(self, patterns: list[str]) -> None:
        if patterns:
            named = ", ".join(patterns[:3]) + (f" and {len(patterns) - 3} more" if patterns[3:] else "")
            connector_log.warning("no file matches %s%s", named, " yet. Waiting for one" * self._reading.follow)


def _left_unread(followed: Followed) -> Failures:
    if followed.file.taken >= followed.size:
        return []
    problem = (
        f"{followed.file.path} was removed, but only {followed.file.line} lines of it had been read, and more "
        "followed, if only a line without its line break. Put it back, or let on_error give up the rest"
    )
    return [(str(followed.file.path), ConnectorError(problem))]
