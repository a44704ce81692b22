"""What operators tell the metrics and the diagnosis.

Each probe has a fixed size, and runs no Python code for a single record. Its reading methods copy before they
iterate, since they may be on another thread.
"""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import sub
from time import monotonic
from typing import Any, NamedTuple

from flowlet.core.event_time import TimeRules
from flowlet.state.ledger import StateSize

from .splits import Split

_ENOUGH_KEYS = 512
_BETWEEN_KEY_SAMPLES_SECONDS = 0.005
# The stride for batches up to each size, and beyond. Keys that come in turn seldom fall into step with a prime.
_BATCH_SIZES = (64, 448, 2048, 32_768)
_STRIDES = (1, 7, 31, 509, 16_381)
_GOLDEN_RATIO = 0.6180339887

_SECONDS_KEPT_APART = 60
# Each is 5% above the one before, from a millisecond to beyond the range of event time.
_BOUNDS_MS = sorted({round(1.05**power) for power in range(900)})


class KeySample:
    """A few keys from each of the latest batches, or from some of them when they come fast."""

    __slots__ = ("_batches", "_due", "_phase", "_size")

    def __init__(self) -> None:
        # The sampled keys of each, and how many records one of them stands for.
        self._batches: deque[tuple[list[Any], int]] = deque()
        self._size = 0
        self._due = self._phase = 0.0

    def note(self, keys: list[Any]) -> None:
        now, batches = monotonic(), self._batches
        if now < self._due or not len(keys):
            return
        stride = _STRIDES[bisect_left(_BATCH_SIZES, len(keys))]
        self._phase = (self._phase + _GOLDEN_RATIO) % 1
        sampled = list(keys[int(self._phase * stride) :: stride])
        batches.append((sampled, stride))
        self._size += len(sampled)
        while self._size - len(batches[0][0]) >= _ENOUGH_KEYS:
            self._size -= len(batches.popleft()[0])
        if self._size >= _ENOUGH_KEYS:
            self._due = now + _BETWEEN_KEY_SAMPLES_SECONDS

    def __len__(self) -> int:
        return self._size

    def records_by_key(self) -> Counter[Any]:
        """An estimate, over the sampled batches."""
        records: Counter[Any] = Counter()
        for keys, stride in list(self._batches):
            for key in keys:
                records[key] += stride
        return records


@dataclass(slots=True)
class _Second:
    began: float
    worst_ms: int = 0
    # By index in the bounds.
    counts: Counter[int] = field(default_factory=Counter)


class Lateness:
    """How far behind the watermark the late records were: second by second, and the older ones together."""

    __slots__ = ("_seconds",)

    def __init__(self) -> None:
        self._seconds: list[_Second] = []

    def note(self, timestamps: Iterable[int], watermarks: Iterable[int], now: float) -> None:
        seconds, behind = self._seconds, list(map(sub, watermarks, timestamps))
        if not seconds or not 0 <= now - seconds[-1].began < 1:
            seconds.append(_Second(now))
            if len(seconds) > _SECONDS_KEPT_APART:
                oldest = seconds.pop(0)
                seconds[0].counts += oldest.counts
                seconds[0].worst_ms = max(seconds[0].worst_ms, oldest.worst_ms)
        seconds[-1].worst_ms = max(seconds[-1].worst_ms, max(behind))
        seconds[-1].counts.update(map(partial(bisect_left, _BOUNDS_MS), behind))

    def latest(self, records: int) -> Counter[int]:
        """Counts at least so many of the latest, by the milliseconds that they were behind at most."""
        found: Counter[int] = Counter()
        for second in self._seconds[::-1]:
            if found.total() >= records:
                break
            for index, count in dict(second.counts).items():
                found[min(_BOUNDS_MS[index], second.worst_ms)] += count
        return found


class OperatorStats(NamedTuple):
    """One subtask's figures. Each of those with a default is for some kinds of step only."""

    output_watermark: int
    idle: bool
    state: StateSize
    lateness: Lateness
    keys: KeySample | None = None
    # How many calls may run at once, in all and for one key.
    concurrency: int | None = None
    per_key: int | None = None
    event_time: TimeRules | None = None
    own_watermarks: bool = False
    splits: Sequence[tuple[str, Split]] = ()
