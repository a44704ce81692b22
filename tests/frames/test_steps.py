"""Expressions, map_frame, and where rows are made."""

import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, datetime

import polars as pl
import pytest

from flowlet import EventTime, Flow, FlowError, IngestionTime, Sink, StepError, agg, field, windows
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.testing import Harness
from tests.frames.parts import Pieces, output

BIDS = {"auction": [1, 2, 1, 2], "price": [10, 3000, 5000, None], "ts": [0, 1, 2, 3], "note": list("abcd")}
PRICE, TIME = pl.col("price"), EventTime("ts", unit="s")


@dataclass
class Bid:
    auction: int
    price: int | None


def typed(records):
    source = IterableSource(records)
    source.chunk_record_type = Bid
    return source


async def test_expressions_make_dicts_for_later_functions():
    def build(bids):
        euros = bids.filter(PRICE > 2000).with_columns(eur=PRICE * 908 // 1000, name=pl.lit("x"), on_error="skip")
        return euros.select("auction", ["eur", "name"], pl.lit(1).alias("one")).map(lambda row: row | {"two": 2})

    assert await output(Pieces(BIDS), build) == [
        {"auction": auction, "eur": eur, "name": "x", "one": 1, "two": 2} for auction, eur in [(2, 2724), (1, 4540)]
    ]


async def test_literals_alone_give_a_row_for_each_row():
    assert await output(Pieces(BIDS), lambda bids: bids.filter(pl.lit(True)).select(pl.lit(7))) == [{"literal": 7}] * 4


async def test_a_typed_stream_takes_expressions_and_keeps_its_keys_and_times():
    def build(bids):
        doubled = bids.key_by(lambda bid: (bid.auction, "a")).with_columns(PRICE * 2)
        return (
            doubled.window(windows.Tumbling(2)).aggregate(agg.Sum("price")).map(lambda r: (r.key, r.start_ms, r.value))
        )

    bids, time = [Bid(1, 1), Bid(1, None), Bid(2, 4)], EventTime("auction", unit="s")
    assert await output(typed(bids), build, time=time) == [((1, "a"), 0, 2), ((2, "a"), 2000, 8)]


async def test_a_record_that_no_column_can_hold_follows_on_error():
    flow = Flow("test", on_error="dead_letter")
    flow.source(typed([Bid(1, 1), Bid(2, 2**70), Bid(3, 3)])).select("auction").sink(kept := ListSink())
    flow.dead_letters.map("record").sink(failed := ListSink())
    await flow.run()
    assert (kept.items, failed.items) == ([{"auction": 1}, {"auction": 3}], [Bid(2, 2**70)])


@pytest.mark.parametrize(
    "expression",
    [PRICE - PRICE.mean(), PRICE.shift(), PRICE.sum().over("a"), pl.len(), PRICE.drop_nulls(), PRICE.str.to_datetime()],
)
def test_an_expression_that_depends_on_other_rows_is_refused_as_the_flow_is_built(expression):
    with pytest.raises(FlowError, match=r"step 'with_columns-1'.*depends on other rows"):
        Flow("test").source(Pieces(BIDS)).with_columns(x=expression)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda bids: bids.select(pl.all().max()), "depends on other rows"),
        (lambda bids: bids.filter(PRICE.is_in(pl.col("ts").implode())), "depends on other rows"),
        (lambda bids: bids.filter(pl.col("prise") > 1), "'prise' is not a field"),
        (lambda bids: bids.filter(PRICE + 1), "true or false"),
        (lambda bids: bids.select(PRICE.str.len_chars()), "does not fit the records"),
        (lambda bids: bids.map_frame(lambda frame: frame.clear()), "returned 0 rows for 1"),
        (lambda bids: bids.map_frame(lambda frame: frame.lazy()), "must return a Polars DataFrame"),
        (lambda bids: bids.map_frame(lambda f: pl.DataFrame(pl.Series("o", [id] * len(f), pl.Object))), "Python obj"),
    ],
)
async def test_a_mistake_that_only_the_columns_show_fails_the_job_whatever_on_error_says(build, message):
    flow = Flow("test", on_error="skip")
    build(flow.source(Pieces(BIDS))).sink(ListSink())
    with pytest.raises(StepError, match=message):
        await flow.run()


async def test_selectors_and_sets_of_values_are_checked_on_the_first_frame():
    def build(bids):
        return bids.filter(PRICE.is_in(pl.lit(pl.Series([10, 5000])).implode())).select(
            pl.selectors.string(), pl.nth(0) + 1
        )

    assert await output(Pieces(BIDS), build) == [{"note": "a", "auction": 2}, {"note": "c", "auction": 2}]


@pytest.mark.parametrize(
    ("source", "build", "message"),
    [
        (IterableSource([]), lambda bids: bids.filter(PRICE > 1), "give its source a type="),
        (typed([]), lambda bids: bids.map(repr).select("price"), "step 'map-1' makes new records"),
        (Pieces(BIDS), lambda bids: bids.split("note", ["a"])["a"].select("price"), "step 'split-1' makes rows"),
        (typed([]), lambda bids: bids.filter(pl.col("prise") > 1), "did you mean 'price'"),
        (typed([]), lambda bids: bids.select("price").key_by("auction"), "'auction' is not a field of the records"),
        (typed([]), lambda bids: bids.select(lambda bid: bid), "is a function"),
        (typed([]), lambda bids: bids.select(), "at least one expression"),
    ],
)
def test_a_mistake_that_the_flow_shows_is_refused_at_once(source, build, message):
    with pytest.raises(FlowError, match=message):
        build(Flow("test").source(source))


async def test_map_frame_gives_up_only_the_rows_that_it_fails_on_and_cannot_change_another_branch():
    def score(frame):
        if frame["price"].has_nulls():
            raise ValueError("no price")
        return frame.insert_column(0, pl.Series("score", frame["price"].to_numpy() / 10))

    flow = Flow("test", on_error="dead_letter")
    bids = flow.source(Pieces({name: column * 50 for name, column in BIDS.items()}))
    bids.map_frame(score).map("score").sink(scores := ListSink())
    bids.map(len).sink(widths := ListSink())
    flow.dead_letters.map(lambda failure: (failure.record["note"], failure.error.message)).sink(failed := ListSink())
    await flow.run()
    assert (scores.items, widths.items, failed.items) == ([1, 300, 500] * 50, [4] * 200, [("d", "no price")] * 50)


async def test_a_failing_expression_names_its_row():
    with pytest.raises(StepError) as failure:
        await output(Pieces({"text": ["1"] * 99 + ["x", "y"]}), lambda rows: rows.select(pl.col("text").cast(int)))
    assert failure.value.record == {"text": "x"}


def summed(stream, aggregator=None):
    return stream.key_by("auction").window(windows.Tumbling(10)).aggregate(aggregator or agg.Sum("price"))


@pytest.mark.parametrize(
    ("build", "columns"),
    [
        (summed, {"ts", "auction", "price"}),
        (lambda bids: summed(bids.with_columns(eur=PRICE), agg.Max("eur")), {"ts", "auction", "price", "eur"}),
        (lambda bids: bids.select("note").map(repr), {"ts", "note"}),
        (lambda bids: bids.map("note"), {"ts", "note"}),
        (lambda bids: summed(bids, agg.TopK(1, by="price")), None),
        (lambda bids: bids.key_by("auction").window(windows.Tumbling(10)).reduce(lambda a, b: a), None),
        (lambda bids: bids.select(pl.struct(pl.all())), None),
        (lambda bids: bids.filter(PRICE > 1), None),
        (lambda bids: bids.filter(lambda bid: bid["note"]).select("price"), None),
    ],
)
async def test_a_source_is_asked_for_the_columns_in_use(build, columns):
    assert await output(source := Pieces(BIDS), build, time=TIME)
    assert source.asked == columns


async def test_nested_fields_and_flags_are_read_from_columns():
    table = {"user": [{"id": 1, "ok": True}, None, {"id": 2, "ok": None}, {"id": 1, "ok": True}]}

    def build(rows):
        kept = rows.filter(field("user", "ok"), on_error="skip").key_by(field("user", "id"))
        return kept.window(windows.Tumbling(10**9)).aggregate(agg.Count()).map(lambda count: (count.key, count.value))

    assert await output(Pieces(table, [1, 3]), build, time=IngestionTime()) == [(1, 2)]


async def test_rows_and_frames_meet_in_one_window_and_a_sum_that_refuses_a_frame_loses_only_its_rows():
    class Mixed(Pieces):
        async def read(self, context):
            async for chunk in super().read(context):
                for row in chunk.records:
                    row["price"] = pl.Series([row["price"]]).cast(pl.Decimal(5, 0))[0] if row["ts"] else row["price"]
                yield chunk

    table = {"auction": [1, 2, 1, 2, 2], "price": [1.0, 2.0, 4.0, 8.0, None], "ts": [0, 1, 2, 3, 4]}
    flow = Flow("test", on_error="dead_letter")
    summed(flow.source(Mixed(table, [2, 3], lambda number: number == 1), time=TIME)).map("value").sink(
        sums := ListSink()
    )
    flow.dead_letters.map(field("record", "ts")).sink(failed := ListSink())
    await flow.run()
    assert (sums.items, failed.items) == ([5.0, 2], [3])


@pytest.mark.parametrize("routing", ["rebalance", "shuffle", "broadcast", "partition_by"])
async def test_frames_are_dealt_to_subtasks(routing):
    def build(rows):
        routed = rows.partition_by("n") if routing == "partition_by" else getattr(rows, routing)()
        return routed.map_frame(lambda frame: frame.with_columns(kinds=(pl.col("n") % 3).n_unique()), parallelism=3)

    rows = await output(Pieces({"n": range(900)}), build)
    assert sorted(row["n"] for row in rows) == sorted(list(range(900)) * (3 if routing == "broadcast" else 1))
    assert (max(row["kinds"] for row in rows) == 1) == (routing in ("rebalance", "partition_by"))


async def test_a_columnar_sink_gets_frames_and_records_in_their_order():
    class Both(Sink):
        uses_frames = True

        def __init__(self):
            self.got = []

        async def write(self, records):
            self.got += [("row", record["n"]) for record in records]

        async def write_frame(self, frame):
            self.got += [("frame", n) for n in frame["n"]]

    flow = Flow("test")
    flow.source(Pieces({"n": range(40)}, [2], lambda number: number % 2)).sink(sink := Both())
    await flow.run()
    assert sink.got == [("frame" if n // 2 % 2 else "row", n) for n in range(40)]


def test_a_sink_that_asks_for_frames_must_take_them():
    (sink := ListSink()).uses_frames = True
    with pytest.raises(FlowError, match="ListSink sets uses_frames, and so needs the method"):
        Flow("test").source(Pieces(BIDS)).sink(sink)


async def test_a_time_that_python_cannot_hold_becomes_text():
    times = pl.Series([0, 10**18]).cast(pl.Datetime("us", "UTC"))
    first, second = await output(Pieces({"at": times}), lambda rows: rows.map("at"))
    assert first == datetime(1970, 1, 1, tzinfo=UTC) and second.endswith(f" {10**18}")


async def test_times_keep_their_instant_in_any_zone_and_at_any_depth():
    at = datetime(1965, 7, 1, 12, tzinfo=UTC)  # Databases of zones disagree about Oslo then.
    table = pl.DataFrame({"at": [at, None]}).select(pl.col("at").dt.convert_time_zone("Europe/Oslo"))
    never = pl.lit(10**7).cast(pl.Date).alias("never")
    table = table.with_columns(
        inner=pl.when(pl.col("at").is_not_null()).then(pl.struct(never, all=pl.concat_list("at")))
    )
    assert await output(Pieces(table), lambda rows: rows) == [
        {"at": at, "inner": {"never": f"Date {10**7}", "all": [at]}},
        {"at": None, "inner": None},
    ]


async def test_a_harness_feeds_expressions_with_dicts():
    flow = Flow("test")
    flow.source(Pieces(BIDS), name="in").filter(PRICE > 5).sink(ListSink(), name="out")
    async with Harness(flow) as harness:
        await harness.send("in", {"price": 1}, {"price": 9})
        assert harness.take("out") == [{"price": 9}]


def test_nothing_imports_polars_until_a_step_needs_it():
    program = """if True:
        import asyncio, sys, flowlet.cli, flowlet.cluster, flowlet.testing, flowlet.connectors.files
        from flowlet.connectors.memory import IterableSource, ListSink
        flow = flowlet.Flow("test")
        rows = flow.source(IterableSource([{"n": 1}]), time=flowlet.EventTime("n", unit="s")).filter("n").key_by("n")
        rows.window(flowlet.windows.Tumbling(1)).aggregate(flowlet.agg.Sum("n")).sink(ListSink())
        asyncio.run(flow.run())
        print("polars" in sys.modules)
        sys.modules["polars"] = None
        rows.select("n")
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "False\n" and "select needs the extra `frames`" in done.stderr
