"""How much memory entries take, judged from a few of them."""

import gc
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from sys import getsizeof
from types import FunctionType, ModuleType
from typing import Any

_FLAT = frozenset({str, bytes, int, float})
_MOST_PARTS = 16
# About how many parts of one entry are looked at on each level.
_EFFORT = 32
_DEEPEST = 6
_ALIGNMENT = 16
_SAMPLE = 8
_LOOKS_PER_SAMPLE = 16


class Growth:
    """What a table's changed entries add to its saved ones. It samples when they have doubled, and now and then."""

    __slots__ = ("_looks", "_per_entry", "_sampled_entries")

    def __init__(self) -> None:
        self._per_entry = 0.0
        self._sampled_entries = self._looks = 0

    def per_entry(self, changed: dict[Any, Any], saved: dict[Any, Any], saved_size: float, index_size: int) -> float:
        count = len(changed)
        self._looks += 1
        if count > 2 * self._sampled_entries or (count and self._looks >= _LOOKS_PER_SAMPLE):
            newest = list(islice(reversed(changed.items()), _SAMPLE))
            growth = [
                max(0, size - saved_size) if key in saved else size + index_size
                for (key, _), size in zip(newest, footprints(newest))
            ]
            self._per_entry = extrapolate(growth, count) / count
            self._sampled_entries, self._looks = count, 0
        return self._per_entry

    def restart(self) -> None:
        self._sampled_entries = 0


def footprints(entries: Iterable[tuple[object, object]]) -> list[float]:
    """The bytes of each key with its value. An object that several share counts for the first."""
    seen: set[int] = set()
    return [sum(_footprint(part, _EFFORT, _DEEPEST, seen) for part in entry) for entry in entries]


def extrapolate(sample: Sequence[float], count: int) -> float:
    """The sum of `count` sizes. The sample's largest may be the only one of its kind, so it counts once."""
    if len(sample) < 2:
        return sum(sample) * count
    largest = max(sample)
    return largest + (sum(sample) - largest) / (len(sample) - 1) * (count - 1)


def _footprint(value: object, effort: int, depth: int, seen: set[int]) -> float:
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if isinstance(value, (type, FunctionType, ModuleType)):
        return 0
    size = -(-getsizeof(value, 0) // _ALIGNMENT) * _ALIGNMENT
    if type(value) in _FLAT or not depth:
        return size
    parts, count = _parts(value)
    sample = list(islice(parts, min(max(effort, 2), _MOST_PARTS)))
    return size + extrapolate([_footprint(part, effort // len(sample), depth - 1, seen) for part in sample], count)


def _parts(value: object) -> tuple[Iterable[object], int]:
    """Asks the built-in type, so that no method of the user's runs."""
    if isinstance(value, dict):
        return chain.from_iterable(dict.items(value)), 2 * dict.__len__(value)
    for kind in (tuple, list, set, frozenset, deque):
        if isinstance(value, kind):
            return kind.__iter__(value), kind.__len__(value)  # type: ignore[arg-type]
    referents = gc.get_referents(value)
    return referents, len(referents)
