"""The contract between a job and those who look at it or steer it, such as the dashboard."""

from pathlib import Path
from typing import Protocol

from flowlet.checkpoint.history import CheckpointInfo
from flowlet.core.status import Finding, JobStatus
from flowlet.core.times import Duration
from flowlet.observe.metrics import JobMetrics
from flowlet.observe.observer import JobHistory
from flowlet.observe.process import ProcessFacts
from flowlet.plan.planner import Plan

from .lifecycle import StopRequest
from .options import JobSettings


class JobControl(Protocol):
    """It gives out descriptions and figures, and never a task, an operator or a store. `Job` documents the calls."""

    name: str
    plan: Plan
    settings: JobSettings
    stop_request: StopRequest

    @property
    def status(self) -> JobStatus: ...

    @property
    def finished_before(self) -> bool: ...

    @property
    def finished_for_good(self) -> bool: ...

    async def refresh(self) -> None:
        """Brings the next four up to date, if the job runs in another process."""

    def process(self) -> ProcessFacts: ...

    def metrics(self, *, channels: bool = True) -> JobMetrics: ...

    def history(self) -> JobHistory: ...

    def diagnose(self) -> list[Finding]: ...

    async def start(self) -> None: ...

    async def checkpoint(self) -> CheckpointInfo: ...

    async def savepoint(self, path: str | Path) -> None: ...

    async def stop(self, drain: bool = False, timeout: Duration = 10) -> None: ...
