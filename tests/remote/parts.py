"""What the tests of remotes share."""

import asyncio
from contextlib import contextmanager

import pytest
from click.testing import CliRunner
from obstore.store import from_url

from flowlet import Checkpoints, Flow, Job, StateError, agg
from flowlet.cli import main
from flowlet.connectors.app import Inbox
from flowlet.remote import backlog, download, layout, store
from flowlet.remote.layout import CLAIM
from tests.checkpoints.parts import Marked, at_rest


class Service:
    """Keeps the last value for each key, and publishes every record. `options` go to Checkpoints, `job` to Job."""

    def __init__(self, directory, remote, target=None, *, name="test", confirm_timeout=30, job=None, **options):
        flow, self.inbox, self.target = Flow(name), Inbox(confirm_timeout=confirm_timeout), target or Marked()
        records = flow.source(self.inbox, name="in")
        records.key_by(0).aggregate(agg.Last(1), name="last")
        records.sink(self.target, name="out")
        checkpoints = Checkpoints(directory, remote=remote, **{"interval": None} | options)
        self.job = Job(flow, checkpoints=checkpoints, batch_size=100, capacity=200, **job or {})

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


def segments(url):
    return sorted(key for key, size in objects(url).items() if key.startswith("log/") and size != len(CLAIM))


async def served(directory, remote, *records, target=None, **options):
    """Runs the service until it has taken the records, and returns it with its `final` rows."""
    async with Service(directory, remote, target, **options) as service:
        await service.send(*records)
        service.final = await service.rows()
    return service


async def refusal(directory, remote, **options):
    with pytest.raises(StateError) as caught:
        await served(directory, remote, **options)
    return str(caught.value)


def eager_bases(monkeypatch):
    """A few records then make bases, segments with parts, and collections."""
    monkeypatch.setattr(store, "_SEGMENT_WEIGHT", store._LEAST_OUTDATED_BYTES // 3)
    monkeypatch.setattr(backlog, "_FRAME_BYTES", 500)
    monkeypatch.setattr(layout, "PART_BYTES", 6000)
    monkeypatch.setattr(download, "_PARTS_BETWEEN_SYNCS", 2)


async def flowlet(*arguments):
    return await asyncio.to_thread(CliRunner().invoke, main, list(map(str, arguments)))


@contextmanager
def away(tmp_path):
    """An outage of the `folder` remote."""
    (tmp_path / "remote").rename(tmp_path / "away")
    try:
        yield
    finally:
        (tmp_path / "away").rename(tmp_path / "remote")
