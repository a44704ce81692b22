"""Large values that are in constant use. Moving one to disk frees nothing, since its next record reads it back."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

# A table's id in its step's catalog, and its time if it is a slice.
TableKey = tuple[int, int]

# As a pickle.
LARGE_BYTES = 16 << 10
# So many are remembered whatever their size, and more as long as all of them are small together.
_FEW, _MOST = 16, 256
_SMALL_TOGETHER_BYTES = 16 << 20


class HotValues:
    """Remembers the last large values that one subtask has read from disk. One that is read again is hot.

    It stays in memory, outside the budget, until a checkpoint finds that it was not used while other keys were.
    When more keys take turns than are remembered none is hot, so memory stays bounded.
    """

    def __init__(self) -> None:
        # By table and key: the bytes of each.
        self._hot: dict[TableKey, dict[Any, float]] = {}
        self._read_once: dict[tuple[TableKey, Any], float] = {}

    def __bool__(self) -> bool:
        return bool(self._hot)

    def of(self, table: TableKey) -> Mapping[Any, float]:
        return self._hot.get(table, {})

    @property
    def bytes(self) -> float:
        return sum(sum(sizes.values()) for sizes in self._hot.values())

    def __iter__(self) -> Iterator[tuple[TableKey, Any, float]]:
        return ((table, key, size) for table, sizes in self._hot.items() for key, size in sizes.items())

    def note_read(self, table: TableKey, key: Any, size: float) -> None:
        if self._read_once.pop((table, key), None) is not None:
            self._hot.setdefault(table, {})[key] = size
        elif key not in self.of(table):
            self._read_once[table, key] = size
        while self._read_once and self._too_many(self._read_once.values()):
            del self._read_once[next(iter(self._read_once))]

    def resize(self, table: TableKey, key: Any, size: float) -> None:
        self._hot[table][key] = size

    def cool(self, in_use: Callable[[TableKey, Any], bool]) -> list[TableKey]:
        """Lets go of those that are idle, and of those that no longer fit. Returns their tables."""
        cooled = [(table, key) for table, key, _ in self if not in_use(table, key)]
        for table, key in cooled:
            self._read_once[table, key] = self._remove(table, key)
        while self._too_many(()):
            table, key, _ = next(iter(self))
            self._remove(table, key)
            cooled.append((table, key))
        return [table for table, _ in cooled]

    def forget(self, table: TableKey) -> None:
        self._hot.pop(table, None)

    def _remove(self, table: TableKey, key: Any) -> float:
        size = self._hot[table].pop(key)
        if not self._hot[table]:
            del self._hot[table]
        return size

    def _too_many(self, others: Collection[float]) -> bool:
        count = len(others) + sum(map(len, self._hot.values()))
        return count > _MOST or (count > _FEW and sum(others) + self.bytes > _SMALL_TOGETHER_BYTES)
