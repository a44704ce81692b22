"""How far each Parquet file has been read, and which few are open."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from ..files.location import File
from .reader import Reader
from .table import Columns, Partitions

# An open file holds a page and a dictionary of each column that is read.
_MOST_OPEN, _MOST_OPEN_COLUMNS = 16, 64


class Position(NamedTuple):
    """It is stored as a plain tuple."""

    rows: int = 0
    finished: bool = False
    fingerprint: int | None = None
    """The CRC-32 of the file's end, from 16 KiB before its footer."""
    version: str = ""
    """SIZE-MTIME_NS, or SIZE-ETAG. While the listing shows it, the file is not opened to check its fingerprint."""


@dataclass(slots=True)
class Split:
    file: File
    position: Position
    backlog: int
    """In bytes."""


@dataclass(slots=True)
class Begun:
    reader: Reader
    columns: Columns
    partitions: Partitions
    owed: int
    """The rows to read before the file may be closed, so that finding its place again at most doubles the work."""


class OpenFiles:
    """The one that was used longest ago makes room for the next."""

    def __init__(self) -> None:
        self._open: OrderedDict[str, Begun] = OrderedDict()
        self.crowded = False
        """Whether any has had to."""

    def get(self, name: str) -> Begun | None:
        if name in self._open:
            self._open.move_to_end(name)
        return self._open.get(name)

    def add(self, name: str, begun: Begun) -> None:
        while len(self._open) >= max(2, min(_MOST_OPEN, _MOST_OPEN_COLUMNS // max(1, begun.reader.width))):
            self.close(next(iter(self._open)))
            self.crowded = True
        self._open[name] = begun

    def close(self, name: str) -> None:
        self._open.pop(name).reader.close()

    def close_all(self) -> None:
        for name in list(self._open):
            self.close(name)
