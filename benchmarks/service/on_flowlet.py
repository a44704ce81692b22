"""The service's store as a shared job. Reads are fresh, as a database's are."""

import os

from benchmarks.service.flow import build, dump
from flowlet import Checkpoints, Job


class Store:
    def __init__(self):
        flow, self._inbox = build()
        self._job = Job(flow, checkpoints=Checkpoints(os.environ["SERVICE_STATE"]), shared=True)
        self._totals, self._top = self._job.table("totals"), self._job.table("top")

    def open(self):
        return self._job

    async def add(self, events):
        await self._inbox.send_many(events)

    async def total(self, customer):
        value = await self._totals.get(customer, fresh=True)
        return value and (value["events"], value["amount"])

    async def top(self):
        rows = await self._top.get("all", fresh=True) or []
        return [(row.key, row.value["events"], row.value["amount"]) for row in rows]

    async def dump(self):
        return await dump(self._job, fresh=True)
