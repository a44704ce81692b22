"""Where one subtask's state belongs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from flowlet.core.clock import Clock
from flowlet.core.pace import Pace

from .store import Store

_LARGEST_CHUNK = 16_384


@dataclass
class Catalog:
    """A step's number in the store, and the name and kind of each of its tables. Its subtasks share it."""

    step: str
    step_id: int
    tables: list[tuple[str, str]] = field(default_factory=list)

    def table_id(self, name: str, kind: str) -> int:
        if (name, kind) not in self.tables:
            self.tables.append((name, kind))
        return self.tables.index((name, kind))


@dataclass
class Home:
    catalog: Catalog
    groups: range
    clock: Clock
    store: Store | None
    _paces: dict[str, Pace] = field(default_factory=dict)

    @property
    def disk(self) -> Store:
        assert self.store is not None, "only a job with checkpoints has entries on disk"
        return self.store

    def in_pieces(self, items: Iterable[Any], work: Callable[[list[Any]], object]) -> Iterator[None]:
        """Hands `items` to `work` in pieces that take about a slice each, and yields between them."""
        pace = self._paces.setdefault(work.__qualname__, Pace(_LARGEST_CHUNK))
        remaining = iter(items)
        while piece := list(islice(remaining, pace.size)):
            started = self.clock.stopwatch()
            work(piece)
            pace.record(len(piece), self.clock.stopwatch() - started)
            yield
