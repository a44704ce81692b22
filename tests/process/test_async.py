"""Calls that are still running while other things happen."""

import asyncio
from collections import defaultdict

import pytest

from flowlet import Checkpoints, EventTime, Flow, Job, StateError, agg, windows
from flowlet.connectors.memory import ListSink
from tests.helpers import Gated, Scripted, crash, until, until_still

from .flows import awaiting, function


class Slow:
    """Changes its record and its state in place, then waits at its key's gate."""

    def __init__(self, *open_keys):
        self.gates, self.started = defaultdict(asyncio.Event), []
        for key in open_keys:
            self.gates[key].set()

    async def on_record(self, record, ctx):
        record.append("touched")
        ctx.map("m").setdefault("seen", []).append(record[1])
        ctx.emit((len(record), list(ctx.map("m")["seen"])))
        self.started.append(tuple(record[:2]))
        await self.gates[ctx.key].wait()
        ctx.value("after").set(ctx.value("after").get(0) + 1)


def job_of(directory, fn, source, sink, then=lambda stream: stream, cache_bytes=1 << 26, **options):
    flow = Flow("slow")
    then(flow.source(source, time=EventTime(1, unit="ms")).key_by(0).process(fn, **options)).sink(sink)
    return Job(flow, checkpoints=Checkpoints(directory, interval=None, cache_bytes=cache_bytes))


async def test_keys_overlap_up_to_the_concurrency_and_one_keys_calls_take_turns(tmp_path):
    fn, source, sink = Slow(), Scripted(), ListSink()
    async with job_of(tmp_path, fn, source, sink, concurrency=2) as job:
        source.add(["a", 1], ["a", 2], ["b", 3], ["c", 4])
        source.end()
        await until(lambda: len(fn.started) == 2)
        assert await until_still(lambda: list(fn.started)) == [("a", 1), ("b", 3)]
        assert sink.items == []
        for key in "abc":
            fn.gates[key].set()
        await job.wait()
    assert sorted(seen for _, seen in sink.items) == [[1], [1, 2], [3], [4]]


@pytest.mark.parametrize("cache_bytes", [1, 1 << 26])
async def test_a_checkpoint_holds_a_running_call_as_it_was_before_it_began(tmp_path, cache_bytes):
    fn, source, sink = Slow("a"), Scripted(), ListSink()
    job = await job_of(tmp_path, fn, source, sink, cache_bytes=cache_bytes).__aenter__()
    source.add(["a", 1])
    await until(lambda: sink.items)
    fn.gates["a"].clear()
    source.add(["a", 2], ["a", 3])
    await until(lambda: len(fn.started) == 2)
    await job.checkpoint()
    await crash(job)

    with pytest.raises(StateError, match="no longer async"):
        await job_of(tmp_path, function(lambda record, ctx: None), Scripted(), ListSink()).__aenter__()
    async with job_of(tmp_path, Slow("a"), Scripted(), sink, cache_bytes=cache_bytes):
        await until(lambda: any(seen[-1] == 3 for _, seen in sink.items))
    assert sink.items[-2:] == [(3, [1, 2]), (3, [1, 2, 3])]


async def test_a_watermark_waits_for_the_calls_before_it_and_holds_up_no_other_key(tmp_path):
    fn, source, sink = Slow("b"), Scripted(), ListSink()
    async with job_of(tmp_path, fn, source, sink, lambda s: s.window(windows.Tumbling(1)).aggregate(agg.Count())):
        source.add(["a", 1], ["b", 2000], ["b", 2001])
        await until(lambda: len(fn.started) == 3)
        assert await until_still(lambda: list(sink.items)) == []
        fn.gates["a"].set()
        await until(lambda: sink.items)
    assert [(result.key, result.value) for result in sink.items] == [("a", 1)]


async def test_a_stop_waits_for_running_calls(tmp_path):
    fn, source, sink = Slow(), Scripted(), ListSink()
    async with job_of(tmp_path, fn, source, sink) as job:
        source.add(["a", 1])
        await until(lambda: fn.started)
        stopping = asyncio.create_task(job.stop(timeout=60))
        assert not await until_still(stopping.done)
        fn.gates["a"].set()
        await stopping
    assert sink.items == [(3, [1])]


async def test_running_calls_read_their_state_while_it_is_being_spilled(tmp_path):
    seen, enough = set(), asyncio.Event()

    async def on_record(record, ctx):
        if record[1] == 0:
            ctx.map("m").update(x=1, y=2)
        while record[1] and not enough.is_set():
            seen.add((len(ctx.map("m")), *ctx.map("m").items()))
            await asyncio.sleep(0)

    source = Scripted()
    async with job_of(tmp_path, function(on_record), source, ListSink(), cache_bytes=1) as job:
        source.add(["a", 0], ["a", 1])
        await until(lambda: seen)
        await job.checkpoint()
        enough.set()
    assert seen == {(2, ("x", 1), ("y", 2))}


async def test_unfinished_calls_of_a_second_input_need_that_input(tmp_path):
    def job_with(method):
        flow, fn = Flow("two"), function(awaiting(print), **{method: slow.on_record})
        first, second = flow.source(Scripted(), name="first"), flow.source(other, name="second")
        second = second.key_by(0) if method == "on_other" else second.broadcast()
        first.key_by(0).connect(second).process(fn, on_error="skip").sink(sink)
        return Job(flow, checkpoints=Checkpoints(tmp_path, interval=None))

    slow, other, sink = Slow(), Scripted(), ListSink()
    job = await job_with("on_other").__aenter__()
    other.add(["a", 1])
    await until(lambda: slow.started)
    await job.checkpoint()
    await crash(job)
    with pytest.raises(StateError, match="second input"):
        await job_with("on_broadcast").__aenter__()
    slow.gates["a"].set()
    async with job_with("on_other"):
        await until(lambda: sink.items)
    assert sink.items == [(3, [1])]


async def test_timers_that_an_async_function_owes_fire_in_a_plain_one(tmp_path):
    def on_record(record, ctx):
        ctx.set_timer(after=1)
        ctx.set_timer(after=3600, time="processing")
        ctx.emit("record")

    async def after_the_end(record, ctx):
        await until(lambda: job._supervisor.run.execution.operators["process-1"][0].watermark == 2**62)
        on_record(record, ctx)
        ctx.emit("more than the channel takes")

    def job_with(method, sink):
        flow, fn = Flow("owed"), function(method, on_timer=lambda timer, ctx: ctx.emit(timer.time))
        flow.source(source, time=EventTime(1, unit="ms")).key_by(0).process(fn).sink(sink)
        return Job(flow, checkpoints=Checkpoints(tmp_path, interval=None), capacity=1, batch_size=1)

    source, stuck, free = Scripted(), Gated(), Gated()
    job = await job_with(after_the_end, stuck).__aenter__()
    source.add(["a", 0])
    source.end()
    await until(lambda: stuck.calls)
    await job.checkpoint()
    await crash(job)
    free.gate.set()
    async with job_with(on_record, free) as job:
        await job.wait()
    assert free.items == ["record", "more than the channel takes", "event", "processing"]
