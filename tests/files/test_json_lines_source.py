import gzip
import json
import os
from codecs import BOM_UTF8

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowlet import Checkpoints, ConnectorError, EventTime, Flow, FlowError, Job, StepError, agg, windows
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource, json_lines, line_file
from flowlet.connectors.memory import ListSink
from tests.files.parts import chunks_from, records_of
from tests.helpers import Gated, crash, read_json_lines, until, write_json_lines


@pytest.fixture
def path(tmp_path):
    return tmp_path / "in.jsonl"


async def run(path, on_error="fail", **options):
    flow, records, dead = Flow("read"), ListSink(), ListSink()
    flow.source(JsonLinesSource(path, **options), on_error=on_error).sink(records)
    if on_error == "dead_letter":
        flow.dead_letters.sink(dead)
    await flow.run()
    return (records.items, dead.items) if on_error == "dead_letter" else records.items


async def chunks_of(path, positions=None, limit=1000, **options):
    return await chunks_from(JsonLinesSource(path, **options), positions, limit)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (BOM_UTF8 + b'{"a": 1}\r\n\r\n \t\n\n[2]\r\nnull', [{"a": 1}, [2], None]),
        ('"a\u2028b\x85"\n'.encode(), ["a\u2028b\x85"]),
        (b"", []),
        (BOM_UTF8, []),
        (b"\n\n", []),
    ],
)
async def test_a_bom_crlf_blank_lines_and_a_missing_last_newline_are_ordinary(path, content, expected):
    path.write_bytes(content)
    assert await run(path) == expected


async def test_a_malformed_line_names_its_file_and_line_and_follows_on_error(path):
    path.write_bytes(b"1\r\n\r\n{oops\r\n2\r\n")
    with pytest.raises(StepError, match=r"in\.jsonl, line 3: not one JSON value"):
        await run(path)
    assert await run(path, "skip") == [1, 2]
    records, [failure] = await run(path, "dead_letter")
    assert (records, failure.record) == ([1, 2], b"{oops")
    assert "line 3" in failure.error.message


@pytest.mark.parametrize(
    "lines",
    [
        ["1,2"],
        ["[1", "2]"],
        ['"a', 'b"', "1,2,3"],
        ["[1", "2],3,4"],
        ["1],[2"],
        ["nan"],
        ['{"a":1', '"b":2}', "3,0,4"],
        ['"a', 'b"', "1,0,2"],
        ["1]", "2,0,3"],
    ],
)
async def test_lines_that_only_parse_together_are_each_malformed(path, lines):
    path.write_text("\n".join(["0", *lines, "9"]))
    chunks = await chunks_of(path)
    assert records_of(chunks) == [0, 9]
    assert [line.decode() for chunk in chunks for line, _ in chunk.failures] == lines


async def test_well_formed_lines_are_parsed_as_a_block(path, monkeypatch):
    monkeypatch.delattr(json_lines, "_decode_each")
    path.write_bytes(BOM_UTF8 + b"".join(b'{"n": %d}\r\n' % n for n in range(5000)))
    assert records_of(await chunks_of(path)) == [{"n": n} for n in range(5000)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"a": "é"}\n'.encode("cp1252"), r"not UTF-8 \(byte 8 is 0xe9\)"),
        ("1\n".encode("utf-16"), "not UTF-8"),
        ("1\n".encode("utf-16-le"), "UTF-16"),
        (gzip.compress(b"1\n", mtime=0), "compressed"),
        (b"[\n1\n]\n", "one JSON document"),
        (b"1\r2\r", "must end in LF or CRLF"),
    ],
)
async def test_an_unreadable_file_is_told_its_cause(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(StepError, match=f"line 1: .*{cause}"):
        await run(path)


LINE = st.sampled_from(
    [
        "",
        " ",
        "1",
        "22\r",
        '"é"',
        "[1,",
        "2]",
        "1,2",
        "1,0,2",
        '{"a":1',
        '"b":2}',
        '"',
        '{"a":[null]}',
        "{",
        f'"{"x" * 300}"',
        "\ufeff1",
    ]
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(LINE, max_size=12), st.booleans(), st.integers(1, 400), st.integers(1, 6))
async def test_any_blocks_limit_and_resume_give_what_line_by_line_parsing_does(
    tmp_path_factory, lines, ends_in_newline, block_bytes, limit
):
    path = tmp_path_factory.getbasetemp() / "blocks.jsonl"
    path.write_bytes(BOM_UTF8 + "\n".join(lines).encode() + b"\n" * ends_in_newline)
    records, bad = [], []
    for number, line in enumerate(lines, 1):
        try:
            records += [json.loads(line.encode())] if line.strip() else []
        except ValueError:
            bad.append(f"{path}, line {number}")

    def outcome(chunks):
        return records_of(chunks), [str(error).partition(": ")[0] for chunk in chunks for _, error in chunk.failures]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(line_file, "_BLOCK_BYTES", block_bytes)
        chunks = await chunks_of(path, limit=limit)
        assert outcome(chunks) == (records, bad)
        assert max(len(chunk.records) for chunk in chunks) <= limit
        assert [chunk.finished for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
        for done, chunk in enumerate(chunks, 1):
            assert outcome(chunks[:done] + await chunks_of(path, {chunk.split: chunk.position})) == (records, bad)


@pytest.mark.parametrize("block_bytes", [7, 50, 51, 1 << 20])
@pytest.mark.parametrize("after", [b"", b"\n", b"\n3\n"])
async def test_the_line_limit_is_exact_wherever_the_line_lies(path, monkeypatch, block_bytes, after):
    monkeypatch.setattr(line_file, "_BLOCK_BYTES", block_bytes)
    path.write_bytes(b'1\n2\n"%b"%b' % (b"x" * 48, after))
    assert records_of(await chunks_of(path, max_line_bytes=50))[2] == "x" * 48
    with pytest.raises(ConnectorError, match="line 3 is longer than 49 bytes"):
        await chunks_of(path, max_line_bytes=49)


async def test_an_endless_line_is_refused_without_being_read(path):
    with path.open("wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(StepError, match="raise max_line_bytes"):
        await run(path, "skip")
    with pytest.raises(FlowError, match="max_line_bytes"):
        JsonLinesSource(path, max_line_bytes=0)


async def test_a_pattern_reads_its_files_by_name(tmp_path):
    for name in ["b/x.jsonl", "a/x.jsonl", "c[1].jsonl", "d.txt", ".hidden.jsonl", "folder.jsonl/y.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_json_lines(tmp_path / name, [name])
    assert await run(tmp_path / "**" / "*.jsonl") == ["a/x.jsonl", "b/x.jsonl", "c[1].jsonl"]
    assert await run(tmp_path / "c[1].jsonl") == ["c[1].jsonl"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "does not exist"), ("*.json", "no file matches"), (".", "no file is in"), ("pipe", "is a pipe")],
)
async def test_a_path_without_files_fails_the_start(tmp_path, name, message):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(StepError, match=message):
        await run(tmp_path / name)


async def test_each_file_has_its_own_watermark(tmp_path, monkeypatch):
    monkeypatch.setattr(line_file, "_BLOCK_BYTES", 256)
    for name, times in {"a": range(1000), "b": range(1000), "empty": [], "short": range(10)}.items():
        write_json_lines(tmp_path / f"{name}.jsonl", times)
    flow, counts = Flow("files"), ListSink()
    timed = flow.source(JsonLinesSource(tmp_path / "*.jsonl"), time=EventTime(lambda n: n, unit="s"))
    timed.window(windows.Tumbling(100)).aggregate(agg.Count()).map("value").sink(counts)
    await flow.run(capacity=16)
    assert counts.items == [210] + [200] * 9


async def test_a_crashed_job_resumes_in_a_moved_folder_and_finds_new_files(tmp_path):
    def job(folder, gated):
        flow = Flow("resume")
        numbers = flow.source(JsonLinesSource(folder / "*.jsonl"))
        numbers.sink(JsonLinesSink(tmp_path / "out"))
        numbers.sink(gated)
        return Job(flow, checkpoints=Checkpoints(tmp_path / "state"), capacity=16)

    (folder := tmp_path / "before").mkdir()
    write_json_lines(folder / "a.jsonl", range(3))
    write_json_lines(folder / "b.jsonl", range(3, 500))
    async with job(folder, gated := Gated()) as first:
        await until(lambda: first.metrics().steps["source-1"].records_out > 3)
        await first.checkpoint()
        await crash(first)
    folder = folder.rename(tmp_path / "after")
    write_json_lines(folder / "c.jsonl", range(500, 600))
    (gated := Gated()).gate.set()
    async with job(folder, gated) as second:
        await second.wait()
    assert second.metrics().checkpoints.resumed_from
    assert read_json_lines(tmp_path / "out") == list(range(600))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"1\n", "shortened or replaced"), (b"7\n8\n9\n9\n", "shortened or replaced"), (None, "no longer found")],
)
async def test_a_shortened_replaced_or_missing_file_is_refused(tmp_path, path, content, message):
    write_json_lines(path, [1, 2, 3, 4])
    write_json_lines(tmp_path / "other.jsonl", [])
    chunk = (await chunks_of(path, limit=1))[1]
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(ConnectorError, match=message):
        await chunks_of(tmp_path / "*.jsonl", {chunk.split: chunk.position})
