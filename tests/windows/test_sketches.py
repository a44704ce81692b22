import math
import pickle
import random
import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from enum import StrEnum
from fractions import Fraction
from functools import reduce
from itertools import groupby

import numpy as np
import pytest
from ddsketch import DDSketch

from flowlet import EventTime, Flow, FlowError, agg, windows
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.core.footprint import footprint
from flowlet.state import codec
from flowlet.testing import Harness
from tests.sketch_library import needs_datasketches

NAN, INF = math.nan, math.inf


def accumulated(aggregator, values):
    return reduce(aggregator.add, values, aggregator.create())


def of(aggregator, *values):
    return aggregator.result(accumulated(aggregator, values))


def in_pieces(aggregator, values, draw):
    """Through merges and stored forms, in any order."""
    values, parts = draw.sample(values, len(values)), []
    while values:
        size = draw.choice([1, 30, 70, len(values) // 2 + 1])
        stored = pickle.loads(codec.dumps(accumulated(aggregator, values[: size // 2])))
        parts.append(reduce(aggregator.add, values[size // 2 : size], stored))
        del values[:size]
    while len(parts) > 1:
        one, other = (parts.pop(draw.randrange(len(parts))) for _ in range(2))
        before = aggregator.result(other)
        parts.append(aggregator.merge(one, other if draw.random() < 0.5 else pickle.loads(codec.dumps(other))))
        assert aggregator.result(other) == before and parts[-1] is not other
    return parts[0]


def exact(q, values):
    return sorted(values)[int(Fraction(str(q)) * (len(values) - 1))]


SHAPES = {
    "latencies": lambda draw: draw.lognormvariate(0, 3),
    "both signs": lambda draw: draw.randint(-50, 50),
    "all floats": lambda draw: draw.choice([-1, 1]) * 10 ** draw.uniform(-307, 308),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_quantile_is_within_one_percent_however_it_was_merged_and_stored(shape):
    draw = random.Random(shape)
    for size in (1, 2, 101, 2000):
        values = [SHAPES[shape](draw) for _ in range(size)]
        merged = in_pieces(agg.Quantile(0), values, draw)
        assert merged == accumulated(agg.Quantile(0), values)
        for q in (0, 0.01, 0.29, 0.5, 0.99, 1):
            assert abs(agg.Quantile(q).result(merged) - exact(q, values)) <= 0.01 * abs(exact(q, values))


def test_a_quantile_is_that_of_the_librarys_own_sketch_and_its_stored_bins_never_change():
    values, theirs = [1.07**n for n in range(-200, 201)], DDSketch(0.0099)
    for value in values:
        theirs.add(value)
    for q in (0, 0.25, 0.5, 1):
        assert of(agg.Quantile(q), *values) == pytest.approx(theirs.get_quantile_value(q), rel=1e-9)
    stored = {0: 1, 40_000: 2, 40_233: 1, -39_652: 1, 80_000: 1, -80_000: 1, 80_001: 1}
    assert accumulated(agg.Quantile(0), [0, 1, 1.0, 100, -0.001, INF, -INF, NAN]) == stored


@pytest.mark.parametrize(
    ("q", "values", "expected"),
    [
        (0.5, [None, 7, None], 7),
        (0.5, [-0.0, 5e-324, Decimal(0)], 0),
        (1, [NAN, INF, 1], NAN),
        (0.5, [Decimal("NaN"), INF, 1], INF),
        (0, [NAN, Decimal("-Infinity"), 1], -INF),
        (0, [Decimal("-19.99"), Fraction(1, 3)], -19.99),
        (0, [np.float32(2.5), np.int64(3)], 2.5),
        (0, [True], 1),
        (1, [10**30], 1e30),
        (1, [sys.float_info.max], sys.float_info.max),
        (1, [10**400], INF),
        (0, [-(10**400), Decimal("1e999999")], -INF),
    ],
)
def test_a_quantile_of_odd_values(q, values, expected):
    assert of(agg.Quantile(q), *values) == pytest.approx(expected, rel=0.01, abs=0, nan_ok=True)


def test_a_quantile_of_nothing_is_none():
    assert of(agg.Quantile(0.5)) is of(agg.Quantile(0.5), None) is None


def test_bad_input_says_what_is_wrong(monkeypatch):
    for q in (99, -0.1, NAN, "price", None, True):
        with pytest.raises(FlowError, match="q must be a number from 0 to 1"):
            agg.Quantile(q)
    with pytest.raises(TypeError, match=r"agg\.Quantile needs numbers, not '1\.5'"):
        of(agg.Quantile(0.5), "1.5")
    monkeypatch.setitem(sys.modules, "datasketches", None)
    with pytest.raises(ImportError, match=r"pip install 'flowlet-dataflow\[sketches\]'"):
        agg.ApproxCountDistinct()


def test_importing_flowlet_imports_no_numpy():
    code = "import sys, flowlet; flowlet.agg.Quantile(0.5); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@needs_datasketches
def test_a_distinct_count_keeps_its_error_and_is_the_same_however_it_was_merged_and_stored():
    distinct, draw, errors = agg.ApproxCountDistinct(), random.Random(1), []
    for size in (1, 64, 65, 66, 500, 5000):
        values = [draw.choice([int, str, lambda n: -n])(draw.getrandbits(62)) for _ in range(size)]
        counts = {distinct.result(in_pieces(distinct, values + values[::3], draw)) for _ in range(3)}
        assert counts == {of(distinct, *values)}
        assert counts.pop() == pytest.approx(size, rel=0 if size <= 64 else 0.03)
    for start in range(0, 400_000, 20_000):
        errors.append(abs(of(distinct, *range(start, start + 20_000)) / 20_000 - 1))
    assert sorted(errors)[17] < 0.02 and max(errors) < 0.04


@needs_datasketches
def test_values_that_are_equal_as_keys_count_once():
    noon = datetime(2024, 1, 1, 12, tzinfo=UTC)
    alike = [
        [1, 1.0, True, Decimal("1.00"), np.int8(1)],
        [0, -0.0],
        [0.5, Fraction(1, 2)],
        [-(2**62), -(2.0**62)],
        [-(2**62) - 1],
        [2**63 - 1, Decimal(2**63 - 1)],
        [2**63, 2.0**63],
        [10**400, Decimal("1e400")],
        [NAN, float("nan"), Decimal("NaN")],
        [(1, NAN), (1.0, float("nan"))],
        [INF, Decimal("Infinity")],
        ["red", StrEnum("Colour", "RED").RED, np.str_("red")],
        ["y" * 41, np.str_("y" * 41)],
        [noon, noon.astimezone(timezone(timedelta(hours=2)))],
        *([each] for each in (None, "", "1", b"1", "é", "\ud800")),
    ]
    distinct = agg.ApproxCountDistinct()
    assert [of(distinct, *each) for each in alike] == [1] * len(alike)
    assert of(distinct, *(each[0] for each in alike)) == len(alike)
    # The library must tell them apart too.
    sketches = {codec.dumps(accumulated(distinct, [*range(200, 265), *each])) for each in [[], *alike]}
    assert len(sketches) == 1 + len(alike)
    with pytest.raises(TypeError, match=r"agg\.ApproxCountDistinct counts only what can be a key.*\[1\]"):
        of(distinct, [1])


@needs_datasketches
def test_a_sketch_that_this_release_stored_is_read_and_knows_its_values_again():
    """It may never change: it shows a library with another form or hash, and a hash that depends on the process."""
    stored = bytes.fromhex(
        "0401100c000acc93500000001800000092a0fb920f429b0a728b5f2bd9e2da51b2f17152b5288eca7485f26ca307bb92204630b4"
        "c13868947ac22c5327959e8032c678d9f6d25b81774e945c011ddf51603a491bdeb335237b7f33c4d5fddd49964637d316b2ee0f"
        "967d941200000000"
    )
    values = [value for n in range(20) for value in (n, f"user {n}", -n - 0.5, (n, "é"))]
    distinct = agg.ApproxCountDistinct()
    assert distinct.result(stored) == distinct.result(reduce(distinct.add, values, stored)) == 80
    assert pickle.loads(codec.dumps(accumulated(distinct, values))) == stored


@needs_datasketches
def test_sketches_are_small_for_few_values_and_bounded_for_many():
    def sizes(aggregator, count):
        accumulator = accumulated(aggregator, range(1, count + 1))
        return len(codec.dumps(accumulator)), footprint([accumulator], 1000, set())

    for aggregator in (agg.Quantile(0.5), agg.ApproxCountDistinct()):
        pickled, in_memory = sizes(aggregator, 3)
        assert pickled < 50 and in_memory < 500
        pickled, in_memory = sizes(aggregator, 50_000)
        assert pickled < 3000 and 4000 < in_memory < 50_000


@needs_datasketches
def test_a_record_that_fails_in_one_part_changes_no_sketch():
    fields = agg.Fields(a=agg.ApproxCountDistinct(), b=agg.Quantile(1), c=agg.Sum(lambda n: 1 / (n - 1000)))
    for count in (3, 64, 200):
        accumulator = accumulated(fields, range(count))
        before = fields.result(accumulator)
        with pytest.raises(ZeroDivisionError):
            fields.add(accumulator, 1000)
        assert fields.result(accumulator) == before


STEPS = {
    "tumbling": lambda keyed, each: keyed.window(windows.Tumbling(10)).aggregate(each).map("value"),
    "sliding": lambda keyed, each: keyed.window(windows.Sliding(12, 3)).aggregate(each).map("value"),
    "session": lambda keyed, each: keyed.window(windows.Session(2)).aggregate(each).map("value"),
    "count": lambda keyed, each: keyed.window(windows.Count(200, 30)).aggregate(each).map("value"),
    "table": lambda keyed, each: keyed.aggregate(each).changes().map("new"),
}


@needs_datasketches
@pytest.mark.parametrize("kind", STEPS)
async def test_steps_give_what_the_sketches_of_their_records_give_through_spills_and_crashes(kind):
    draw, flow = random.Random(kind), Flow("sketches")
    keyed = flow.source(IterableSource([]), time=EventTime(0, unit="s", delay=5), name="in").key_by(lambda _: "all")
    for name, each in {"q": agg.Quantile(0.9, 1), "d": agg.ApproxCountDistinct(1), "all": agg.Collect(1)}.items():
        STEPS[kind](keyed, agg.Fields(part=each) if kind in ("table", "count") else each).sink(ListSink(), name=name)
    async with Harness(flow, cache_bytes=1) as h:
        for now in range(0, 24, 4):
            await h.send("in", *[(now + draw.randint(0, 4), draw.randint(-100, 400)) for _ in range(50)])
            await h.restart()
        await h.end()
        shown = {name: h.take(name) for name in ("q", "d", "all")}
    if kind in ("table", "count"):
        shown = {name: [each["part"] for each in results] for name, results in shown.items()}
    for name, aggregator in (("q", agg.Quantile(0.9)), ("d", agg.ApproxCountDistinct())):
        expected = [of(aggregator, *values) for values in shown["all"]]
        # A table says nothing when its row stays the same.
        assert shown[name] == ([value for value, _ in groupby(expected)] if kind == "table" else expected)
    assert max(shown["d"]) > 64


@needs_datasketches
async def test_a_group_retracts_rows_from_them():
    flow = Flow("sketches")
    latest = flow.source(IterableSource([]), name="in").key_by(0).aggregate(agg.Last(1))
    figures = agg.Fields(top=agg.Quantile(1, "value"), kinds=agg.ApproxCountDistinct("value"))
    latest.group_by(lambda row: 0).aggregate(figures, name="groups")
    async with Harness(flow) as h:
        await h.send("in", ("a", 900), ("b", 10), ("c", 20), ("a", 10))
        assert await h.job.table("groups").get(0) == {"top": pytest.approx(20, rel=0.01), "kinds": 2}
