import asyncio
import csv
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from flowlet import Checkpoints, Chunk, ConnectorError, Flow, FlowError, Job, StepError, WindowResult
from flowlet.connectors.files import CsvSink, CsvSource
from tests.files.parts import read, run_sink, start_and_commit
from tests.helpers import Scripted, crash


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.csv"


async def write(path, records, *arguments, **options):
    await start_and_commit(CsvSink(path, *arguments, **options), None, [records])


def rows_in(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
async def test_what_is_written_and_appended_reads_back(path, encoding):
    records = [{"a": 'é "q"', "b": "x;y"}, {"b": "two\r\nlines\r", "a": ""}, {"a": " 1", "b": "\u00a0x\n"}]
    await run_sink(CsvSink(path, separator=";", encoding=encoding), records[:1])
    await run_sink(CsvSink(path, "append", separator=";", encoding=encoding), records[1:])
    assert await read(CsvSource(path, encoding=encoding)) == records


class Colour(Enum):
    RED = "=red"


class Pair(NamedTuple):
    a: object
    b: object


@dataclass
class Reversed:
    b: object
    a: object


async def test_records_and_values_are_written_as_documented(path):
    moment = datetime(2024, 1, 2, tzinfo=UTC)
    await write(
        path, [Pair(None, True), Reversed(Decimal("0.10"), moment), Pair(b"\xff", {"k": [1]}), Pair(Colour.RED, 0.1)]
    )
    assert rows_in(path) == [
        ["a", "b"],
        ["", "true"],
        ["2024-01-02T00:00:00+00:00", "0.10"],
        ["\\xff", '{"k":[1]}'],
        ["'=red", "0.1"],
    ]
    await write(path, [WindowResult("k", 1, 0, 5)], "replace")
    assert path.read_bytes() == b"key,value,start_ms,end_ms,timing,retracted\r\nk,1,0,5,on_time,false\r\n"


async def test_formulas_stay_text_and_numbers_stay_numbers(path):
    formulas = ["=1+1", "+A1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", "\n=1", " =1", "\uff1d1", "-5\n=1"]
    harmless = [-5, -1.5e-7, Decimal("-0.5"), "-5", "+1,5", "a=b", "'x"]
    records = [{"=name": value} for value in formulas + harmless]
    await write(path, records[:1])
    await write(path, records[1:], "append")
    assert rows_in(path) == [["'=name"], *([f"'{each}"] for each in formulas), *([str(each)] for each in harmless)]
    await write(path, records, "replace", escape_formulas=False)
    assert rows_in(path) == [["=name"], *([str(each)] for each in formulas + harmless)]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"a": 1, "b": 2, "c": 3}, r"unexpected: \['c'\]"),
        ({"a": 1, "B": 2}, r"missing: \['b'\], unexpected: \['B'\]"),
        ([1, 2], "not a list"),
        ({"a": 1j, "b": 2}, "complex"),
        ({"a": "上", "b": 2}, "encoding='cp1252'"),
    ],
)
async def test_a_record_that_does_not_fit_follows_on_error(path, record, cause):
    records = [{"a": 1, "b": 2}, record, {"b": 4, "a": 3}]
    with pytest.raises(StepError, match=cause):
        await run_sink(CsvSink(path, encoding="cp1252"), records)
    await run_sink(CsvSink(path, "replace", encoding="cp1252"), records, on_error="skip")
    assert rows_in(path) == [["a", "b"], ["1", "2"], ["3", "4"]]


@pytest.mark.parametrize("columns", [None, ["a", "b"]])
@pytest.mark.parametrize("content", [b"a,c\n1,2\n", b"a;b\n", b"a,b,a\n", b"\na,b\n", b'"a,b\n', b"a,\xe9\n"])
async def test_appending_below_another_header_is_refused(path, content, columns):
    path.write_bytes(content)
    with pytest.raises(ConnectorError, match=r"header|encoding="):
        await write(path, [{"a": 1, "b": 2}], "append", columns=columns)
    assert path.read_bytes() == content


async def test_appended_records_take_the_order_of_the_header(path):
    path.write_bytes(b"\xef\xbb\xbfb,a\n2,1")
    await write(path, [{"a": 3, "b": 4}], "append")
    assert await read(CsvSource(path)) == [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]


async def test_given_columns_are_written_without_records_and_survive_a_crash_before_the_first_checkpoint(path):
    for _ in range(2):
        await run_sink(CsvSink(path, columns=["a", "b"]), [])
        assert path.read_bytes() == b"a,b\r\n"


async def test_a_record_encoded_before_a_recovered_first_commit_gets_that_header(path):
    def transaction(position, rows):
        return SimpleNamespace(position=position, batches=[rows].__iter__)

    position = await start_and_commit(first := CsvSink(path), None)
    pending = [first.encode({"a": 1, "b": 2})]
    await (second := CsvSink(path)).open(SimpleNamespace(position=position, checkpointing=False))
    later = [second.encode({"b": "4\n", "a": 3})]
    await second.commit(transaction(await second.commit(transaction(position, pending)), later))
    await second.close()
    assert rows_in(path) == [["a", "b"], ["1", "2"], ["3", "4\n"]]


@pytest.mark.parametrize("published", [False, True])
async def test_stored_rows_set_the_columns_although_no_checkpoint_has_confirmed_their_commit(path, published):
    class Hanging(CsvSink):
        async def commit(self, transaction):
            if published:
                await super().commit(transaction)
            hanging.set()
            await asyncio.Future()

    def job(source, sink):
        flow = Flow("write")
        flow.source(source).sink(sink, on_error="skip")
        return Job(flow, checkpoints=Checkpoints(path.parent / "state", interval=0.01))

    source, hanging = Scripted(Chunk([{"a": 1, "b": 2}])), asyncio.Event()
    sink = Hanging(path)
    Hanging.__name__ = "CsvSink"  # The state belongs to a class's name.
    async with job(source, sink) as first:
        await hanging.wait()
        await crash(first)
    source.add({"a": 3, "c": 4}, {"b": 6, "a": 5})
    source.end()
    async with job(source, CsvSink(path)) as second:
        await second.wait()
    assert rows_in(path) == [["a", "b"], ["1", "2"], ["5", "6"]]


@pytest.mark.parametrize("change", [{"columns": ["b", "a"]}, {"separator": ";"}, {"encoding": "utf-16"}])
async def test_a_job_cannot_change_the_form_of_its_file(path, change):
    position = await start_and_commit(CsvSink(path), None, [[{"a": 1, "b": 2}]])
    with pytest.raises(ConnectorError, match=next(iter(change))):
        await start_and_commit(CsvSink(path, **change), position)


def test_a_sink_does_not_write_plain_text_under_a_gzip_name():
    with pytest.raises(FlowError, match="would not be compressed"):
        CsvSink("out.csv.gz")
