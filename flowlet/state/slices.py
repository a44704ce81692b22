"""State that is filed by time, and dropped a whole instant at once."""

from bisect import bisect_left, insort
from collections.abc import Callable

from .table import StateTable


class Slices:
    """`{time: {key: value}}`, in time order in memory and on disk."""

    kind = "slices"

    def __init__(self, create: Callable[[int], StateTable], discard: Callable[[int], None]) -> None:
        self.times: list[int] = []
        self.tables: dict[int, StateTable] = {}
        self._create = create
        self._discard = discard

    def at(self, time: int) -> StateTable:
        table = self.tables.get(time)
        if table is None:
            table = self.tables[time] = self._create(time)
            insort(self.times, time)
        return table

    def drop(self, time: int) -> None:
        del self.tables[time]
        del self.times[bisect_left(self.times, time)]
        self._discard(time)
