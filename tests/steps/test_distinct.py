"""What counts as a repeat, and for how long."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from random import Random

import msgspec
import polars as pl
import pydantic
import pytest

from flowlet import EventTime, Flow, FlowError, StateError, StepError, agg, windows
from flowlet.connectors.memory import IterableSource
from flowlet.core.comparable import comparable
from flowlet.core.keys import encode_key
from flowlet.testing import Harness
from tests.frames.parts import Pieces
from tests.process.flows import remains
from tests.steps.flows import around, by_key, disordered, lived, with_watermarks


@dataclass
class Visit:
    user: str
    pages: list
    note: str = field(default="", compare=False)


class Click(msgspec.Struct):
    user: str
    pages: list


class Model(pydantic.BaseModel, extra="allow"):
    user: str


def of(*records):
    return Flow("test").source(IterableSource(records))


@pytest.mark.parametrize("seed", range(8))
async def test_it_equals_a_model_that_forgets_nothing(seed):
    random, per_key = Random(seed), seed % 2
    within, delay = random.choice([2, 9]), random.choice([3, 40])
    records, expected = disordered(random, 90, 2, 40), []
    for record, watermark in with_watermarks(records, delay):
        at = max(record[1], watermark)
        if all(abs(at - other) >= within for twin, other in expected if twin[::2] == record[::2]):
            expected.append((record, at))

    def flow_with(parallelism):
        options = {"within": within / 1000, "name": "step", "parallelism": parallelism}
        if per_key:
            return around(lambda s: s.key_by(0).distinct(2, **options), delay=delay / 1000)
        return around(lambda s: s.distinct(lambda r: {"key": r[0], "of": [r[2]]}, **options), delay=delay / 1000)

    [out] = await lived(random, flow_with, records)
    order = by_key if per_key else sorted
    assert order(out) == order(record for record, _ in expected) and len(out) < len(records)


async def test_a_repeat_does_not_renew_and_disorder_looks_both_ways():
    async with Harness(around(lambda s: s.distinct(0, within=0.01)), watermarks="manual") as h:
        await h.send("in", *[("a", ms) for ms in (100, 109, 110, 91, 90, 85, 50, 55)])
        assert [ms for _, ms in h.take("out")] == [100, 110, 90, 50]
        await h.watermark("in", 119)
        await h.send("in", ("a", 0), ("b", 0), ("b", 1), ("b", 128), ("b", 129))
        assert h.take("out") == [("b", 0), ("b", 129)]


@pytest.mark.parametrize("cache_bytes", [1, 1 << 28])
async def test_without_event_time_it_goes_by_the_clock_and_forgets(cache_bytes):
    flow = around(lambda s: s.distinct(within=60, name="step"), timed=False)
    async with Harness(flow, cache_bytes=cache_bytes) as h:
        await h.send("in", "a", "a")
        await h.advance(59.999)
        await h.restart()
        await h.send("in", "a", "b")
        await h.advance(0.001)
        await h.send("in", "a", "b")
        assert h.take("out") == ["a", "b", "a"]
        await h.advance(61)
        await h.restart()
        await h.restart()
        assert not remains(h)


async def test_within_may_change_but_not_what_is_compared():
    def flow(fn, within):
        return around(lambda s: s.distinct(fn, within=within, name="step"))

    async with Harness(flow(0, 1)) as h:
        await h.send("in", ("a", 0))
        await h.restart(flow(0, 5))
        await h.send("in", ("b", 2000), ("b", 2001))
        await h.send("in", ("a", 4999), ("a", 5000))
        assert h.take("out") == [("a", 0), ("b", 2000), ("a", 5000)]
        with pytest.raises(StateError, match="its definition has changed"):
            await h.restart(flow(1, 5))


def unequal_values():
    noon = datetime(2026, 1, 1, 12)
    return [
        *[None, 1, "1", b"1", 1.5, float("nan"), (), [], {}, set(), (1, 2), [1, 2], [2, 1], {1, 2}, {1: 2}, {"1": 2}],
        *[{"a": 1}, {"b": 1}, {"a": None}, {"a": 1, "b": 2}, {"a": 2, "b": 1}, {"a": {"b": [float("nan")]}}],
        *[noon, noon.replace(tzinfo=UTC), time(12), timedelta(1), Decimal("0.1"), Visit("a", [1]), Click("a", [1])],
        *[Visit("a", [2]), Model(user="a"), Model(user="a", more=1), {None: 1, "a": 2, 3: 4}],
    ]


async def test_whole_records_of_any_plain_kind_are_compared_also_on_disk():
    twins = [1.0, True, {"b": 2, "a": 1}, {2, 1}, frozenset({1, 2}), bytearray(b"1"), Visit("a", [1], "other")]
    flow = around(lambda s: s.distinct(within=1, parallelism=3), timed=False)
    async with Harness(flow, cache_bytes=1) as h:
        await h.send("in", *unequal_values())
        assert sorted(map(repr, h.take("out"))) == sorted(map(repr, unequal_values()))
        await h.restart()
        await h.send("in", *unequal_values(), *twins)
        assert h.take("out") == []


def test_the_stored_form_of_a_record_stays():
    assert comparable({"b": [1], "a": None}) == (b"\0dicts\x01as\x01b", None, (b"\0list", 1))
    assert comparable(Click("a", None)) == (b"\0record Click", (b"\0dicts\x04user", "a"))
    assert len({encode_key(comparable(each)) for each in unequal_values()}) == len(unequal_values())


@pytest.mark.parametrize("keyed", [False, True])
async def test_failures_follow_on_error_under_the_name_of_the_step(keyed):
    def step(stream):
        return (stream.key_by(len) if keyed else stream).distinct("id", within=1, name="once")

    async with Harness(around(step, timed=False, on_error="dead_letter")) as h:
        await h.send("in", {"id": 1}, {"no": 1}, {"id": len}, {"id": 1}, {"id": 2})
        assert h.take("out") == [{"id": 1}, {"id": 2}]
        assert [(each.step, each.error.type) for each in h.take("dead")] == [
            ("once", "KeyError"),
            ("once", "TypeError"),
        ]
    with pytest.raises(StepError, match=r"'once'.*distinct cannot compare .* of type object: give it a function"):
        await step(of({"id": object()})).collect()


async def test_a_keyed_stream_keeps_its_keys_and_any_stream_its_time():
    flow = Flow("test")
    rows = flow.source(IterableSource([("a", 0, 1), ("b", 1, 1), ("a", 2, 1)]), time=EventTime(1, unit="ms"))
    for stream, expected in [(rows.key_by(0), [("a", 1), ("b", 1)]), (rows, [(None, 1)])]:
        counts = await stream.distinct(2, within=1).window(windows.Tumbling(1)).aggregate(agg.Count()).collect()
        assert [(each.key, each.value) for each in counts] == expected


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("fn", [None, "n", "x", lambda row: [row["n"]]])
async def test_frames_give_what_rows_do_and_stay_frames(fn, keyed):
    table = {"k": [0, 0, 1] * 20, "n": [0, 1, None, 3] * 15, "x": [0.5, float("nan")] * 30}
    table["ts"] = [n // 13 * 4 for n in range(60)]

    def distinct(as_rows):
        stream = Flow("test").source(Pieces(table, (25,), as_rows), time=EventTime("ts", unit="ms"))
        return (stream.key_by("k") if keyed else stream).distinct(fn, within=0.005)

    expected = [{"ts": row["ts"], "k": row["k"]} for row in await distinct(True).collect()]
    assert await distinct(None).select(pl.col("ts"), "k").collect() == expected and 1 < len(expected) < 60


async def test_it_does_not_hold_back_a_union_while_its_source_is_idle():
    flow, time = Flow("test"), EventTime(1, unit="ms", idle_after=1, when_all_idle="hold")
    quiet, busy = (flow.source(IterableSource([]), time=time, name=name) for name in ("quiet", "busy"))
    fired = []
    quiet.distinct(within=60).union(busy).window(windows.Tumbling(1)).aggregate(agg.Count()).for_each(fired.append)
    async with Harness(flow) as h:
        await h.send("quiet", ("a", 0))
        await h.advance(5)
        await h.send("busy", ("b", 5000))
        assert [each.value for each in fired] == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"within": 0}, "'distinct-1': within must be at least 1 ms, not 0"),
        ({"within": "1h"}, "'distinct-1': within"),
        ({"within": 1, "fn": 1.5}, "distinct needs a function, not 1.5"),
        ({"within": 1, "migrate": str}, "distinct takes no migrate"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(FlowError, match=message):
        of().distinct(**options)
