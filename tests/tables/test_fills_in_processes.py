"""Fills in a job of one or several worker processes."""

import asyncio
import os
import signal
import subprocess
import sys

import orjson
import pytest

from flowlet import Checkpoints, JobError, StateError
from flowlet.cluster import Cluster
from tests.helpers import read_json_lines, until, write_json_lines
from tests.tables.test_fills import ROOT

from . import growing
from .flows import contents


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.soak)])
async def test_every_row_counts_once_when_a_fill_is_killed(tmp_path, monkeypatch, workers):
    def enter(**scene):
        monkeypatch.setenv("GROWING", orjson.dumps({"folder": str(tmp_path), **scene}).decode())
        return growing.build(tmp_path, scene["grown"], scene["parallelism"])

    def cluster(flow):
        monkeypatch.setattr(growing, "flow", flow, raising=False)
        return Cluster("tests.tables.growing:flow", workers, checkpoints=Checkpoints(tmp_path / "state", interval=0.05))

    def lines(name):
        return [line for path in tmp_path.glob(f"{name}*.jsonl") for line in read_json_lines(path)]

    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(ROOT)
    keys = range(6000)
    write_json_lines(tmp_path / "rows.jsonl", [[key, key] for key in keys])
    write_json_lines(tmp_path / "asks.jsonl", [])
    async with cluster(enter(grown=False, parallelism=1)):
        await until(lambda: sum(path.read_bytes().count(b"\n") for path in tmp_path.glob("base*.jsonl")) == len(keys))
    write_json_lines(tmp_path / "asks.jsonl", range(10))
    enter(grown=True, parallelism=2, dies_after=500)
    command = ["run", "tests.tables.growing", "--state", tmp_path / "state", "--workers", workers]
    command += ["--capacity", 20]
    killed = subprocess.run([sys.executable, "-m", "flowlet", *map(str, command)], capture_output=True, timeout=60)
    assert killed.returncode == (-signal.SIGKILL if workers == 1 else 1), killed.stderr
    assert not lines("found")
    sums = {digit: -sum(key for key in keys if key % 10 == digit and key % 100 != 7) for digit in range(10)}
    async with cluster(enter(grown=True, parallelism=3)) as running:
        assert await contents(running, "sums") == sums
        await until(lambda: sum(path.read_bytes().count(b"\n") for path in tmp_path.glob("found*.jsonl")) == 10)
    assert dict(lines("found")) == sums
    assert sorted(lines("base")) == [[key, None, key] for key in keys]
    assert sorted(lines("negated")) == [[key, None, -key] for key in keys if key % 100 != 7]
    assert sorted(lines("dead")) == list(keys[7::100])


@pytest.mark.soak
@pytest.mark.parametrize("step", ["digit", "sizes"])
async def test_groups_that_only_one_worker_has_made_anew_are_not_left_so(tmp_path, monkeypatch, step):
    def cluster(*drop_state, **arguments):
        options = {"checkpoints": Checkpoints(tmp_path / "state", interval=0.02), "drop_state": drop_state}
        return Cluster("tests.tables.growing:regrouped", 2, arguments={"folder": tmp_path, **arguments}, **options)

    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(ROOT)
    write_json_lines(tmp_path / "rows.jsonl", range(100))
    async with cluster() as running, asyncio.timeout(30):
        while sum((await contents(running, "sizes")).values()) < 100:
            await asyncio.sleep(0.01)
    with pytest.raises(JobError, match="killed by SIGKILL"):
        async with cluster(step, supervisor=os.getpid()) as running:
            await running.wait()
    with pytest.raises(StateError, match=f"a start with drop_state=..{step}.. was cut short"):
        async with cluster():
            pass
    for drop_state in ([step], []):
        async with cluster(*drop_state) as running:
            assert await contents(running, "sizes") == dict.fromkeys(range(10), 10)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.soak)])
async def test_a_table_that_is_added_to_a_finished_job_says_why_it_has_no_rows(tmp_path, monkeypatch, workers):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(ROOT)
    for grown in (False, True):
        options = {"arguments": {"grown": grown}, "checkpoints": Checkpoints(tmp_path)}
        async with Cluster("tests.tables.growing:finite", workers, **options) as running:
            view = running.table("copy" if grown else "base")
            await running.wait()
    with pytest.raises(JobError, match="ended before the table 'copy' had the rows"):
        await view.get(0)
