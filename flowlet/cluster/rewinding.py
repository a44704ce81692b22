"""Rewinds all of a job's workers, or none."""

from datetime import datetime

import anyio

from flowlet.checkpoint.manifest import Layout, last_rewind, read_manifest, was_rewound_to
from flowlet.core.times import epoch_ms, to_datetime
from flowlet.plan.planner import Plan

from .stores import Stores


class Rewinding:
    """Decides what one launch of workers rewinds to. Each does so in memory, as one process would.

    Only when all have opened their sources does the job's own store note it, and only then may they write. Every later
    launch names the last time in that note, so a worker that was killed before its first checkpoint does it again.
    """

    def __init__(self, stores: Stores | None, layout: Layout | None, plan: Plan, wanted: datetime | None) -> None:
        self.to = wanted
        self.is_new = False
        self._stores, self._plan, self._noting = stores, plan, anyio.Lock()
        if stores is not None and layout is not None:
            manifest = read_manifest(stores.root)
            self.is_new = wanted is not None and not was_rewound_to(manifest, epoch_ms(wanted))
            if not self.is_new:
                self.to = None if (last_ms := last_rewind(manifest)) is None else to_datetime(last_ms)

    async def commit(self) -> None:
        async with self._noting:
            if self.is_new and self._stores is not None and self.to is not None:
                await self._stores.note_rewind(epoch_ms(self.to), self._plan)
                self.is_new = False
