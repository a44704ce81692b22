"""Which calls run at once, and the order in which results and watermarks leave."""

import asyncio
from itertools import count

import pytest

from flowlet import Chunk, EventTime, Flow, Job, agg, windows
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.operators.asynchronous.backlog import SUCCEEDED, Call, UnorderedBacklog
from tests.async_steps.parts import Service, mapped, visited
from tests.helpers import Scripted, crash, rounds, until, until_still


async def test_results_keep_the_order_of_their_records_while_later_calls_go_on():
    service = Service()
    flow, results, _ = mapped(range(5), service, concurrency=2)
    async with Job(flow) as job:
        await service.has_running(0, 1)
        await service.answer(1, 2)
        await service.has_running(0, 3)
        assert results == []
        await service.answer(0)
        await until(lambda: results == [0, 1, 2])
        await service.answer(4, 3)
        await job.wait()
    assert results == [0, 1, 2, 3, 4]


async def test_unordered_results_leave_as_their_calls_end():
    service = Service()
    flow, results, _ = mapped(range(3), service, ordered=False)
    async with Job(flow) as job:
        await service.answer(2, 1)
        await until(lambda: results == [2, 1])
        await service.answer(0)
        await job.wait()
    assert results == [2, 1, 0]


@pytest.mark.parametrize("step", ["map_async", "for_each"])
async def test_a_keys_calls_take_turns_and_take_no_worker_from_other_keys(step):
    service, records = Service(), ["a1", "a2", "a3", "b1", "c1"]
    flow = (mapped if step == "map_async" else visited)(records, service, key=0, concurrency=2)
    async with Job(flow[0] if step == "map_async" else flow) as job:
        await service.has_running("a1", "b1")
        await service.answer("b1", "c1")
        await service.has_running("a1")
        await service.answer("a1")
        await service.has_running("a2")
        service.answer_all()
        await job.wait()
    assert service.started == ["a1", "b1", "c1", "a2", "a3"]


async def test_per_key_overlaps_a_keys_calls_and_keeps_its_results_in_order():
    service = Service()
    flow, results, _ = mapped(["a1", "a2", "a3", "b1"], service, key=0, per_key=2, ordered=False)
    async with Job(flow) as job:
        await service.has_running("a1", "a2", "b1")
        await service.answer("a2", "a3", "b1")
        await until(lambda: results == ["b1"])
        await service.answer("a1")
        await job.wait()
    assert results == ["b1", "a1", "a2", "a3"]


async def test_results_keep_their_keys_through_parallel_subtasks():
    async def blank(record):
        await rounds(record % 5)

    flow, sink = Flow("test"), ListSink()
    keyed = flow.source(IterableSource(range(60))).key_by(lambda number: number % 6)
    blanks = keyed.map_async(blank, ordered=False, parallelism=3)
    blanks.stateful_map(lambda seen, _: ((seen or 0) + 1, (seen or 0) + 1), parallelism=2).sink(sink)
    await flow.run()
    assert sorted(sink.items) == sorted([*range(1, 11)] * 6)


@pytest.mark.parametrize("options", [{}, {"key": lambda _: "hot", "ordered": False}], ids=["ordered", "hot key"])
async def test_a_stuck_call_stops_the_source(options):
    async def call(number):
        if number == 0:
            await asyncio.Event().wait()

    numbers = count()
    flow, results, _ = mapped(numbers, call, concurrency=2, **options)
    async with Job(flow, batch_size=10, capacity=20) as job:
        await until(lambda: job.metrics().steps["call"].records_in)
        await until_still(lambda: job.metrics().steps["call"].records_in)
        await crash(job)
    assert results == []
    assert next(numbers) < 100


async def test_calls_that_never_suspend_let_the_loop_run():
    async def call(number):
        return number

    flow, results, _ = mapped(count(), call)
    async with Job(flow):
        await until(lambda: len(results) > 2000)
    assert results == list(range(len(results)))


def counted_after(service, source, ordered):
    flow, counts, late = Flow("test"), ListSink(), ListSink()
    seconds = flow.source(source, time=EventTime(lambda second: second, unit="s"))
    windowed = seconds.map_async(service, ordered=ordered).window(windows.Tumbling(10))
    windowed.aggregate(agg.Count()).map(lambda result: (result.start_ms // 1000, result.value)).sink(counts)
    windowed.late.sink(late)
    return flow, counts.items, late.items


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_watermark_waits_for_the_calls_before_it_and_for_no_others(ordered):
    service = Service()
    flow, counts, late = counted_after(service, Scripted(Chunk([1, 2, 15, 25])), ordered)
    async with Job(flow):
        await service.answer(2, 15)
        assert counts == []
        await service.answer(1)
        await until(lambda: counts == [(0, 2)])
        await service.answer(25)
        await until(lambda: counts == [(0, 2), (10, 1)])
    assert late == []


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_late_record_stays_late_when_its_call_ends_first(ordered):
    service, source = Service(), Scripted(Chunk([1, 15, 3]))
    source.end()
    flow, counts, late = counted_after(service, source, ordered)
    async with Job(flow) as job:
        await service.answer(3, 15, 1)
        await job.wait()
    assert (counts, late) == ([(0, 1), (10, 1)], [3])


def test_a_late_record_leaves_although_other_calls_never_stop_ending():
    """As they do behind a slow step. Until it has left, no watermark can."""

    def add(name, timestamp):
        call = Call(name, None, timestamp, None, watermark=10)
        backlog.add(call)
        call.status = SUCCEEDED
        backlog.note_finished(call)

    backlog, left = UnorderedBacklog(by_key=False), []
    add("late", 3)
    for number in range(5):
        add(number, 20)
        left += [call.record for call in backlog.take(100, watermark=0)[0]]
    assert "late" in left
