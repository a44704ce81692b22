"""Finds the files that begin alike, without comparing each with each."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Generic

from flowlet import ConnectorError

from ..typevars import T
from .line_file import HEAD_BYTES, LineFile


def head_of(file: LineFile) -> bytes:
    """Empty if it cannot be read. The error is for the read that wants the records."""
    with suppress(ConnectorError, FileNotFoundError):
        return file.read_head(HEAD_BYTES)
    return b""


class ByHead(Generic[T]):
    def __init__(self, items: Iterable[tuple[bytes, T]]) -> None:
        self._items: dict[bytes, list[T]] = defaultdict(list)
        for head, item in items:
            self._items[head].append(item)
        self._heads = sorted(self._items)
        self._lengths = sorted(set(map(len, self._heads)))

    def alike(self, head: bytes) -> Iterator[T]:
        """Those whose head begins with this one, or that this one begins with."""
        for place in range(bisect_left(self._heads, head), len(self._heads)):
            if not self._heads[place].startswith(head):
                break
            yield from self._items[self._heads[place]]
        for length in self._lengths[: bisect_left(self._lengths, len(head))]:
            yield from self._items.get(head[:length], ())
