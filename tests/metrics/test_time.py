"""Where each step's time goes."""

import asyncio

import pytest
from pytest import approx

from flowlet import Checkpoints, Flow, Restart, Sink, Source, TransactionalSink
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.observe.rates import rates
from tests.helpers import Gated, Scripted, until, until_still

from .parts import ByHand


async def finished(job):
    async with job:
        await job.wait()
    return job.metrics()


@pytest.mark.parametrize("chaining", [True, False])
async def test_each_step_is_charged_its_own_time_and_not_that_of_the_steps_it_calls(chaining):
    clock, flow = ByHand(), Flow("costs")
    source = flow.source(IterableSource(map(clock.costing(0.01), range(10))), name="in")
    first = source.map(clock.costing(0.02), name="first")
    first.map(clock.costing(0.1), name="left").map(clock.costing(0.03), name="last").sink(ListSink(), name="out")
    first.map(clock.costing(0.04), name="right").sink(ListSink(), name="other")
    metrics = await finished(clock.job(flow, chaining=chaining))
    expected = {"in": 0.1, "first": 0.2, "left": 1.0, "last": 0.3, "right": 0.4, "out": 0, "other": 0}
    assert {name: step.busy_seconds for name, step in metrics.steps.items()} == approx(expected)
    assert {name: step.loop_seconds for name, step in metrics.steps.items()} == approx(expected)
    for step in metrics.steps.values():
        assert step.busy_seconds + step.idle_seconds + step.backpressured_seconds == approx(2.0)
    assert [name for name, step in metrics.steps.items() if step.long_holds] == ["left"]
    assert metrics.steps["left"].longest_hold_seconds == approx(0.1)
    assert metrics.steps["last"].chain == ("in" if chaining else "last")


class Holding(TransactionalSink):
    eager = True

    def __init__(self):
        self.gate = asyncio.Event()

    async def commit(self, transaction):
        await self.gate.wait()


class Awaiting:
    def __init__(self, gate):
        self.gate = gate

    async def on_record(self, record, ctx):
        await self.gate.wait()


@pytest.mark.parametrize("kind", ["sink", "map_async", "process"])
async def test_a_step_that_waits_for_its_call_is_busy_and_those_before_it_are_backpressured(kind):
    clock, flow, gated = ByHand(), Flow("stuck"), Gated()
    stream = flow.source(IterableSource(range(200)), name="in").map(abs, name="chained")
    if kind == "sink":
        stream.sink(gated, name="slow")
    elif kind == "map_async":
        stream.map_async(lambda record: gated.gate.wait(), concurrency=2, name="slow").sink(ListSink(), name="out")
    else:
        stream.key_by(int).process(Awaiting(gated.gate), concurrency=2, name="slow").sink(ListSink(), name="out")
    async with clock.job(flow, batch_size=4, capacity=8) as job:
        await until_still(lambda: job.metrics().steps["in"].records_out)
        before = job.metrics()
        clock.seconds += 10
        stuck = job.metrics()
        gated.gate.set()
        await job.wait()
    shares = rates(before, stuck)
    assert (shares["slow"].busy, shares["slow"].loop) == (1, 0)
    assert shares["in"].backpressured == shares["chained"].backpressured == 1
    assert kind == "sink" or shares["out"].idle == 1
    assert (stuck.steps["slow"].fill, stuck.steps["slow"].calls) == (1, 1 if kind == "sink" else 2)
    (channel,) = (channel for channel in stuck.channels if channel.receiver == "slow")
    assert (channel.queued, channel.capacity) == (stuck.steps["slow"].queued, 8)
    clock.seconds += 10
    ended = job.metrics()
    assert (ended.uptime_seconds, ended.steps["slow"].busy_seconds, ended.steps["slow"].calls) == (10, 10, 0)


async def test_a_commit_that_waits_is_busy_time_and_its_output_is_the_outbox():
    clock, flow, sink, source = ByHand(), Flow("outbox"), Holding(), Scripted()
    flow.source(source).sink(sink, name="out")
    async with clock.job(flow) as job:
        source.add(1, 2, 3)
        await until(lambda: job.metrics().steps["out"].calls)
        clock.seconds += 3
        waiting = job.metrics().steps["out"]
        sink.gate.set()
        await until(lambda: not job.metrics().steps["out"].outbox.bytes)
        clock.seconds += 2
        done = job.metrics().steps["out"]
    assert (waiting.busy_seconds, waiting.outbox.transactions) == (3, 1) and waiting.outbox.bytes > 0
    assert (done.busy_seconds, done.idle_seconds) == (3, 2)


@pytest.mark.parametrize("culprit", ["in", "call", "out"])
async def test_a_coroutine_that_blocks_after_an_await_is_seen_to_hold_the_loop(culprit):
    clock, flow = ByHand(), Flow("blocking")

    async def block_if(step):
        await asyncio.sleep(0)
        clock.seconds += 0.5 * (step == culprit)
        await asyncio.sleep(0)

    class Reading(Source):
        async def read(self, context):
            await block_if("in")
            async for chunk in IterableSource([1]).read(context):
                yield chunk

    class Writing(Sink):
        async def write(self, records):
            await block_if("out")

    flow.source(Reading(), name="in").map_async(lambda _: block_if("call"), name="call").sink(Writing(), name="out")
    for name, step in (await finished(clock.job(flow))).steps.items():
        expected = 0.5 * (name == culprit)
        assert (step.longest_hold_seconds, step.loop_seconds, step.busy_seconds) == (expected,) * 3


async def test_the_loop_time_of_a_hot_async_step_is_estimated_from_some_of_its_calls():
    clock, flow = ByHand(), Flow("hot")
    work = clock.costing(1e-5)

    async def call(record):
        return work(record)

    flow.source(IterableSource(range(5000))).map_async(call, name="call").sink(ListSink())
    step = (await finished(clock.job(flow))).steps["call"]
    assert (step.busy_seconds, step.loop_seconds) == (approx(0.05), approx(0.05, rel=0.02))


async def test_a_sample_starts_the_recent_hold_afresh_and_keeps_the_longest():
    clock, flow, source, sink = ByHand(), Flow("holds"), Scripted(), ListSink()
    flow.source(source).map(lambda seconds: clock.costing(seconds)(seconds), name="work").sink(sink)
    holds = []
    async with clock.job(flow) as job:
        for seconds in (2, 1):
            source.add(seconds)
            await until(lambda: seconds in sink.items)  # noqa: B023
            step = job._supervisor.observer.sample().steps["work"]
            holds.append((step.recent_hold_seconds, step.longest_hold_seconds))
    assert holds == [(2, 2), (1, 2)]


async def test_a_failure_ends_the_waits_of_its_run(tmp_path):
    class Failing(Gated):
        async def write(self, records):
            await super().write(records)
            raise OSError("down")

    clock, flow, sink = ByHand(), Flow("restarting"), Failing()
    flow.source(IterableSource(range(100)), name="in").sink(sink, name="out", retry=None)
    options = {"checkpoints": Checkpoints(tmp_path), "restart": Restart(1, backoff=30), "batch_size": 2, "capacity": 4}
    async with clock.job(flow, **options) as job:
        await until_still(lambda: job.metrics().steps["in"].records_out)
        clock.seconds += 1
        sink.gate.set()
        await until(lambda: job.status == "restarting")
        clock.seconds += 5
        steps = job.metrics().steps
    assert (steps["in"].backpressured_seconds, steps["out"].busy_seconds, steps["out"].idle_seconds) == (1, 1, 5)


async def test_subtasks_that_share_the_loop_make_their_step_busy_together():
    clock, flow = ByHand(), Flow("parallel")
    flow.source(IterableSource(range(8))).map(clock.costing(1), parallelism=4, name="work").sink(ListSink())
    job = clock.job(flow)
    metrics = await finished(job)
    work = rates(job._supervisor.observer.samples[0], metrics)["work"]
    assert (work.busy, work.records_in) == (1, 1)
    assert [subtask.busy for subtask in work.subtasks] == [0.25] * 4
