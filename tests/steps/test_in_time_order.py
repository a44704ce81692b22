"""Order, late records, what later steps see, and bursts."""

from random import Random

import pytest

from flowlet import Checkpoints, EventTime, Flow, FlowError, Job
from flowlet.testing import Harness
from tests.frames.parts import Pieces
from tests.helpers import Gated, Scripted, crash, until
from tests.process.flows import function, source
from tests.steps.flows import around, by_key, disordered, lived, with_watermarks


def by_time(records):
    return sorted(records, key=lambda record: record[1])


@pytest.mark.parametrize("seed", range(8))
async def test_it_equals_a_stable_sort_and_later_steps_see_each_records_time_as_the_watermark(seed):
    random = Random(seed)
    delay, records = random.choice([0, 10, 500]), disordered(random, 200, random.choice([1, 4]), 20)
    records = [(key, ms // (3 + 17 * (seed % 2)), *rest) for key, ms, *rest in records]
    late = [record for record, watermark in with_watermarks(records, delay) if record[1] < watermark]
    witness = function(lambda record, ctx: ctx.emit((*record, ctx.key, ctx.timestamp_ms, ctx.watermark_ms)))

    def flow_with(parallelism):
        def step(stream):
            ordered = stream.key_by(0).in_time_order(name="step", parallelism=parallelism)
            (seen := ordered.process(witness)).late = ordered.late
            return seen

        return around(step, delay=delay / 1000)

    out, diverted = await lived(random, flow_with, records, ("out", "late"))
    assert by_key(diverted) == by_key(late)
    assert by_key(out) == by_key((*r, r[0], r[1], r[1]) for r in by_time(records) if r not in late)


async def test_a_record_leaves_when_the_watermark_reaches_it():
    async with Harness(around(lambda s: s.key_by(0).in_time_order(name="step")), watermarks="manual") as h:
        await h.send("in", ("a", 7), ("a", 5, 1), ("a", 6), ("a", 5, 0))
        await h.watermark("in", 4)
        assert h.take("out") == []
        await h.watermark("in", 6)
        assert h.take("out") == [("a", 5, 1), ("a", 5, 0), ("a", 6)]
        await h.send("in", ("a", 6, "at the watermark"), ("a", 5))
        assert (h.take("out"), h.take("late")) == ([("a", 6, "at the watermark")], [("a", 5)])
        assert h.job.metrics().steps["step"].late == 1
        await h.end()
        assert h.take("out") == [("a", 7)]


@pytest.mark.parametrize("cache_bytes", [1, 1 << 28], ids=["spilled", "in memory"])
@pytest.mark.parametrize("keys", [1, 300])
async def test_a_checkpoint_completes_in_the_middle_of_a_burst_of_one_time(keys, cache_bytes, tmp_path):
    records, scripted = [(n % keys, 1, n) for n in range(600)], Scripted()

    def job_for(sink, parallelism):
        flow = Flow("burst")
        keyed = flow.source(scripted, time=EventTime(1, unit="ms", delay=1)).key_by(0)
        keyed.in_time_order(name="step", parallelism=parallelism).sink(sink)
        return Job(flow, checkpoints=Checkpoints(tmp_path, interval=None, cache_bytes=cache_bytes), capacity=40)

    stuck, free = Gated(), Gated()
    async with job_for(stuck, 1) as job:
        scripted.add(*records)
        await until(lambda: job.metrics().steps["step"].records_in == len(records))
        scripted.add(watermark_ms=5000)
        await until(lambda: stuck.calls)
        await job.checkpoint()
        assert 0 < job.metrics().steps["step"].records_out < len(records) / 3
        await crash(job)
    free.gate.set()
    async with job_for(free, 2) as job:
        await until(lambda: len(free.items) >= len(records))
    assert by_key(free.items) == by_key(records)


@pytest.mark.parametrize("cache_bytes", [1, 1 << 28])
async def test_migrate_converts_the_waiting_records(cache_bytes):
    def flow(**options):
        return around(lambda s: s.key_by(0).in_time_order(name="step", **options), delay=10)

    records = [
        (key, 9 - n % 2, n) for key, size in [("timers", 3), ("a page", 20), ("pages", 150)] for n in range(size)
    ]
    async with Harness(flow(), cache_bytes=cache_bytes) as h:
        await h.send("in", *records)
        await h.restart(flow(migrate=list))
        await h.end()
        assert by_key(h.take("out")) == by_key(map(list, by_time(records)))


async def test_frames_become_whole_rows():
    rows = Flow("test").source(
        Pieces({"k": [1] * 4, "ts": [5, 4, 9, 1], "x": list("abcd")}), time=EventTime("ts", unit="ms", delay=0.002)
    )
    ordered = rows.key_by("k").in_time_order()
    assert await ordered.map("x").collect() == ["b", "a", "c"]
    assert await ordered.filter("x").late.collect() == [{"k": 1, "ts": 1, "x": "d"}]


def test_it_needs_time():
    with pytest.raises(FlowError, match="'in_time_order-1': in_time_order needs a stream with time: give"):
        source(Flow("test"), timed=False).key_by(0).in_time_order()
