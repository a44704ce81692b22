"""Compressed files are read, and archives are refused."""

import bz2
import gzip
import lzma
import random
import struct
import sys
import tracemalloc
from zlib import crc32

import lz4.frame
import pytest

from flowlet import ConnectorError, FlowError, StepError
from flowlet.connectors.files import CsvSink, CsvSource, JsonLinesSink, JsonLinesSource, LinesSource, content, line_file
from tests.files.parts import (
    Context,
    append,
    assert_resumes_after_each_chunk,
    chunks_from,
    read,
    records_of,
    run_source,
    tail_of,
    write,
)

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PACKERS = {
    ".gz": gzip.compress,
    ".bz2": lambda data: bz2.compress(data, 1),
    ".xz": lambda data: lzma.compress(data, preset=0),
    ".zst": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
    ".lz4": lambda data: lz4.frame.compress(data, content_checksum=True),
}
each_compression = pytest.mark.parametrize(("suffix", "pack"), PACKERS.items(), ids=PACKERS)
LINES = [f"{n} " + "é" * (n * 37 % 200) for n in range(8)]
TEXT = "\n".join(LINES).encode()


@each_compression
async def test_frames_that_end_anywhere_resume_anywhere(tmp_path, monkeypatch, suffix, pack):
    monkeypatch.setattr(line_file, "_SPLIT_BLOCK_BYTES", 301)
    monkeypatch.setattr(content, "_PIECE_BYTES", 33)
    path = tmp_path / f"in{suffix.upper()}"
    path.write_bytes(b"".join(map(pack, [TEXT[:33], b"", TEXT[33:500], TEXT[500:]])) + bytes(8))
    await assert_resumes_after_each_chunk(lambda: LinesSource(path), LINES)


@each_compression
async def test_a_file_of_many_blocks_comes_whole(tmp_path, suffix, pack):
    chance = random.Random(1)
    values = [chance.choice([chance.random(), "x" * 500]) for _ in range(4000)]
    (tmp_path / f"in{suffix}").write_bytes(pack("".join(f"{value!r}\n" for value in values).replace("'", '"').encode()))
    assert await read(JsonLinesSource(tmp_path)) == values


async def test_the_limit_on_the_window_of_zstd_is_exact_and_named(tmp_path):
    for power in (27, 28):  # A frame's header with that window, and one raw block.
        (tmp_path / f"{power}.zst").write_bytes(b"\x28\xb5\x2f\xfd\0%c\x11\0\0001\n" % ((power - 10) << 3))
    assert await read(JsonLinesSource(tmp_path / "27.zst")) == [1]
    with pytest.raises(ConnectorError, match="more than 128 MiB"):
        await read(JsonLinesSource(tmp_path / "28.zst"))


async def test_skippable_frames_of_zstd_and_the_old_lzma_format_are_read(tmp_path):
    skippable = struct.pack("<II", 0x184D2A50, 4) + bytes(4)
    (tmp_path / "a.zst").write_bytes(skippable + zstd.compress(b"n\n1") + skippable + zstd.compress(b"2\n") + skippable)
    (tmp_path / "b.lzma").write_bytes(lzma.compress(b"n\n3\n", lzma.FORMAT_ALONE, preset=0))
    assert await read(CsvSource(tmp_path, types={"n": int})) == [{"n": 12}, {"n": 3}]


@each_compression
async def test_a_file_that_is_cut_short_or_damaged_fails_whatever_on_error_is(tmp_path, suffix, pack):
    path, whole = tmp_path / f"in{suffix}", pack(TEXT)
    middle = len(whole) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    for data in (b"", whole[:3], whole[:middle], whole[:-1], whole + whole[:-1], flipped, whole + b"junk" * 9, TEXT):
        path.write_bytes(data)
        with pytest.raises(ConnectorError, match=rf"in\{suffix} is (cut short|damaged)"):
            await chunks_from(LinesSource(path))
    with pytest.raises(ConnectorError, match="damaged or not"):
        await tail_of(path).run()


@each_compression
async def test_a_bomb_is_refused_at_the_limit_without_being_held(tmp_path, suffix, pack):
    (path := tmp_path / f"in{suffix}").write_bytes(pack(b"x" * (8 << 20)))
    tracemalloc.start()
    try:
        with pytest.raises(ConnectorError, match="line 1 is longer"):
            await read(LinesSource(path, max_line_bytes=1000))
        assert tracemalloc.get_traced_memory()[1] < 3 << 20
    finally:
        tracemalloc.stop()


@each_compression
async def test_a_followed_file_arrives_in_pieces_and_a_rotated_one_is_compressed(tmp_path, suffix, pack):
    write(log := tmp_path / "app.log", "1\n")
    async with (tail := tail_of(tmp_path)).running():
        for piece in ((data := pack(b"2\n3"))[:5], data[5:-3], data[-3:]):
            append(tmp_path / f"other{suffix}", piece)
            await tail.settle()
    write(tmp_path / f"app.log.2{suffix}", pack(b"1\n4\n"))
    write(tmp_path / f"app.log.1{suffix}", pack(b"5\n"))
    log.write_text("6\n")
    await tail.run()
    assert (tail.records, tail.problems) == (list("123456"), [])


@pytest.mark.parametrize(
    "suffix", [".ZIP", ".tar", ".tar.gz", ".tgz", ".tar.zst", ".7z", ".br", ".Z", ".xlsx", ".avro"]
)
async def test_an_archive_is_refused_by_name_whatever_on_error_is(tmp_path, suffix):
    async def arrives():
        async with tail_of(tmp_path).running():
            append(tmp_path / f"in.jsonl{suffix}", b"PK\3\4")

    with pytest.raises(ConnectorError, match=rf"in\.jsonl\{suffix} is .*leaves it out"):
        await arrives()
    with pytest.raises(StepError, match=rf"in\.jsonl\{suffix} is "):
        await run_source(JsonLinesSource(tmp_path), on_error="skip")


@pytest.mark.parametrize("sink", [JsonLinesSink, CsvSink])
def test_a_sink_refuses_a_name_that_promises_more_than_text(sink):
    for suffix in (*PACKERS, ".zip", ".tar.gz", ".parquet"):
        with pytest.raises(FlowError, match="would not be compressed"):
            sink(f"out{suffix}")


async def test_a_stored_position_from_reading_compressed_bytes_as_text_counts_for_nothing(tmp_path):
    (tmp_path / "in.bz2").write_bytes(data := bz2.compress(b"1\n2\n"))
    stored = {"in.bz2": (len(data), 1, crc32(data), True), "gone.zip": (9, 1, 0, False)}
    assert records_of(await chunks_from(JsonLinesSource(tmp_path), stored)) == [1, 2]
    (tail := tail_of(tmp_path, JsonLinesSource)).context = Context(stored)
    await tail.run()
    assert (tail.records, list(tail.context.positions)) == ([1, 2], ["in.bz2"])
