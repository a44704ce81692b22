"""A file system that really is full: a small tmpfs, in a mount namespace that only the test's process sees."""

import asyncio
import shutil
import sqlite3
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from flowlet import CheckpointError, Checkpoints, Flow, Job, StateError
from flowlet.connectors.files import CsvSink, JsonLinesSink
from flowlet.connectors.sql import SqliteSink
from tests.checkpoints.parts import Marked, at_rest, finish, job_in, numbered
from tests.helpers import Scripted, crash, until

KEYS = 3000


def fill(disk):
    with suppress(OSError), (disk / "ballast").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


async def live_through_a_full_disk(disk):
    source, sink = Scripted(), Marked()
    job = job_in(disk / "state", numbered(source, sink), cache_bytes=100_000, batch_size=500, capacity=500)
    fill(disk)
    with pytest.raises(StateError, match="No space"):
        await finish(job)
    (disk / "ballast").unlink()

    source.add(*range(KEYS))
    async with job:
        await at_rest(job)
        await job.checkpoint()
        fill(disk)
        with pytest.raises(CheckpointError):
            await job.savepoint(disk / "saved")
        assert sorted(path.name for path in disk.iterdir()) == ["ballast", "state"]
        source.add(*range(10 * KEYS))
        with pytest.raises(CheckpointError, match="cannot write"):
            while True:  # Free pages within the store take the first few.
                await job.checkpoint()
        assert job.status == "unhealthy"
        await crash(job)

    source.end()
    async with job:
        with pytest.raises(CheckpointError, match="cannot write"):
            while True:
                await job.checkpoint()
        (disk / "ballast").unlink()
        await job.wait()
    assert sorted(sink.items) == sorted([(key, 1) for key in range(10 * KEYS)] + [(key, 2) for key in range(KEYS)])


async def wait_for_room_for_output(disk):
    sinks = [JsonLinesSink(disk / "a"), CsvSink(disk / "b", max_bytes=9000), CsvSink(disk / "c", encoding="utf-16")]
    (database := sqlite3.connect(disk / "d")).execute("CREATE TABLE t (n int)")
    for sink, checkpoints in zip([*sinks, SqliteSink(disk / "d", "t")], [True, True, False, True]):
        flow, source = Flow("output"), Scripted()
        flow.source(source).map(lambda n: {"n": n}).sink(sink, name="out")
        with TemporaryDirectory() as state:
            async with Job(flow, checkpoints=Checkpoints(state, interval=0.01) if checkpoints else None) as job:
                (disk / "some").write_bytes(bytes(10_000))
                fill(disk)
                (disk / "some").unlink()  # The disk then fills up in the middle of a record.
                source.add(*range(10_000))
                source.end()
                await until(lambda job=job: job.status == "unhealthy")
                assert ("No space left" if sink in sinks else "disk is full") in job.problems["out"]
                (disk / "ballast").unlink()
                await job.wait()
                assert not job.problems
    numbers = list(map(str, range(10_000)))
    assert (disk / "a").read_text().split() == [f'{{"n":{n}}}' for n in numbers]
    assert [n for part in sorted(disk.glob("b-*")) for n in part.read_text().removeprefix("n").split()] == numbers
    assert (disk / "c").read_text("utf-16").split() == ["n", *numbers]
    assert [str(n) for (n,) in database.execute("SELECT n FROM t ORDER BY n")] == numbers


def test_a_full_disk_fails_starts_savepoints_and_checkpoints_clearly_and_loses_nothing(tmp_path):
    run_on_a_small_disk(live_through_a_full_disk, tmp_path)


def test_file_sinks_wait_for_room_and_lose_and_double_nothing(tmp_path):
    run_on_a_small_disk(wait_for_room_for_output, tmp_path)


def run_on_a_small_disk(scenario, tmp_path):
    mount = 'mount -t tmpfs -o size=16m small "$0" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"], check=False).returncode:
        pytest.skip("this user cannot have a mount namespace")
    subprocess.run(
        [*on_small_disk, sys.executable, "-m", __name__, scenario.__name__, tmp_path], check=True, timeout=50
    )


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](Path(sys.argv[2])))
