from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import pytest

from flowlet import Chunk, EventTime, Flow, IngestionTime, StepError
from tests.helpers import Scripted

from .flows import counted, driven, own_time, start

MOMENT = datetime(2024, 5, 1, 12, 0, 1, 1500, tzinfo=UTC)
MS = 1_714_564_801_001


def scripted(time, *chunks, splits=(), **options):
    flow, source = Flow("test"), Scripted(*chunks, splits=splits)
    return flow, source, *counted(flow.source(source, time=time, **options))


async def times_of(stamps, unit):
    flow, stream = start([{"ts": stamp} for stamp in stamps], time=EventTime("ts", unit=unit))
    out, _ = counted(stream, size_ms=1)
    await flow.run()
    return out


@pytest.mark.parametrize(
    ("stamp", "unit", "ms"),
    [
        (MOMENT, None, MS),
        (MOMENT.astimezone(timezone(timedelta(hours=-7))), "s", MS),
        ("2024-05-01T12:00:01.001Z", None, MS),
        ("2024-05-01 14:00:01.001999+02:00", "ms", MS),
        (MS // 1000, "s", MS - 1),
        (MS / 1000, "s", MS),
        (1.001, "s", 1001),
        (Decimal("1.001"), "s", 1001),
        (MS, "ms", MS),
        (MS + 0.9, "ms", MS),
        (MS * 1000 + 999, "us", MS),
        (MS * 10**6 + 999_999, "ns", MS),
        (-1, "us", -1),
        ("1969-12-31T23:59:59.9999Z", None, -1),
    ],
)
async def test_every_form_of_timestamp_is_rounded_down_to_a_millisecond(stamp, unit, ms):
    assert await times_of([stamp] * 3, unit) == [(ms, 3)]


@pytest.mark.parametrize(
    ("stamp", "unit", "message"),
    [
        (5, None, "give EventTime unit="),
        (MOMENT.replace(tzinfo=None), "s", "no UTC offset"),
        ("2024-05-01T12:00:00", "s", "no UTC offset"),
        ("yesterday", "s", "no known spelling"),
        (None, "s", "no timestamp"),
        (True, "s", "not bool"),
        (date(2024, 5, 1), "s", "no UTC offset"),
        (float("nan"), "s", "not a finite number"),
        (float("inf"), "s", "not a finite number"),
        (MS, "s", "check EventTime's unit"),
        (-MS, "s", "check EventTime's unit"),
    ],
)
async def test_a_bad_timestamp_among_good_ones_is_explained(stamp, unit, message):
    with pytest.raises(StepError, match=f"'source-1'.*{message}") as caught:
        await times_of([MOMENT if unit is None else 7] * 10 + [stamp], unit)
    assert caught.value.record["ts"] is stamp


async def test_the_sources_own_timestamps_serve_without_a_function():
    chunk = Chunk(["a", "b", "c"], timestamps=[1, None, 12])
    flow, source, out, _ = scripted(EventTime(), chunk, Chunk(["d"]), on_error="skip")
    source.end()
    await flow.run()
    assert out == [(0, 1), (10, 1)]


async def test_assign_time_replaces_timestamps_and_watermarks():
    flow, stream = start([(1000, 1), (2000, 2), (3000, 15), (4000, 3)], time=EventTime(0, unit="ms"))
    out, late = counted(stream.assign_time(EventTime(1, unit="ms")))
    await flow.run()
    assert (out, late) == ([(0, 2), (10, 1)], [(4000, 3)])


async def test_ingestion_time_closes_windows_by_the_clock():
    flow, source, out, _ = scripted(IngestionTime())
    async with driven(flow, now_ms=1005) as run:
        await run.send(source, "a", "b")
        assert out == []
        await run.advance(200)
        assert out == [(1000, 2)]


async def test_the_watermark_trails_the_largest_timestamp_and_fires_at_the_windows_end():
    flow, source, out, _ = scripted(own_time(delay=0.005))
    async with driven(flow) as run:
        await run.send(source, 1, 14, 2)
        assert (run.watermark(), out) == (9, [])
        await run.send(source, 15)
        assert (run.watermark(), out) == (10, [(0, 2)])


async def test_an_unread_split_holds_the_watermark_back():
    flow, source, out, late = scripted(own_time(), splits="ab")
    async with driven(flow) as run:
        await run.send(source, *range(1001), split="a")
        assert (run.watermark(), out) == (None, [])
        await run.send(source, *range(1001), split="b")
        assert (out, late) == ([(start, 20) for start in range(0, 1000, 10)], [])


async def test_a_finished_split_holds_nothing_back_and_is_not_the_end_of_time():
    flow, source, _, late = scripted(own_time(), splits="ab")
    async with driven(flow) as run:
        await run.send(source, 50, split="a")
        await run.send(source, 5, split="b", finished=True)
        assert run.watermark() == 50
        await run.send(source, split="a", finished=True)
        await run.send(source, 60, split="c")
        assert (run.watermark(), late) == (60, [])


async def test_with_its_own_watermarks_a_sources_timestamps_move_nothing():
    flow, source, out, late = scripted(own_time())
    source.own_watermarks = True
    async with driven(flow) as run:
        await run.send(source, 500, 1)
        await run.send(source, 2, watermark_ms=100)
        await run.send(source, watermark_ms=50)
        await run.send(source, 5, 101, 102)
        assert (run.watermark(), out, late) == (100, [(0, 2)], [5])


async def test_a_union_waits_for_its_slowest_open_input():
    flow, quick, slow = Flow("test"), Scripted(), Scripted()
    out, late = counted(flow.source(quick, time=own_time()).union(flow.source(slow, time=own_time())))
    async with driven(flow) as run:
        await run.send(quick, 1, 100)
        await run.send(slow, 2, 15)
        assert out == [(0, 2)]
        slow.end()
        await run.settle()
        assert (out, late) == ([(0, 2), (10, 1)], [])


async def test_a_record_too_far_ahead_moves_no_watermark():
    flow, source, out, late = scripted(own_time(max_future=60), on_error="skip")
    async with driven(flow, now_ms=MS) as run:
        await run.send(source, MS + 86_400_000, *[MS] * 10, MS + 60_001, MS + 60_000)
        assert (run.watermark(), out, late) == (MS + 60_000, [(MS - 1, 10)], [])
        assert run.job.metrics().steps["source-1"].failed == 2
