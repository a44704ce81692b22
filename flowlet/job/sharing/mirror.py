"""A shared job's figures, on their way from the process that runs it to the others."""

import asyncio
import math
from collections.abc import Collection
from itertools import chain, count
from operator import itemgetter
from time import monotonic
from typing import Any, NamedTuple

from flowlet.core.peer import Peer
from flowlet.core.status import Finding, JobStatus
from flowlet.observe.metrics import JobMetrics
from flowlet.observe.observer import JobHistory
from flowlet.observe.process import ProcessFacts, process_facts

from ..supervisor import Supervisor

PULSE_SECONDS = 1.0
# To pickle all at once would hold the job's event loop.
_SAMPLES_AT_ONCE = 10


class Figures(NamedTuple):
    metrics: JobMetrics
    problems: dict[str, str]
    findings: list[Finding]


class News(NamedTuple):
    # Those of a JobHistory, with each entry's number in its place.
    lists: list[list[int]]
    # The next that the follower lacks, by number.
    entries: dict[int, object]
    process: ProcessFacts


class Publisher:
    """Works out the figures once for all who ask."""

    def __init__(self, runner: Supervisor) -> None:
        self._runner = runner
        self._figures: Figures | None = None
        self._made = -math.inf
        # By their ids, which they keep while they are held here.
        self._numbered: dict[int, tuple[int, object]] = {}
        self._numbers = count(1)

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

    def news(self, after: int) -> News:
        """Each entry of the history gets a number when it is first seen, so a follower is sent it only once."""
        history, numbered = self._runner.history(), self._numbered
        self._numbered = {
            id(entry): numbered.get(id(entry)) or (next(self._numbers), entry) for entry in chain(*history)
        }
        unsent = sorted((pair for pair in self._numbered.values() if pair[0] > after), key=itemgetter(0))
        samples = [number for number, entry in unsent if isinstance(entry, JobMetrics)]
        last = samples[_SAMPLES_AT_ONCE] if samples[_SAMPLES_AT_ONCE:] else math.inf
        lists = [[self._numbered[id(entry)][0] for entry in entries] for entries in history]
        return News(lists, {number: entry for number, entry in unsent if number < last}, process_facts())


class Mirror:
    """What one process knows of another's job. It keeps nothing of a flow with other steps, as during a deploy."""

    def __init__(self, steps: Collection[str]) -> None:
        self.figures: Figures | None = None
        self.history: JobHistory | None = None
        self.process: ProcessFacts | None = None
        self._steps = set(steps)
        self._entries: dict[int, Any] = {}
        self._turn = asyncio.Lock()

    def note(self, figures: Figures | None) -> None:
        self.figures = figures if figures is not None and figures.metrics.steps.keys() == self._steps else None

    async def refresh(self, peer: Peer) -> None:
        async with self._turn:
            self.note(await peer.call("figures"))
            while self.figures is not None:
                lists, new, self.process = await peer.call("news", max(self._entries, default=0))
                known, numbers = self._entries | new, list(chain(*lists))
                self._entries = {number: known[number] for number in numbers if number in known}
                if len(self._entries) == len(numbers) or not new:
                    self.history = JobHistory(*([known[n] for n in each if n in known] for each in lists))
                    return
