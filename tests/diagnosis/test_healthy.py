"""Jobs with nothing wrong get no findings, at any moment."""

import asyncio
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from itertools import count, islice
from runpy import run_module

import pytest

from examples.flights import data
from flowlet import Checkpoints, EventTime, Flow, Job, agg, windows
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource
from flowlet.connectors.memory import IterableSource
from tests.helpers import Scripted, write_json_lines
from tests.java import skip_unless_ci
from tests.kafka.broker import Broker, missing_tools

from .parts import Discard, SkippingClock, findings_during, hurried, look, running, skip, skipping

# Each test runs its own copy of an example that other tests have imported.
pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules")


def backfill(sink):
    async def passed_on(record):
        return record

    flow = Flow("backfill")
    events = flow.source(IterableSource(count()), time=EventTime(lambda ms: ms, unit="ms", delay=1))
    keys = events.map(lambda n: {"key": n % 100, "n": n}).key_by("key", parallelism=2)
    counts = keys.window(windows.Sliding(2, 1)).aggregate(agg.Sum("n"))
    counts.map(lambda result: result.value).map_async(passed_on, concurrency=4).sink(sink)
    return flow


async def test_a_backfill_that_runs_flat_out(tmp_path):
    flow = backfill(JsonLinesSink(tmp_path / "out.jsonl"))
    async with hurried(flow, beat=0.1, checkpoints=Checkpoints(tmp_path / "state", interval=None)) as job:
        assert await findings_during(job, 10) == []
        assert job.metrics().steps["window-1"].records_out


@pytest.mark.soak
async def test_a_backfill_on_a_machine_with_eight_times_too_much_to_do(tmp_path):
    spin = [sys.executable, "-c", "import time\nwhile time.process_time() < 60: pass"]
    rivals = [subprocess.Popen(spin) for _ in range(8 * os.cpu_count())]
    try:
        job = Job(backfill(JsonLinesSink(tmp_path / "out.jsonl")), checkpoints=Checkpoints(tmp_path / "state"))
        async with running(job):
            assert await findings_during(job, 20) == []
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()


async def test_a_backfill_of_files_that_each_hold_another_day(tmp_path):
    for day in range(4):
        write_json_lines(tmp_path / f"{day}.jsonl", [day * 86_400 + n for n in range(30_000)])
    flow = Flow("days")
    times = flow.source(JsonLinesSource(tmp_path / "*.jsonl"), time=EventTime(lambda s: s, unit="s"))
    times.window(windows.Tumbling(600)).aggregate(agg.Count()).sink(Discard())
    async with hurried(flow) as job:
        assert await findings_during(job, 15) == []


async def test_a_job_before_its_start_as_it_starts_and_while_it_idles():
    flow = Flow("idle")
    events = flow.source(Scripted(splits=["a", "b"]), time=EventTime(lambda ms: ms, unit="ms"))
    events.window(windows.Tumbling(1)).aggregate(agg.Count()).sink(Discard())
    assert Job(flow).diagnose() == []
    async with skipping(flow) as job:
        assert job.diagnose() == []
        assert not any([await skip(job, 20) for _ in range(12)])
    assert job.diagnose() == []


async def test_a_diagnosis_can_be_asked_for_from_another_thread():
    async with hurried(backfill(Discard()), beat=0.1) as job:
        for _ in range(4):
            await look(job)
            assert await asyncio.to_thread(job.diagnose) == []


async def findings_to_the_end(flow):
    async with Job(flow) as job:
        found = []
        while job.status == "running":
            found += await look(job)
        await job.wait()
    return found + job.diagnose()


async def test_the_fraud_example():
    assert await findings_to_the_end(run_module("examples.fraud")["flow"]) == []


async def test_the_attribution_example(tmp_path, monkeypatch):
    def visit(number, minutes):
        at = datetime(2025, 3, 1, tzinfo=UTC) + timedelta(seconds=number, minutes=minutes)
        return {"visit": number, "at": at, "campaign": "spring", "order": number, "amount": 40}

    monkeypatch.chdir(tmp_path)
    write_json_lines(tmp_path / "clicks.jsonl", [visit(number, 0) for number in range(6000)])
    write_json_lines(tmp_path / "orders.jsonl", [visit(number, 12) for number in range(0, 6000, 3)])
    assert await findings_to_the_end(run_module("examples.attribution")["flow"]) == []


async def test_the_clicks_example(tmp_path, monkeypatch):
    monkeypatch.setenv("CLICKS_STATE", str(tmp_path))
    example = run_module("examples.clicks.job")
    job, inbox = example["job"], example["inbox"]
    job._supervisor.environment.clock = SkippingClock()
    async with running(job):
        for _ in range(16):
            await asyncio.gather(*(inbox.send(f"/{n % 7}" if n % 3 else "/") for n in range(100)))
            assert await skip(job) == []


async def test_the_dashboard_example_while_its_provider_is_quick():
    async with hurried(run_module("examples.dashboard")["flow"], beat=0.2) as job:
        assert await findings_during(job, 3) == []


@pytest.mark.xdist_group("flights")
async def test_the_flights_example_whose_late_flights_go_to_a_file(tmp_path, monkeypatch):
    with data.prepare().open("rb") as year:
        (tmp_path / "january.jsonl").write_bytes(b"".join(islice(year, 26_000)))
    monkeypatch.setattr(data, "DEPARTURES", tmp_path / "january.jsonl")
    monkeypatch.chdir(tmp_path)
    assert await findings_to_the_end(run_module("examples.flights.job")["flow"]) == []
    assert (tmp_path / "late.jsonl").stat().st_size


@pytest.mark.soak
async def test_the_kafka_example(tmp_path, monkeypatch):
    if missing := missing_tools():
        skip_unless_ci(missing)
    with Broker(tmp_path) as broker:
        monkeypatch.setattr("examples.kafka.topics.BROKERS", broker.address)
        producer, flow = run_module("examples.kafka.producer"), run_module("examples.kafka.worker")["flow"]
        await producer["create_topics"]()
        sending = asyncio.create_task(producer["send_orders"]())
        try:
            async with Job(flow, checkpoints=Checkpoints(tmp_path / "state")) as job:
                assert await findings_during(job, 30) == []
                assert job.metrics().steps["revenue"].records_out
        finally:
            sending.cancel()
            await asyncio.wait([sending])
