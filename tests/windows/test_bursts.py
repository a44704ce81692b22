"""A checkpoint does not wait for a burst of windows, and recovery from it is exact."""

import asyncio

import pytest

from flowlet import Checkpoints, EventTime, Flow, Job, agg, triggers, windows
from flowlet.testing.clock import VirtualClock
from tests.helpers import Gated, Scripted, crash, until

KEYS = 1000
BURSTS = {
    "tumbling": (windows.Tumbling(1), {}, 1),
    "sliding": (windows.Sliding(1, 0.5), {}, 2),
    "session": (windows.Session(1), {}, 1),
    "panes": (windows.Session(1), {"allowed_lateness": 1}, 1),
    "processing time": (windows.Tumbling(1), {"time": "processing"}, 1),
    "trigger": (windows.Global(), {"trigger": triggers.Every(1)}, 1),
}


@pytest.mark.parametrize("cache_bytes", [1, 1 << 28], ids=["spilled", "in memory"])
@pytest.mark.parametrize("name", BURSTS)
async def test_a_checkpoint_completes_in_the_middle_of_a_burst(name, cache_bytes, tmp_path):
    assigner, options, results_per_key = BURSTS[name]
    source = Scripted()

    def job_for(sink, parallelism, clock):
        flow = Flow("burst")
        keyed = flow.source(source, time=EventTime(lambda key: 0, unit="ms")).key_by(int, parallelism=parallelism)
        keyed.window(assigner, **options).aggregate(agg.Count(), name="window").sink(sink, parallelism=1)
        job = Job(flow, checkpoints=Checkpoints(tmp_path, interval=None, cache_bytes=cache_bytes), capacity=50)
        job._supervisor.environment.clock = clock
        return job

    stuck, free, clock = Gated(), Gated(), VirtualClock()
    async with job_for(stuck, 1, clock) as job:
        source.add(*range(KEYS))
        await until(lambda: job.metrics().steps["window"].records_in == KEYS)
        await job.checkpoint()
        source.add(watermark_ms=5000)
        await clock.advance(1000, lambda: asyncio.sleep(0))
        await until(lambda: stuck.calls)
        await job.checkpoint()
        assert 0 < job.metrics().steps["window"].records_out < KEYS / 2
        await crash(job)
    free.gate.set()
    async with job_for(free, 2, VirtualClock(1000)) as job:
        await until(lambda: len(free.items) >= KEYS * results_per_key)
        await job.stop()
    assert sorted((r.key, r.value) for r in free.items) == sorted([(key, 1) for key in range(KEYS)] * results_per_key)


@pytest.mark.parametrize("assigner", [windows.Sliding(1, 1), windows.Sliding(5, 1), windows.Sliding(2.5, 1)])
@pytest.mark.parametrize("windows_before", [0, 1])
async def test_a_checkpoint_writes_only_the_sliding_windows_that_have_fired(assigner, windows_before, tmp_path):
    flow, source, sink = Flow("burst"), Scripted(), Gated()
    keyed = flow.source(source, time=EventTime(1, unit="ms", delay=100)).key_by(0)
    keyed.window(assigner).aggregate(agg.Count(), name="window").sink(sink)
    first_end, keys = assigner.size_ms % 1000 or 1000, 2 * KEYS
    async with Job(flow, checkpoints=Checkpoints(tmp_path, interval=None), capacity=20) as job:
        source.add(*[(key, time) for key in range(keys) for time in (0, 700, 1200)])
        await until(lambda: job.metrics().steps["window"].records_in == 3 * keys)
        if windows_before:
            sink.gate.set()
            source.add(watermark_ms=first_end)
            await until(lambda: len(sink.items) == keys)
            sink.gate.clear()
        whole, calls = await job.checkpoint(), sink.calls
        source.add(watermark_ms=first_end + 1000 * windows_before)
        await until(lambda: sink.calls > calls)
        assert (await job.checkpoint()).state_bytes < whole.state_bytes / 5
        await crash(job)
