"""One call of a user's async function, with its timeout and its retries."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable
from typing import Any

from flowlet.core.clock import Clock
from flowlet.core.errors import type_name
from flowlet.core.retry import Retry, call_with_retry


@dataclass(frozen=True, slots=True)
class Caller:
    fn: Callable[[Any], Any]
    # In seconds of real time, for each attempt.
    timeout: float | None = None
    retry: Retry | None = None
    # Whether the function may also be a plain one.
    takes_plain: bool = False

    def call(self, argument: Any, clock: Clock, wanted: Callable[[], bool] | None = None) -> Awaitable[Any]:
        """Raises CancelledError only if the calling task is being cancelled. It retries only while `wanted`."""
        if self.retry is None:
            return self._attempt(argument)
        return call_with_retry(partial(self._attempt, argument), self.retry, clock, wanted)

    async def _attempt(self, argument: Any) -> Any:
        try:
            result = self.fn(argument)
            if isawaitable(result):
                return await (result if self.timeout is None else self._within_timeout(result))
        except asyncio.CancelledError as error:
            if being_cancelled():
                raise
            raise RuntimeError("the function awaited something that was cancelled") from error
        if not self.takes_plain:
            raise TypeError(f"the function returned a {type_name(result)}, which cannot be awaited: use `map`")
        return result

    async def _within_timeout(self, awaitable: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                return await awaitable
        except TimeoutError as error:
            if not deadline.expired():
                raise
            raise TimeoutError(f"the call took longer than its timeout of {self.timeout:g} s") from error.__cause__


def being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
