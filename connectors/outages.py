"""How a connector waits for its server, and tells the job and the log about it."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from flowlet import ConnectorError, connector_log
from flowlet.core.retry import backoff_seconds as backoff_seconds

from .typevars import R

_FIRST_PAUSE_SECONDS = 0.05


async def sleep_up_to(seconds: float) -> None:
    """The pause varies, so that two jobs that fence each other, or have lost the same server, fall out of step."""
    await asyncio.sleep(seconds * random.uniform(0.5, 1))


class Outage(ConnectorError):
    """It may pass. `code` is the client's or the server's, if there is one."""

    longest_pause_seconds = 2.0

    def __init__(self, message: str, code: object = None) -> None:
        super().__init__(message)
        self.code = code

    async def back_off(self, failures: int) -> None:
        await sleep_up_to(backoff_seconds(_FIRST_PAUSE_SECONDS, failures, self.longest_pause_seconds))


async def repeat(attempt: Callable[[], Awaitable[R]], on_outage: Callable[[Outage], None]) -> R:
    """Makes a call until it raises no Outage. `on_outage` comes before each pause, and raises to give up."""
    failures = 0
    while True:
        try:
            return await attempt()
        except Outage as outage:
            on_outage(outage)
            await outage.back_off(failures := failures + 1)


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
        this, deadline = object(), time.monotonic() + patience

        def on_outage(outage: Outage) -> None:
            if time.monotonic() >= deadline:
                raise outage
            if patience == math.inf:
                if server not in self._waiting_for.values():
                    connector_log.warning("%s. Trying again until it works", outage)
                self._waiting_for[this] = server
            self._note(this, str(outage))

        try:
            result = await repeat(attempt, on_outage)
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
