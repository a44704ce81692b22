"""A stretch of a job's samples, and its times with the machine's load taken out."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from ..metrics import JobMetrics, StepMetrics
from ..process import Contention
from ..rates import StepRates, rates


class _Load(NamedTuple):
    """The shares of so many seconds in which the loop's thread ran, and waited for a core."""

    seconds: float
    running: float
    waiting: float


@dataclass
class Span:
    """Consecutive samples, oldest first."""

    samples: list[JobMetrics]
    _readings: list[Contention]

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
    def _load(self) -> _Load:
        """Between the nearest readings outside the span."""
        readings, when = self._readings, attrgetter("time_ms")
        if readings:
            before = readings[max(0, bisect_right(readings, self.first.time_ms, key=when) - 1)]
            after = readings[min(len(readings) - 1, bisect_left(readings, self.last.time_ms, key=when))]
            if (seconds := (after.time_ms - before.time_ms) / 1000) > 0:
                ran, waited = after.ran - before.ran, after.waited - before.waited
                return _Load(seconds, min(1, ran / seconds), min(1, waited / seconds))
        return _Load(self.seconds, min(1, self.cpu / self.seconds) if self.seconds else 0, 0)

    @property
    def starved(self) -> float:
        """For how long the loop waited for a core. It errs on the long side, unless readings are far apart."""
        return min(self.seconds, self._load.waiting * min(self._load.seconds, self.seconds + 1))

    @property
    def had_core(self) -> float:
        """The share of the time in which the machine did not hold the job up."""
        return max(1 - self._load.waiting, self._load.running)

    def cpu_seconds(self, step: str) -> float:
        """The step's part of the CPU time, without the garbage collector."""
        if not self.on_loop:
            return 0.0
        _, running, waiting = self._load
        speed = running / (running + waiting) if waiting else 1.0
        without_collecting = max(0.0, 1 - self.collecting / self.on_loop)
        return self.gain(step, "loop_seconds") * min(speed, self.cpu / self.on_loop) * without_collecting

    def asleep_seconds(self, step: str) -> float:
        """For how long the step held the loop in a call that neither ran nor wanted to."""
        if not self.on_loop:
            return 0.0
        asleep = self.seconds * (self.had_core - self._load.running)
        elsewhere = self.seconds - self.on_loop
        # While a step has records to take and room for them, the loop does not sleep of its own accord.
        if elsewhere > self.on_loop or not any(map(self._never_rests, self.last.steps)):
            asleep -= max(0.0, elsewhere)
        return max(0.0, asleep) * self.gain(step, "loop_seconds") / self.on_loop

    def own_seconds(self, step: str) -> float:
        """How long the step would have held the loop on an idle machine."""
        return self.cpu_seconds(step) + self.asleep_seconds(step)

    def _never_rests(self, step: str) -> bool:
        rates = self.rates[step]
        return rates.backpressured < 0.1 and rates.busy - rates.loop < 0.1 and self.last.steps[step].fill >= 0.5

    def intervals(self) -> Iterator["Span"]:
        return (Span(list(pair), self._readings) for pair in pairwise(self.samples))

    def quarters(self) -> list["Span"]:
        """Of about equal time, or none if there are too few samples."""
        times = [sample.uptime_seconds for sample in self.samples]
        cuts = [0, *(bisect_left(times, times[0] + self.seconds * n / 4) for n in (1, 2, 3)), len(times) - 1]
        if len(set(cuts)) < len(cuts):
            return []
        return [Span(self.samples[start : end + 1], self._readings) for start, end in pairwise(cuts)]
