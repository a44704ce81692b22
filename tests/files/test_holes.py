"""A log that is truncated under a writer that keeps its offset, and so begins with NUL bytes."""

import gzip
import os
import shutil
from contextlib import nullcontext
from zlib import crc32

import pytest

from flowlet import ConnectorError
from flowlet.connectors.files import CsvSource, JsonLinesSource, LinesSource, line_file
from tests.files.parts import Context, assert_resumes_after_each_chunk, chunks_from, read, records_of, tail_of


@pytest.fixture
def writer(tmp_path):
    with (tmp_path / "app.log").open("wb", buffering=0) as file:
        yield file


def copy_and_truncate(path, number, pack=False):
    if pack:
        with open(path, "rb") as log, open(f"{path}.{number}.gz", "wb") as copy:
            copy.write(gzip.compress(log.read()))
    else:
        shutil.copy(path, f"{path}.{number}")
    os.truncate(path, 0)


@pytest.mark.parametrize("hole", [1, 300, 1 << 18, (1 << 18) + 1])
@pytest.mark.parametrize(("name", "encoding"), [("in", "utf-8"), ("in.gz", "utf-8"), ("in", "cp1252")])
async def test_every_source_passes_over_a_hole_and_resumes_after_it(tmp_path, hole, name, encoding):
    def source(kind, text):
        data = bytes(hole) + text.encode(encoding)
        (tmp_path / name).write_bytes(gzip.compress(data, mtime=0) if name.endswith("gz") else data)
        return kind(tmp_path / name, encoding=encoding, max_line_bytes=100)

    await assert_resumes_after_each_chunk(lambda: source(LinesSource, "é\n\nb"), ["é", "", "b"])
    await assert_resumes_after_each_chunk(lambda: source(JsonLinesSource, "1\n[2]\n"), [1, [2]])
    await assert_resumes_after_each_chunk(lambda: source(CsvSource, "a;b\n1;2\n1;2\n"), [{"a": "1", "b": "2"}] * 2)


async def test_a_hole_of_many_gigabytes_takes_a_few_reads(writer, monkeypatch, caplog):
    writer.seek((1 << 36) + 5)
    writer.write(b"1\n2\n")
    sizes, read_at = [], line_file.LineFile._read_at
    monkeypatch.setattr(line_file.LineFile, "_read_at", lambda *given: sizes.append(given[-1]) or read_at(*given))
    assert await read(LinesSource(writer.name)) == ["1", "2"]
    assert f"begins with {(1 << 36) + 5} NUL bytes" in caplog.text
    await (tail := tail_of(writer.name)).run()
    writer.write(b"3\n")
    await tail.run()
    assert tail.records == ["1", "2", "3"]
    assert sum(sizes) < 4 << 20


async def test_utf_16_is_not_taken_for_a_hole(tmp_path):
    (tmp_path / "in").write_bytes("1\n2\n".encode("utf-16-be"))
    with pytest.raises(ConnectorError, match=r"line 1.*utf-16-be"):
        await read(LinesSource(tmp_path / "in"))


@pytest.mark.parametrize("down", [False, True], ids=["running", "down"])
@pytest.mark.parametrize("pack", [False, True], ids=["plain", "gzip"])
@pytest.mark.parametrize("pattern", ["app.log", "*"])
async def test_a_log_is_followed_through_several_truncations(tmp_path, writer, pattern, pack, down):
    lines = [f"{n} " + "x" * 300 for n in range(7)]
    writer.write(f"{lines[0]}\n".encode())
    await (tail := tail_of(tmp_path / pattern)).run()
    async with nullcontext() if down else tail.running():
        for n in (1, 3, 5):
            writer.write(f"{lines[n]}\n".encode())
            copy_and_truncate(writer.name, n, pack)
            writer.write(f"{lines[n + 1]}\n".encode())
            await (tail.run() if down else tail.settle())
    await tail.run()
    assert (sorted(tail.records), tail.problems) == (lines, [])


@pytest.mark.parametrize("again", [b"", b"Title\n\nwho;n\n"], ids=["not written again", "written again"])
async def test_a_followed_csv_file_keeps_its_header(writer, again):
    writer.write(b"Title\n\nwho;n\nAnn;x\n")
    async with (tail := tail_of(writer.name, CsvSource)).running():
        copy_and_truncate(writer.name, 1)
        await tail.settle()
        writer.write(again + b"Bob;y\n")
    writer.write(b"Cy;z\n")
    await tail.run()
    assert ([record["who"] for record in tail.records], tail.problems) == (["Ann", "Bob", "Cy"], [])


async def test_a_row_after_a_hole_does_not_pass_for_the_header(writer):
    writer.write(bytes(50) + b"Ann,1\nBob,2\n")
    with pytest.raises(ConnectorError, match="header_line=0 and columns="):
        await read(CsvSource(writer.name))
    assert len(await read(CsvSource(writer.name, header_line=0, columns=["who", "n"]))) == 2


async def test_a_truncation_needs_no_copy_if_the_hole_is_just_what_was_read(writer):
    writer.write(b"1\n")
    await (tail := tail_of(writer.name)).run()
    os.truncate(writer.name, 0)
    writer.write(b"2\n")
    await tail.run()
    assert (tail.records, tail.problems) == (["1", "2"], [])
    writer.write(b"lost\n")
    os.truncate(writer.name, 0)
    writer.write(b"3\n")
    with pytest.raises(ConnectorError, match="lines may be missing"):
        await tail.run()


@pytest.mark.parametrize(("done", "expected"), [(0, ["1", "2"]), (602, ["2"])])
async def test_a_stored_position_that_counts_the_hole_resumes(tmp_path, done, expected):
    (path := tmp_path / "in").write_bytes(data := bytes(600) + b"1\n2\n")
    place = (done, int(bool(done)), crc32(data[:done][-256:]), False)
    assert records_of(await chunks_from(LinesSource(path), {"in": place})) == expected
    identity = (path.stat().st_dev, path.stat().st_ino)
    notes = {"name": "in", "origin": "in", "identity": identity, "head": data[:512], "size": len(data), "since_ns": 1}
    (tail := tail_of(path)).context = Context({"in": (*place, notes)})
    await tail.run()
    assert (tail.records, tail.problems) == (expected, [])
