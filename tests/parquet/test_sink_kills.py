"""DuckDB finds each row once, through crashes, kills, lost machines and changes in the number of workers."""

import shutil
from contextlib import suppress
from itertools import count

import polars as pl
import pytest

from flowlet import Checkpoints, Job, StepError
from flowlet.cluster import Cluster
from flowlet.remote.folder import Folder
from tests.checkpoints.killing import live
from tests.helpers import until
from tests.remote.conftest import minio, s3  # noqa: F401

from .killed import ROWS_IN_CHUNK, SPLITS, Numbers, OneSplit, make_flow
from .lake import files, numbers
from .test_sink import pieces


async def finish(target, chunks, checkpoints):
    async with Job(make_flow(target, source := Numbers(chunks, True)), checkpoints=checkpoints) as job:
        await job.wait()
    assert numbers(target) == list(range(max(chunks, source.furthest) * SPLITS * ROWS_IN_CHUNK))


async def test_a_crash_at_each_write_of_a_job_that_has_finished(tmp_path, monkeypatch):
    def failing(method):
        async def fail_or_call(*arguments):
            if next(writes) >= step:
                raise RuntimeError("crash")
            return await method(*arguments)

        return fail_or_call

    for step in count():
        out, checkpoints, writes = tmp_path / f"out{step}", Checkpoints(tmp_path / f"state{step}"), count()
        with monkeypatch.context() as patch, suppress(StepError):
            patch.setattr(Folder, "create", failing(Folder.create))
            patch.setattr(Folder, "delete", failing(Folder.delete))
            await finish(out, 1, checkpoints)
            break
        await finish(out, 1, checkpoints)
        assert len(files(out)) == 3 and len(pl.read_parquet(out)) == SPLITS * ROWS_IN_CHUNK
    assert step > 8


@pytest.mark.parametrize(
    ("place", "kills"),
    [("disk", 2), ("s3", 1), *(pytest.param(each, 100, marks=pytest.mark.soak) for each in ("disk", "s3"))],
)
async def test_kills(tmp_path, request, monkeypatch, place, kills):
    """With MinIO the checkpoints are remote, and every other kill loses the machine."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    url = request.getfixturevalue("s3") if place == "s3" else None
    target, remote, state = f"{url or tmp_path}/out", url and f"{url}/state", tmp_path / "state"
    seen = []
    for seed in range(kills):
        assert live("tests.parquet.killed", target, state, remote or "", seed) == (True, ["killed"])
        if url and seed % 2 == 0:
            shutil.rmtree(state)
        if not url or seed % 10 == 9:
            before, seen = seen, numbers(target)
            assert len(set(seen)) == len(seen) and set(before) <= set(seen)
    await finish(target, 1, Checkpoints(state, remote=remote))


async def test_two_workers_agree_on_columns_and_one_goes_on(tmp_path, monkeypatch):
    out, checkpoints = tmp_path / "out", Checkpoints(tmp_path / "state", interval=0.05)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("KILLED_TARGET", str(out))
    async with Cluster("tests.parquet.killed:flow", workers=2, checkpoints=checkpoints):
        await until(lambda: {piece.parts[-3] for piece in pieces(out)} == {"0", "1"})
    assert {file.name.split("-")[1] for file in files(out)} == {"0", "1"} and not pieces(out)
    async with Cluster("tests.parquet.killed:flow", workers=1, checkpoints=checkpoints):
        pass
    await finish(out, 5, checkpoints)
    assert set(pl.read_parquet(out).columns) == {"n", "c", "of_0", "of_1"}


async def test_an_older_state_is_refused_though_only_a_worker_that_is_gone_has_moved_on(tmp_path, monkeypatch):
    out, checkpoints = tmp_path / "out", Checkpoints(tmp_path / "state", interval=0.05)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("KILLED_TARGET", str(out))
    async with Job(make_flow(out, Numbers(0, False)), checkpoints=checkpoints) as job:
        await job.savepoint(tmp_path / "before")
    async with Cluster("tests.parquet.killed:one_split", workers=2, checkpoints=checkpoints) as cluster:
        await until(lambda: pieces(out))
        await cluster.savepoint(tmp_path / "after")
    assert [file.name.split("-")[1] for file in files(out)] == ["1"]

    async def start(savepoint):
        flow, checkpoints = make_flow(out, OneSplit(1, False)), Checkpoints(tmp_path / f"from-{savepoint}")
        async with Job(flow, checkpoints=checkpoints, from_savepoint=tmp_path / savepoint):
            pass

    with pytest.raises(StepError, match="ahead of"):
        await start("before")
    await start("after")
    await start("after")
    assert numbers(out) == [0]


async def test_the_first_worker_rolls_what_one_that_is_gone_has_left(tmp_path):
    out = tmp_path / "out"
    async with Job(make_flow(out, Numbers(1, False))) as job:
        await until(lambda: job.metrics().steps["out"].records_out == SPLITS * ROWS_IN_CHUNK)
        await job._supervisor.abort_and_join()
    folder = pieces(out)[0].parents[1]
    folder.rename(folder.with_name("3"))
    await make_flow(out, Numbers(0, True)).run()
    assert numbers(out) == list(range(SPLITS * ROWS_IN_CHUNK)) and not pieces(out)
