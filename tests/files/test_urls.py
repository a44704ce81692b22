"""A URL where a path belongs."""

import sys
from functools import partial
from pathlib import Path

import pytest

from flowlet import FlowError
from flowlet.connectors.files import CsvSink, CsvSource, JsonLinesSink, JsonLinesSource, LinesSource
from flowlet.connectors.sql import SqliteSink
from tests.files.parts import read

SOURCES = [CsvSource, JsonLinesSource, LinesSource]
SINKS = [CsvSink, JsonLinesSink, partial(SqliteSink, table="t")]
CONNECTORS = SOURCES + SINKS


@pytest.mark.parametrize("source", SOURCES)
def test_a_url_that_a_source_cannot_use_is_refused_and_not_shown(source):
    for url in ("s3://ann:secret@bucket/x", "s3://bucket/x?token=secret", "https://host/secret", "file://secret/x"):
        with pytest.raises(FlowError, match="path is no URL that flowlet can use") as refusal:
            source(url)
        assert "secret" not in str(refusal.value)
    with pytest.raises(FlowError, match="path is a URL"):
        source(Path("s3://bucket/x"))


@pytest.mark.parametrize("source", SOURCES)
def test_objects_cannot_be_followed(source):
    for url in ("s3://bucket/logs", "gs://bucket/logs", "az://container/logs"):
        assert source(url).describe()["path"] == url
        with pytest.raises(FlowError, match=f"cannot follow {url}"):
            source(url, follow=True)


async def test_without_obstore_only_a_file_url_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(ImportError, match=r"flowlet-dataflow\[remote\]"):
        LinesSource("s3://bucket/logs")
    (folder := tmp_path / "my logs").mkdir()
    (folder / "a.log").write_text("one\n")
    assert await read(LinesSource(f"{folder.as_uri()}/?.log")) == ["one"]


@pytest.mark.parametrize("connector", SINKS)
def test_a_url_is_refused_by_its_scheme(connector):
    for scheme in ("s3", "S3A", "gs", "https", "file", "sqlite", "simplecache::s3", "git+ssh"):
        for spelling in (str, Path):
            with pytest.raises(FlowError, match="path is a URL") as refusal:
                connector(spelling(f"{scheme}://ann:secret@bucket/x"))
            assert f"({scheme}://...)" in str(refusal.value)
            assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("connector", CONNECTORS)
def test_a_colon_elsewhere_is_part_of_a_name(connector):
    for path in ("log-10:30.txt", "2024-01-31T10:00:/x", "/data/s3:/x", "out/s3:/x"):
        assert connector(path).describe()["path"] == path


@pytest.mark.parametrize("connector", CONNECTORS)
def test_what_is_no_path_is_refused(connector):
    for wrong in (None, 3, ["a.csv", "b.csv"], "a\0b"):
        with pytest.raises(FlowError, match="path must be"):
            connector(wrong)
