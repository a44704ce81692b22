"""What all file sources share: plain lines, gzip, encodings, folders and many files."""

import gzip
import resource
from itertools import pairwise

import pytest

from flowlet import ConnectorError, EventTime, Flow
from flowlet.connectors.files import CsvSource, JsonLinesSource, LinesSource, content, line_file
from flowlet.connectors.memory import ListSink
from tests.files.parts import (
    Tail,
    assert_resumes_after_each_chunk,
    chunks_from,
    problems_of,
    read,
    records_of,
    run_source,
)
from tests.helpers import write_json_lines

LINES = [f"línea {n} " + "x" * (n * 37 % 200) for n in range(12)]
TEXT = "\n".join(LINES) + "\n"


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(line_file, "_SPLIT_BLOCK_BYTES", 301)
    monkeypatch.setattr(content, "_PIECE_BYTES", 33)


async def test_lines_lose_their_breaks_and_nothing_else(tmp_path):
    (path := tmp_path / "in.txt").write_bytes("\ufeffa \r\n\n b\rc\u2028\x0cd\n\ne".encode())
    await assert_resumes_after_each_chunk(lambda: LinesSource(path), ["a ", "", " b", "c\u2028\x0cd", "", "e"])


async def test_a_line_that_is_not_text_follows_on_error(tmp_path):
    (path := tmp_path / "in.txt").write_bytes(b"a\n\xe9\nb\0\nc\n")
    chunks = await chunks_from(LinesSource(path))
    assert records_of(chunks) == ["a", "c"]
    first, second = problems_of(chunks)
    assert "in.txt, line 2 is not text in encoding='utf-8'" in first
    assert "in.txt, line 3 has NUL bytes" in second


@pytest.mark.parametrize(
    ("name", "encoding", "data"),
    [
        ("in.gz", "utf-8", gzip.compress(TEXT.encode())),
        ("in.GZ", "utf-8", gzip.compress(TEXT.encode()[:500]) + gzip.compress(TEXT.encode()[500:]) + bytes(80)),
        ("in.gz", "utf-16", gzip.compress(TEXT.encode("utf-16"))),
        ("in.txt", "utf-16", TEXT.encode("utf-16")),
        ("in.txt", "utf-16", f"\ufeff{TEXT}".encode("utf-16-be")),
        ("in.txt", "utf-16-le", f"\ufeff{TEXT}".encode("utf-16-le")),
        ("in.txt", "cp1252", TEXT.encode("cp1252")),
    ],
    ids=["gzip", "gzip members", "gzip of UTF-16", "UTF-16", "big-endian", "a named order and a BOM", "cp1252"],
)
async def test_a_compressed_or_encoded_file_resumes_anywhere(tmp_path, small_pieces, name, encoding, data):
    (tmp_path / name).write_bytes(data)
    await assert_resumes_after_each_chunk(lambda: LinesSource(tmp_path / name, encoding=encoding), LINES)


async def test_every_format_reads_gzip_and_other_encodings(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress('"é"\n'.encode("cp1252")))
    (tmp_path / "a.txt").write_bytes("n\tname\r\n1\t上\u0a0d\r\n".encode("utf-16"))
    assert await run_source(JsonLinesSource(tmp_path / "a.jsonl.gz", encoding="cp1252")) == ["é"]
    assert await run_source(CsvSource(tmp_path / "a.txt", encoding="utf-16")) == [{"n": "1", "name": "上\u0a0d"}]


async def test_gzip_that_is_cut_short_or_damaged_anywhere_is_an_error(tmp_path):
    path, whole = tmp_path / "in.gz", gzip.compress(b"one\ntwo\nthree\n")
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(10, len(whole))]
    for data in [*(whole[:size] for size in range(len(whole))), *flipped, whole + b"junk", b"plain\n"]:
        path.write_bytes(data)
        with pytest.raises(ConnectorError, match=r"in\.gz is (cut short|damaged)"):
            await read(LinesSource(path))


async def test_a_gzip_bomb_of_one_line_is_refused_at_the_limit(tmp_path):
    (tmp_path / "in.gz").write_bytes(gzip.compress(b"x" * (1 << 20)) * 10_000)
    with pytest.raises(ConnectorError, match="line 1 is longer"):
        await read(LinesSource(tmp_path / "in.gz", max_line_bytes=1 << 20))


@pytest.mark.parametrize(
    ("encoding", "data"), [("utf-16", b"a,b\n"), ("utf-16", "a\n".encode("utf-16")[:-1]), ("cp1252", b"a\n\x81\n")]
)
async def test_a_wrong_encoding_names_the_file_and_the_option(tmp_path, encoding, data):
    (tmp_path / "in.txt").write_bytes(data)
    with pytest.raises(ConnectorError, match=f"in.txt is not text in encoding='{encoding}'"):
        await read(LinesSource(tmp_path / "in.txt", encoding=encoding))


@pytest.mark.parametrize("done", [5, -1])
@pytest.mark.parametrize("other", [TEXT[:100], TEXT.upper()], ids=["shortened", "replaced"])
@pytest.mark.parametrize(("name", "encoding"), [("in.gz", "utf-8"), ("in.txt", "utf-16")])
async def test_a_converted_file_that_has_changed_is_refused(tmp_path, small_pieces, name, encoding, other, done):
    def source(text):
        data = text.encode(encoding)
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
        return LinesSource(tmp_path / name, encoding=encoding)

    chunk = (await chunks_from(source(TEXT), limit=1))[done]
    with pytest.raises(ConnectorError, match="shortened or replaced"):
        await chunks_from(source(other), {chunk.split: chunk.position})


async def test_a_finished_gzip_file_is_not_decompressed_at_the_next_start(tmp_path, monkeypatch):
    (path := tmp_path / "in.gz").write_bytes(gzip.compress(TEXT.encode()))
    chunk = (await chunks_from(LinesSource(path)))[-1]
    monkeypatch.delattr(content.Conversion, "_decompress")
    assert await chunks_from(LinesSource(path), {chunk.split: chunk.position}) == []


async def test_a_position_of_the_first_stored_format_resumes(tmp_path):
    (path := tmp_path / "in.jsonl").write_text("1\n2\n3\n")
    positions = {"in.jsonl": (2, 1, 0x6751FC53, False)}
    chunks = await chunks_from(JsonLinesSource(path), positions)
    assert (records_of(chunks), chunks[-1].position) == ([2, 3], (6, 3, 0x775F54D8, True))
    tail = Tail(lambda: JsonLinesSource(path, follow=True, poll_interval=0.001))
    tail.context.positions = positions
    await tail.run()
    assert tail.records == [2, 3]


async def test_a_folder_means_all_files_below_it_but_the_hidden(tmp_path):
    for name in ["b", "a/z", "a.b", ".hidden", ".git/x"]:
        (path := tmp_path / "in[1]" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    assert await read(LinesSource(tmp_path / "in[1]")) == ["a/z", "a.b", "b"]


async def test_a_thousand_files_need_few_handles_and_few_looks(tmp_path, monkeypatch):
    for n in range(1000):
        data = b"%d\n" % n
        (tmp_path / f"part-{n:04}{'.gz' * (n % 2)}").write_bytes(gzip.compress(data) if n % 2 else data)
    reads, real_read = [], line_file.LineFile.read
    monkeypatch.setattr(line_file.LineFile, "read", lambda file, size: reads.append(size) or real_read(file, size))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        assert await run_source(JsonLinesSource(tmp_path), time=EventTime(int, unit="s")) == list(range(1000))
        tail = Tail(lambda: JsonLinesSource(tmp_path, follow=True, poll_interval=0.001))
        await tail.run()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert tail.records == list(range(1000))
    assert len(reads) <= 5000


async def test_long_files_that_overlap_in_time_are_read_side_by_side(tmp_path):
    for start in range(10):
        write_json_lines(tmp_path / f"{start}.jsonl", [[n, "x" * 100] for n in range(start, 40_000, 10)])
    flow, sink = Flow("overlapping"), ListSink()
    flow.source(JsonLinesSource(tmp_path / "[0-3].jsonl"), time=EventTime(0, unit="ms")).map(0).sink(sink)
    flow.source(JsonLinesSource(tmp_path), time=EventTime(0, unit="ms")).map(0).sink(everything := ListSink())
    await flow.run(batch_size=16)
    assert max(before - after for before, after in pairwise(sink.items)) < 1000
    assert sorted(everything.items) == list(range(40_000))
