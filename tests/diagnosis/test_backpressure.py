"""The step where backpressure starts is named, and none of its victims."""

import asyncio
from itertools import count

import pytest

from examples import hot_key
from flowlet import Checkpoints, Chunk, Flow, TransactionalSink, agg
from flowlet.connectors.memory import IterableSource
from tests.helpers import Gated, Scripted

from .parts import Discard, burn, finding, hurried, recovery, skip, skipping


def numbers():
    flow = Flow("test")
    return flow, flow.source(IterableSource(count()), name="numbers")


async def test_a_slow_sink_is_named_and_not_the_steps_before_it_until_it_speeds_up():
    async def passed_on(record):
        return record

    flow, stream = numbers()
    slow = Discard(seconds_per_write=0.1)
    stream = stream.key_by(lambda n: n % 50).stateful_map(lambda state, n: (1, n), name="keyed")
    stream.map_async(passed_on, concurrency=4, name="async").sink(slow, name="slow")
    stream.sink(Discard(), name="quick")
    async with hurried(flow, batch_size=64, capacity=128) as job:
        found = await finding(job, "writes are too slow", alone=True)
        assert found.step == "slow"
        assert "records are queued for it" in found.evidence and "Job(batch_size=) (now 64)" in found.advice
        slow.seconds_per_write = 0
        await recovery(job)


@pytest.mark.parametrize("after_a_channel", [False, True])
async def test_the_dear_step_inside_a_chain_is_named(after_a_channel):
    flow, stream = numbers()
    if after_a_channel:
        stream = stream.key_by(lambda n: n % 50).stateful_map(lambda state, n: (1, n))
    stream.map(abs, name="before").map(lambda n: burn(0.001), name="dear").map(str, name="after").sink(Discard())
    async with hurried(flow, capacity=512) as job:
        found = await finding(job, "backpressure starts here", alone=True)
        assert found.step == "dear"
        assert "a record" in found.evidence and "map_batch" in found.advice


async def test_an_async_step_with_all_calls_in_use_is_told_to_raise_its_concurrency():
    flow, stream = numbers()
    stream.map_async(lambda n: asyncio.sleep(0.02), concurrency=3, name="lookup").sink(Discard())
    async with hurried(flow, batch_size=16, capacity=64) as job:
        found = await finding(job, "all its calls are in use", alone=True)
        assert found.step == "lookup"
        assert "of 3 allowed calls" in found.evidence and "concurrency= (now 3)" in found.advice


async def test_an_async_step_that_waits_behind_one_call_is_told_of_timeouts():
    flow, stream = numbers()
    stream.map_async(lambda n: asyncio.sleep(0 if n else 3600), concurrency=8, name="lookup").sink(Discard())
    async with hurried(flow, batch_size=16, capacity=64) as job:
        found = await finding(job, "behind a few slow calls")
        assert found.step == "lookup" and "timeout=" in found.advice and "ordered=False" in found.advice


class GatedCommits(TransactionalSink):
    def __init__(self):
        self.gate = asyncio.Event()

    async def commit(self, transaction):
        await self.gate.wait()


async def test_a_transactional_sink_whose_committer_is_behind_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("flowlet.delivery.outbox.LIMIT_BYTES", 20_000)
    flow, stream = numbers()
    stream.map(str).sink(GatedCommits(), name="table")
    async with hurried(flow, checkpoints=Checkpoints(tmp_path)) as job:
        found = await finding(job, "commits are too slow")
        assert found.step == "table" and "takes no more at 20 kB" in found.evidence


@pytest.mark.parametrize(("sink", "call"), [(Gated, "write"), (GatedCommits, "commit")])
async def test_a_stuck_sink_is_named_before_its_queue_is_full(sink, call):
    flow, sink = Flow("test"), sink()
    flow.source(Scripted(Chunk([1]))).sink(sink, name="out")
    async with skipping(flow) as job:
        assert await skip(job, 5) == []
        [found] = await skip(job, 10)
        assert (found.step, found.problem) == ("out", f"backpressure starts here: a {call} does not return")
        sink.gate.set()
        assert await skip(job) == []


class Outpacing(IterableSource):
    async def read(self, context):
        backlog = count(step=100)
        async for chunk in super().read(context):
            context.report_backlog({"": next(backlog)})
            yield chunk


async def test_a_cheap_step_is_named_when_a_live_source_gains_on_it():
    flow = Flow("test")
    flow.source(Outpacing(count()), name="live").map(lambda n: burn(20e-6), name="parse").sink(Discard())
    async with hurried(flow, batch_size=64) as job:
        found = await finding(job, "backpressure starts here")
        assert found.step == "parse" and "The backlog of 'live' has grown" in found.evidence


def share_in(found):
    return int(found.problem.partition(" has ")[2].partition("%")[0])


async def test_the_hot_key_example_gets_its_key_and_share():
    async with hurried(hot_key.build(hot_key.updates(), hot_key.SlowStore())) as job:
        found = await finding(job, "hot key", alone=True)
        assert found.step == "write"
        assert "'user-0'" in found.problem and 40 <= share_in(found) <= 60 and "per_key= (now 1)" in found.advice


async def test_too_few_keys_for_the_concurrency_are_not_called_hot():
    flow, stream = numbers()
    stream.key_by(lambda n: n % 3).for_each(lambda n: asyncio.sleep(0.005), concurrency=32, name="write")
    async with hurried(flow) as job:
        assert (await finding(job, "it has only 3 keys")).step == "write"


def counted_by_key(parallelism):
    flow, source = Flow("test"), Scripted()
    flow.source(source).key_by(lambda key: key).aggregate(agg.Count(), name="counts", parallelism=parallelism)
    return flow, source


SKEWED = ["hot" if n % 10 < 7 else n for n in range(5000)]


async def test_a_hot_key_that_defeats_parallelism_is_named_until_it_cools():
    flow, source = counted_by_key(parallelism=4)
    async with skipping(flow) as job:
        source.add(*SKEWED)
        [found] = await skip(job)
        assert found.step == "counts" and "'hot'" in found.problem and 60 <= share_in(found) <= 80
        assert "where 25% would be even" in found.evidence
        for _ in range(6):
            source.add(*range(5000))
            findings = await skip(job)
        assert findings == []


@pytest.mark.parametrize(("keys", "parallelism"), [(SKEWED, 1), (["a", "b", "c"] * 2000, 4), (SKEWED[:20], 4)])
async def test_a_frequent_key_that_costs_nothing_is_no_finding(keys, parallelism):
    flow, source = counted_by_key(parallelism)
    async with skipping(flow) as job:
        source.add(*keys)
        assert await skip(job) == []


async def test_a_sink_in_one_long_write_is_named_when_a_whole_batch_waits_though_there_is_room():
    flow, source = Flow("test"), Scripted()
    flow.source(source).sink(Gated(), name="out")
    async with skipping(flow) as job:
        source.add(*range(3000))
        await skip(job)
        [found] = await skip(job, 4)
        assert found.step == "out" and "has written nothing" in found.evidence
