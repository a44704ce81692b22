"""Tables of None, NaN and numbers that swallow their neighbours."""

from decimal import Decimal
from fractions import Fraction
from math import inf, isnan, nan

import numpy
import pytest

from flowlet import Job, StepError, agg, windows
from flowlet.testing import Harness
from tests.windows.flows import windowed

from .flows import contents, log_changes, start


def grouped(rows, aggregator, group=lambda row: "all", **options):
    flow, stream = start(rows)
    latest = stream.key_by(0).aggregate(agg.Last(1), name="latest")
    return flow, latest.group_by(group, name="by").aggregate(aggregator, name="groups", **options)


async def final(flow, table):
    async with Job(flow) as job:
        await job.wait()
        return await contents(job, table)


@pytest.mark.parametrize(
    ("number", "outlier"),
    [
        *[(float, outlier) for outlier in (nan, inf, -inf, 1e20, 1.7e308, 5e-324, 10**40)],
        *[(int, outlier) for outlier in (nan, 0.1, 1e20, Decimal("0.1"), numpy.float32(1e20), numpy.int8(127))],
        *[(Decimal, Decimal(text)) for text in ("NaN", "Infinity", "-Infinity", "1e40", "1e-40", "1e999999", "0.000")],
        (Fraction, 1e20),
    ],
)
async def test_a_corrected_row_leaves_no_trace_in_a_sum_or_mean(number, outlier):
    rows = [("a", number(1)), ("b", outlier), ("c", outlier), ("b", number(2)), ("c", None), ("a", number(5))]
    result = await final(*grouped(rows, agg.Fields(sum=agg.Sum("value"), mean=agg.Mean("value"))))
    assert repr(result) == repr({"all": {"sum": number(7), "mean": number(7) / 2}})


@pytest.mark.parametrize(
    ("values", "total"),
    [
        ([1e20, 1.0, -1e20], 1.0),
        ([0.1] * 10, 1.0),
        ([1e308, 1e308], inf),
        ([1e308, 1e308, -1e308], 1e308),
        ([1e308, 1e308, -inf], -inf),
        ([inf, -inf], nan),
        ([2**60 + 1, -(2.0**60)], 1.0),
        ([True, True, 1], 3),
        ([Decimal("1e40"), Decimal("0.50"), Decimal("-1e40"), 1], Decimal("1.50")),
        ([1j, 2], 2 + 1j),
    ],
)
async def test_a_groups_sum_is_rounded_once(values, total):
    assert repr(await final(*grouped(list(enumerate(values)), agg.Sum("value")))) == repr({"all": total})


async def test_a_float_among_decimals_follows_on_error():
    rows = [("a", Decimal(1)), ("b", 0.5), ("c", Decimal(2))]
    assert await final(*grouped(rows, agg.Sum("value"), on_error="skip")) == {"all": 3}


@pytest.mark.parametrize("make", [agg.Sum, agg.Mean, agg.Min, agg.Max])
async def test_a_group_of_nothing_but_none_has_no_row(make):
    flow, table = grouped([], make(lambda row: row.value[0]))
    log_changes(table)
    async with Harness(flow) as h:
        await h.send("in", ("a", [None]), ("b", [2]), ("b", [None]), ("a", [0]))
        assert h.take("changes") == [("all", None, 2), ("all", 2, None), ("all", None, 0)]


@pytest.mark.parametrize("followed", [False, True])
@pytest.mark.parametrize(("make", "value"), [(agg.Sum, 3), (agg.Mean, 1.5), (agg.Min, 1), (agg.Max, 2)])
async def test_a_key_passes_over_none(make, value, followed):
    flow, stream = start()
    table = stream.key_by(0).aggregate(make(1), name="table")
    if followed:
        log_changes(table)
    async with Harness(flow) as h:
        await h.send("in", ("a", None), ("b", 1), ("c", None))
        assert await contents(h.job, table) == {"b": 1}
        await h.restart()
        await h.send("in", ("a", None), ("a", 1), ("a", None), ("a", 2), ("b", None), ("b", 2), ("c", None))
        assert await contents(h.job, table) == {"a": value, "b": value}


@pytest.mark.parametrize("before", [[], [None], [1]])
async def test_a_sum_still_refuses_text(before):
    flow, stream = start([*before, "2"])
    with pytest.raises(StepError, match="TypeError"):
        await final(flow, stream.key_by(lambda _: 0).aggregate(agg.Sum()))


async def test_a_row_that_stays_nan_does_not_change():
    flow, stream = start()
    log_changes(stream.key_by(0).aggregate(agg.Sum(1)))
    async with Harness(flow) as h:
        await h.send("in", ("a", 1.0), ("a", nan), ("a", 2.0))
        assert repr(h.take("changes")) == "[('a', None, 1.0), ('a', 1.0, nan)]"


@pytest.mark.parametrize("number", [float, Decimal, numpy.float64, numpy.float32])
@pytest.mark.parametrize("texts", [("nan", "1", "nan", "2"), ("1", "nan", "2", "nan"), ("2", "1", "nan", "nan")])
async def test_every_kind_of_nan_is_one_value_above_every_number(number, texts):
    flow, stream = start([number(text) for text in texts])
    figures = agg.Fields(low=agg.Min(), high=agg.Max(), top=agg.TopK(3), kinds=agg.CountDistinct())
    low, high, top, kinds = (await final(flow, stream.key_by(lambda _: 0).aggregate(figures)))[0].values()
    assert (low, isnan(high), [isnan(each) or each for each in top], kinds) == (1, True, [True, True, 2], 3)


@pytest.mark.parametrize("cache_bytes", [1, 1 << 30], ids=["on disk", "in memory"])
async def test_sums_that_release_0_1_stored_are_made_anew_from_their_rows(monkeypatch, cache_bytes):
    def program():
        figures = agg.Fields(sum=agg.Sum("value"), mean=agg.Mean("value"), last=agg.Last("key"))
        flow, table = grouped([], figures, lambda row: row.key % 3)
        log_changes(table)
        return flow

    with monkeypatch.context() as patch:
        for plain in (agg.Sum, agg.Mean):  # It used their plain accumulators in groups too.
            patch.setattr(plain, "_retractable", lambda self: self)
        former = program()
    async with Harness(former, cache_bytes=cache_bytes) as h:
        await h.send("in", *[(key, 1.0) for key in range(300)], (0, inf), (1, 1e20), (1, 1.0), (3, None))
        await h.restart(program())
        h.take("changes")
        assert await h.job.table("groups").get(2) == {"sum": 100, "mean": 1, "last": 299}
        await h.send("in", (0, 100.0), (298, None))
        assert [(old["sum"], new) for _, old, new in h.take("changes")] == [
            (inf, {"sum": 198, "mean": 2, "last": 0}),
            (1, {"sum": 99, "mean": 1, "last": 1}),
        ]
        [groups] = h.job._supervisor.run.execution.operators["groups"]
        assert groups._members.on_disk == (cache_bytes == 1)


async def test_migrate_is_not_given_an_empty_sum():
    def program(**options):
        return windowed(windows.Sliding(6, 2), lambda window: window.aggregate(agg.Sum(2), name="sums", **options))

    def to_cents(total):
        return total * 100

    async with Harness(program()) as h:
        await h.send("in", *[("a", second * 1000, 1) for second in (0, 2, 4)], ("b", 6000, None))
        await h.restart(program(migrate=to_cents))
        h.take("out")
        await h.end()
        assert {(r.key, r.value) for r in h.take("out")} == {("a", 200), ("a", 100), ("b", None)}
