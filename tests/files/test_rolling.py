from types import SimpleNamespace

import pytest

from flowlet import ConnectorError
from flowlet.connectors.files import CsvSink, CsvSource, JsonLinesSink, JsonLinesSource
from tests.checkpoints.killing import live
from tests.files.parts import read, start_and_commit
from tests.files.rolling_worker import RECORDS

PENDING = [[{"n": 1}, {"n": 1}], [{"n": 10**15}]], [[{"n": 1}, {"n": 2}, {"n": 3}]]


def parts_in(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def restore(folder, parts):
    for path in folder.iterdir():
        path.unlink()
    for name, data in parts.items():
        (folder / name).write_bytes(data)


async def test_parts_stay_within_the_size_unless_one_record_is_larger_and_each_has_the_header(tmp_path):
    await start_and_commit(CsvSink(tmp_path / "out.csv", max_bytes=9), None, *PENDING)
    assert parts_in(tmp_path) == {
        "out-000001.csv": b"n\r\n1\r\n1\r\n",
        "out-000002.csv": b"n\r\n1000000000000000\r\n",
        "out-000003.csv": b"n\r\n1\r\n2\r\n",
        "out-000004.csv": b"n\r\n3\r\n",
    }


@pytest.mark.parametrize(("kind", "source", "size"), [(CsvSink, CsvSource, 9), (JsonLinesSink, JsonLinesSource, 16)])
async def test_commits_repeated_after_a_crash_at_any_byte_write_each_record_once(tmp_path, kind, source, size):
    def sink(max_bytes=size):
        return kind(tmp_path / "out", max_bytes=max_bytes)

    confirmed = await start_and_commit(sink(), None)
    end = await start_and_commit(sink(), confirmed, *PENDING)
    whole, records, done = parts_in(tmp_path), await read(source(tmp_path)), {}
    for name, data in whole.items():
        for length in range(len(data) + 1):
            restore(tmp_path, {**done, name: data[:length]})
            assert await start_and_commit(sink(), confirmed, *PENDING) == end
            assert parts_in(tmp_path) == whole
            if length % 3 == 0:
                restore(tmp_path, {**done, name: data[:length]})
                await start_and_commit(sink(1 if length % 2 else 1000), confirmed, *PENDING)
                assert await read(source(tmp_path)) == records
        done[name] = data


async def test_full_parts_may_be_collected_before_their_commit_is_confirmed(tmp_path):
    confirmed = await start_and_commit(CsvSink(tmp_path / "out", max_bytes=9), None, [[{"n": 0}]])
    await start_and_commit(CsvSink(tmp_path / "out", max_bytes=9), confirmed, *PENDING)
    newest = dict([parts_in(tmp_path).popitem()])
    restore(tmp_path, newest)
    await start_and_commit(CsvSink(tmp_path / "out", max_bytes=9), confirmed, *PENDING)
    assert parts_in(tmp_path) == newest
    with pytest.raises(ConnectorError, match="out-000001 is gone"):
        await start_and_commit(CsvSink(tmp_path / "out", max_bytes=12), confirmed, *PENDING)


async def test_if_exists_is_for_all_parts(tmp_path):
    async def write(if_exists, *records):
        await start_and_commit(JsonLinesSink(tmp_path / "out", if_exists, max_bytes=4), None, [records])

    restore(tmp_path, {"out-000007": b"1\n2\n", "out-000008": b"3", "out-notes": b"mine"})
    with pytest.raises(ConnectorError, match="out-000007 has content"):
        await write("fail", 9)
    await write("append", 4, 5)
    assert list(parts_in(tmp_path).values()) == [b"1\n2\n", b"3\n4\n", b"5\n", b"mine"]
    await write("replace", 6)
    assert parts_in(tmp_path) == {"out-000001": b"6\n", "out-notes": b"mine"}


async def test_a_second_writer_is_refused_after_a_roll_too(tmp_path):
    first = JsonLinesSink(tmp_path / "out", max_bytes=1)
    position = await first.open(SimpleNamespace(position=None, checkpointing=False))
    await first.commit(SimpleNamespace(position=position, batches=[[b"1\n", b"2\n"]].__iter__))
    with pytest.raises(ConnectorError, match="another sink is writing"):
        await start_and_commit(JsonLinesSink(tmp_path / "out", "replace", max_bytes=1), None)
    await first.close()
    with pytest.raises(ConnectorError, match="max_bytes has been added to or taken from"):
        await start_and_commit(JsonLinesSink(tmp_path / "out"), position)


async def test_sigkills_before_and_after_a_new_part_is_made_leave_each_record_once(tmp_path):
    lives = [live("tests.files.rolling_worker", tmp_path, step) for step in (2, 5, -1)]
    assert [killed for killed, _ in lives] == [True, True, False]
    expected = [{"n": n} for n in range(RECORDS)]
    assert await read(CsvSource(tmp_path / "*.csv", types={"n": int})) == expected
    assert await read(JsonLinesSource(tmp_path / "*.jsonl")) == expected
    assert {path.read_bytes()[:3] for path in tmp_path.glob("*.csv")} == {b"n\r\n"}
