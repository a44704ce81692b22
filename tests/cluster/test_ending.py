"""What the operator of a cluster is left with at its end, and what is on its way until then."""

import asyncio
import json
import logging
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from flowlet import Checkpoints, Restart
from flowlet.cluster import Cluster
from flowlet.cluster.logs import LogBuffer, relay
from flowlet.job.job import control_of
from tests.helpers import until, write_json_lines

FLOW = "tests.cluster.watched"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WATCHED", str(tmp_path))
    (tmp_path / "in").mkdir()
    for part in (0, 1):
        views = [{"page": f"p{n % 7}", "ts": n / 10} for n in range(999)]
        last = {"page": "p0", "ts": 99.9, "say": "goodbye"} | ({"trap": "trap"} if part else {})
        write_json_lines(tmp_path / "in" / f"{part}.jsonl", [*views, last])
    return tmp_path


def run(*flags):
    command = [sys.executable, "-m", "flowlet", "run", FLOW, "--workers", "2", *flags]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)


def test_the_summary_has_exact_totals_and_the_last_records_are_logged(folder):
    log = run("--log-level", "warning").stderr
    rows = {name: figures for name, *figures in re.findall(r"^  (\w+) +([\d,]+) +([\d,]+) ", log, re.M)}
    assert list(rows) == ["views", "check", "trip", "page", "count", "value", "out", "moody"]
    assert (rows["count"], rows["out"], rows["moody"]) == (["2,000", "70"], ["70", "70"], ["2,000", "2,000"])
    assert "workers: 2, which read 1,000 records each" in log
    assert sorted(re.findall(r"WARNING \[worker (\d)\] connects to db://me:\*\*\*@host", log)) == ["0", "1"]
    assert "INFO" not in log and log.count("loaded") == 1


def test_a_failure_is_logged_once_with_its_worker_and_the_users_traceback(folder):
    (folder / "trap").touch()
    done = run("--log-format", "json")
    lines = [json.loads(line) for line in done.stderr.splitlines() if line != "loaded"]
    [error] = [line for line in lines if line["level"] == "error"]
    assert (done.returncode, error["worker"], error["step"]) == (1, 1, "trip")
    assert re.findall(r"in (\w+)\n", error["traceback"]) == ["trip"]
    assert re.search(r"trip .* 1\n", lines[-1]["message"])


async def test_a_cluster_of_one_looks_like_a_job(folder, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, FLOW, raising=False)
    (folder / "trap").touch()
    checkpoints = Checkpoints(folder / "state", remote=(folder / "remote").as_uri())
    async with Cluster(FLOW, 1, checkpoints=checkpoints, restart=Restart(1, backoff=0.2)) as cluster:
        await until(lambda: cluster.status == "restarting")
        assert [each.problem for each in cluster.diagnose()] == ["the job has failed and waits to restart"]
        await cluster.wait()
    metrics, timeline = cluster.metrics(), control_of(cluster).history().timeline
    assert (metrics.workers, metrics.exchanges, metrics.restarts, metrics.steps["out"].records_out) == ((), (), 1, 70)
    assert metrics.channels and metrics.checkpoints.remote.uploaded_bytes
    assert [each.labels for each in metrics.user if each.kind == "gauge"] == [{}]
    assert [each.status for each in timeline] == ["starting", "running", "restarting", "running", "finished"]
    assert {each.worker for each in timeline} == {None}


def test_what_an_earlier_layout_has_counted_stays_in_the_totals(folder, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    observer = control_of(cluster := Cluster(FLOW, 2)).observer
    for index, feed in enumerate(observer.new_feeds(3)):
        blank = feed.metrics
        steps = {
            name: replace(step, records_in=10, state_bytes=5, subtasks=(replace(step.subtasks[0], records_in=10),))
            for name, step in blank.steps.items()
        }
        checkpoints = replace(blank.checkpoints, resumed_from=4, restored_records=7)
        observer.feeds[index % 2].inherit(replace(blank, steps=steps, checkpoints=checkpoints))
    metrics = cluster.metrics()
    assert [each.records_in for name in ("check", "out") for each in metrics.steps[name].subtasks] == [20, 10, 30]
    assert {(step.records_in, step.state_bytes) for step in metrics.steps.values()} == {(30, 0)}
    assert (metrics.checkpoints.resumed_from, metrics.checkpoints.restored_records) == (4, 21)


async def test_the_buffer_of_log_records_is_bounded_and_repeats_what_has_no_receipt(monkeypatch, caplog):
    monkeypatch.setattr("flowlet.cluster.logs._MOST_BYTES", 10_000)
    buffer = LogBuffer()
    waiting = asyncio.create_task(buffer.deliver("", False))
    await asyncio.sleep(0)
    for number in range(1000):
        buffer.handle(logging.LogRecord("shop", logging.ERROR, "", 0, "%d is 100%%", (number,), None))
    receipt, entries = await waiting
    assert await buffer.deliver("lost", False) == (receipt, entries)
    receipt, more = await buffer.deliver(receipt, True)
    assert await buffer.deliver(receipt, True) is None
    for entry in entries + more:
        relay(entry, 3)
    *kept, warning = caplog.messages
    assert kept == [f"[worker 3] {number} is 100%" for number in range(len(kept))] and len(kept) < 100
    assert warning.startswith(f"[worker 3] {1000 - len(kept)} log records were dropped")
