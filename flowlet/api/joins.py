"""The joins that a keyed stream offers."""

from typing import Generic, TypeVar

from .stream import Stream

K = TypeVar("K")
T = TypeVar("T")


class JoinSteps(Stream[T], Generic[K, T]):
    pass
