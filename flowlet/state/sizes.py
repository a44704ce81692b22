"""How much memory entries take, judged from a few of them."""

from collections.abc import Collection, Iterable
from itertools import islice
from typing import Any

from flowlet.core.footprint import extrapolate, footprint

_EFFORT = 32
_SAMPLE = 8
_LOOKS_PER_SAMPLE = 16


class Growth:
    """What a table's changed entries add to its saved ones. It samples when they have doubled, and now and then.

    Slices share one, so that many small ones are not all sampled.
    """

    __slots__ = ("_looks", "_per_entry", "_sampled_entries")

    def __init__(self) -> None:
        self._per_entry = 0.0
        self._sampled_entries = self._looks = 0

    def per_entry(
        self, changed: dict[Any, Any], saved: dict[Any, Any], saved_size: float, index_size: int, hot: Collection[Any]
    ) -> float:
        count = len(changed)
        self._looks += 1
        if count > 2 * self._sampled_entries or (count and self._looks >= _LOOKS_PER_SAMPLE):
            newest = list(islice((entry for entry in reversed(changed.items()) if entry[0] not in hot), _SAMPLE))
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
    return [footprint(list(entry), _EFFORT, seen) for entry in entries]
