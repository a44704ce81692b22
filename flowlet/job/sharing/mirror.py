"""A shared job's figures, on their way from the process that runs it to the others."""

import asyncio
import math
from collections.abc import Collection
from time import monotonic
from typing import NamedTuple

from flowlet.core.peer import Peer
from flowlet.core.status import Finding, JobStatus
from flowlet.observe.metrics import JobMetrics
from flowlet.observe.observer import JobHistory

from ..supervisor import Supervisor

PULSE_SECONDS = 1.0
# To pickle all at once would hold the job's event loop.
_SAMPLES_AT_ONCE = 10


class Figures(NamedTuple):
    metrics: JobMetrics
    problems: dict[str, str]
    findings: list[Finding]


class Publisher:
    """Works out the figures once for all who ask."""

    def __init__(self, runner: Supervisor) -> None:
        self._runner = runner
        self._figures: Figures | None = None
        self._made = -math.inf

    async def pulse(self, known: JobStatus | None, with_figures: bool) -> tuple[JobStatus, Figures | None]:
        """It answers after a second, or at once for a caller that knows no status yet."""
        if known is self._runner.status:
            await asyncio.sleep(PULSE_SECONDS)
        return self._runner.status, self.figures(PULSE_SECONDS) if with_figures else None

    def figures(self, at_most_old: float) -> Figures:
        runner = self._runner
        if self._figures is None or monotonic() - self._made >= at_most_old:
            self._figures, self._made = Figures(runner.metrics(), runner.problems, runner.diagnose()), monotonic()
        return self._figures

    def history(self, known: Collection[float]) -> tuple[list[float], JobHistory]:
        """The uptime of every sample, and a history with some of the samples whose uptime is not known."""
        history = self._runner.history()
        new = [sample for sample in history.samples if sample.uptime_seconds not in known]
        return [sample.uptime_seconds for sample in history.samples], history._replace(samples=new[-_SAMPLES_AT_ONCE:])


class Mirror:
    """What one process knows of another's job. It keeps nothing of a flow with other steps, as during a deploy."""

    def __init__(self, steps: Collection[str]) -> None:
        self.figures: Figures | None = None
        self.history: JobHistory | None = None
        self._steps = set(steps)
        self._samples: dict[float, JobMetrics] = {}

    def note(self, figures: Figures | None) -> None:
        self.figures = figures if figures is not None and figures.metrics.steps.keys() == self._steps else None

    async def refresh(self, peer: Peer) -> None:
        self.note(await peer.call("figures"))
        while self.figures is not None:
            uptimes, history = await peer.call("history", set(self._samples))
            self._samples.update((sample.uptime_seconds, sample) for sample in history.samples)
            self._samples = {uptime: self._samples[uptime] for uptime in uptimes if uptime in self._samples}
            self.history = history._replace(samples=list(self._samples.values()))
            if len(history.samples) < _SAMPLES_AT_ONCE:
                return
