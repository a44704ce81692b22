"""How a connector waits for its server, and tells the job and the log about it."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from flowlet import ConnectorError, connector_log

R = TypeVar("R")

_FIRST_PAUSE_SECONDS = 0.05


class Outage(ConnectorError):
    """It may pass."""

    longest_pause_seconds = 2.0

    async def back_off(self, failures: int) -> None:
        """The pause doubles, and varies so that two jobs that fence each other fall out of step."""
        pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(failures - 1, 16), self.longest_pause_seconds)
        await asyncio.sleep(pause * random.uniform(0.5, 1))


class Health:
    """Reports the oldest trouble of all that a connector is doing, and None when there is none."""

    def __init__(self, report: Callable[[str | None], None]) -> None:
        self._report = report
        self._troubles: dict[object, str] = {}
        self._waiting_for: dict[object, str] = {}
        """The server of each call that is being repeated. The log gets one line for all that wait for the same."""
        report(None)

    @property
    def troubled(self) -> bool:
        return bool(self._troubles)

    async def persist(self, server: str, attempt: Callable[[], Awaitable[R]], patience: float = math.inf) -> R:
        """Repeats a call until it raises no Outage, or has done so for `patience` seconds."""
        this, deadline, failures = object(), time.monotonic() + patience, 0
        try:
            while True:
                try:
                    result = await attempt()
                except Outage as outage:
                    if time.monotonic() >= deadline:
                        raise
                    if patience == math.inf:
                        if server not in self._waiting_for.values():
                            connector_log.warning("%s. Trying again until it works", outage)
                        self._waiting_for[this] = server
                    self._note(this, str(outage))
                    await outage.back_off(failures := failures + 1)
                else:
                    if self._waiting_for.pop(this, None) and server not in self._waiting_for.values():
                        connector_log.info("%s works again", server)
                    return result
        finally:
            self._waiting_for.pop(this, None)
            self._note(this, None)

    @contextmanager
    def unless_done_in(self, seconds: float, trouble: str) -> Iterator[None]:
        """A silent server shows long before a request times out."""
        this = object()
        timer = asyncio.get_running_loop().call_later(seconds, self._note, this, trouble)
        try:
            yield
        finally:
            timer.cancel()
            self._note(this, None)

    def _note(self, activity: object, trouble: str | None) -> None:
        if trouble is not None:
            self._troubles[activity] = trouble
        elif self._troubles.pop(activity, None) is None:
            return
        self._report(next(iter(self._troubles.values()), None))


async def together(calls: Iterable[Awaitable[R]]) -> list[R]:
    """Like `gather`, but no call is still running when it raises."""
    results: list[R] = []
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results
