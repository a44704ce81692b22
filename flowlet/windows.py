"""Window assigners: which records belong together."""

from typing import Any

from flowlet.core.errors import FlowError
from flowlet.core.times import Duration, to_ms

__all__ = ["Tumbling"]


class Tumbling:
    """Windows of one size, end to end. They start at `offset` past each multiple of `size` since the epoch."""

    def __init__(self, size: Duration, offset: Duration = 0) -> None:
        self._size_ms = to_ms(size, "a window's size", signed=True)
        self._offset_ms = to_ms(offset, "a window's offset", signed=True)

    def _check(self) -> None:
        if self._size_ms < 1:
            raise FlowError(f"the window's size is {self._size_ms} ms: make it at least one millisecond")

    def _definition(self) -> dict[str, Any]:
        return {"window": "Tumbling", "size_ms": self._size_ms, "offset_ms": self._offset_ms % self._size_ms}


Assigner = Tumbling
