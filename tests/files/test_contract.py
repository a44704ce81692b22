import csv
import gzip

import pytest

from flowlet.connectors.files import CsvSink, CsvSource, JsonLinesSink, JsonLinesSource, LinesSource
from flowlet.testing import check_sink, check_source
from tests.files.parts import append
from tests.helpers import read_json_lines

# By source: a file's first line, record number n, and a record's line.
FORMATS = {
    JsonLinesSource: ("", int, str),
    LinesSource: ("", str, str),
    CsvSource: ("n,text\n", lambda n: {"n": str(n), "text": "a\nb"}, lambda record: f'{record["n"]},"a\nb"'),
}


@pytest.mark.parametrize(
    ("kind", "name", "follow"),
    [*((kind, "in", follow) for kind in FORMATS for follow in (False, True)), (CsvSource, "in.gz", False)],
)
async def test_a_source_keeps_the_contract(tmp_path, kind, name, follow):
    path, (header, record, line) = tmp_path / name, FORMATS[kind]

    def add(records):
        text = header * (not path.exists()) + "".join(f"{line(each)}\n" for each in records)
        append(path, gzip.compress(text.encode()) if name.endswith(".gz") else text)

    await check_source(
        lambda: kind(path, follow=follow, poll_interval=0.001),
        add=add,
        record=record,
        guarantee="exactly_once",
        bounded=not follow,
        broken=lambda: kind(tmp_path / "missing" / name, follow=follow),
    )


def read_csv(path):
    return [{"n": int(row["n"])} for row in csv.DictReader(path.read_text().splitlines()) if row["n"]]


@pytest.mark.parametrize("max_bytes", [None, 100])
@pytest.mark.parametrize(("kind", "read"), [(JsonLinesSink, read_json_lines), (CsvSink, read_csv)])
async def test_a_sink_keeps_the_contract(tmp_path, kind, read, max_bytes):
    (tmp_path / "file").touch()
    await check_sink(
        lambda: kind(tmp_path / "out", max_bytes=max_bytes),
        read=lambda: [record for path in sorted(tmp_path.glob("out*")) for record in read(path)],
        guarantee="exactly_once",
        broken=lambda: kind(tmp_path / "file" / "out", max_bytes=max_bytes),
    )
