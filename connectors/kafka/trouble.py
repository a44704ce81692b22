"""Which errors may pass, and how they are ridden out."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from aiokafka import errors

from flowlet import ConnectorError

R = TypeVar("R")

log = logging.getLogger("flowlet.kafka")

# How long a start waits for a leader or a coordinator, which a new cluster elects on first use.
START_PATIENCE_SECONDS = 10.0

_FIRST_PAUSE_SECONDS = 0.05
_DENIED = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
    errors.TransactionalIdAuthorizationFailed,
)
_HOPELESS = (errors.InvalidTransactionTimeout, errors.UnsupportedVersionError, errors.InvalidGroupIdError)


class Trouble(ConnectorError):
    """It may pass. `code` is Kafka's, if Kafka answered."""

    longest_pause_seconds = 2.0

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code

    async def back_off(self, failures: int) -> None:
        """The pause doubles, and varies so that two jobs that fence each other fall out of step."""
        pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(failures - 1, 16), self.longest_pause_seconds)
        await asyncio.sleep(pause * random.uniform(0.5, 1))


class Refusal(Trouble):
    """It passes only when someone changes a setting, and each try leaves aborted messages in the log."""

    longest_pause_seconds = 60.0


def check(code: int, action: str) -> None:
    """Raises for an error code in Kafka's answer to a request to do `action`."""
    if not code:
        return
    kind = errors.for_code(code)
    name = kind.message if kind.errno == code else f"error {code}"
    if kind in _DENIED:
        raise ConnectorError(f"Kafka does not allow this user to {action} ({name}): grant it in the ACLs")
    if kind in _HOPELESS:
        raise ConnectorError(f"Kafka refuses to {action} ({name})")
    raise Trouble(f"Kafka could not {action} ({name})", code)


async def together(calls: Iterable[Awaitable[R]]) -> list[R]:
    """Like `gather`, but no call is still running when it raises."""
    results: list[R] = []
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results


async def first(calls: Iterable[Awaitable[R]]) -> R:
    """The result of the first call to succeed. The others have ended when it returns."""
    tasks, troubles = [asyncio.ensure_future(call) for call in calls], []
    try:
        for outcome in asyncio.as_completed(tasks):
            try:
                return await outcome
            except Trouble as trouble:
                troubles.append(trouble)
        raise combined(troubles) from troubles[0]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def combined(troubles: list[Trouble]) -> Trouble:
    return Trouble("; ".join(map(str, troubles[:3])))


class Health:
    """Reports the oldest trouble of all that a connector is doing, and None when there is none."""

    def __init__(self, report: Callable[[str | None], None]) -> None:
        self._report = report
        self._troubles: dict[object, str] = {}
        report(None)

    @property
    def troubled(self) -> bool:
        return bool(self._troubles)

    async def persist(self, attempt: Callable[[], Awaitable[R]], patience: float = math.inf) -> R:
        """Repeats a call until it raises no Trouble, or has done so for `patience` seconds."""
        this, deadline, failures = object(), time.monotonic() + patience, 0
        try:
            while True:
                try:
                    result = await attempt()
                except Trouble as trouble:
                    if time.monotonic() >= deadline:
                        raise
                    if not self._troubles and patience == math.inf:
                        log.warning("%s. Trying again until it works", trouble)
                    self._note(this, str(trouble))
                    await trouble.back_off(failures := failures + 1)
                else:
                    if self._troubles.keys() == {this} and patience == math.inf:
                        log.info("Kafka works again")
                    return result
        finally:
            self._note(this, None)

    @contextmanager
    def unless_done_in(self, seconds: float, trouble: str) -> Iterator[None]:
        """A silent broker shows long before a request times out."""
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
