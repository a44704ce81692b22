"""Where a source's files are: on a disk, or in an object store."""

import os
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from flowlet import ConnectorError, run_blocking

from ..typevars import R
from .listing import Readable, look_at, own_names
from .pattern import Pattern


class File(NamedTuple):
    """A file or an object, as it was listed."""

    path: Readable
    size: int
    version: str
    """It changes with the content, and may change without."""

    def __str__(self) -> str:
        return str(self.path)


class Location(Protocol):
    """A file, folder or pattern. What may block is called through `run`."""

    @property
    def root(self) -> object:
        """The fixed part, below which files have their names."""

    async def open(self, report: Callable[[str | None], None]) -> None:
        """`report` is told of outages."""

    async def run(self, fn: Callable[..., R], *args: Any) -> R: ...

    def data_files(self) -> dict[str, File]:
        """Blocks. Each once and in order, without those that the tools of a data lake take as hidden."""

    def gone(self, unlisted: set[str]) -> set[str]:
        """Blocks. Those that no longer exist, of names that `data_files` has left out."""

    def nothing_found(self) -> ConnectorError: ...


def is_hidden(name: str, patterns: list[str]) -> bool:
    """Such as `_SUCCESS`, unless a pattern spells the `_` out. `_id=7` is a partition, and patterns skip `.crc`."""
    return any(
        not any(fnmatchcase(part, spelt) for each in patterns for spelt in each.split("/") if spelt.startswith("_"))
        for part in name.split("/")
        if part.startswith("_") and "=" not in part
    )


def version_of(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


class Disk:
    _pattern: Pattern

    def __init__(self, path: Path) -> None:
        self._path = path

    @property
    def root(self) -> Path:
        return self._pattern.root

    async def open(self, report: Callable[[str | None], None]) -> None:
        self._pattern = await run_blocking(Pattern, self._path)

    async def run(self, fn: Callable[..., R], *args: Any) -> R:
        return await run_blocking(fn, *args)

    def data_files(self) -> dict[str, File]:
        if self._path != self.root and self._path.is_dir():  # It was missing at the start.
            self._pattern = Pattern(self._path)
        root, patterns = self.root, self._pattern.below_root
        if not root.is_dir():
            raise ConnectorError(f"the folder {root} does not exist")
        found = {name: status for name, status in self._pattern.files().items() if not is_hidden(name, patterns)}
        names = own_names(root, found).values()
        return {name: File(root / name, found[name].st_size, version_of(found[name])) for name in names}

    def gone(self, unlisted: set[str]) -> set[str]:
        """A listing passes over a folder that it fails to open, and takes a missing one for a file."""
        if self._pattern.is_literal and unlisted - {self._path.name} and not self._path.exists():
            raise ConnectorError(f"the folder {self._path} does not exist")
        return unlisted - look_at(self.root, unlisted).keys()

    def nothing_found(self) -> ConnectorError:
        return self._pattern.nothing_found()
