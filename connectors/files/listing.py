"""Which files a path, folder or pattern means, and what each is called as a split."""

import glob
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from flowlet import ConnectorError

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
