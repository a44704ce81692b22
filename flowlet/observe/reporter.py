"""What a reporter is, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from flowlet.core.times import Duration

from .catalogue import Reading
from .metrics import JobMetrics
from .observer import Observer


@dataclass(frozen=True, slots=True)
class Report:
    """One job's figures at one moment, as a tree and as a flat list."""

    metrics: JobMetrics
    readings: Sequence[Reading]


class Reporter(ABC):
    """Sends a job's metrics somewhere. One may serve several jobs."""

    every: Duration | None = 10
    """The pause between two reports. With None there is only the last."""

    @abstractmethod
    def report(self, report: Report) -> Awaitable[None] | None:
        """Is called periodically and when the job ends, one call at a time for each job.

        An `async def` runs on the job's event loop, and a plain `def` on a thread. What it raises is logged.

        An `async def` is cancelled after 30 seconds, and the job waits up to 2 seconds for the last report.
        """

    def _watch(self, observer: Observer) -> AbstractContextManager[object]:
        """Is entered for the life of a job, for a reporter that is asked for figures and sends none."""
        return nullcontext()
