"""What the file connectors store, as docs/internals/format.md has it. What is expected here may never change."""

import gzip
import pickle
import pickletools
from zlib import crc32

from flowlet.connectors.files import CsvSink, CsvSource, JsonLinesSink, JsonLinesSource
from flowlet.connectors.memory import Concat, IterableSource
from tests.files.parts import Context, Tail, chunks_from, start_and_commit

TEXT = b"a;b\n1;2.5\n"
PLACE = (len(TEXT), 2, crc32(TEXT))
HEADER = (["a", "b"], ";", False, 1, 1, {1})


def plain(value):
    """A named tuple would equal a plain one, and yet be stored by its class."""
    assert not any("GLOBAL" in code.name for code, _, _ in pickletools.genops(pickle.dumps(value, 5)))
    return value


async def last_position(source):
    return plain((await chunks_from(source))[-1].position)


async def test_a_source_stores_offset_line_checksum_end_and_notes(tmp_path):
    (tmp_path / "in.jsonl").write_bytes(b"1\n")
    (tmp_path / "in.csv").write_bytes(TEXT)
    (tmp_path / "in.gz").write_bytes(packed := gzip.compress(TEXT))
    assert await last_position(JsonLinesSource(tmp_path / "in.jsonl")) == (2, 1, crc32(b"1\n"), True)
    assert await last_position(CsvSource(tmp_path / "in.csv")) == (*PLACE, True, {"header": HEADER})
    anchor = (len(TEXT), TEXT, len(packed), crc32(packed), (b"", 0))
    notes = {"header": HEADER, "kind": (True, "utf-8"), "anchor": anchor}
    assert await last_position(CsvSource(tmp_path / "in.gz")) == (*PLACE, True, notes)


async def test_a_followed_file_adds_what_it_is_known_by(tmp_path):
    (path := tmp_path / "in").write_bytes(TEXT)
    await (tail := Tail(lambda: CsvSource(path, follow=True, poll_interval=0.001))).run()
    *place, notes = plain(tail.context.positions["in"])
    assert place == [*PLACE, False]
    assert type(notes.pop("since_ns")) is int
    known_by = {"name": "in", "origin": "in", "identity": (path.stat().st_dev, path.stat().st_ino), "head": TEXT}
    assert notes == {**known_by, "size": len(TEXT), "header": HEADER}


async def test_a_sink_stores_offset_and_checksum_with_its_part_and_its_header(tmp_path):
    async def position(sink):
        return plain(await start_and_commit(sink, None, [[{"a": 1}]]))

    line = b'{"a":1}\n'
    assert await position(JsonLinesSink(tmp_path / "whole")) == (8, crc32(line))
    assert await position(JsonLinesSink(tmp_path / "parts", max_bytes=50)) == (8, crc32(line), 1, 50)
    assert await position(sink := CsvSink(tmp_path / "csv")) == ((6, crc32(b"a\r\n1\r\n")), ("a",), (",", "utf-8"))
    assert plain(sink.encode({"a": 2})) == (b"2\r\n", ("a",))


async def test_concat_stores_its_halves_under_prefixes():
    source, context = Concat(IterableSource([1]), IterableSource([2, 3])), Context()
    context.checkpointing, context.request_checkpoint = True, lambda: None
    await source.open(context)
    yielded = {chunk.split: chunk.position async for chunk in source.read(context) if chunk.position}
    assert yielded == {"first/": 1, "then/": 2}
    assert context.positions == {"kinds": {"first/": "IterableSource", "then/": "IterableSource"}, "seam": True}
