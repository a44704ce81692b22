"""Reading the tables of a job of several workers from its supervisor's process."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import anyio

from flowlet.core.errors import FlowletError, JobError
from flowlet.core.peer import Peer
from flowlet.job.live_rows import Breaks
from flowlet.job.live_tables import Unfilled, table_names, unfilled, unreadable
from flowlet.job.peer_tables import PeerRows, PeerTables
from flowlet.job.readers import size_of
from flowlet.job.views import NamedTable, TableView, name_of
from flowlet.plan.planner import Plan

from .workers import Workers

# The limits on what the workers hand over of their tables before their processes end.
_KEPT_BYTES = 32 << 20
_HAND_OVER_SECONDS = 10


class ClusterTables(PeerTables):
    """Knows which workers can be asked, and keeps the last rows of each table that has a view when they have gone."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.graph.name)
        self._workers_of = {name: plan.steps[name].node.workers for name in table_names(plan)}
        self._viewed: dict[str, PeerRows] = {}
        self._workers: Workers | None = None
        self._ran = False
        # The tables whose rows may still be on their way between workers. None until the workers have said.
        self._unfilled: set[str] | None = None
        # By table, the last rows of each worker, or why they are not known. None if it was never filled.
        self._kept: dict[str, list[dict[Any, bytes | None]] | str | None] = {}

    def view(self, table: NamedTable[Any, Any] | str) -> TableView[Any, Any]:
        name = name_of(table, self.job, self._workers_of)
        return TableView(self._viewed.setdefault(name, PeerRows(self, name, self._workers_of[name])))

    def open(self) -> None:
        super().open()
        self._ran, self._kept, self._unfilled = False, {}, None

    @asynccontextmanager
    async def reading(self, workers: Workers) -> AsyncIterator[None]:
        """Their processes must outlast the block."""
        self._workers = workers
        self.changes.notify()
        try:
            yield
            self._ran = True
            await self._hand_over(workers)
        finally:
            self._workers = None
            workers.changes.notify()

    @property
    def has_last_values(self) -> bool:
        return self._ran and self.failure is None

    def note_unfilled(self, names: set[str]) -> None:
        self._unfilled = names
        self.changes.notify()

    async def filled(self, name: str) -> None:
        await self.changes.until(lambda: self.closed or (self._unfilled is not None and name not in self._unfilled))
        if self.failure is None and name in (self._unfilled or ()):
            raise unfilled(self.job, name)

    async def reach(self, index: int) -> Peer | None:
        await self.changes.until(lambda: self._workers or self.closed)
        if (workers := self._workers) is None:
            return None
        await workers.changes.until(lambda: workers.up[index] or self._workers is not workers)
        return workers.handles[index] if self._workers is workers else await self.reach(index)

    def last_rows(self, name: str, index: int) -> dict[Any, bytes | None]:
        if self.failure is not None:
            raise unreadable(self.job, self.failure) from self.failure
        otherwise = "no view of it was made before the end" if self._ran else "the job was cut short"
        if (kept := self._kept.get(name, otherwise)) is None:
            raise unfilled(self.job, name)
        if isinstance(kept, str):
            raise JobError(
                f"the job {self.job!r} has ended, and the table {name!r} has gone with its workers, because {kept}. "
                "Read it while the job runs, sink its changes(), or look at the checkpoint with `flowlet state dump`"
            )
        return kept[index]

    async def _hand_over(self, workers: Workers) -> None:
        self._kept = dict.fromkeys(self._viewed, "they did not hand it over in time")
        with anyio.move_on_after(_HAND_OVER_SECONDS if all(workers.outcomes) else 0):
            self.end_watches()
            await self.changes.until(lambda: not self.following)
            for name in list(self._kept):
                try:
                    self._kept[name] = await _copy(self._viewed[name], self._workers_of[name])
                except Unfilled:  # The job had finished before.
                    self._kept[name] = None


async def _copy(rows: PeerRows, workers: int) -> list[dict[Any, bytes | None]] | str:
    """Each worker's rows in the order of a listing, or why they cannot be had."""
    kept: list[dict[Any, bytes | None]] = [{} for _ in range(workers)]
    room, breaks = _KEPT_BYTES, Breaks()
    try:
        for index, own in enumerate(kept):
            async with aclosing(rows.listing(index)) as listing:
                async for row in listing:
                    if (room := room - size_of(row)) < 0:
                        return f"it is larger than {_KEPT_BYTES >> 20} MiB"
                    own[row[0]] = row[1]
                    await breaks.take()
    except Unfilled:
        raise
    except FlowletError as error:
        return "they no longer had all of it in memory" if isinstance(error, JobError) else str(error)
    return kept
