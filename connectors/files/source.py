"""What all sources over files of lines have in common."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from flowlet import Chunk, ConnectorError, FlowError, Source, SourceContext, run_blocking

from .line_file import LineFile, Lines, Position
from .listing import list_files

T = TypeVar("T")

Failures = list[tuple[Any, Exception]]


class FileSource(Source[T]):
    """Each file is a split. With event time the one furthest behind is read next, and without it they go by name."""

    def __init__(self, path: str | Path, *, max_line_bytes: int = 16 << 20) -> None:
        if not isinstance(max_line_bytes, int) or max_line_bytes < 1:
            raise FlowError(f"max_line_bytes must be a whole number of at least 1, not {max_line_bytes!r}")
        self._pattern = Path(path).expanduser()
        self._max_line_bytes = max_line_bytes
        self._unfinished: dict[str, LineFile] = {}

    @abstractmethod
    def _decode(self, lines: Lines, path: Path) -> tuple[list[T], Failures]: ...

    async def open(self, context: SourceContext) -> None:
        self._unfinished = await run_blocking(self._find_unfinished, context.positions)
        for split in self._unfinished:
            context.add_split(split)
        context.report_backlog({split: file.backlog for split, file in self._unfinished.items()})

    async def read(self, context: SourceContext) -> AsyncIterator[Chunk[T]]:
        while self._unfinished:
            split = _furthest_behind(self._unfinished, context)
            file = self._unfinished[split]
            for lines in file.cut(*await run_blocking(file.read_block), lambda: context.limit):
                yield self._chunk(lines, split, file)
            if file.finished:
                del self._unfinished[split]
            else:
                context.report_backlog({split: file.backlog})

    def _chunk(self, lines: Lines, split: str, file: LineFile) -> Chunk[T]:
        """Apart from `read`, whose locals would keep one chunk's records alive while the next is parsed."""
        records, failures = self._decode(lines, file.path)
        return Chunk(records, file.position, split=split, failures=failures, finished=file.finished)

    def _find_unfinished(self, positions: Mapping[str, Position]) -> dict[str, LineFile]:
        paths = list_files(self._pattern)
        for split, (offset, _, _, finished) in positions.items():
            if not finished and split not in paths:
                raise ConnectorError(
                    f"{split} was read up to byte {offset} and is no longer found by {self._pattern}. "
                    "Put it back, or start over with drop_state for this source"
                )
        files = {split: LineFile(path, positions.get(split), self._max_line_bytes) for split, path in paths.items()}
        for file in files.values():
            file.check()
        return {split: file for split, file in files.items() if not file.finished}


def _furthest_behind(splits: Iterable[str], context: SourceContext) -> str:
    watermarks = {}
    for split in splits:
        watermark = context.watermark_ms(split)
        if watermark is None:  # At once: to look at all of many small files for each would take quadratic time.
            return split
        watermarks[split] = watermark
    return min(watermarks, key=watermarks.__getitem__)
