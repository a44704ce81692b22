"""Trying one call again."""

from collections.abc import Awaitable, Callable

from .clock import Clock
from .errors import FlowError, brief
from .options import require_count
from .times import Duration, to_seconds
from .typevars import R


def backoff_seconds(first: float, failures: int, longest: float = 60.0) -> float:
    """The pause after so many failures in a row. It doubles up to `longest`, but is never shorter than `first`."""
    return min(first * 2.0 ** min(failures - 1, 32), max(first, longest))


class Retry:
    """Makes a call up to `attempts` times in all, while it raises one of `on`.

    The first pause is `backoff`, and each further one is twice as long, up to a minute.
    """

    def __init__(
        self, attempts: int, backoff: Duration = 0.1, on: type[Exception] | tuple[type[Exception], ...] = Exception
    ) -> None:
        self._attempts = require_count(attempts, "Retry's attempts")
        self._backoff = to_seconds(backoff, "Retry's backoff")
        self._on = on if isinstance(on, tuple) else (on,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in self._on):
            raise FlowError(f"Retry's `on` needs an exception class or a tuple of them, not {brief(on)}")


def policy_of(retry: Retry) -> dict[str, float]:
    return {"attempts": retry._attempts, "backoff": retry._backoff}


def errors_of(retry: Retry) -> tuple[type[Exception], ...]:
    return retry._on


def require_retry(retry: Retry | None) -> Retry | None:
    if not isinstance(retry, Retry | None):
        raise FlowError(f"retry must be Retry(attempts), not {brief(retry)}")
    return retry


async def call_with_retry(
    call: Callable[[], Awaitable[R]], retry: Retry | None, clock: Clock, wanted: Callable[[], bool] | None = None
) -> R:
    """`wanted` is for a task that is cancelled only once, since a call may turn that into an error of its own."""
    if retry is not None:
        for failures in range(1, retry._attempts):
            try:
                return await call()
            except retry._on:
                if wanted is not None and not wanted():
                    raise
                await clock.sleep(backoff_seconds(retry._backoff, failures))
    return await call()
