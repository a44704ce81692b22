"""A URL where a path belongs."""

from functools import partial
from pathlib import Path

import pytest

from flowlet import FlowError
from flowlet.connectors.files import CsvSink, CsvSource, JsonLinesSink, JsonLinesSource, LinesSource
from flowlet.connectors.sql import SqliteSink

CONNECTORS = [CsvSink, CsvSource, JsonLinesSink, JsonLinesSource, LinesSource, partial(SqliteSink, table="t")]


@pytest.mark.parametrize("connector", CONNECTORS)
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
