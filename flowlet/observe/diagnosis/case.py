"""What the rules look at: the samples of a job's present run, cut into spans."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile
from operator import itemgetter

from flowlet.core.status import JobStatus
from flowlet.operators.assign_time import Stamp
from flowlet.operators.base import Operator

from ..metrics import JobMetrics, StepMetrics
from ..observer import Observer
from ..rates import StepRates, rates

# Epoch milliseconds, and how long the loop's thread had waited for a core until then.
Readings = list[tuple[int, float]]


@dataclass
class Span:
    """Consecutive samples, oldest first."""

    samples: list[JobMetrics]
    _readings: Readings

    @property
    def first(self) -> JobMetrics:
        return self.samples[0]

    @property
    def last(self) -> JobMetrics:
        return self.samples[-1]

    @property
    def seconds(self) -> float:
        return self.last.uptime_seconds - self.first.uptime_seconds

    @cached_property
    def rates(self) -> dict[str, StepRates]:
        return rates(self.first, self.last)

    def of(self, step: str) -> list[StepMetrics]:
        return [sample.steps[step] for sample in self.samples]

    def gain(self, step: str, figure: str) -> float:
        return float(getattr(self.last.steps[step], figure) - getattr(self.first.steps[step], figure))

    def records(self, step: str) -> float:
        """What a step's time is spent on: a `flat_map` or a window that fires may emit more than it takes."""
        return max(self.gain(step, "records_in"), self.gain(step, "records_out"))

    @property
    def cpu(self) -> float:
        return self.last.process.cpu_seconds - self.first.process.cpu_seconds

    @property
    def collecting(self) -> float:
        return self.last.process.gc_seconds - self.first.process.gc_seconds

    @cached_property
    def on_loop(self) -> float:
        """For how long the steps held the event loop."""
        return sum(self.gain(step, "loop_seconds") for step in self.last.steps)

    @cached_property
    def starved(self) -> float:
        """For how long the loop waited for a core. It errs on the long side."""
        readings, when = self._readings, itemgetter(0)
        if not readings:
            return 0.0
        before = max(0, bisect_right(readings, self.first.time_ms, key=when) - 1)
        after = min(len(readings) - 1, bisect_left(readings, self.last.time_ms, key=when))
        (since_ms, waited_before), (until_ms, waited) = readings[before], readings[after]
        # Readings are taken as batches come, so those around a quiet job's span can be far apart.
        share = min(1.0, (self.seconds + 1) * 1000 / max(1, until_ms - since_ms))
        return min(self.seconds, max(0.0, waited - waited_before) * share)

    @property
    def had_core(self) -> float:
        """The share of the time in which the machine did not hold the job up."""
        return max(self.seconds - self.starved, min(self.cpu, self.seconds)) / self.seconds if self.seconds else 1.0

    def own_seconds(self, step: str) -> float:
        """How long the step would have held the loop on an idle machine, and without the garbage collector."""
        if not self.on_loop:
            return 0.0
        own = max(self.on_loop - self.starved, min(self.cpu, self.on_loop)) - self.collecting
        return self.gain(step, "loop_seconds") * max(0.0, own) / self.on_loop

    def cpu_seconds(self, step: str) -> float:
        """The step's part of the CPU time, without the garbage collector."""
        if not self.on_loop:
            return 0.0
        share = self.gain(step, "loop_seconds") / self.on_loop
        return share * min(self.cpu, self.on_loop) * max(0.0, 1 - self.collecting / self.on_loop)

    def intervals(self) -> Iterator["Span"]:
        return (Span(list(pair), self._readings) for pair in pairwise(self.samples))

    def quarters(self) -> list["Span"]:
        """Of about equal time, or none if there are too few samples."""
        times = [sample.uptime_seconds for sample in self.samples]
        cuts = [0, *(bisect_left(times, times[0] + self.seconds * n / 4) for n in (1, 2, 3)), len(times) - 1]
        if len(set(cuts)) < len(cuts):
            return []
        return [Span(self.samples[start : end + 1], self._readings) for start, end in pairwise(cuts)]


class Case:
    """Rules count time in beats, the interval between two samples, which is a second outside tests."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.steps = observer.plan.steps
        self.network = observer.network
        self.beat = observer.sample_seconds
        self.now = now = observer.metrics(channels=False)
        self.running = now.status in (JobStatus.RUNNING, JobStatus.UNHEALTHY)
        # Queues and state begin anew with a restart.
        of_this_run = takewhile(
            lambda sample: sample.restarts == now.restarts and sample.status is not JobStatus.RESTARTING,
            reversed(observer.samples),
        )
        self._samples = list(of_this_run)[::-1]
        # Once the job has ended, and on another thread, the last sample is the present.
        if not self._samples or self._samples[-1].uptime_seconds < now.uptime_seconds:
            self._samples.append(now)
        stamps = [operator for name in self.steps for operator in self.operators(name) if isinstance(operator, Stamp)]
        self._readings = sorted(reading for stamp in stamps for reading in stamp.contention.readings())

    def operators(self, step: str) -> list[Operator]:
        return self.network.operators[step] if self.network else []

    def last(self, beats: float) -> Span:
        """At least so long, unless the run is younger."""
        since = self.now.uptime_seconds - beats * self.beat
        start = bisect_right(self._samples, since, key=lambda sample: sample.uptime_seconds) - 1
        return Span(self._samples[max(0, start) :], self._readings)

    def has_run(self, beats: float) -> bool:
        return self.now.uptime_seconds - self._samples[0].uptime_seconds >= beats * self.beat

    def time_origins(self, step: str) -> list[str]:
        """The steps that make the watermarks which reach this one."""
        senders = [edge.sender for edge in self.steps[step].inputs if edge.tap.holds_watermark]
        return sorted({name for sender in senders for origins in sender.time_origins for name, _ in origins})
