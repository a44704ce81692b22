import asyncio
from collections import defaultdict
from datetime import UTC, datetime, timedelta, tzinfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowlet import EventTime, Flow, Job, WindowResult, agg, windows
from flowlet.windows import assigner_definition as definition
from tests.helpers import Scripted

from .flows import collect, counted, driven, own_time, start, through

TEN_MS = windows.Tumbling(0.01)


class InOrder(agg.Aggregator):
    def __init__(self):
        self._input = "an attribute of the user's"

    def create(self):
        return []

    def add(self, accumulator, record):
        accumulator.append(record)
        return accumulator

    def result(self, accumulator):
        return tuple(accumulator)


@pytest.mark.parametrize("hours", [8, -16, 32])
async def test_an_offset_moves_the_boundary_between_days(hours):
    days = windows.Tumbling(timedelta(days=1), offset=timedelta(hours=hours))
    stamps = ["2024-05-02T07:59Z", "2024-05-02T08:01Z"]
    out = await through(stamps, lambda s: s.window(days).aggregate(InOrder()), EventTime(str))
    first, second, third = (datetime(2024, 5, day, 8, tzinfo=UTC) for day in (1, 2, 3))
    assert [(r.start, r.end, *r.value) for r in out] == [(first, second, stamps[0]), (second, third, stamps[1])]


async def test_a_window_has_its_start_and_not_its_end():
    out = await through([-10, -1, 0, 9, 30], lambda s: s.window(TEN_MS).aggregate(agg.Count()), own_time())
    assert out == [WindowResult(None, 2, -10, 0), WindowResult(None, 2, 0, 10), WindowResult(None, 1, 30, 40)]
    assert (out[0].timing, out[0].retracted) == ("on_time", False)


async def test_an_unkeyed_window_after_a_keyed_step_has_no_key():
    def build(stream):
        return stream.key_by(lambda n: n).map(int).rebalance().window(TEN_MS).aggregate(agg.Sum())

    assert await through([1, 2], build, own_time()) == [WindowResult(None, 3, 0, 10)]


AGGREGATES = [
    (agg.Count(), 4),
    (agg.Sum("v"), 2),
    (agg.Sum(lambda record: record["v"] / 2), 1.0),
    (agg.Min("v"), -3),
    (agg.Max("v"), 3),
    (agg.Mean("v"), 0.5),
    (agg.Fields(z=agg.Count(), a=agg.Fields(low=agg.Min("v"))), {"z": 4, "a": {"low": -3}}),
]
VALUES = [{"t": 0, "v": value} for value in (0, 3, -3, 2)]


@pytest.mark.parametrize(("aggregator", "value"), AGGREGATES)
async def test_built_in_aggregators(aggregator, value):
    out = await through(VALUES, lambda s: s.window(TEN_MS).aggregate(aggregator), EventTime("t", unit="s"))
    assert [repr(result.value) for result in out] == [repr(value)]


@pytest.mark.parametrize(("aggregator", "value"), AGGREGATES)
def test_merged_accumulators_give_the_result_of_all_their_records(aggregator, value):
    merged = aggregator.create()
    for record in VALUES:
        merged = aggregator.merge(merged, aggregator.add(aggregator.create(), record))
    assert aggregator.result(aggregator.merge(merged, aggregator.create())) == value


def test_a_retraction_undoes_its_record():
    fields = agg.Fields(n=agg.Count(), total=agg.Sum(), mean=agg.Mean())
    both = fields.add(fields.add(fields.create(), 4), 10)
    assert fields.result(fields.retract(both, 10)) == {"n": 1, "total": 4, "mean": 4}


@pytest.mark.parametrize("late_first", [True, False])
async def test_late_records_are_counted_logged_once_and_sent_to_late(late_first, caplog):
    flow, stream = start([100, 5, 101, 102, 99], time=own_time())
    windowed = stream.window(TEN_MS)
    late = collect(windowed.late) if late_first else None
    out = collect(windowed.aggregate(agg.Count()).map("value"))
    late = late if late_first else collect(windowed.late)
    async with Job(flow) as job:
        await job.wait()
    assert (out, late, job.metrics().steps["window-1"].late) == ([3], [5, 99], 2)
    assert ["came too late" in message for message in caplog.messages] == [True]


async def test_a_record_behind_the_watermark_is_in_time_while_its_window_is_open():
    flow, stream = start([19, 10], time=own_time())
    results = counted(stream)
    await flow.run()
    assert results == ([(10, 2)], [])


@pytest.mark.parametrize("parallelism", [1, 3])
async def test_a_windows_results_are_in_time_for_the_next_window(parallelism):
    def build(stream):
        counts = stream.key_by(lambda n: n % 7, parallelism=parallelism).window(TEN_MS).aggregate(agg.Count())
        return counts.window(windows.Tumbling(0.03)).aggregate(agg.Sum("value")).map(lambda r: (r.start_ms, r.value))

    assert await through(range(300), build, own_time(), capacity=3) == [(start, 30) for start in range(0, 300, 30)]


async def test_nothing_remains_of_the_keys_of_closed_windows():
    flow, source = Flow("test"), Scripted()
    out = collect(flow.source(source, time=own_time()).key_by(int).window(windows.Tumbling(1)).aggregate(agg.Count()))
    async with driven(flow) as run:
        await run.send(source, *range(5000))
        await run.send(source, watermark_ms=5000)
        assert len(out) == 5000
        assert run.job._supervisor.run.execution.operators["window-1"][0].context.state.tables == {}


def record_by_record(records, size, offset, delay):
    watermark, panes, late = float("-inf"), defaultdict(tuple), []
    for record in records:
        key, time, _ = record
        begin = (time - offset) // size * size + offset
        if watermark >= begin + size:
            late.append(record)
        else:
            panes[key, begin] += (record,)
        watermark = max(watermark, time - delay)
    return sorted(panes.items()), late


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    steps=st.lists(st.tuples(st.integers(0, 4), st.integers(-30, 10)), min_size=10, max_size=80),
    size=st.integers(1, 25),
    offset=st.integers(-30, 30),
    delay=st.integers(0, 20),
    batch_size=st.sampled_from([1, 2, 7, 1024]),
    capacity=st.sampled_from([1, 3, 8192]),
    chaining=st.booleans(),
    parallelism=st.integers(1, 4),
)
def test_tumbling_windows_agree_with_a_record_by_record_model(steps, size, offset, delay, parallelism, **options):
    records = [(key, 2 * index + jitter, index) for index, (key, jitter) in enumerate(steps)]
    flow, stream = start(records, time=EventTime(1, unit="ms", delay=delay / 1000))
    keyed = stream.flat_map(lambda record: [record]).key_by(0, parallelism=parallelism).map(tuple)
    windowed = keyed.window(windows.Tumbling(size / 1000, offset=offset / 1000))
    out, late = collect(windowed.aggregate(InOrder())), collect(windowed.late)
    asyncio.run(flow.run(**options))

    def by_key(items, key=lambda record: record[0]):
        return sorted(items, key=key)

    panes, too_late = record_by_record(records, size, offset, delay)
    assert [((r.key, r.start_ms), r.value) for r in by_key(out, lambda r: r.key)] == panes
    assert by_key(late) == by_key(too_late)


def test_a_zone_of_another_library_has_the_same_stored_definition_each_time():
    class Fixed(tzinfo):
        def utcoffset(self, when):
            return timedelta(hours=2)

        def dst(self, when):
            return timedelta(0)

    first, second = (windows.Tumbling(86_400, tz=Fixed()) for _ in range(2))
    assert definition(first) == definition(second) != definition(windows.Tumbling(86_400, tz="UTC"))
