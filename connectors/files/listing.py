"""Files by name, the one name of a file that has several, and which file is read next."""

import errno
import heapq
import math
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Literal, Protocol

from flowlet import SourceContext

# By name, which leaves out the folder that all share, so that the folder can be moved.
Listing = dict[str, os.stat_result]
Identity = tuple[int, int]

_LEADS_NOWHERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


class Readable(Protocol):
    """What the readers need of a `Path`, and an object in a store has too. Its `str` is its path or URL."""

    @property
    def name(self) -> str: ...

    def open(self, mode: Literal["rb"], /) -> BinaryIO: ...


def identity_of(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


def look_at(root: Path, names: Iterable[str]) -> Listing:
    """Those that are regular files."""
    found = {}
    for name in names:
        try:
            if stat.S_ISREG((status := os.stat(os.path.join(root, name))).st_mode):
                found[name] = status
        except OSError as error:
            if error.errno not in _LEADS_NOWHERE:
                raise
    return found


def target_of(root: Path, name: str) -> str | None:
    """The name that it leads to, if it is a symbolic link or lies in a linked folder."""
    path = os.path.join(root, name)
    if "/" not in name and not os.path.islink(path):
        return None
    target = os.path.relpath(os.path.realpath(path), os.path.realpath(root))
    return None if target == name else target


def own_names(root: Path, listing: Listing) -> dict[Identity, str]:
    """For each file its first name, but rather one that is no link, since that cannot be pointed elsewhere."""
    names: dict[Identity, str] = {}
    for name, status in listing.items():
        first = names.setdefault(identity_of(status), name)
        if first != name and target_of(root, first) and not target_of(root, name):
            del names[identity_of(status)]  # The order is that of the names that count.
            names[identity_of(status)] = name
    return names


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
