"""What operators note for the diagnosis. Each probe has a fixed size, and runs no Python code for a single record."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable
from functools import partial
from operator import sub
from typing import Any

_SAMPLED_BATCHES = 128
# The stride for batches up to each size, and beyond. Keys that come in turn seldom fall into step with a prime.
_BATCH_SIZES = (24, 192, 2048, 32_768)
_STRIDES = (1, 7, 61, 1021, 16_381)
_GOLDEN_RATIO = 0.6180339887

# Each is 5% above the one before, from a millisecond to beyond the range of event time.
_BOUNDS_MS = sorted({round(1.05**power) for power in range(900)})


class KeySample:
    """A few keys from each of the latest batches."""

    __slots__ = ("_batches", "_phase")

    def __init__(self) -> None:
        # The sampled keys of each, and how many records one of them stands for.
        self._batches: deque[tuple[list[Any], int]] = deque(maxlen=_SAMPLED_BATCHES)
        self._phase = 0.0

    def note(self, keys: list[Any]) -> None:
        stride = _STRIDES[bisect_left(_BATCH_SIZES, len(keys))]
        self._phase = phase = (self._phase + _GOLDEN_RATIO) % 1
        self._batches.append((keys[int(phase * stride) :: stride], stride))

    def __len__(self) -> int:
        return sum(len(keys) for keys, _ in self._batches)

    def records_by_key(self) -> Counter[Any]:
        """An estimate, over the sampled batches."""
        records: Counter[Any] = Counter()
        for keys, stride in self._batches:
            for key in keys:
                records[key] += stride
        return records


class Lateness:
    """How far behind the watermark the late records were."""

    __slots__ = ("_counts", "worst_ms")

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self.worst_ms = 0

    def note(self, timestamps: Iterable[int], watermarks: Iterable[int]) -> None:
        behind = list(map(sub, watermarks, timestamps))
        self.worst_ms = max(self.worst_ms, max(behind))
        self._counts.update(map(partial(bisect_left, _BOUNDS_MS), behind))

    def records_by_bound(self) -> Counter[int]:
        """How many there have been, by the milliseconds that they were behind at most."""
        return Counter({_BOUNDS_MS[index]: count for index, count in self._counts.items()})
