"""What the metrics, the API, the diagnosis and the worker say of a remote."""

import asyncio
import logging
from contextlib import asynccontextmanager

import pytest
from obstore.store import S3Store
from rich.console import Console

from flowlet import CheckpointError, Checkpoints, FencedError, Job, Restart
from flowlet.cli import worker
from flowlet.cli.bar import show_bars
from flowlet.cli.summary import summary
from flowlet.core.log import Log
from flowlet.remote.download import _Download
from flowlet.remote.folder import Folder
from flowlet.web import dashboard
from tests.checkpoints.parts import Marked, piped
from tests.diagnosis.parts import finding
from tests.helpers import Scripted, rounds, until
from tests.web.parts import client_of

from .minio import BUCKET, PASSWORD, USER, login
from .parts import Service, away, objects


@asynccontextmanager
async def amid_a_download(tmp_path, url, monkeypatch):
    """Gives a job that has a part of its state. It gets the rest, and starts, at the end of the block."""
    async with Service(tmp_path / "a", url) as first:
        await first.send((1, "one"))
    gate, take = asyncio.Event(), _Download._take_segment
    job = Service(tmp_path / "b", url, first.target).job

    async def held(self, body):
        if self._counters.downloaded_bytes:
            await gate.wait()
        await take(self, body)

    monkeypatch.setattr(_Download, "_take_segment", held)
    starting = asyncio.create_task(job.__aenter__())
    try:
        await until(lambda: (remote := job.metrics().checkpoints.remote) and remote.downloaded_bytes)
        yield job
    finally:
        gate.set()
        await starting
        await job.stop()


async def probes(job):
    client = client_of(dashboard(job))
    return [(await client.get(path)).status_code for path in ("/healthz", "/readyz")]


async def text_of(job, path):
    return (await client_of(dashboard(job)).get(path)).raise_for_status().text


async def test_uploads_are_counted_everywhere_and_are_no_finding(tmp_path, folder):
    async with Service(tmp_path / "a", folder) as service:
        await service.send((1, "one"))
        assert service.job.diagnose() == [] and await probes(service.job) == [200, 200]
    job, stored = service.job, sum(objects(folder).values())
    remote = job.metrics().checkpoints.remote
    assert (remote.url, remote.backlog_bytes, remote.download_bytes, remote.problem) == (folder, 0, 0, None)
    assert 0 < remote.uploaded_bytes <= stored
    scrape = await text_of(job, "/metrics")
    assert f'flowlet_remote_uploaded_bytes_total{{job_name="test"}} {remote.uploaded_bytes}.0' in scrape
    assert 'phase="upload"' in scrape
    assert f'"url":"{folder}","uploaded_bytes":{remote.uploaded_bytes},' in await text_of(job, "/api/jobs")
    assert summary(job, 1).endswith(f"{remote.uploaded_bytes:,} uploaded, {remote.stored_bytes:,} stored")


async def test_a_job_without_a_remote_shows_none(tmp_path):
    async with Service(tmp_path, None) as service:
        await service.send((1, "one"))
    scrape = await text_of(service.job, "/metrics")
    assert 'phase="write"' in scrape and 'phase="upload"' not in scrape and "flowlet_remote" not in scrape
    assert service.job.metrics().checkpoints.remote is None and "remote" not in summary(service.job, 1)


async def test_an_outage_is_blamed_on_the_remote_and_not_on_the_disk(tmp_path, folder):
    async with Service(tmp_path / "a", folder) as service:
        job = service.job
        with away(tmp_path):
            with pytest.raises(CheckpointError):
                await job.checkpoint()
            job._supervisor.observer.remote.problem = f"cannot list {folder}: it is away"
            [found] = job.diagnose()
            assert (found.step, found.problem) == ("checkpoints", "uploads to the remote fail")
            assert folder in found.evidence and "network" in found.advice and "free space" not in found.advice
            assert await probes(job) == [200, 503] and "not uploaded" in summary(job, 1)
        job._supervisor.observer.remote.problem = None
        await job.checkpoint()
        assert job.diagnose() == []


async def test_a_restart_that_waits_for_its_remote_says_so(tmp_path, folder):
    source, sink = Scripted(), Marked()
    sink.encode = lambda records: [1 / record for record in records]
    options = Checkpoints(tmp_path / "a", interval=None, remote=folder)
    async with Job(piped(source, sink), checkpoints=options, restart=Restart(1, backoff=0)) as job:
        with away(tmp_path):
            with pytest.raises(CheckpointError):
                await job.checkpoint()
            source.add(0)
            await until(lambda: job.status == "restarting")
            _, found = job.diagnose()
            assert found.problem == "the restart waits for the remote" and folder in found.evidence
            assert await probes(job) == [200, 503]
            await job.stop()


async def test_an_upload_that_hangs_is_named(tmp_path, folder, monkeypatch):
    service, gate, create = Service(tmp_path / "a", folder), asyncio.Event(), Folder.create
    service.job._supervisor.observer.sample_seconds = 0.02

    async def held(*arguments):
        await gate.wait()
        return await create(*arguments)

    async with service, asyncio.TaskGroup() as tasks:
        monkeypatch.setattr(Folder, "create", held)
        tasks.create_task(service.job.checkpoint())
        try:
            while f"its upload to {folder}" not in (found := await finding(service.job, "are slow")).evidence:
                pass  # On a loaded machine the disk may be the first to be slow.
            assert "behind" in found.evidence and "network" in found.advice
        finally:
            gate.set()


async def test_a_remote_that_refuses_to_delete_is_a_finding_but_leaves_the_job_ready(tmp_path, folder, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Folder, "_delete_files", refuse)
    async with Service(tmp_path / "a", folder) as service:
        await until(lambda: service.job.metrics().checkpoints.remote.problem)
        [found] = service.job.diagnose()
        assert "the remote grows" in found.problem and "Permission denied" in found.evidence
        assert "permission to delete" in found.advice and await probes(service.job) == [200, 200]


async def test_a_copy_that_was_taken_over_is_not_told_to_start_again(tmp_path, folder):
    with pytest.raises(FencedError):
        async with Service(tmp_path / "a", folder) as old, Service(tmp_path / "b", folder):
            await asyncio.gather(old.job.checkpoint(), return_exceptions=True)
    [found] = old.job.diagnose()
    assert "Do not start this copy again" in found.advice


async def test_a_download_shows_its_progress_while_the_job_is_alive_and_not_ready(
    tmp_path, folder, monkeypatch, capsys, caplog
):
    caplog.set_level(logging.INFO, "flowlet")
    monkeypatch.setattr(worker, "_PROGRESS_SECONDS", 0)
    monkeypatch.setattr(Console, "is_terminal", True)
    for name, value in {"TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    async with amid_a_download(tmp_path, folder, monkeypatch) as job:
        remote = job.metrics().checkpoints.remote
        assert 0 < remote.downloaded_bytes < remote.download_bytes
        assert job.diagnose() == [] and await probes(job) == [200, 503]
        for show in (show_bars(job), worker._show_progress(job, Log("test"))):
            showing = asyncio.create_task(show)
            await rounds()
            showing.cancel()
            await asyncio.wait([showing])
        terminal = capsys.readouterr().err
        assert "download" in terminal and f"{remote.downloaded_bytes} bytes of" in terminal
        assert "records" not in terminal and "0 read" not in caplog.text
        assert f"starting: {remote.downloaded_bytes} of {remote.download_bytes:,} bytes downloaded" in caplog.text
    assert f"remote: {job.metrics().checkpoints.remote.download_bytes:,} bytes downloaded" in summary(job, 1)


async def test_the_keys_of_a_store_reach_no_page_and_no_log(tmp_path, minio, caplog):
    caplog.set_level(logging.DEBUG, "flowlet")
    keys = {"access_key_id": USER, "secret_access_key": PASSWORD, "endpoint": login(minio.port)["AWS_ENDPOINT_URL"]}
    store = S3Store(BUCKET, prefix=tmp_path.name, client_options={"allow_http": True}, **keys)
    async with Service(tmp_path, store) as service:
        await service.send((1, "one"))
        service.target.problem = f"refused {USER} with {PASSWORD}"
        paths = ["/metrics", *(f"/api/jobs/test{path}" for path in ("", "/config", "/checkpoints", "/errors"))]
        shown = "".join([await text_of(service.job, path) for path in paths])
    assert 'S3Store>"' in shown and tmp_path.name in service.job.metrics().checkpoints.remote.url
    shown += caplog.text + summary(service.job, 1) + repr(service.job.metrics().checkpoints)
    assert "refused *** with ***" in shown and USER not in shown and PASSWORD not in shown
