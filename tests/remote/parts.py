"""What the tests of remotes share."""

import asyncio

from obstore.store import from_url

from flowlet import Flow, agg
from flowlet.connectors.app import Inbox
from tests.checkpoints.parts import Marked, at_rest, job_in


class Service:
    """Keeps the last value for each key, and publishes every record. `options` are those of Checkpoints."""

    def __init__(self, directory, remote, target=None, *, name="test", confirm_timeout=30, **options):
        flow, self.inbox, self.target = Flow(name), Inbox(confirm_timeout=confirm_timeout), target or Marked()
        records = flow.source(self.inbox, name="in")
        records.key_by(0).aggregate(agg.Last(1), name="last")
        records.sink(self.target, name="out")
        self.job = job_in(directory, flow, batch_size=100, capacity=200, remote=remote, **options)

    async def __aenter__(self):
        await self.job.__aenter__()
        return self

    async def __aexit__(self, *error):
        await self.job.__aexit__(*error)

    async def send(self, *records):
        await asyncio.gather(*map(self.inbox.send, records))

    async def rows(self):
        await at_rest(self.job)
        return {key: value async for key, value in self.job.table("last").items()}

    async def crash(self):
        await self.job._supervisor.abort_and_join()


def objects(url):
    """Their sizes by key."""
    return {each["path"]: each["size"] for each in from_url(url).list().collect()}
