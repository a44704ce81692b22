"""The timeline that a state directory carries from one process to the next. Each Sample stands for a process."""

import asyncio
import os
import shutil

import pytest

from flowlet import CheckpointError, Checkpoints, Flow, Job, Restart, Savepoints, StateError, StepError
from flowlet.connectors.memory import ListSink
from flowlet.job.job import control_of
from flowlet.observe import timeline_file
from tests.helpers import Scripted, read_json_lines, until
from tests.web.parts import Sample

ONE_RUN = ["starting", "running", "stopping", "stopped"]


def statuses(job):
    return ["killed" if each.killed else each.status for each in control_of(job).history().timeline]


def waiting(directory, **options):
    flow = Flow("sums")
    flow.source(Scripted()).sink(ListSink())
    return Job(flow, checkpoints=Checkpoints(directory, **options))


async def run(job):
    async with job:
        pass
    return job


async def test_what_is_stored_is_read_as_the_format_has_it(tmp_path):
    """What is written here may never change."""
    (tmp_path / "timeline.jsonl").write_text("""\
{"kind":"status","time_ms":1,"status":"stopped","reason":"why","timed_out":true}
{"kind":"status","time_ms":2,"status":"failed","killed":true,"of a later release":1}
{"kind":"of a later release","time_ms":3}
{"kind":"savepoint","time_ms":4,"path":"/saved","duration":1.5,"reason":"why not"}
{"kind":"status","time_ms":5,"status":"restarting","worker":1}
""")
    job = await run(waiting(tmp_path))
    history = control_of(job).history()
    assert statuses(job) == ["stopped", "killed", "restarting", "killed", *ONE_RUN]
    assert (history.timeline[0].cause, history.timeline[0].timed_out, history.timeline[2].worker) == ("why", True, 1)
    assert [(each.path, each.duration, each.cause) for each in history.savepoints] == [("/saved", 1.5, "why not")]
    last = read_json_lines(tmp_path / "timeline.jsonl")[-1]
    assert last == {"kind": "status", "time_ms": last["time_ms"], "status": "stopped"}


async def test_each_start_adds_to_it_once_also_of_the_same_job(tmp_path):
    job = await run(await run(waiting(tmp_path)))
    assert (statuses(job), statuses(await run(waiting(tmp_path)))) == (ONE_RUN * 2, ONE_RUN * 3)


async def test_a_standby_follows_a_stop_and_sees_no_kill(tmp_path):
    standby = waiting(tmp_path, lock_timeout=60)
    async with waiting(tmp_path):
        taking_over = asyncio.create_task(run(standby))
        await until(lambda: standby.status == "starting")
    await taking_over
    times = [each.time_ms for each in control_of(standby).history().timeline]
    assert statuses(standby) == ONE_RUN * 2 and times == sorted(times)


async def test_a_failure_is_stored_without_its_record_or_its_message(tmp_path):
    sample = Sample(tmp_path, restart=Restart(1, backoff=0))
    sample.source.add("ann@example.org")
    with pytest.raises(StepError, match="ann@"):
        async with sample.job:
            await sample.job.wait()
    assert b"ann@" not in (tmp_path / "state" / "timeline.jsonl").read_bytes()
    causes = [each.cause for each in control_of(await run(Sample(tmp_path).job)).history().timeline if each.cause]
    assert causes == ["step 'divide' failed with ValueError"] * 2


async def test_savepoints_are_on_it_whether_periodic_failed_or_taken_after_the_stop(tmp_path):
    job = waiting(tmp_path / "state", savepoints=Savepoints(tmp_path / "periodic", every=0.01))
    async with job:
        await until(lambda: any(each.duration for each in control_of(job).history().savepoints))
    await job.savepoint(tmp_path / "password=hunter2")
    with pytest.raises(CheckpointError):
        await job.savepoint(tmp_path / "state")
    periodic, *_, by_hand, failed = control_of(await run(waiting(tmp_path / "state"))).history().savepoints
    assert "periodic" in periodic.path and by_hand.path == f"{tmp_path}/password=***"
    assert (periodic.cause, by_hand.cause, "CheckpointError" in failed.cause) == (None, None, True)
    assert os.listdir(tmp_path / "password=hunter2") == ["state.mdb"]


@pytest.mark.parametrize("fault", ["torn", "garbage", "folder", "link", "pipe"])
async def test_no_fault_of_the_file_keeps_a_job_from_running(tmp_path, fault):
    file, other = tmp_path / "timeline.jsonl", tmp_path / "other"
    other.write_text("not ours")
    {
        "torn": lambda: file.write_text('{"kind":"status","time_ms":1,"sta'),
        "garbage": lambda: file.write_bytes(bytes(range(256)) * 1000 + b'\n[]\n{"kind":"status","status":3}\n'),
        "folder": file.mkdir,
        "link": lambda: file.symlink_to(other),
        "pipe": lambda: os.mkfifo(file),
    }[fault]()
    assert statuses(await run(waiting(tmp_path))) == ONE_RUN
    assert statuses(await run(waiting(tmp_path))) == ONE_RUN * (2 if fault in ("torn", "garbage") else 1)
    assert other.read_text() == "not ours"


async def test_it_is_bounded_and_keeps_the_latest(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline_file, "MOST_BYTES", 1000)
    for _ in range(8):
        job = await run(waiting(tmp_path))
    assert (tmp_path / "timeline.jsonl").stat().st_size <= 1000 and read_json_lines(tmp_path / "timeline.jsonl")
    assert statuses(job)[-8:] == ONE_RUN * 2 and "killed" not in statuses(job)


async def test_on_a_full_disk_it_gives_up_its_oldest_lines_and_no_stop_passes_for_a_kill(tmp_path, monkeypatch):
    await run(waiting(tmp_path))
    file, write = tmp_path / "timeline.jsonl", os.write

    def write_what_fits(descriptor, data):
        if os.path.samestat(status := os.fstat(descriptor), file.stat()):
            data = data[: room - status.st_size]
        return write(descriptor, data)

    async with waiting(tmp_path) as job:
        room = file.stat().st_size + 10
        with monkeypatch.context() as full:
            full.setattr(os, "write", write_what_fits)
            await job.stop()
    assert statuses(await run(waiting(tmp_path)))[-8:] == ONE_RUN * 2


async def test_a_timeline_alone_is_no_state(tmp_path):
    await run(waiting(tmp_path / "old"))
    (tmp_path / "new").mkdir()
    shutil.copy(tmp_path / "old" / "timeline.jsonl", tmp_path / "new")
    with pytest.raises(StateError, match="must_exist"):
        await run(waiting(tmp_path / "new", must_exist=True))
    assert (await run(waiting(tmp_path / "new"))).metrics().checkpoints.resumed_from is None
