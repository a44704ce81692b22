"""Where one subtask's state belongs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, repeat
from typing import Any

from flowlet.core.clock import Clock
from flowlet.core.pace import Pace
from flowlet.store.base import Store

from .hot import HotValues, TableKey
from .reads import Reads

_LARGEST_CHUNK = 16_384
_MOST_FREED_AT_ONCE = 50_000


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
class StateScope:
    """What a subtask's tables share: their step, their key groups and the store."""

    catalog: Catalog
    groups: range
    clock: Clock
    store: Store | None
    # What is left to do of `discard`. The task does a piece in each turn.
    garbage: list[Iterator[None]] = field(default_factory=list)
    hot: HotValues = field(default_factory=HotValues)
    reads: Reads = field(default_factory=Reads)
    # Tables, by id and time. Those that may have changed since they were measured, and those in a scan.
    touched: dict[TableKey, None] = field(default_factory=dict)
    scanning: dict[TableKey, None] = field(default_factory=dict)
    _paces: dict[str, Pace] = field(default_factory=dict)

    @property
    def disk(self) -> Store:
        assert self.store is not None, "only a job with checkpoints has entries on disk"
        return self.store

    def in_pieces(self, items: Iterable[Any], work: Callable[[list[Any]], object]) -> Iterator[None]:
        """Hands `items` to `work` in pieces that take about a quantum each, and yields between them."""
        pace = self._paces.setdefault(work.__qualname__, Pace(_LARGEST_CHUNK))
        remaining = iter(items)
        while piece := list(islice(remaining, pace.size)):
            started = self.clock.stopwatch()
            work(piece)
            pace.record(len(piece), self.clock.stopwatch() - started)
            yield

    def discard(self, entries: dict[Any, Any] | set[Any]) -> None:
        """Takes a container that nobody uses any more. Freeing a large one at once would hold the event loop."""
        if len(entries) <= _MOST_FREED_AT_ONCE:
            return
        pop = entries.popitem if isinstance(entries, dict) else entries.pop

        def free(piece: list[None]) -> None:
            for _ in piece:
                pop()

        self.garbage.append(self.in_pieces(repeat(None, len(entries)), free))

    def sweep(self) -> None:
        if next(self.garbage[-1], True):
            self.garbage.pop()
