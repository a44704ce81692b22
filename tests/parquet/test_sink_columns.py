"""A folder reads as one table, and no value is changed or dropped on the way."""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import anyio
import polars as pl
import pytest

from flowlet import Change, Checkpoints, ErrorInfo, Failure, Job, Row, WindowResult
from flowlet.connectors.parquet import ParquetSink
from tests.helpers import crash, until

from .lake import Batches, files, flow_of, table, write
from .test_sink import pieces

NOON = datetime(2024, 5, 1, 12)


@dataclass
class Bid:
    n: int
    price: Decimal | None = None
    at: datetime | None = None


def column(values, first=0):
    """A batch for each value."""
    return [[{"n": n, "it": value}] for n, value in enumerate(values, first)]


def values_in(path):
    return [row["it"] for row in table(path)]


@pytest.mark.parametrize(
    "values",
    [
        [None, 1],
        [1, 1.5, 2],
        [1, Decimal("1.5")],
        [None, None],
        [[], [None], [1], [0.5]],
        [None, NOON],
        [[{"a": None}], None, [{"a": [1]}]],
    ],
)
async def test_before_the_first_file_a_column_grows(tmp_path, values):
    assert await write(tmp_path, *column(values)) == []
    assert values_in(tmp_path) == values and len(files(tmp_path)) == 1


async def test_keys_may_come_later_and_in_another_order(tmp_path):
    await write(tmp_path, [{"n": 0, "it": {}}], [{"it": {"b": 1}, "more": "x", "n": 1}], [{"n": 2, "it": {"a": 2}}])
    assert table(tmp_path) == [
        {"n": 0, "it": {"b": None, "a": None}, "more": None},
        {"n": 1, "it": {"b": 1, "a": None}, "more": "x"},
        {"n": 2, "it": {"b": None, "a": 2}, "more": None},
    ]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (1, "1"),
        ("1", 1),
        (True, 1),
        (2**53 + 1, 0.5),
        ([2**53 + 1], [0.5]),
        (0.5, 2**53 + 1),
        (0.5, Decimal("0.5")),
        (1, 2**64),
        (NOON, NOON.replace(tzinfo=UTC)),
        (NOON, NOON.date()),
        ({"a": 1}, {"a": "x"}),
        ("a", []),
    ],
)
async def test_a_value_at_odds_with_an_earlier_one_is_refused(tmp_path, first, second):
    [message] = await write(tmp_path, *column([first, second, first]))
    assert "the field 'it" in message and values_in(tmp_path) == [first, first]


async def test_the_first_file_fixes_the_columns_for_later_runs(tmp_path):
    await write(tmp_path, [{"n": 0, "text": None, "it": {"a": 1.5}, "void": {}}])
    fitting = [{"n": 1, "text": "a", "it": {"a": 1}, "void": {}}], [{"n": 2.0, "new": None}]
    unfit = [{"n": 1.5}], [{"text": 1}], [{"new": 1}], [{"it": {"b": 1}}]
    refused = await write(tmp_path, *fitting, *unfit)
    assert [each.split("'")[1] for each in refused] == ["n", "text", "new", "it.b"]
    assert all("first file: to choose them, give type=" in each for each in refused)
    assert [(row["n"], row["text"], row["it"]) for row in table(tmp_path)] == [
        (0, None, {"a": 1.5}),
        (1, "a", {"a": 1.0}),
        (2, None, None),
    ]


@pytest.mark.parametrize("where", ["the outbox", "a piece"])
async def test_rows_that_wait_through_a_crash_still_decide(tmp_path, monkeypatch, where):
    out, checkpoints, batches = tmp_path / "out", Checkpoints(tmp_path / "state"), column([2**53 + 1, 0.5, "a", 1])
    source = Batches(batches[0], ended=False)
    with monkeypatch.context() as patch:
        if where == "the outbox":
            patch.setattr(ParquetSink, "commit", lambda *_: anyio.sleep_forever())
        flow = flow_of(source, ParquetSink(out), on_error="skip")
        async with Job(flow, checkpoints=checkpoints) as job:
            outbox = job._supervisor.run.delivery.outboxes["out"]
            await until(lambda: outbox.bytes)
            await job.checkpoint()
            await until(lambda: where == "the outbox" or not outbox.bytes)
            await job.checkpoint()
            await crash(job)
    assert len(await write(out, *batches, checkpoints=checkpoints)) == 2
    assert values_in(out) == [2**53 + 1, 1]


async def test_rows_that_wait_through_a_change_of_type_get_their_own_file(tmp_path, caplog):
    out, checkpoints = tmp_path / "out", Checkpoints(tmp_path / "state", interval=0.01)
    async with Job(flow_of(Batches([{"n": "x"}], ended=False), ParquetSink(out)), checkpoints=checkpoints) as job:
        await until(lambda: pieces(out))
        await crash(job)
    await write(out, [], [Bid(1)], checkpoints=checkpoints, type=Bid)
    assert [pl.read_parquet(file)["n"].to_list() for file in files(out)] == [["x"], [1]]
    assert "has other columns than the rest" in caplog.text


async def test_a_type_decides_for_records_and_frames(tmp_path):
    frame = pl.DataFrame({"at": [NOON], "n": [2]}, {"at": pl.Datetime("ns"), "n": pl.UInt8})
    unfit = frame.with_columns(pl.col("at") + pl.duration(nanoseconds=1)), frame.with_columns(x=1), [{"n": 0.5}]
    refused = await write(tmp_path, [Bid(0), {"n": 1, "price": 3}], frame, *unfit, type=Bid)
    assert [each.split("'")[1] for each in refused] == ["at", "x", "n"]
    assert pl.read_parquet(tmp_path).rows() == [(0, None, None), (1, 3, None), (2, None, NOON.replace(tzinfo=UTC))]


async def test_annotations_decide_without_a_type(tmp_path):
    await write(tmp_path, [Bid(0)])
    assert await write(tmp_path, [Bid(1, Decimal("0.1"), NOON)]) == []
    assert pl.read_parquet(tmp_path).sort("n")["price"].to_list() == [None, Decimal("0.1")]


async def test_frames_keep_their_types_unless_readers_lack_them(tmp_path):
    types = {"n": pl.Int16, "c": pl.Categorical, "big": pl.Int128, "pair": pl.Array(pl.Float32, 2)}
    frame = pl.DataFrame([(0, "a", 2**70, [1, 2]), (1, "b", 2**127 - 1, [1, 2])], types, orient="row")
    [message] = await write(tmp_path, frame, partition_by="c")
    assert "'big'" in message and table(tmp_path) == [{"n": 0, "c": "a", "big": 2**70, "pair": [1, 2]}]
    assert pl.read_parquet(tmp_path).dtypes == [pl.Int16, pl.String, pl.Decimal(38, 0), pl.List(pl.Float32)]


ERROR = ErrorInfo("E", "no", "")


@pytest.mark.parametrize(
    ("first", "second", "last_row"),
    [
        (Row("a", 1), Row("b", 2), ("b", 2)),
        (Change("a", None, {"x": 1}), Change("a", {"x": 1}, None), ("a", {"x": 1}, None)),
        (
            WindowResult(("a", 1), 0.5, 0, 10),
            WindowResult(("b", 2), 1, 10, 20),
            ({"field_0": "b", "field_1": 2}, 1.0, 10, 20, "on_time", False),
        ),
        (Failure("s", b"raw", ERROR), Failure("s", {"a": 1}, ERROR), ("s", '{"a":1}', vars(ERROR))),
    ],
)
async def test_the_engines_own_records(tmp_path, first, second, last_row):
    assert await write(tmp_path, [first]) == await write(tmp_path, [second]) == []
    assert pl.read_parquet(tmp_path).row(1) == last_row


async def test_a_record_without_fields_is_refused(tmp_path):
    assert await write(tmp_path, [1, {}, None]) == [f"the record has no fields: it is {each}" for each in (1, {}, None)]


@pytest.mark.parametrize("name", ["", "*", "^a$"])
async def test_a_name_that_means_something_to_polars_is_kept(tmp_path, name):
    def record(n, value):
        return {"n": n, name: value, "it": [{"a": 1, name: {name: value}}, None]}

    await write(tmp_path, [record(0, None), {"n": 1}], [record(2, 1)], partition_by="n")
    unfit = {"n": 4, "it": [{"a": 1, name: {name: 0.5}}]}
    assert len(await write(tmp_path, [record(3, 2.0)], [unfit], [{"n": 5, name: 0.5}])) == 2
    found = sorted((row for file in files(tmp_path) for row in pl.read_parquet(file).to_dicts()), key=str)
    assert found == [record(0, None), {"n": 1, name: None, "it": None}, record(2, 1), record(3, 2)]
