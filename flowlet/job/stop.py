"""A request to stop, and its deadline."""

import asyncio
import math
from collections.abc import Callable


class StopRequest:
    """The deadline is in the loop's real time, whatever clock the job has."""

    def __init__(self) -> None:
        self.made = False
        self.drain = False
        self.overdue = False
        self.on_change: Callable[[], None] = lambda: None
        self._timer: asyncio.Handle | None = None
        # Kept here, because uvloop's handle for a delay of zero has no `when`.
        self._deadline = math.inf

    @property
    def seconds_left(self) -> float:
        return math.inf if self._timer is None else self._deadline - asyncio.get_running_loop().time()

    def make(self, drain: bool, timeout: float) -> None:
        """A second request can only bring the deadline forward."""
        if not self.made:
            self.made, self.drain = True, drain
        if timeout < self.seconds_left:
            self.close()
            loop = asyncio.get_running_loop()
            self._deadline, self._timer = loop.time() + timeout, loop.call_later(timeout, self._expire)
        self.on_change()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _expire(self) -> None:
        self.overdue = True
        self.on_change()
