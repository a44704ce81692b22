"""Snapshots of state, splits, checkpoints and the process, and what a job remembers."""

import asyncio
import gc
import subprocess
import sys
import threading
import time

import pytest
from pytest import approx

from flowlet import CheckpointError, Checkpoints, EventTime, Flow, Job, Restart, StepError
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.core.rejects import LONGEST_RECORD, Rejects
from flowlet.core.results import ErrorInfo
from flowlet.observe.rates import sample_before
from flowlet.testing import Harness
from flowlet.testing.clock import VirtualClock
from tests.helpers import Gated, Scripted, crash, until, until_still

from .parts import ByHand, Keeping, endless, numbers, windowed


def remembering(source, key=int):
    flow, sink = Flow("state"), ListSink()
    flow.source(source).key_by(key).stateful_map(lambda _, record: ("x" * 100 + str(record), 0), name="keep").sink(sink)
    return flow, sink


async def test_state_size_counts_a_key_once_across_checkpoints_and_says_when_more_is_on_disk(tmp_path):
    source = Scripted()
    flow, sink = remembering(source)
    async with Job(flow, checkpoints=Checkpoints(tmp_path, interval=None)) as job:
        for sent in (1000, 2000):
            source.add(*range(1000))
            await until(lambda: len(sink.items) == sent)  # noqa: B023
            step = job.metrics().steps["keep"]
            assert (step.state_keys, step.state_on_disk) == (1000, False)
            assert 100_000 < step.state_bytes < 500_000
            await job.checkpoint()
        assert job.metrics().checkpoints.store_bytes > 100_000
    async with Job(flow, checkpoints=Checkpoints(tmp_path, cache_bytes=1)) as job:
        source.add(1)
        await job.checkpoint()
        await until(lambda: job.metrics().steps["keep"].state_on_disk)


async def test_a_snapshot_looks_at_few_keys_however_many_there_are(tmp_path):
    source = Scripted()
    flow, sink = remembering(source)
    async with Job(flow, checkpoints=Checkpoints(tmp_path, interval=None)) as job:
        source.add(*range(10_000))
        await until(lambda: len(sink.items) == 10_000)
        await job.checkpoint()
        source.add(*range(5000, 15_000))
        await until(lambda: len(sink.items) == 20_000)
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            keys = job.metrics().steps["keep"].state_keys
        finally:
            sys.setprofile(None)
    assert keys == 15_000
    assert len(events) < 3000


async def test_splits_show_who_holds_the_watermark_and_who_is_idle():
    flow, source, clock = Flow("splits"), Scripted(splits=["quiet"]), VirtualClock(100_000)
    flow.source(source, time=EventTime(int, unit="ms", idle_after=5), name="in").sink(ListSink(), name="out")
    job = Job(flow)
    job._supervisor.environment.clock = clock
    async with job:
        source.add(90_000, split="ahead")
        source.add(40_000, split="behind")
        await until(lambda: job.metrics().steps["out"].records_in == 2)
        source.context.report_backlog({"ahead": 1, "behind": 70})
        await clock.advance(6000, lambda: asyncio.sleep(0))
        await until(lambda: job.metrics().steps["in"].watermark_ms)
        step = job.metrics().steps["in"]
    assert [(split.name, split.watermark_ms, split.idle, split.backlog) for split in step.splits] == [
        ("behind", 40_000, False, 70),
        ("ahead", 90_000, False, 1),
        ("quiet", None, True, None),
    ]
    assert (step.backlog, step.watermark_lag_seconds) == (71, 66)


async def test_checkpoints_are_remembered_with_their_phases_and_the_reasons_of_failures(tmp_path):
    flow, sink, clock = Flow("barriers"), Gated(), VirtualClock()
    source = Scripted()
    flow.source(source).sink(sink, name="out")
    job = Job(flow, checkpoints=Checkpoints(tmp_path, interval=None, mode="aligned", timeout=5))
    job._supervisor.environment.clock = clock
    async with job:
        source.add(1)
        await until(lambda: sink.calls)
        taking = asyncio.create_task(job.checkpoint())
        await until(lambda: (attempt := job.metrics().checkpoints.under_way) and attempt.waits_for == "out")
        await clock.advance(5000, lambda: asyncio.sleep(0))
        with pytest.raises(CheckpointError):
            await taking
        sink.gate.set()
        info = await job.checkpoint()
        figures, (failed, completed) = job.metrics().checkpoints, job._supervisor.history().checkpoints
    assert (failed.info, failed.phase, failed.waits_for) == (None, "align", "out") and "timed out" in failed.failure
    assert (completed.info, completed.failure, completed.barriers) == (info, None, True)
    assert all(seconds > 0 for seconds in figures.phases.values())
    assert sum(figures.phases.values()) == approx(info.duration)
    assert (figures.completed, figures.failed, figures.under_way) == (1, 1, None)


async def test_the_timeline_and_exceptions_outlive_restarts_and_the_end(tmp_path):
    flow = Flow("failing")
    flow.source(IterableSource(["x" * 100_000])).map(lambda text: {}[text], name="look").sink(ListSink())
    job = Job(flow, checkpoints=Checkpoints(tmp_path), restart=Restart(1, backoff=0.001))
    with pytest.raises(StepError):
        async with job:
            await job.wait()
    observer = job._supervisor.observer
    assert [event.status for event in observer.history().timeline] == [
        "starting",
        "running",
        "restarting",
        "running",
        "failed",
    ]
    incidents = [(each.step, each.error.type, each.restarted) for each in observer.history().exceptions]
    assert incidents == [("look", "KeyError", True), ("look", "KeyError", False)]
    assert len(repr([*observer.history().timeline, *observer.history().exceptions])) < 25_000
    assert (observer.samples[-1].status, observer.samples[-1].restarts) == ("failed", 1)


async def test_a_flood_of_failures_keeps_a_few_of_each_step_as_text():
    flow = Flow("rejects")
    stream = flow.source(IterableSource(["x" * 5000] + ["y"] * 500 + ["0"]))
    stream = stream.map(int, name="parse", on_error="skip").map(lambda n: 1 / n, name="invert", on_error="dead_letter")
    stream.sink(ListSink())
    flow.dead_letters.sink(ListSink())
    job = Job(flow)
    job._supervisor.environment.clock = VirtualClock()
    async with job:
        await job.wait()
    kept = job._supervisor.history().dead_letters
    assert [(each.step, each.dead_lettered) for each in kept] == [("parse", False)] * 20 + [("invert", True)]
    assert (kept[-1].record, kept[-1].error.type) == ("0", "ZeroDivisionError") and kept[0].record == repr("x" * 5000)
    assert job.metrics().steps["parse"].failed == 501


def test_a_record_is_kept_whole_up_to_a_limit_and_a_huge_field_hides_no_other():
    class Broken:
        def __repr__(self):
            raise ValueError

    whole = {f"field {n}": [n, (n,), (), {"deep": b"x" * 300}] for n in range(12, 0, -1)}
    (circle := []).append(circle)
    rejects = Rejects(VirtualClock())
    for record in whole, {"photo": bytes(10**6), "zip": "n/a"}, list(range(10**5)), "x" * 10**6, circle, Broken():
        rejects.add("step", record, ErrorInfo("", "", ""), True)
    first, *others = rejects.kept
    assert (first.record, first.shortened) == (repr(whole), False)
    assert all(each.shortened and len(each.record) <= LONGEST_RECORD for each in others)
    assert others[0].record.endswith("...', 'zip': 'n/a'}")


async def test_samples_are_bounded_with_a_coarse_tail():
    clock = ByHand()
    async with clock.job(endless()[0]) as job:
        for clock.seconds in range(1, 300):
            job._supervisor.observer.sample()
        observer = job._supervisor.observer
        assert [sample.uptime_seconds for sample in observer.samples] == [0, 30, 60, 90, *range(120, 300)]
        assert sample_before(10, job.metrics(), observer.samples).uptime_seconds == 289
        assert sample_before(1000, job.metrics(), observer.samples).uptime_seconds == 0


async def test_a_running_job_samples_itself_and_sees_loop_lag_and_collections():
    job = Job(endless()[0])
    job._supervisor.observer.sample_seconds = 0.01
    async with job:
        time.sleep(0.05)
        gc.collect(0)
        await until(lambda: len(job._supervisor.observer.samples) >= 3)
    process = job.metrics().process
    assert process.longest_loop_lag_seconds >= 0.04
    assert process.gc_collections >= 1 and process.gc_seconds >= process.longest_gc_pause_seconds > 0
    assert process.cpu_seconds > 0 and (process.memory_bytes > 1 << 20 or sys.platform != "linux")
    assert job.metrics().process.cpu_seconds == process.cpu_seconds


async def test_another_thread_gets_the_latest_sample():
    flow, source = endless()
    async with ByHand().job(flow) as job:
        source.add(1)
        await until(lambda: job.metrics().steps["out"].records_in)
        assert (await asyncio.to_thread(job.metrics)).steps["out"].records_in == 0
        job._supervisor.observer.sample()
        assert (await asyncio.to_thread(job.metrics)).steps["out"].records_in == 1


@pytest.mark.parametrize("end", ["stop", "crash"])
async def test_a_job_leaves_no_task_timer_thread_or_collector_callback_behind(end):
    def traces():
        timers = {timer for timer in asyncio.get_running_loop()._scheduled if not timer.cancelled()}
        return asyncio.all_tasks(), timers, list(gc.callbacks), set(threading.enumerate())

    before, reporter = traces(), Keeping(every=0.01)
    async with Job(endless()[0], reporters=[reporter]) as job:
        await until(lambda: reporter.reports)
        assert len(gc.callbacks) == len(before[2]) + 1
        await (job.stop() if end == "stop" else crash(job))
    after = traces()
    assert after[:3] == before[:3] and after[3] <= before[3]


async def test_sampling_and_reporting_make_an_idle_job_write_no_checkpoint(tmp_path):
    source, reporter = Scripted(), Keeping(every=0.01)
    flow, counts = windowed(source)
    counts.sink(ListSink())
    job = Job(flow, checkpoints=Checkpoints(tmp_path, interval=0.01), reporters=[reporter])
    job._supervisor.observer.sample_seconds = 0.01
    async with job:
        source.add(1, 2, 3)
        await until(lambda: job.metrics().steps["count"].records_in == 3)
        await until_still(lambda: job.metrics().steps["count"].queued)
        taken, reports = (await job.checkpoint()).id, len(reporter.reports)
        await until(lambda: len(reporter.reports) > reports + 5)
        assert job.metrics().checkpoints.last.id == taken


async def test_a_harness_is_not_sampled_however_far_it_advances():
    async with Harness(numbers()) as harness:
        await harness.advance(365 * 86_400)
        assert len(harness.job._supervisor.observer.samples) == 1


def test_importing_flowlet_loads_no_metrics_and_prometheus_says_what_to_install():
    code = """
import sys, flowlet
print([name for name in sys.modules if name.startswith(("flowlet.observe", "prometheus"))])
sys.modules["prometheus_client"] = None
from flowlet.metrics import StatsD
try:
    from flowlet.metrics import Prometheus
except flowlet.FlowletError as error:
    print(isinstance(error, ImportError), error)
"""
    loaded, refusal = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert loaded == "[]"
    assert refusal.startswith("True") and "pip install 'flowlet-dataflow[prometheus]'" in refusal
