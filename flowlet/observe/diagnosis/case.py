"""What the rules look at, which is the samples of a job's present run, and how their findings rank."""

from bisect import bisect_right
from enum import IntEnum, auto
from itertools import takewhile

from flowlet.core.status import Finding, JobStatus
from flowlet.operators.stats import OperatorStats

from ..observer import Observer
from .span import Span

# On a blocked loop or a loaded machine samples are further apart, so a span also needs a number of them.
_ENOUGH_SAMPLES = 15


class Harm(IntEnum):
    """Worst first."""

    FAILED = auto()
    RESTARTS = auto()
    UNREACHABLE = auto()
    NO_CHECKPOINTS = auto()
    DROPS_RECORDS = auto()
    NO_RESULTS = auto()
    BLOCKS_LOOP = auto()
    HOLDS_BACK = auto()
    SLOW_CHECKPOINTS = auto()
    WORSENS = auto()
    WASTES = auto()


Ranked = tuple[Harm, Finding]


class Case:
    """Rules count time in beats, the interval between two samples, which is a second outside tests."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.history = observer.history()
        self.beat = observer.sample_seconds
        now, self._stats, self.preloading = observer.observe()
        # A cluster's figures are without the steps of its exchanges.
        self.steps = {name: observer.plan.steps[name] for name in now.steps}
        self.now = now
        self.running = now.status in (JobStatus.RUNNING, JobStatus.UNHEALTHY)
        # Queues and state begin anew with a restart.
        of_this_run = takewhile(
            lambda sample: sample.restarts == now.restarts and sample.status is not JobStatus.RESTARTING,
            reversed(self.history.samples),
        )
        self._samples = list(of_this_run)[::-1]
        # Once the job has ended, and on another thread, the last sample is the present.
        if not self._samples or self._samples[-1].uptime_seconds < now.uptime_seconds:
            self._samples.append(now)
        self._spans: dict[float, Span] = {}
        self._readings = observer.process.contention()

    def stats(self, step: str) -> list[OperatorStats]:
        return self._stats.get(step, [])

    def last(self, beats: float) -> Span:
        """At least so long, unless the run is younger."""
        if beats not in self._spans:
            self._spans[beats] = self._cut(beats)
        return self._spans[beats]

    def _cut(self, beats: float) -> Span:
        since = self.now.uptime_seconds - beats * self.beat
        start = bisect_right(self._samples, since, key=lambda sample: sample.uptime_seconds) - 1
        start = min(start, len(self._samples) - 1 - int(min(beats, _ENOUGH_SAMPLES)))
        return Span(self._samples[max(0, start) :], self._readings)

    def has_run(self, beats: float) -> bool:
        seconds = self.now.uptime_seconds - self._samples[0].uptime_seconds
        return seconds >= beats * self.beat and len(self._samples) > min(beats, _ENOUGH_SAMPLES)

    def time_origins(self, step: str) -> list[str]:
        """The steps that make the watermarks which reach this one."""
        senders = [edge.sender for edge in self.steps[step].inputs if edge.tap.gates_watermark]
        return sorted({name for sender in senders for origins in sender.time_origins.values() for name, _ in origins})

    def delay_ms(self, origin: str) -> int:
        """How far the watermarks that a step makes trail its timestamps."""
        stats = self.stats(origin)[0]
        return stats.event_time.delay_ms if stats.event_time and not stats.own_watermarks else 0
