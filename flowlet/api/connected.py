"""Two streams that feed one function."""

from typing import Generic, TypeVar

from .stream import Stream

K = TypeVar("K")
T = TypeVar("T")
U = TypeVar("U")


class ConnectedStreams(Generic[K, T, U]):
    def __init__(self, first: Stream[T], second: Stream[U]) -> None:
        self._first = first
        self._second = second
