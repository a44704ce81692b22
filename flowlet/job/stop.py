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
        self._timer: asyncio.TimerHandle | None = None

    @property
    def seconds_left(self) -> float:
        return math.inf if self._timer is None else self._timer.when() - asyncio.get_running_loop().time()

    def make(self, drain: bool, timeout: float) -> None:
        """A second request can only bring the deadline forward."""
        if not self.made:
            self.made, self.drain = True, drain
        if timeout < self.seconds_left:
            self.close()
            self._timer = asyncio.get_running_loop().call_later(timeout, self._expire)
        self.on_change()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _expire(self) -> None:
        self.overdue = True
        self.on_change()
