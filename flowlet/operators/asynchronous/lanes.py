"""Lets only so many of one key's calls be under way, in the order in which they came."""

from collections import deque
from typing import Any, Generic

from flowlet.core.typevars import T


class Lanes(Generic[T]):
    """What waits for its key waits here, and so takes no worker from other keys."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._under_way: dict[Any, int] = {}
        self._waiting: dict[Any, deque[T]] = {}

    def enter(self, key: Any, item: T) -> bool:
        """Whether the item may start now. If not, a later `leave` returns it."""
        count = self._under_way.get(key, 0)
        if count < self._width:
            self._under_way[key] = count + 1
            return True
        if key not in self._waiting:
            self._waiting[key] = deque()
        self._waiting[key].append(item)
        return False

    def leave(self, key: Any) -> T | None:
        """Ends one of the key's items, and returns the one that starts in its place."""
        if (waiting := self._waiting.get(key)) is not None:
            if len(waiting) == 1:
                del self._waiting[key]
            return waiting.popleft()
        if (count := self._under_way.pop(key)) > 1:
            self._under_way[key] = count - 1
        return None
