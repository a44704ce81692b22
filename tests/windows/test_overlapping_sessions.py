"""A record that is too late for a session which has closed, and in time for one of its own."""

import pytest

from flowlet import agg, windows
from flowlet.testing import Harness

from .flows import windowed


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize(
    ("options", "sessions"),
    [
        ({}, [(0, 5000, 1), (3000, 8000, 1)]),
        ({"delay_ms": 3000}, [(0, 8000, 2)]),
        ({"allowed_lateness": 3}, [(0, 5000, 1), (0, 8000, 2)]),
    ],
)
async def test_it_starts_a_session_that_overlaps_unless_the_first_waits(options, sessions, at_once):
    records = [("a", 0), ("b", 6000), ("a", 3000)]
    async with Harness(windowed(windows.Session(5), agg.Count(), **options)) as h:
        for chunk in [records] if at_once else [[record] for record in records]:
            await h.send("in", *chunk)
        await h.end()
        assert [(r.start_ms, r.end_ms, r.value) for r in h.take("out") if r.key == "a"] == sessions
        assert h.take("late") == []
