"""Second inputs and side outputs."""

import pytest

from flowlet import EventTime, Flow, FlowError, SideOutput, StepError, agg, windows
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.testing import Harness

from .flows import emit_timer, function, plain_or_async, processing, source

ODD = SideOutput[int]("odd")


def route(record, ctx):
    ctx.emit(record[1], to=ODD if record[1] % 2 else None)


async def test_a_side_output_keeps_keys_and_time():
    flow = Flow("sides")
    processed = source(flow).key_by(0).process(function(route))
    processed.sink(ListSink(), name="out")
    processed.side_output(ODD).window(windows.Tumbling(0.004)).aggregate(agg.Count()).sink(ListSink(), name="odd")
    async with Harness(flow) as h:
        await h.send("in", *(("a", number) for number in range(6)))
        assert h.take("out") == [0, 2, 4]
        assert [(result.key, result.value) for result in h.take("odd")] == [("a", 2)]


async def test_emitting_to_a_side_output_that_nothing_consumes_fails_even_under_skip():
    with pytest.raises(StepError, match=r"SideOutput\('odd'\), which nothing consumes"):
        async with Harness(processing(route, on_error="skip")) as h:
            await h.send("in", ("a", 1))


@plain_or_async
async def test_connected_streams_share_state_and_the_slower_holds_the_timers(wrap):
    def on_record(record, ctx):
        ctx.emit(ctx.value("price").get())
        ctx.set_timer(50)

    flow = Flow("connected")
    fn = function(wrap(on_record), on_other=lambda record, ctx: ctx.value("price").set(record[2]), on_timer=emit_timer)
    source(flow).key_by(0).connect(source(flow, "other").key_by(0)).process(fn, parallelism=2).sink(
        ListSink(), name="out"
    )
    async with Harness(flow) as h:
        await h.send("other", ("a", 1, 9.5), ("b", 1, 2))
        await h.send("in", ("a", 100))
        assert h.take("out") == [9.5]
        await h.watermark("other", 50)
        assert h.take("out") == [("a", 50, None)]


@plain_or_async
@pytest.mark.parametrize("keyed", [True, False])
async def test_broadcast_state_reaches_every_subtask_and_survives_rescaling(wrap, keyed):
    def on_broadcast(record, state):
        if record is None:
            del state["first"]
        elif "rules" in state:
            state["rules"].extend(record)
        else:
            state.update(first=1, rules=record)

    def flow_of(parallelism):
        flow = Flow("rules")
        fn = function(wrap(lambda record, ctx: ctx.emit(repr(dict(ctx.broadcast)))), on_broadcast=wrap(on_broadcast))
        records = source(flow).key_by(0) if keyed else source(flow).rebalance()
        connected = records.connect(source(flow, "rules", timed=False).broadcast())
        connected.process(fn, name="step", parallelism=parallelism).sink(ListSink(), name="out")
        return flow

    async with Harness(flow_of(2), cache_bytes=1) as h:
        await h.send("rules", [0], [1])
        await h.restart()
        await h.send("rules", None)
        for number, parallelism in enumerate((4, 4, 1, 3), 2):
            await h.restart(flow_of(parallelism))
            await h.send("rules", [number])
            await h.send("in", *((key, 0) for key in range(20)))
            assert h.take("out") == [repr({"rules": list(range(number + 1))})] * 20


@plain_or_async
async def test_a_broadcast_streams_time_fires_no_timers_even_when_the_other_is_idle(wrap):
    fn = function(
        wrap(lambda record, ctx: ctx.set_timer(after=60)), on_timer=emit_timer, on_broadcast=lambda r, s: None
    )
    flow = Flow("rules")
    records = flow.source(IterableSource([]), name="in", time=EventTime(1, unit="ms", idle_after=1))
    records.key_by(0).connect(source(flow, "rules").broadcast()).process(fn).sink(ListSink(), name="out")
    async with Harness(flow) as h:
        await h.send("in", ("a", 0))
        await h.advance(2)
        await h.send("rules", ("r", 100_000), ("r", 200_000), ("r", 300_000))
        assert h.take("out") == []
        await h.end()
        assert h.take("out") == [("a", 60_000, None)]


class Yielding:
    def on_record(self, record, ctx):
        yield record


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda a, b: a.key_by(0).process(route), "method on_record"),
        (lambda a, b: a.key_by(0).process(Yielding), r"pass Yielding\(\)"),
        (lambda a, b: a.key_by(0).process(Yielding()), "ctx.emit"),
        (lambda a, b: a.key_by(0).process(function(route), concurrency=2), "async def"),
        (lambda a, b: a.connect(b).process(function(route)), "method on_other"),
        (lambda a, b: a.connect(b.broadcast()).process(function(route)), "method on_broadcast"),
        (lambda a, b: a.connect(b).process(function(route, on_broadcast=route)), r"rules.broadcast\(\)"),
        (lambda a, b: a.broadcast().connect(b).process(function(route)), "must come second"),
        (lambda a, b: a.key_by(0).connect(b).process(function(route, on_other=route)), "key_by on both"),
    ],
)
def test_a_wrong_function_or_input_is_refused_before_the_job_runs(build, message):
    flow = Flow("wrong")
    with pytest.raises(FlowError, match=f"step 'process-1'.*{message}"):
        build(source(flow), source(flow, "other"))
