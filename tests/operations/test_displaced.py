"""A state directory that is moved, replaced or deleted under a running job."""

import asyncio
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from flowlet import CheckpointError, Checkpoints, Flow, FlowError, StateError, agg
from flowlet.cli import main
from flowlet.connectors.app import Inbox, InboxUnconfirmed
from tests.checkpoints.parts import Marked, at_rest, finish, job_in, piped
from tests.helpers import until


def service(directory, confirm_timeout=30):
    flow, inbox, target = Flow("test"), Inbox(confirm_timeout=confirm_timeout), Marked()
    records = flow.source(inbox, name="in")
    records.key_by(0).aggregate(agg.Last(1), name="last")
    records.sink(target, name="out")
    return job_in(directory, flow, batch_size=100, capacity=200), inbox, target


async def rows_in(directory):
    job, _, target = service(directory)
    target.open = lambda context: asyncio.sleep(0)
    async with job:
        await at_rest(job)
        return len([row async for row in job.table("last").items()])


async def test_a_job_whose_directory_was_moved_leaves_the_next_job_at_that_path_alone(tmp_path):
    old, old_inbox, _ = service(tmp_path / "state")
    async with old:
        await old_inbox.send((0, "old"))
        (tmp_path / "state").rename(tmp_path / "aside")
        new, new_inbox, _ = service(tmp_path / "state")
        async with new:
            await asyncio.gather(*(new_inbox.send((key, bytes(1000))) for key in range(300)))
        files = {path.name: path.read_bytes() for path in (tmp_path / "state").iterdir()}
    assert {path.name: path.read_bytes() for path in (tmp_path / "state").iterdir()} == files
    assert (await rows_in(tmp_path / "state"), await rows_in(tmp_path / "aside")) == (300, 1)


async def test_a_stopped_job_does_not_save_the_store_of_the_next_job_at_its_path(tmp_path):
    async with service(tmp_path / "state")[0] as old:
        (tmp_path / "state").rename(tmp_path / "aside")
    async with service(tmp_path / "state")[0]:
        pass
    with pytest.raises(CheckpointError, match="another job's store"):
        await old.savepoint(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


async def test_savepoints_of_a_stopped_job_and_its_next_start_take_turns(tmp_path):
    job, inbox, _ = service(tmp_path / "state")
    async with job:
        await inbox.send((1, "row"))
    saved = asyncio.gather(*[job.savepoint(tmp_path / name) for name in "abc"])
    await asyncio.sleep(0)
    async with job:
        await saved
    assert [await rows_in(tmp_path / name) for name in "abc"] == [1, 1, 1]


def replace_the_store(directory):
    shutil.copy(directory / "state.mdb", directory / "backup").rename(directory / "state.mdb")


@pytest.mark.parametrize(
    "displace",
    [
        shutil.rmtree,
        lambda directory: directory.rename(directory.with_name("aside")),
        lambda directory: (directory / "state.mdb").unlink(),
        lambda directory: (directory / "lock").unlink(),
        replace_the_store,
    ],
)
async def test_nothing_is_confirmed_or_published_and_the_job_says_why(tmp_path, displace, caplog):
    job, inbox, target = service(tmp_path / "state", confirm_timeout=0.05)
    async with job:
        await inbox.send((0, "before"), durable=False)
        await at_rest(job)
        await job.checkpoint()
        await until(lambda: target.items)
        displace(tmp_path / "state")
        with pytest.raises(InboxUnconfirmed):
            await inbox.send((1, "after"))
        await at_rest(job)
        with pytest.raises(CheckpointError):
            await job.checkpoint()
        assert job.status == "unhealthy" and "moved, replaced or deleted" in job.problems["checkpoints"]
    assert job.status == "stopped" and "without a last checkpoint" in caplog.text
    assert target.items == [(0, "before")]


async def test_the_job_goes_on_when_its_directory_is_moved_back(tmp_path):
    job, inbox, target = service(tmp_path / "state")
    async with job:
        (tmp_path / "state").rename(tmp_path / "aside")
        sending = asyncio.create_task(inbox.send((1, "waited")))
        await until(lambda: job.problems)
        (tmp_path / "aside").rename(tmp_path / "state")
        await sending
    assert target.items == [(1, "waited")]


async def test_the_end_of_the_input_is_a_failure_since_its_output_cannot_be_published(tmp_path):
    job, inbox, target = service(tmp_path / "state")
    with pytest.raises(CheckpointError, match="moved, replaced or deleted"):
        async with job:
            shutil.rmtree(tmp_path / "state")
            await inbox.send((1, "lost"), durable=False)
            await inbox.close()
            await job.wait()
    assert target.items == []


async def test_a_standby_does_not_start_afresh_when_the_directory_is_moved(tmp_path, caplog):
    caplog.set_level("INFO")
    async with service(tmp_path / "state")[0]:
        standby = asyncio.create_task(finish(job_in(tmp_path / "state", piped(Inbox(), Marked()), lock_timeout=60)))
        await until(lambda: "waits as a standby" in caplog.text)
        (tmp_path / "state").rename(tmp_path / "aside")
        with pytest.raises(StateError, match="moved or deleted"):
            await standby
    assert not (tmp_path / "state").exists()


async def test_a_url_never_becomes_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url, (job, inbox, _) = "s3://bucket/state", service("state")
    await inbox.close()
    await finish(job)
    with pytest.raises(FlowError, match="is a URL"):
        Checkpoints(url)
    # A Path has lost the second slash.
    with pytest.raises(FlowError, match="is a URL"):
        await job.savepoint(Path(url))
    assert "is a URL" in CliRunner().invoke(main, ["run", "examples.clicks.job", "--state", url]).output
    assert [path.name for path in tmp_path.iterdir()] == ["state"]
