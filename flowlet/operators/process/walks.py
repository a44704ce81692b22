"""Loops over a list or a map, which see it as it was when they began and read only as far as they go."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any
from weakref import ref

from flowlet.state.timers import NEVER

# Takes a position and about how many items to read from there. Gives those, and the position of the rest.
Read = Callable[[int, int], tuple[list[Any], int]]

_LARGEST_PIECE = 256


class _Walk:
    """An iterator of pieces, which grow, so that a short loop is as cheap as a long one is for each item."""

    def __init__(self, name: str, read: Read, span: range) -> None:
        self.name = name
        self._read = read
        self._position, self._stop = span.start, span.stop
        self._size = 1
        self._ahead: deque[list[Any]] = deque()

    def __iter__(self) -> "_Walk":
        return self

    def __next__(self) -> list[Any]:
        if not self._ahead:
            self.read_past(self._position)
        if not self._ahead:
            raise StopIteration
        return self._ahead.popleft()

    def read_past(self, position: int) -> None:
        while self._position <= position and self._position < self._stop:
            piece, self._position = self._read(self._position, self._size)
            self._ahead.append(piece)
            self._size = min(4 * self._size, _LARGEST_PIECE)


class Walks(list["ref[_Walk]"]):
    """Those that one call has begun. A loop that has been left costs nothing more."""

    def begin(self, name: str, read: Read, span: range) -> Iterator[Any]:
        walk = _Walk(name, read, span)
        self[:] = [each for each in self if each() is not None]
        self.append(ref(walk))
        return chain.from_iterable(walk)

    def read_past(self, name: str, position: int = NEVER) -> None:
        """Is called before what is at that position goes."""
        for each in self:
            if (walk := each()) is not None and walk.name == name:
                walk.read_past(position)

    def finish(self) -> None:
        """An iterator may outlive its call, in a generator that was emitted."""
        while self:
            if (walk := self.pop()()) is not None:
                walk.read_past(NEVER)
