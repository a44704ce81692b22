"""Which files a path, folder or pattern means, what each is called as a split, and which is read next."""

import glob
import heapq
import math
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from flowlet import ConnectorError, SourceContext

# By name, which leaves out the folder that all share, so that the folder can be moved.
Listing = dict[str, os.stat_result]


class Pattern:
    """Blocks when it is made, since the disk decides whether `[1]` is part of a name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_literal = path.is_file() or not (path.is_dir() or glob.has_magic(str(path)))
        if self._is_literal:
            self.root, self._below_root = path.parent, glob.escape(path.name)
        elif path.is_dir():
            self.root, self._below_root = path, "**/*"
        else:
            self.root = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
            self._below_root = str(path.relative_to(self.root))
        if path.exists() and not path.is_file() and not path.is_dir():
            raise ConnectorError(f"{path} is a pipe or a device, where a job cannot resume: save its data to a file")

    def matches(self) -> Listing:
        names = glob.glob(self._below_root, root_dir=self.root, recursive=True)
        return self.look_at(sorted(names, key=lambda name: name.split("/")))

    def look_at(self, names: Iterable[str]) -> Listing:
        """Those that are regular files."""
        found = {}
        for name in names:
            with suppress(FileNotFoundError):
                if stat.S_ISREG((status := os.stat(f"{self.root}/{name}")).st_mode):
                    found[name] = status
        return found

    def nothing_found(self) -> ConnectorError:
        if self._is_literal:
            return ConnectorError(f"{self.path} does not exist")
        return ConnectorError(f"no file {'is in' if self.root == self.path else 'matches'} {self.path}")


class FileQueue:
    """With event time the split that is furthest behind, and without it the first that was given."""

    def __init__(self, splits: Iterable[str], context: SourceContext) -> None:
        self._context = context
        self._heap = [(-math.inf, place, split) for place, split in enumerate(splits)]

    def __bool__(self) -> bool:
        return bool(self._heap)

    def first(self) -> str:
        """Watermarks only rise, so the first entry is right once it is up to date."""
        while True:
            known, place, split = self._heap[0]
            watermark = self._context.watermark_ms(split)
            if watermark is None or watermark <= known:
                return split
            heapq.heapreplace(self._heap, (watermark, place, split))

    def remove_first(self) -> None:
        heapq.heappop(self._heap)
