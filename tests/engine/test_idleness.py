import pytest

from flowlet import Flow, agg, windows
from tests.helpers import Gated, Scripted

from .flows import collect, counted, driven, own_time


def quiet_source(flow, splits=(), **options):
    source = Scripted(splits=splits)
    return source, flow.source(source, time=own_time(idle_after=1), **options)


@pytest.fixture
def flow():
    return Flow("test")


async def test_an_idle_split_holds_nothing_back_until_it_returns(flow):
    source, stream = quiet_source(flow, "ab")
    _, late = counted(stream)
    async with driven(flow) as run:
        await run.advance(800)
        await run.send(source, 50, split="a")
        assert run.watermark() is None
        await run.advance(300)
        assert run.watermark() == 50
        await run.send(source, 5, 60, split="b")
        await run.send(source, 200, split="a")
        assert (run.watermark(), late) == (60, [5])


@pytest.mark.parametrize("mid_stream", [False, True])
async def test_a_quiet_streams_watermark_follows_the_clock_from_where_it_stood(flow, mid_stream):
    source = Scripted()
    time = own_time(idle_after=1)
    stream = flow.source(source).assign_time(time, name="t") if mid_stream else flow.source(source, time=time, name="t")
    out, late = counted(stream, size_ms=1000)
    async with driven(flow, now_ms=10**12) as run:
        await run.send(source, 100)
        await run.advance(1800)
        assert (run.watermark("t"), out) == (900, [])
        await run.advance(100)
        assert out == [(0, 1)]
        await run.send(source, 1500)
        await run.advance(900)
        assert (run.watermark("t"), late) == (1500, [])


async def test_a_source_with_no_splits_is_not_the_end_of_time(flow):
    source, stream = quiet_source(flow)
    out, late = counted(stream)
    async with driven(flow, now_ms=10**12) as run:
        await run.advance(3000)
        await run.send(source, 1, 10)
        assert (out, late) == ([(0, 1)], [])


@pytest.mark.parametrize("reason", ["backlog", "problem"])
async def test_a_split_that_has_more_to_give_is_never_idle(flow, reason):
    source, stream = quiet_source(flow, "ab")
    out, late = counted(stream)
    async with driven(flow) as run:
        if reason == "backlog":
            source.context.report_backlog({"b": 2})
        else:
            source.problem = "unreachable"
        await run.send(source, 50, split="a")
        await run.advance(5000)
        await run.send(source, 1, 10, split="b")
        assert (out, late) == ([(0, 1)], [])


async def test_backpressure_makes_no_split_idle(flow):
    source, stream = quiet_source(flow, "ab")
    _, late = counted(stream)
    stream.sink(sink := Gated())
    async with driven(flow, batch_size=4, capacity=4) as run:
        for split in "ab":
            for ms in range(100):
                source.add(ms, split=split)
        await run.advance(5000)
        sink.gate.set()
        await run.settle()
        assert (len(sink.items), late) == (200, [])


async def test_an_idle_source_does_not_stall_a_union(flow):
    (busy, one), (quiet, other) = quiet_source(flow), quiet_source(flow)
    out, late = counted(one.union(other.map(int, parallelism=2)))
    async with driven(flow) as run:
        await run.advance(800)
        await run.send(busy, 1, 15)
        assert out == []
        await run.advance(300)
        assert out == [(0, 1)]
        await run.send(quiet, 16)
        await run.send(busy, 500)
        assert out == [(0, 1)]
        await run.advance(1500)
        assert (out, late) == ([(0, 1), (10, 2), (500, 1)], [])


async def test_after_a_quiet_spell_a_watermark_does_not_overtake_records_on_a_longer_path(flow):
    source, stream = quiet_source(flow)
    short, long = stream.filter(lambda ms: ms % 2), stream.filter(lambda ms: not ms % 2)
    for _ in range(8):
        long = long.map(int, chain="never")
    out, late = counted(short.union(long))
    async with driven(flow) as run:
        await run.advance(2000)
        await run.send(source, 2, 101)
        assert (out, late) == ([(0, 1)], [])


async def test_a_quiet_streams_window_results_are_not_late_for_the_next_window(flow):
    (busy, one), (quiet, other) = quiet_source(flow), quiet_source(flow)
    second = windows.Tumbling(1)
    both = one.union(other.window(second).aggregate(agg.Count())).window(second)
    out, late = collect(both.aggregate(agg.Count()).map(lambda r: (r.start_ms, r.value))), collect(both.late)
    async with driven(flow) as run:
        await run.send(quiet, 1)
        await run.send(busy, 2, 5000)
        await run.advance(4000)
        assert (out, late) == ([(0, 2), (5000, 1)], [])


@pytest.mark.parametrize(("when_all_idle", "expected_late"), [("advance", [3000, 14_000, 25_000]), ("hold", [])])
async def test_an_outage_of_the_producers_makes_nothing_late_if_the_watermark_holds(flow, when_all_idle, expected_late):
    source = Scripted()
    _, late = counted(flow.source(source, time=own_time(idle_after=5, when_all_idle=when_all_idle)), 10_000)
    async with driven(flow) as run:
        await run.send(source, 1000, 2000)
        await run.advance(60_000)
        await run.send(source, 3000, 14_000, 25_000)
    assert late == expected_late


async def test_a_watermark_that_holds_still_leaves_out_an_idle_split_and_an_idle_source(flow):
    quiet, busy = Scripted(), Scripted(splits="ab")
    streams = [flow.source(source, time=own_time(idle_after=1, when_all_idle="hold")) for source in (quiet, busy)]
    out, _ = counted(streams[0].union(streams[1]))
    async with driven(flow) as run:
        for ms in (1, 2, 30):
            await run.send(busy, ms, split="a")
            await run.advance(600)
        assert out == [(0, 2)]


async def test_a_source_does_not_go_idle_while_nobody_asks_it_for_records(flow):
    reference = Scripted()
    collect(flow.source(reference, preload=True, name="reference"))
    source, stream = quiet_source(flow, "ab", name="events")
    source.add(50, split="a")
    source.add(5, split="b")
    _, late = counted(stream)
    async with driven(flow) as run:
        await run.advance(5000)
        reference.end()
        await run.settle()
        assert (run.watermark("events"), late) == (5, [])
