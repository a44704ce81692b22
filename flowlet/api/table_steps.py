"""The steps of a keyed stream that make or read a table."""

from typing import Generic, TypeVar

from .stream import Stream

K = TypeVar("K")
T = TypeVar("T")


class TableSteps(Stream[T], Generic[K, T]):
    pass
