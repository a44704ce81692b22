"""Keeps keyed state in memory within `cache_bytes`."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from math import inf

from flowlet.core.errors import CheckpointError
from flowlet.core.pace import run_paced
from flowlet.core.retry import backoff_seconds
from flowlet.runtime.execution import Execution
from flowlet.runtime.task import Task
from flowlet.state import eviction
from flowlet.state.table import StateTable

from .history import CheckpointHistory
from .unseen import Unseen
from .writer import CheckpointWriter

# A look costs as much as there are watched tables, so it comes less often beyond so many.
_BETWEEN_LOOKS_SECONDS, _TABLES_PER_LOOK = 0.005, 50
_BETWEEN_DEMANDS_SECONDS = 0.1
# What is over the budget may all be in use. Each eviction that leaves it there doubles the pause, up to this.
_MOST_PATIENCE = 128
# How far state may run over the budget while some of it is on its way out.
_OVERDRAFT_SHARE = 0.25
_LEAST_OVERDRAFT_BYTES = 2 << 20
# A checkpoint waits for at most one transaction, of at most so many quanta of work.
_QUANTA_PER_EVICTION = 100
_FIRST_RETRY_SECONDS = 0.05
_LONGEST_RETRY_SECONDS = 1.0


def retry_pause(failures: int) -> float:
    return backoff_seconds(_FIRST_RETRY_SECONDS, failures, _LONGEST_RETRY_SECONDS)


class Budget:
    """Decides which tables leave memory, and when. State that outgrows the budget demands a checkpoint.

    What fits in one transaction is spilled by the checkpoint itself. The rest is evicted afterwards, while the
    tasks go on; if they are faster than that, or the store fails, they are throttled. An eviction never overlaps
    a checkpoint, and waits until all that checkpoints have encoded is durable.
    """

    def __init__(self, execution: Execution, writer: CheckpointWriter, history: CheckpointHistory) -> None:
        # Checkpoints and evictions alternate.
        self.turn_at_store = asyncio.Lock()
        # Why the latest eviction failed, if it did.
        self.problem: str | None = None
        self._execution = execution
        self._writer = writer
        self._history = history
        self._clock = execution.environment.clock
        self._cache_bytes = writer.options.cache_bytes
        self._overdraft = max(self._cache_bytes * _OVERDRAFT_SHARE, _LEAST_OVERDRAFT_BYTES)
        # Where tasks are throttled. It starts above what was recovered, so that they need not wait for that to leave.
        self._ceiling = inf
        self._throttling = False
        self._writing = False
        self._next_look = -inf
        self._next_demand: float | None = None
        self._patience = 1
        self._heap = execution.environment.heap
        self._unseen = Unseen(self._heap)
        self._eviction = eviction.Eviction()
        self._evicting: Iterator[None] | None = None
        self._failures_in_a_row = 0
        for task in execution.tasks:
            task.call_after_turns(self._look_if_due)

    @property
    def evicting(self) -> bool:
        return self._evicting is not None

    @property
    def waits_for_checkpoint(self) -> bool:
        return self._throttling or self.evicting or any(task.state.unreadable for task in self._execution.tasks)

    def tables_to_spill(self) -> set[StateTable]:
        """Those that the checkpoint being cut should move to disk."""
        # Tables with nothing but deletions in memory lose nothing by it.
        largest, deleting = self._largest_tables(), self._with_tombstones()
        emptied = [t for t in deleting if t.scan_position is None and len(t.tombstones) == t.resident_entries]
        entries, size = eviction.MOST_ENTRIES, float(eviction.MOST_BYTES)
        chosen: set[StateTable] = set()
        for table in chain(largest, emptied):
            if table not in chosen and table.resident_entries <= entries and table.resident_bytes <= size:
                chosen.add(table)
                entries, size = entries - table.resident_entries, size - table.resident_bytes
        return chosen

    @contextmanager
    def writing_checkpoint(self) -> Iterator[None]:
        """Meanwhile no other is demanded, since this one may be enough."""
        self._writing = True
        try:
            yield
        finally:
            self._writing = False

    def after_checkpoint(self) -> None:
        for task in self._execution.tasks:
            task.on_durable()
        if self._evicting is None:
            largest = self._largest_tables()
            work = [self._eviction.purge(table) for table in self._with_tombstones()]
            work += [self._eviction.evict(table) for table in largest if table.saved]
            self._evicting = chain.from_iterable(work) if work else None
        self._unseen.restart(self._records(), sum(task.state.ledger.missed_bytes for task in self._stateful()))
        fits = self._surely_fits and self._patience == 1
        self._next_demand = self._clock.stopwatch() + self._patience * _BETWEEN_DEMANDS_SECONDS
        if not fits:
            self._look()

    async def run(self) -> None:
        while True:
            await self._execution.conditions.until(lambda: self.evicting and not self._writer.changes)
            try:
                async with self.turn_at_store:
                    if not self._writer.changes:
                        await self._evict_some()
            except CheckpointError as error:
                await self._failed(error)
            self._look()

    async def _evict_some(self) -> None:
        await run_paced(self._fill_eviction(), self._clock)
        if self._eviction.changes:
            await self._writer.store.write(self._eviction.changes)
            if self._history.problem == self.problem:
                self._history.problem = None
            self.problem, self._failures_in_a_row = None, 0
        await run_paced(self._eviction.conclude(), self._clock)
        if not self.evicting:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)

    def _fill_eviction(self) -> Iterator[None]:
        assert self._evicting is not None
        for quanta, _ in enumerate(self._evicting, 1):
            if self._eviction.full or quanta == _QUANTA_PER_EVICTION:
                return
            yield
        self._evicting = None

    async def _failed(self, error: CheckpointError) -> None:
        """The entries are still in memory, and the next checkpoint makes a new plan for them."""
        if self.problem != str(error):
            self._execution.environment.log.error("state could not move to disk, which will be tried again: %s", error)
        self.problem = self._history.problem = str(error)
        self._failures_in_a_row += 1
        self._eviction, self._evicting = eviction.Eviction(), iter(())
        await self._clock.sleep(retry_pause(self._failures_in_a_row))
        self._evicting = None
        self._execution.demand.make()

    @property
    def _surely_fits(self) -> bool:
        """While the whole heap fits, so does the state in it. The first look notes where things started."""
        return bool(self._next_demand) and not self._throttling and 0 < self._heap.size() < self._cache_bytes

    def _look_if_due(self) -> None:
        if (now := self._clock.stopwatch()) < self._next_look:
            return
        if self._surely_fits:
            self._next_look = now + _BETWEEN_LOOKS_SECONDS
        else:
            self._look()

    def _look(self) -> None:
        started = self._clock.stopwatch()
        if self._next_demand is None:
            self._next_demand = started + _BETWEEN_DEMANDS_SECONDS
        resident, allowance = self._measure()
        excess, unseen = resident - allowance, self._guess_unseen()
        if excess <= 0:
            self._patience = 1
        with_pending = excess + self._writer.changes.bytes_pending
        self._ceiling = min(self._ceiling, max(0, with_pending) + self._overdraft)
        self._throttle(with_pending + unseen > self._ceiling)
        wanted = self._throttling or (excess + unseen > 0 and started >= self._next_demand)
        if wanted and not (self.evicting or self._writing):
            self._execution.demand.make()
        watched = sum(task.state.ledger.watched for task in self._stateful())
        self._next_look = self._clock.stopwatch() + _BETWEEN_LOOKS_SECONDS * max(1, watched / _TABLES_PER_LOOK)

    def _throttle(self, throttling: bool) -> None:
        if throttling or self._throttling:
            self._throttling = throttling
            for task in self._execution.tasks:
                task.throttle(throttling)

    def _stateful(self) -> list[Task]:
        return [task for task in self._execution.tasks if task.state.tables]

    def _records(self) -> int:
        return sum(task.head.context.counters.records_in for task in self._stateful())

    def _measure(self) -> tuple[float, float]:
        """The bytes that could leave memory, and how much they may be."""
        resident = scanned = 0
        for task in self._stateful():
            ledger = task.state.ledger
            ledger.measure()
            resident, scanned = resident + ledger.bytes, scanned + ledger.scanned_bytes
        return resident - scanned, max(self._cache_bytes - scanned, self._cache_bytes / 4)

    def _guess_unseen(self) -> float:
        if not (tasks := self._stateful()):
            return 0
        known = sum(task.state.ledger.bytes for task in tasks)
        # A write holds its changes twice. Hot values may double before they are weighed again.
        passing = 2 * (self._writer.changes.bytes_pending + self._eviction.changes.bytes_pending)
        passing += round(sum(task.state.scope.hot.bytes for task in tasks))
        unseen = self._unseen.guess(self._records(), known, passing)
        return unseen if unseen and any(task.state.dirty for task in tasks) else 0

    def _resident(self) -> dict[StateTable, int]:
        """As last measured."""
        return {table: size for task in self._stateful() for table, size in task.state.ledger.resident.items()}

    def _with_tombstones(self) -> list[StateTable]:
        return [table for task in self._stateful() for table in task.state.ledger.deleting if table.tombstones]

    def _largest_tables(self) -> list[StateTable]:
        """None if state fits, and otherwise enough to free half the budget. One in a scan must keep its order."""
        resident, allowance = (0, 0) if self._surely_fits else self._measure()
        chosen: list[StateTable] = []
        if resident > allowance:
            sizes = self._resident()
            for table in sorted(sizes, key=sizes.__getitem__, reverse=True):
                if resident > allowance / 2 and table.scan_position is None:
                    chosen.append(table)
                    resident -= sizes[table]
        return chosen
