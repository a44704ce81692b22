"""A URL serves wherever a savepoint's path does, and in `flowlet state`."""

import asyncio
import os
import subprocess
import sys
import threading

import httpx
import pytest
from obstore.store import from_url

from flowlet import CheckpointError, Savepoints
from flowlet.checkpoint.savepoints import write_savepoint
from flowlet.job import saver
from flowlet.remote import copies
from flowlet.web import dashboard
from tests.checkpoints.parts import Marked
from tests.helpers import until

from .parts import Service, eager_bases, flowlet, objects, refusal, served


def same_as(target):
    copy = Marked()
    copy.marker = target.marker
    return copy


@pytest.mark.parametrize("remote", [False, True])
async def test_a_job_starts_from_a_savepoint_at_a_url(tmp_path, url, remote):
    async with Service(tmp_path / "a", f"{url}/a" if remote else None) as first:
        await first.send((1, "one"))
        await first.job.savepoint(f"{url}/saved")
        with pytest.raises(CheckpointError, match="already exists"):
            await first.job.savepoint(f"{url}/saved")
    await first.job.savepoint(f"{url}/stopped")
    before = objects(f"{url}/saved")
    for name in ("saved", "stopped"):
        options = {"target": same_as(first.target), "job": {"from_savepoint": f"{url}/{name}"}}
        home = f"{url}/from-{name}" if remote else None
        await served(tmp_path / name, home, (2, "two"), **options)
        again = await served(tmp_path / (f"{name}-2" if remote else name), home, **options)
        assert again.final == {1: "one", 2: "two"}
    assert objects(f"{url}/saved") == before
    assert not list((tmp_path / "a").glob(".draft*"))


async def test_a_cancelled_savepoint_leaves_no_copy_on_the_disk(tmp_path, folder, monkeypatch):
    began, cancelled, ended = threading.Event(), threading.Event(), threading.Event()

    def late_write(image, path):
        began.set()
        cancelled.wait(30)
        try:
            return write_savepoint(image, path)
        finally:
            ended.set()

    monkeypatch.setattr(saver, "write_savepoint", late_write)
    async with Service(tmp_path / "a", None) as service:
        saving = asyncio.create_task(service.job.savepoint(folder))
        await until(began.is_set)
        saving.cancel()
        await asyncio.wait([saving])
        cancelled.set()
        await until(ended.is_set)
        await service.send((1, "one"))
    assert not list((tmp_path / "a").glob(".draft*"))


async def test_a_savepoint_of_a_cache_stands_alone(tmp_path, folder):
    first = await served(tmp_path / "a", folder, (1, "one"))
    await flowlet("state", "savepoint", tmp_path / "a", tmp_path / "saved")
    for name in ("saved", "a"):
        options = {"target": same_as(first.target), "job": {"from_savepoint": tmp_path / name}}
        await served(tmp_path / f"from-{name}", None, **options)
        assert (await served(tmp_path / f"from-{name}", None, **options)).final == {1: "one"}


async def test_a_url_that_holds_nothing_is_no_savepoint(tmp_path, s3):
    assert "is not a job's remote or a savepoint" in await refusal(tmp_path / "a", None, job={"from_savepoint": s3})
    nowhere = (tmp_path / "nowhere").as_uri()
    assert "No such file" in await refusal(tmp_path / "a", None, job={"from_savepoint": nowhere})
    assert "No such file" in (await flowlet("state", "info", nowhere)).output
    assert not (tmp_path / "nowhere").exists()


async def test_periodic_savepoints_keep_the_newest_and_leave_other_objects_alone(tmp_path, s3, caplog):
    unfinished = f"savepoint-20200101T000000.000000Z/bases/{1:020}-0a-0"
    for key in ("notes.txt", "savepoint-by-hand/log/1", unfinished):
        from_url(s3).put(key, b"data")
    with caplog.at_level("INFO", "flowlet"):
        async with Service(tmp_path / "a", None, savepoints=Savepoints(s3, every=0.01, keep=2)) as service:
            await service.send((1, "one"))
            await until(lambda: caplog.text.count("wrote a savepoint to s3://") >= 4)
    names = await copies.periodic_savepoints(s3)
    assert 2 <= len(names) <= 3  # The stop may come between a new one and the removal of the oldest.
    assert {"notes.txt", "savepoint-by-hand/log/1"} <= objects(s3).keys() and unfinished not in objects(s3)
    options = {"target": service.target, "job": {"from_savepoint": f"{s3}/{names[-1]}"}}
    assert (await served(tmp_path / "b", None, **options)).final == {1: "one"}


async def test_the_dashboard_saves_to_a_url(tmp_path, s3):
    async with Service(tmp_path / "a", None) as service:
        transport = httpx.ASGITransport(dashboard(service.job, token="t" * 32, savepoints=s3))
        headers = {"Authorization": f"Bearer {'t' * 32}"}
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=headers) as client:
            first, second = [await client.post("/api/jobs/test/savepoint", json={"name": "now"}) for _ in range(2)]
    assert first.json()["path"] == f"{s3}/now"
    assert "already exists" in second.text
    assert "is sound" in (await flowlet("state", "verify", f"{s3}/now")).output


async def test_flowlet_state_reads_the_remote_of_a_running_job_and_leaves_it_the_owner(tmp_path, url, monkeypatch):
    eager_bases(monkeypatch)
    async with Service(tmp_path / "a", url) as service:
        await service.send((1, "one"))
        await service.rows()
        await service.job.checkpoint()
        assert "flow test\ncheckpoint" in (await flowlet("state", "info", url)).stdout
        assert '"one"' in (await flowlet("state", "dump", url, "last")).stdout
        assert f"{url} is sound" in (await flowlet("state", "verify", url)).stdout
        assert (await flowlet("state", "savepoint", url, f"{url}/saved")).exit_code == 0
        assert (await flowlet("state", "savepoint", f"{url}/saved", tmp_path / "saved")).exit_code == 0
        await service.send((2, "two"))
    assert f"a cache of {url}" in (await flowlet("state", "info", tmp_path / "a")).stdout
    assert '"one"' in (await flowlet("state", "dump", tmp_path / "saved", "last")).stdout


async def test_a_reader_starts_over_when_the_owner_collects_what_it_needs(tmp_path, folder, monkeypatch):
    eager_bases(monkeypatch)
    download, tries, loop = copies.download, [], asyncio.get_running_loop()

    async def overtaken(found, *arguments):
        tries.append(found)
        while len(tries) == 1 and f"log/{found.last_segment:020}" in objects(folder):
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(service.send((1, "one")), loop))
        await download(found, *arguments)

    monkeypatch.setattr(copies, "download", overtaken)
    async with Service(tmp_path / "a", folder) as service:
        assert "is sound" in (await flowlet("state", "verify", folder)).stdout
    assert len(tries) > 1


async def test_compact_leaves_nothing_of_a_replaced_value_in_the_remote(tmp_path, url):
    first = await served(tmp_path / "a", url, (1, "to be forgotten"))
    await served(tmp_path / "a", url, (1, "new"), target=first.target)

    def remembers():
        return any(b"forgotten" in bytes(from_url(url).get(key).bytes()) for key in objects(url))

    assert remembers()
    assert f"is a cache of {url}: compact that" in (await flowlet("state", "compact", tmp_path / "a")).output
    assert "bytes are now" in (await flowlet("state", "compact", url)).output
    assert not remembers()
    assert (await served(tmp_path / "a", url, target=first.target)).final == {1: "new"}


def test_the_worker_needs_nothing_but_the_remote(tmp_path, s3):
    (tmp_path / "job.py").write_text(
        "from flowlet import Flow\n"
        "from flowlet.connectors.memory import IterableSource\n"
        "flow = Flow('numbers')\n"
        "flow.source(IterableSource([1, 2])).for_each(print)\n"
    )

    killed = tmp_path / "flowlet-cache-killed"
    killed.mkdir()
    (killed / "pid").write_text("1")

    def run(*flags):
        command = [sys.executable, "-m", "flowlet", "run", "job.py", "--remote", s3, *flags]
        environment = os.environ | {"TMPDIR": str(tmp_path)}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert "must_exist forbids" in run("--must-exist").stderr
    assert run().stdout == "1\n2\n"
    again = run("--must-exist")
    assert (again.returncode, again.stdout) == (0, "") and "has already finished" in again.stderr
    assert not list(tmp_path.glob("flowlet-*"))
