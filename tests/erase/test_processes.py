"""Erasing with real kills, and on real workers."""

import asyncio
import os
import signal
import sys
from random import Random

import pytest

from flowlet import Checkpoints, Job, JobError, Restart
from flowlet.cluster import Cluster
from tests.helpers import write_json_lines

from . import job as program
from .test_erase import records

PEOPLE = ["erased", *(f"bystander {number}" for number in range(5))]


@pytest.fixture
def lines(tmp_path, monkeypatch):
    monkeypatch.setenv("PEOPLE", str(tmp_path / "in.jsonl"))
    monkeypatch.setattr(program, "flow", program.make(), raising=False)
    # The source's position has the file's first bytes.
    lines = records(Random(0), 10, 20, "secret", PEOPLE[1:]) + records(Random(0), 20, 50, "secret", PEOPLE)
    write_json_lines(tmp_path / "in.jsonl", lines)
    return lines


async def total_reaches(job, count):
    async for total in job.table("total").watch("all"):
        if total == count:
            return


async def require_erased(job, lines, savepoint):
    assert await job.table("total").get("all") == sum(line[0] != "erased" for line in lines)
    await job.savepoint(savepoint)
    data = (savepoint / "state.mdb").read_bytes().lower()
    assert (b"erased" in data, b"bystander" in data) == (False, True)


@pytest.mark.parametrize(
    ("write", "when"),
    [
        (1, "after"),
        (0, "once it has returned"),
        *(pytest.param(n, when, marks=pytest.mark.soak) for n in range(2, 7) for when in ("before", "after")),
    ],
)
async def test_after_a_kill_the_tables_agree_and_a_second_call_completes_it(tmp_path, lines, write, when):
    checkpoints = Checkpoints(tmp_path / "state", cache_bytes=1)
    async with Job(program.make(), checkpoints=checkpoints) as job:
        await total_reaches(job, len(lines))
    arguments = ["-m", program.__name__, checkpoints.directory, str(write), when]
    assert await (await asyncio.create_subprocess_exec(sys.executable, *arguments)).wait() == -signal.SIGKILL
    async with Job(program.make(), checkpoints=checkpoints) as job:
        await total_reaches(job, sum([count async for _, count in job.table("counts").items()]))
        if write:
            await job.erase("erased")
        await require_erased(job, lines, tmp_path / "saved")


async def test_on_workers_of_which_one_dies_meanwhile(tmp_path, lines):
    checkpoints = Checkpoints(tmp_path / "state", interval=0.05)
    async with Cluster(program.__name__, 2, checkpoints=checkpoints, restart=Restart(3, backoff=0.001)) as cluster:
        await total_reaches(cluster, len(lines))
        erasing = asyncio.create_task(cluster.erase("erased"))
        while await cluster.table("counts").get("erased") is not None:
            await asyncio.sleep(0.001)
        os.kill(cluster.metrics().workers[1].pid, signal.SIGKILL)
        await erasing
        await require_erased(cluster, lines, tmp_path / "saved")


ENDED = """
from flowlet import *
from flowlet.connectors.files import JsonLinesSource
from flowlet.connectors.memory import IterableSource

flow = Flow("ended")
counts = flow.source(IterableSource(["ann", "bob"]), name="people").key_by(str).aggregate(agg.Count(), name="counts")
counts.group_by(lambda row: "all").aggregate(agg.Count(), name="total")
flow.source(JsonLinesSource({path!r}, follow=True), name="live").for_each(print)
"""


async def test_workers_refuse_a_deletion_that_cannot_cross_and_one_worker_makes_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (target := tmp_path / "ended_job.py").write_text(ENDED.format(path=str(write_json_lines(tmp_path / "in", []))))
    checkpoints = Checkpoints(tmp_path / "state", interval=0.02)
    async with Cluster(str(target), 2, checkpoints=checkpoints) as cluster:
        await total_reaches(cluster, 2)
        assert await cluster.erase("cy") == []
        with pytest.raises(JobError, match=r"the table 'counts' has ended.*with one worker"):
            await cluster.erase("ann")
        assert await cluster.table("counts").get("ann") == 1
    async with Cluster(str(target), 1, checkpoints=checkpoints) as cluster:
        assert await cluster.erase("ann") == ["counts"]
        assert await cluster.table("total").get("all") == 1
    del sys.modules["ended_job"]
