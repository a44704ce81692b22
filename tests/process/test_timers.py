"""Timers, failures and the end of input."""

import asyncio

import pytest

from flowlet import TTL, Checkpoints, Flow, Job, StepError, Timer
from flowlet.testing import Harness
from tests.helpers import Gated, Scripted, crash, until

from .flows import awaiting, emit_timer, function, plain_or_async, processing, source


@plain_or_async
async def test_a_tag_moves_its_timer_and_untagged_timers_add_up(wrap):
    def on_record(record, ctx):
        ctx.set_timer(after=10, time="processing", tag="quiet")
        ctx.set_timer(after=10, time="processing")

    async with Harness(processing(wrap(on_record), emit_timer, timed=False)) as h:
        await h.send("in", ("a",), ("a",))
        await h.advance(4)
        await h.send("in", ("a",))
        await h.restart()
        await h.advance(9)
        assert h.take("out") == [("a", 10_000, None)]
        await h.advance(1)
        assert h.take("out") == [("a", 14_000, "quiet"), ("a", 14_000, None)]


@plain_or_async
@pytest.mark.parametrize("time", ["event", "processing"])
async def test_a_timer_that_always_sets_another_lets_the_job_finish(wrap, time, caplog):
    def tick(_, ctx):
        ctx.emit(ctx.watermark_ms == 2**62)
        ctx.set_timer(after=1, time=time)

    async with Harness(processing(wrap(tick), wrap(tick))) as h:
        await h.send("in", ("a", 0))
        await h.watermark("in", 2500)
        await h.advance(2.5)
        await h.end()
        assert h.take("out") == [False, False, False, True]
    assert caplog.text.count("will not fire") == 1


@pytest.mark.parametrize(("wrap", "kept"), [(lambda method: method, True), (awaiting, False)], ids=["plain", "async"])
async def test_a_failed_call_emits_nothing_and_only_a_plain_one_keeps_its_changes(wrap, kept):
    def on_record(record, ctx):
        ctx.list("seen").append(record[1])
        ctx.set_timer(100 + record[1])
        ctx.emit(list(ctx.list("seen")))
        assert record[1] != 2

    def on_timer(timer, ctx):
        ctx.emit(timer.at_ms)
        assert timer.at_ms != 101

    async with Harness(processing(wrap(on_record), wrap(on_timer), on_error="dead_letter")) as h:
        await h.send("in", ("a", 1), ("a", 2), ("a", 3))
        await h.end()
        assert h.take("out") == ([[1], [1, 2, 3], 102, 103] if kept else [[1], [1, 3], 103])
        assert [failure.record for failure in h.take("dead")] == [("a", 2), Timer("a", 101, "event", None)]


@plain_or_async
async def test_a_checkpoint_interrupts_a_burst_of_timers_and_the_last_still_fire(wrap, tmp_path):
    def run(sink):
        flow = Flow("burst")
        fn = function(wrap(lambda record, ctx: ctx.set_timer(after=1)), on_timer=lambda t, ctx: ctx.emit(t.key))
        source(flow, items=[(key, 0) for key in range(2000)]).key_by(0).process(fn).sink(sink)
        return Job(flow, checkpoints=Checkpoints(tmp_path, interval=None), batch_size=64, capacity=64)

    stuck, free = Gated(), Gated()
    free.gate.set()
    job = await run(stuck).__aenter__()
    await until(lambda: stuck.calls)
    assert (await job.checkpoint()).in_flight_records < 1000
    await crash(job)
    async with run(free) as job:
        await job.wait()
    assert sorted(free.items) == list(range(2000))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda ctx: ctx.set_timer(after=1), "time='processing'"),
        (lambda ctx: ctx.value("v", TTL(1, time="event")), "time='processing'"),
        (lambda ctx: ctx.set_timer(time="processing"), "either at_ms= or after="),
        (lambda ctx: ctx.set_timer(1.5, time="processing"), "int of epoch milliseconds"),
        (lambda ctx: ctx.set_timer(after=-1, time="processing"), "must not be negative"),
        (lambda ctx: ctx.set_timer(1, time="wall"), "must be one of"),
        (lambda ctx: ctx.set_timer(1, time="processing", tag=object()), "cannot be a key"),
        (lambda ctx: awaiting(print)(), "make the method itself an `async def`"),
        (lambda ctx: ctx.cancel_timer(None), "needs a tag"),
        (lambda ctx: ctx.map("m").get(float("nan")), "cannot be a key"),
        (lambda ctx: [ctx.value(str(number)) for number in range(300)], "ctx.map"),
    ],
)
async def test_a_wrong_call_names_the_step_and_the_fix(mistake, message):
    with pytest.raises(StepError, match=f"'step'.*{message}"):
        async with Harness(processing(lambda record, ctx: mistake(ctx), emit_timer, timed=False)) as h:
            await h.send("in", ("a",))


async def test_timers_that_fill_a_slow_sink_do_not_keep_records_out():
    written = []

    def on_record(record, ctx):
        ctx.emit(record[1])
        ctx.set_timer(after=0.001, time="processing")

    def on_timer(timer, ctx):
        on_record((ctx.key, "tick"), ctx)

    async def write(row):
        written.append(row)
        await asyncio.sleep(0.005)

    flow, records = Flow("test"), Scripted()
    flow.source(records).key_by(0).process(function(on_record, on_timer=on_timer)).for_each(write)
    async with Job(flow, capacity=1, batch_size=1) as job:
        records.add(("a", "first"))
        await until(lambda: written.count("tick") > 5)
        records.add(("a", "second"))
        await until(lambda: "second" in written)
        await crash(job)
    assert [row for row in written if row != "tick"] == ["first", "second"]
