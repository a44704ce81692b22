"""Users' own metrics. They may be updated from any thread, and are not part of a checkpoint."""

import re
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import inf, isfinite
from typing import ClassVar, Literal, TypeVar

from flowlet.core.errors import FlowError, brief
from flowlet.core.log import Log

Kind = Literal["counter", "gauge", "histogram", "meter"]
InstrumentT = TypeVar("InstrumentT", bound="Instrument")
LabelValues = tuple[str, ...]

MOST_SERIES = 1000
OVERFLOW = "(other)"
_LONGEST_LABEL = 200
_MOST_BUCKETS = 50
_RATE_SECONDS = 60
_SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
# What every reporter's format takes as it is.
_NAME = re.compile(r"[a-z][a-z0-9_]{0,99}")
_RESERVED_LABELS = ("job_name", "le")


@dataclass(frozen=True, slots=True)
class UserMetric:
    """One of the user's metrics, with one set of label values."""

    name: str
    kind: Kind
    help: str
    labels: dict[str, str]
    value: float
    """A counter's or meter's total, a gauge's value, or the sum of what a histogram has observed."""
    buckets: tuple[tuple[float, int], ...] = ()
    """A histogram's upper bounds, each with how many values were at most that. The last is infinity."""
    rate: float | None = None
    """A meter's events a second, over the last minute."""


class Instrument:
    _kind: ClassVar[Kind]
    # What reporters may add to its name.
    _suffixes: ClassVar[tuple[str, ...]] = ("",)

    def __init__(self, flow: str, name: str, help: str, labels: Sequence[str]) -> None:
        if isinstance(labels, str):
            raise FlowError(f"labels is a list of names: write labels=[{labels!r}]")
        if not isinstance(help, str):
            raise FlowError(f"a metric's help must be a string, not {brief(help)}")
        self.name = _require_name(name, "a metric's name")
        self._help = help
        self._log = Log(flow)
        self._labels = tuple(_require_name(label, "a label's name") for label in labels)
        for label in self._labels:
            if label in _RESERVED_LABELS or self._labels.count(label) > 1:
                raise FlowError(f"the metric {name!r} has a label {label!r} already: choose another name")
        self._lock = threading.Lock()
        # Without labels it shows as 0 before its first update, so that a rate sees that update.
        self._values: dict[LabelValues, float] = {} if self._labels or self._kind == "gauge" else {(): 0}

    def value(self, /, **labels: object) -> float:
        """The total, a gauge's value, or a histogram's sum. It is 0 before the first update.

        In a Cluster it reads only the calling process's part.
        """
        return self._values.get(self._key(labels), 0)

    def _key(self, labels: dict[str, object]) -> LabelValues:
        if len(labels) == len(self._labels):
            try:
                return tuple([str(labels[name])[:_LONGEST_LABEL] for name in self._labels]) if labels else ()
            except KeyError:
                pass
        raise FlowError(f"the metric {self.name!r} has the labels {list(self._labels)}, not {list(labels)}")

    def _admit(self, key: LabelValues) -> LabelValues:
        """For a key that is new. A label such as a user's id must not use up the memory, or fail the job."""
        if len(self._values) >= MOST_SERIES:
            key = (OVERFLOW,) * len(key)
            if key not in self._values:
                message = "the metric %r has %d sets of label values. Further ones count as %r"
                self._log.warning(message, self.name, MOST_SERIES, OVERFLOW)
        self._values.setdefault(key, 0)
        return key

    def _number(self, value: float, least: float = -inf) -> float:
        try:
            if isfinite(value) and value >= least:
                return value if type(value) is int else float(value)
        except (TypeError, OverflowError):
            pass
        wanted = "a finite number" if least < 0 else "a finite number that is not negative"
        raise FlowError(f"the metric {self.name!r} takes {wanted}, not {brief(value)}")

    def _add(self, amount: float, labels: dict[str, object]) -> None:
        key, values = self._key(labels), self._values
        with self._lock:
            values[key if key in values else self._admit(key)] += amount

    def _read(self, now: float) -> Iterator[UserMetric]:
        for key, value in self._values.copy().items():
            yield UserMetric(self.name, self._kind, self._help, dict(zip(self._labels, key)), value)


class Counter(Instrument):
    """A total that only grows."""

    _kind = "counter"
    _suffixes = ("", "_total")

    def inc(self, amount: float = 1, /, **labels: object) -> None:
        self._add(self._number(amount, 0), labels)


class Gauge(Instrument):
    """A value that goes up and down."""

    _kind = "gauge"

    def set(self, value: float, /, **labels: object) -> None:
        key, value = self._key(labels), self._number(value)
        with self._lock:
            self._values[key if key in self._values else self._admit(key)] = value

    def add(self, amount: float, /, **labels: object) -> None:
        self._add(self._number(amount), labels)


class Meter(Instrument):
    """A counter that also knows its rate over the last minute."""

    _kind = "meter"
    _suffixes = ("", "_total", "_per_second")

    def __init__(self, flow: str, name: str, help: str, labels: Sequence[str]) -> None:
        super().__init__(flow, name, help, labels)
        # Its totals at earlier snapshots, so that marking needs no clock.
        self._past: deque[tuple[float, dict[LabelValues, float]]] = deque()

    def mark(self, events: float = 1, /, **labels: object) -> None:
        self._add(self._number(events, 0), labels)

    def _read(self, now: float) -> Iterator[UserMetric]:
        with self._lock:
            values, past = self._values.copy(), self._past
            if not past or now - past[-1][0] >= 1:
                past.append((now, values))
            while len(past) > 1 and now - past[1][0] >= _RATE_SECONDS:
                past.popleft()
            then, before = past[0]
        for key, value in values.items():
            rate = (value - before.get(key, 0)) / (now - then) if now > then else 0.0
            yield UserMetric(self.name, self._kind, self._help, dict(zip(self._labels, key)), value, rate=rate)


class Histogram(Instrument):
    """How many values were at most each of some bounds, and their sum."""

    _kind = "histogram"
    _suffixes = ("", "_bucket", "_sum", "_count")

    def __init__(self, flow: str, name: str, help: str, labels: Sequence[str], buckets: Sequence[float] | None) -> None:
        super().__init__(flow, name, help, labels)
        bounds = _SECONDS_BUCKETS if buckets is None else buckets
        if not isinstance(bounds, Sequence) or not 0 < len(bounds) <= _MOST_BUCKETS:
            raise FlowError(f"buckets must be a list of 1 to {_MOST_BUCKETS} upper bounds, not {brief(bounds)}")
        self._bounds = [*(float(self._number(bound)) for bound in bounds if bound != inf), inf]
        if any(lower >= upper for lower, upper in pairwise(self._bounds)):
            raise FlowError(f"buckets must rise, and {brief(bounds)} does not")
        self._counts = {key: [0] * len(self._bounds) for key in self._values}

    def observe(self, value: float, /, **labels: object) -> None:
        key, value = self._key(labels), self._number(value)
        with self._lock:
            if key not in self._counts:
                key = self._admit(key)
                self._counts.setdefault(key, [0] * len(self._bounds))
            self._values[key] += value
            self._counts[key][bisect_left(self._bounds, value)] += 1

    def _read(self, now: float) -> Iterator[UserMetric]:
        with self._lock:
            series = [(key, self._values[key], counts.copy()) for key, counts in self._counts.items()]
        for key, total, counts in series:
            buckets = tuple(zip(self._bounds, accumulate(counts)))
            yield UserMetric(self.name, self._kind, self._help, dict(zip(self._labels, key)), total, buckets)


def register(instrument: InstrumentT, known: list[Instrument]) -> InstrumentT:
    for other in known:
        if _series_names(other) & _series_names(instrument):
            raise FlowError(f"the metric {instrument.name!r} clashes with the flow's {other.name!r}: rename one")
    known.append(instrument)
    return instrument


def read_instruments(instruments: Iterable[Instrument], now: float) -> tuple[UserMetric, ...]:
    return tuple(metric for instrument in instruments for metric in instrument._read(now))


def _series_names(instrument: Instrument) -> set[str]:
    name = instrument.name.removesuffix("_total") if "_total" in instrument._suffixes else instrument.name
    return {name + suffix for suffix in instrument._suffixes} | {instrument.name + s for s in instrument._suffixes}


def _require_name(name: str, what: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise FlowError(f"{what} must be up to 100 of a-z, 0-9 and _, and start with a letter, not {brief(name)}")
    return name
