"""The Nexmark queries give DuckDB's rows, also across a restart and a crash."""

import pytest

from benchmarks.nexmark import queries
from benchmarks.nexmark.answers import QUERIES, expected_rows, final_rows
from benchmarks.nexmark.events import events
from flowlet import Flow
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource
from flowlet.testing import Harness
from tests.helpers import write_json_lines

# Few events a second, so that a small input spans many windows.
EVENTS = list(events(4000, per_second=100))


@pytest.mark.parametrize("query", QUERIES)
async def test_a_query_gives_duckdbs_rows_across_a_restart_and_a_crash(query, tmp_path):
    path, flow = write_json_lines(tmp_path / "events.jsonl", EVENTS), Flow(query)
    stream = flow.source(JsonLinesSource(path), time=queries.TIME, name="events")
    getattr(queries, query)(stream).sink(JsonLinesSink(tmp_path / "rows.jsonl"), name="rows")

    async with Harness(flow) as h:
        await h.send("events", *EVENTS[:1500])
        await h.restart()
        await h.send("events", *EVENTS[1500:2500])
        await h.crash()
        await h.send("events", *EVENTS[2500:])
        await h.end()
        rows = final_rows(query, h.take("rows"))

    assert rows
    assert rows == expected_rows(query, path)
