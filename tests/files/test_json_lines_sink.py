from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID

import pytest

from flowlet import Checkpoints, ConnectorError, Flow, FlowError, Job, StepError, WindowResult
from flowlet.connectors.files import JsonLinesSink
from flowlet.connectors.memory import IterableSource
from tests.files import parts
from tests.helpers import Scripted, crash, read_json_lines, until


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.jsonl"


async def write(path, records, if_exists="fail", **options):
    flow = Flow("write")
    flow.source(IterableSource(records)).sink(JsonLinesSink(path, if_exists), **options)
    await flow.run()


async def start_and_commit(path, position, *transactions, if_exists="fail"):
    return await parts.start_and_commit(JsonLinesSink(path, if_exists), position, *transactions)


@pytest.mark.parametrize(
    ("if_exists", "before", "after"),
    [("fail", b"", b"1\n"), ("append", b"0\n", b"0\n1\n"), ("append", b"0", b"0\n1\n"), ("replace", b"99\n", b"1\n")],
)
async def test_if_exists_decides_on_content_that_was_there(path, if_exists, before, after):
    path.write_bytes(before)
    await write(path, [1], if_exists)
    assert path.read_bytes() == after


async def test_content_is_refused_by_default_and_left_alone(path):
    path.write_bytes(b"mine")
    with pytest.raises(StepError, match="if_exists='append' or 'replace'"):
        await write(path, [1])
    assert path.read_bytes() == b"mine"
    with pytest.raises(FlowError, match="if_exists must be"):
        JsonLinesSink(path, "overwrite")


async def test_missing_folders_are_made_and_a_folder_is_no_target(tmp_path):
    await write(tmp_path / "a" / "b" / "out", [1])
    assert read_json_lines(tmp_path / "a" / "b" / "out") == [1]
    with pytest.raises(StepError, match="needs a regular file"):
        await write(tmp_path / "a", [1])


@pytest.mark.parametrize("if_exists", ["fail", "append", "replace"])
async def test_commits_repeated_after_a_crash_at_any_byte_write_each_record_once(path, if_exists):
    confirmed = await start_and_commit(path, None, [["first"]], if_exists=if_exists)
    start = path.stat().st_size
    # Equal lines and a character of several bytes, in two transactions that are both unconfirmed.
    pending = [["é", 1], [1]], [[1, {"a": None}]]
    end = await start_and_commit(path, confirmed, *pending, if_exists=if_exists)
    whole = path.read_bytes()
    assert read_json_lines(path) == ["first", "é", 1, 1, 1, {"a": None}]
    for size in range(start, len(whole) + 1):
        path.write_bytes(whole[:size])
        assert await start_and_commit(path, confirmed, *pending, if_exists=if_exists) == end
        assert path.read_bytes() == whole


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is gone"),
        (b"1\n", "shortened or replaced"),
        (b"7\n8\n", "shortened or replaced"),
        (b"1\n2\nother\n", "Cut it back to its first 4 bytes"),
        (b"1\n2\n\0\0", "Cut it back to its first 4 bytes"),
    ],
)
async def test_a_file_that_was_changed_is_refused_and_left_alone(path, content, message):
    position = await start_and_commit(path, None, [[1, 2]])
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(ConnectorError, match=message):
        await start_and_commit(path, position, [[3]])
    assert (path.read_bytes() if path.exists() else None) == content


async def test_only_checkpointed_records_appear_and_a_second_writer_is_refused(path, tmp_path):
    def job(source):
        flow = Flow("commit")
        flow.source(source).sink(JsonLinesSink(path, "replace"), name="out")
        return Job(flow, checkpoints=Checkpoints(tmp_path / "state", interval=None))

    def received(job):
        return job.metrics().steps["out"].records_in

    async with job(source := Scripted()) as first:
        source.add(1, 2)
        await until(lambda: received(first) == 2)
        assert path.read_bytes() == b""
        await first.checkpoint()
        await until(lambda: path.read_bytes() == b"1\n2\n")
        with pytest.raises(StepError, match="another sink is writing"):
            await write(path, [9], "replace")
        source.add(3)
        await until(lambda: received(first) == 3)
        await crash(first)
    assert read_json_lines(path) == [1, 2]
    source.end()
    async with job(source) as second:
        await second.wait()
    assert read_json_lines(path) == [1, 2, 3]


class Point(NamedTuple):
    x: int


@dataclass
class Order:
    price: Decimal


async def test_types_that_json_lacks_are_written_as_documented(path):
    written = [
        (Point(1), {"x": 1}),
        (Order(Decimal("0.10")), {"price": "0.10"}),
        ({1: {2}, None: (3,)}, {"1": [2], "null": [3]}),
        (datetime(2024, 1, 2, tzinfo=UTC), "2024-01-02T00:00:00+00:00"),
        (UUID(int=0), "00000000-0000-0000-0000-000000000000"),
        (b"a\xff", "a\\xff"),
        ("two\nlines", "two\nlines"),
        ([float("nan"), float("inf")], [None, None]),
        (
            WindowResult("k", 1, 0, 5),
            {"key": "k", "value": 1, "start_ms": 0, "end_ms": 5, "timing": "on_time", "retracted": False},
        ),
    ]
    await write(path, [record for record, _ in written])
    assert read_json_lines(path) == [expected for _, expected in written]


@pytest.mark.parametrize(("record", "cause"), [(1j, "complex"), ("\ud800", "UTF-8")])
async def test_a_record_that_json_cannot_hold_follows_on_error(path, record, cause):
    with pytest.raises(StepError, match=cause):
        await write(path, [record])
    await write(path, [1, record, 2], on_error="skip")
    assert read_json_lines(path) == [1, 2]
