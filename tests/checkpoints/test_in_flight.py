"""Records that a checkpoint overtakes."""

import asyncio
import sys
import threading

import pytest

from flowlet import Flow, Sink, StateError, StepError
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.core.batch import Batch
from flowlet.plan.planner import reader_channel_id
from flowlet.runtime.channel import Channel
from tests.checkpoints.parts import Marked, at_rest, counted, finish, job_in, numbered, piped, stored
from tests.helpers import Gated, Scripted, crash, least_when_full, until


class Parcel:
    pass


async def crash_with_full_queues(job):
    async with job:
        await at_rest(job)
        info = await job.checkpoint()
        await crash(job)
    assert info.in_flight_records
    return info


async def test_a_sink_that_never_returns_stops_reading_but_no_checkpoint(tmp_path):
    read, sink = [], Gated()
    async with job_in(tmp_path, piped(IterableSource(read.append(n) or n for n in range(1000)), sink)) as job:
        await at_rest(job)
        # The channel's credit, the batch in `write`, and what the reader may be ahead.
        assert least_when_full(20, 10) <= len(read) <= 20 + 10 + 2 * 10
        first, second = await job.checkpoint(), await job.checkpoint()
        await crash(job)
    assert first.in_flight_records == second.in_flight_records == len(read)
    assert first.in_flight_bytes > 0 == second.in_flight_bytes
    assert sink.calls == 1

    sink = ListSink()
    job = await finish(job_in(tmp_path, piped(IterableSource(range(1000)), sink)))
    assert job._supervisor.observer.checkpoints.restored_records == len(read)
    assert sink.items == list(range(1000))
    assert not [address for address in stored(tmp_path)[1] if address.startswith(b"b")]


async def test_more_restored_than_a_queue_holds_drains_and_is_not_encoded_again(tmp_path):
    source = IterableSource(range(1000))
    before = await crash_with_full_queues(job_in(tmp_path, piped(source, Gated()), capacity=500))
    after = await crash_with_full_queues(job_in(tmp_path, piped(source, Gated()), capacity=5))
    assert after.in_flight_records == before.in_flight_records >= least_when_full(500, 10)
    assert after.in_flight_bytes == 0
    sink = ListSink()
    await finish(job_in(tmp_path, piped(source, sink), batch_size=3, capacity=5))
    assert sink.items == list(range(1000))


async def test_a_slow_write_that_others_have_overtaken_is_repeated(tmp_path):
    class SlowOnFirst(Sink):
        items = ()

        async def write(self, records):
            if 0 in records:
                await asyncio.Event().wait()
            self.items += tuple(records)

    def build(sink):
        flow = Flow("test")
        flow.source(IterableSource(range(6))).rebalance().sink(sink, parallelism=2)
        return flow

    slow, sink = SlowOnFirst(), ListSink()
    await crash_with_full_queues(job_in(tmp_path, build(slow)))
    await finish(job_in(tmp_path, build(sink)))
    assert (slow.items, sink.items) == ((1, 3, 5), [0, 2, 4])


@pytest.mark.parametrize("cache_bytes", [1, 1 << 30], ids=["on disk", "in memory"])
@pytest.mark.parametrize("parallelism", [1, 3])
async def test_a_checkpoint_in_the_middle_of_firing_emits_each_result_once(tmp_path, cache_bytes, parallelism):
    source, sink = Scripted(), Gated()
    source.add(*[(key, 1) for key in range(500)])
    async with job_in(tmp_path, counted(source, sink), cache_bytes=cache_bytes) as job:
        await at_rest(job)
        await job.checkpoint()
        source.add(*[(key, 2) for key in range(490, 510)])
        source.end()
        await until(lambda: sink.calls)
        assert any(task.firing for task in job._supervisor.run.execution.tasks)
        await job.checkpoint()
        await crash(job)
    sink = ListSink()
    await finish(job_in(tmp_path, counted(source, sink, parallelism=parallelism)))
    assert sorted(sink.items) == [(key, 0, 1 + (490 <= key < 500)) for key in range(510)]


@pytest.mark.parametrize("in_flight", [True, False])
@pytest.mark.parametrize(
    ("before", "after"), [((1, True), (3, True)), ((4, True), (2, False)), ((2, False), (2, True))]
)
async def test_parallelism_and_chaining_can_change_between_runs(tmp_path, before, after, in_flight):
    keys = [n % 37 for n in range(2000)]
    source, first, second = Scripted(), Gated(), ListSink()
    for start in range(0, 1000, 10):
        source.add(*keys[start : start + 10])
    job = job_in(tmp_path, numbered(source, first, parallelism=before[0]), chaining=before[1])
    if in_flight:
        await crash_with_full_queues(job)
    else:
        first.gate.set()
        async with job:
            await until(lambda: len(first.items) == 1000)
    source.add(*keys[1000:])
    source.end()
    await finish(job_in(tmp_path, numbered(source, second, parallelism=after[0]), chaining=after[1]))
    for key in set(keys):
        assert [nth for k, nth in first.items + second.items if k == key] == list(range(1, keys.count(key) + 1))
    assert len(stored(tmp_path)[0]["steps"]["stateful_map-1"]["subtasks"]) == after[0]


async def test_rescaling_fires_windows_that_only_some_subtasks_had_closed(tmp_path):
    source, sink = Scripted(), Marked()
    source.add(*[(key, 1) for key in range(20)])
    async with job_in(tmp_path, counted(source, sink, parallelism=2)) as job:
        await at_rest(job)
        execution = job._supervisor.run.execution
        execution._task_of[execution.operators["window-1"][1]].throttle(True)  # Its turn has not come yet.
        source.end()
        await at_rest(job)
        assert (await job.checkpoint()).in_flight_records == 0
        await crash(job)
    await finish(job_in(tmp_path, counted(source, sink, parallelism=3)))
    assert sorted(sink.items) == [(key, 0, 1) for key in range(20)]


class Reopened(ListSink):
    """Holds up the job between the run with the stored layout and the one with its own."""

    def __init__(self):
        super().__init__()
        self.closing, self.may_close = asyncio.Event(), asyncio.Event()
        self.stuck = False

    async def open(self):
        if self.stuck:
            await asyncio.Event().wait()

    async def close(self):
        self.closing.set()
        await self.may_close.wait()


@pytest.mark.parametrize("call", ["checkpoint", "drain", "stop while stuck"])
async def test_calls_are_served_while_the_job_changes_its_layout(tmp_path, call):
    source, sink = Scripted(), Reopened()
    source.add(*range(200))
    await crash_with_full_queues(job_in(tmp_path, numbered(source, Gated())))
    async with asyncio.timeout(20), job_in(tmp_path, numbered(source, sink, parallelism=2)) as job:
        await sink.closing.wait()
        asyncio.get_running_loop().call_soon(sink.may_close.set)
        if call == "checkpoint":
            assert (await job.checkpoint()).in_flight_records == 0
        elif call == "drain":
            await job.stop(drain=True)
            assert job.status == "finished"
        else:
            sink.stuck = True
            await until(lambda: not job._supervisor.run.temporary)
            await job.stop(timeout=0.01)
            assert job.status == "stopped"
    assert len(sink.items) == 200


@pytest.mark.parametrize("cure", ["fix", "skip"])
async def test_a_stored_poison_record_fails_every_start_until_it_is_dealt_with(tmp_path, cure):
    def build(sink, poison=150, **options):
        flow = Flow("test")
        flow.source(source).map(lambda n: n // (n != poison), name="divide", chain="head", **options).sink(sink)
        return flow

    source, sink = Scripted(), ListSink()
    source.add(*range(200))
    await crash_with_full_queues(job_in(tmp_path, build(Gated())))
    source.end()
    for _ in range(2):
        with pytest.raises(StepError, match="'divide' failed on 150"):
            await finish(job_in(tmp_path, build(ListSink())))
    await finish(job_in(tmp_path, build(sink, None) if cure == "fix" else build(sink, on_error="skip")))
    assert sink.items == [n for n in range(200) if cure == "fix" or n != 150]


async def test_a_record_that_does_not_pickle_names_its_step_and_type(tmp_path):
    flow = Flow("test")
    flow.source(IterableSource(range(99))).map(lambda n: {"lock": threading.Lock()}, name="locks").sink(Gated())
    with pytest.raises(StepError, match=r"'locks'.*records.*_thread.lock"):
        await finish(job_in(tmp_path, flow, interval=0.01))


async def test_records_whose_class_is_gone_can_be_given_up_as_the_error_says(tmp_path, monkeypatch):
    def build(sink, make):
        flow = Flow("test")
        flow.source(IterableSource(range(99))).map(make).map(lambda _: 1, name="use", chain="head").sink(sink)
        return flow

    await crash_with_full_queues(job_in(tmp_path, build(Gated(), lambda _: Parcel())))
    monkeypatch.delattr(sys.modules[__name__], "Parcel")
    sink = ListSink()
    with pytest.raises(StateError, match=r"Parcel.*drop_state=\['use'\]"):
        await finish(job_in(tmp_path, build(sink, str)))
    await finish(job_in(tmp_path, build(sink, str), drop_state=["use"]))
    assert 0 < len(sink.items) < 99


def test_a_full_channel_gives_its_credit_back_in_one_piece():
    """Otherwise batches shrink for as long as there is backpressure, and a checkpoint pays for each."""
    channel, grants = Channel(reader_channel_id("source"), capacity=100, batch_size=10), []
    channel.wake_senders.append(lambda: grants.append(channel.credit))
    channel.put(Batch(list(range(100))))
    for _ in range(50):
        channel.consume(channel.elements[0], 1)
        if channel.credit > 0:
            channel.put(Batch(list(range(channel.credit))))
    assert grants == [10] * 5
    channel.consume(channel.elements[0], 1)
    assert (channel.credit, channel.queued) == (0, 99)
