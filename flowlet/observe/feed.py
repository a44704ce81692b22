"""What a supervisor knows of one worker."""

import time
from dataclasses import replace

from flowlet.core.status import JobStatus

from .dispatch import Dispatch, Examination
from .merging import carry
from .metrics import JobMetrics, WorkerMetrics
from .timeline import Event

SILENT_SECONDS = 4.0


class Feed:
    """Owns a worker's latest figures. Its totals never go back, whatever becomes of the worker's process."""

    def __init__(self, index: int | None, blank: JobMetrics) -> None:
        """The only worker of a job has no index."""
        self.index = index
        self.metrics = self._blank = blank
        self.examination = Examination()
        self.receipt = ""
        # When the call was made that it has yet to answer.
        self._asked_at: float | None = None
        # What it has yet to come back from.
        self.restart: Event | None = None
        self._life: str | None = None
        self._past: JobMetrics | None = None

    @property
    def patience(self) -> float:
        """The seconds until it counts as silent."""
        return SILENT_SECONDS - (0 if (asked_at := self._asked_at) is None else time.monotonic() - asked_at)

    @property
    def problem(self) -> str | None:
        if (restart := self.restart) is not None:
            return f"it is restarting, because {restart.cause}"
        return None if (left := self.patience) > 0 else f"it has not answered for {SILENT_SECONDS - left:.0f} s"

    @property
    def own_problems(self) -> dict[str, str]:
        found = {name: step.problem for name, step in self.metrics.steps.items()}
        found.setdefault("checkpoints", self.metrics.checkpoints.problem)
        return {name: problem for name, problem in found.items() if problem is not None}

    def note_call(self) -> None:
        self._asked_at = self._asked_at or time.monotonic()

    def note_answer(self) -> None:
        self._asked_at = None

    def take(self, dispatch: Dispatch) -> None:
        if self._life not in (None, dispatch.life):
            self._past = self.metrics
        self._life, self.receipt = dispatch.life, dispatch.receipt
        self.metrics = dispatch.metrics if self._past is None else carry(dispatch.metrics, self._past)
        self.examination = dispatch.examination or self.examination

    def inherit(self, metrics: JobMetrics) -> None:
        """From a worker of an earlier layout, before its own first dispatch."""
        restored = self.metrics.checkpoints.restored_records + metrics.checkpoints.restored_records
        both = carry(self.metrics, metrics)
        self.metrics = self._past = replace(both, checkpoints=replace(both.checkpoints, restored_records=restored))

    def note_death(self) -> None:
        """The restart counts whether or not that process is heard once more."""
        past = self._past or self._blank
        self._past, self.metrics = (replace(each, restarts=each.restarts + 1) for each in (past, self.metrics))
        self.examination = Examination()

    def worker(self, unwatched: JobStatus | None) -> WorkerMetrics:
        """Before its launch and after it, a worker has the job's status."""
        metrics, problem = self.metrics, None if unwatched else self.problem
        [itself] = metrics.workers
        missing = JobStatus.UNHEALTHY if self.restart is None else JobStatus.RESTARTING
        status = unwatched or (itself.status if problem is None else missing)
        return replace(itself, status=status, problem=problem, restarts=metrics.restarts, process=metrics.process)
