"""Going on from the last checkpoint after a failure."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from flowlet.core.errors import MarkerError, StateError
from flowlet.core.options import require_count
from flowlet.core.retry import backoff_seconds
from flowlet.core.times import Duration, to_seconds


class Restart:
    """Restarts a failed job up to `attempts` times in a row. A run that lasts `reset_after` starts a new row.

    The first pause is `backoff`, and each further one is twice as long, up to a minute.

    Connectors and resources are closed and opened again. A failure of the first start, a StateError and a sink's marker
    that does not fit are not tried again. Each of several workers counts its failures and its deaths separately.
    """

    def __init__(self, attempts: int, backoff: Duration = 1, reset_after: Duration = 600) -> None:
        self._attempts = require_count(attempts, "Restart's attempts")
        self._backoff = to_seconds(backoff, "Restart's backoff")
        self._reset_after = to_seconds(reset_after, "Restart's reset_after")


def policy_of(restart: Restart) -> dict[str, float]:
    return {"attempts": restart._attempts, "backoff": restart._backoff, "reset_after": restart._reset_after}


class Restarts:
    """The failures in a row of one job."""

    def __init__(self, policy: Restart | None) -> None:
        self._policy = policy
        self._in_a_row = 0
        self._witness: asyncio.Task[object] | None = None

    @contextmanager
    def until_the_loop_ends(self) -> Iterator[None]:
        """A loop that ends cancels each task once, and would wait for ever for a job that restarted.

        User code can swallow the job's cancellation, or turn it into an error. It cannot touch that of an idle task.
        """
        self._witness = witness = asyncio.create_task(asyncio.Event().wait(), name="flowlet restarts")
        try:
            yield
        finally:
            witness.cancel()

    def pause_after(self, error: Exception, seconds_run: float) -> float | None:
        """How long to wait before the next run, or None if the job is to fail."""
        # Damaged state and a marker that does not fit would be no different next time.
        incurable = isinstance(error, StateError) or isinstance(error.__cause__, MarkerError)
        if self._policy is None or incurable or (self._witness is not None and self._witness.cancelling()):
            return None
        self._in_a_row = 1 if seconds_run >= self._policy._reset_after else self._in_a_row + 1
        if self._in_a_row > self._policy._attempts:
            return None
        return backoff_seconds(self._policy._backoff, self._in_a_row)
