"""Inputs and the results they cause, with a restart after every step."""

from datetime import UTC, datetime, timedelta

import pytest

from flowlet import Flow, FlowError, IngestionTime, agg, triggers, windows
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.testing import Harness

from .flows import Unmergeable, tables_of, windowed

EARLY = triggers.OnWatermark(early=triggers.Count(2))
TEN, GAP = windows.Tumbling(0.01), windows.Session(0.005)

# A step is a list of times to send, a watermark, or a timedelta to wait. Each is followed by what it emits.
TRANSCRIPTS = {
    "sliding, with a record that missed one window": (
        windows.Sliding(0.01, 0.005), {},
        [1], "", 5, "-5..5=1", [2, -3], "late -3", 10, "0..10=2",
    ),
    "records one gap apart do not merge": (GAP, {}, [0, 5], "", 10, "0..5=1 5..10=1"),
    "records less than a gap apart merge": (GAP, {}, [0, 4], "", 8, "", 9, "0..9=2"),
    "a record bridges two sessions": (GAP, {}, [0], "", [8], "", [4], "", 13, "0..13=3"),
    "a session is late only as merged": (GAP, {}, [10], "", 12, "", [6, 0], "late 0", 15, "6..15=2"),
    "accumulating": (
        TEN, {"trigger": EARLY, "allowed_lateness": 0.005},
        [1, 2, 3], "0..10=2 early", 10, "0..10=3", [4], "0..10=4 late", 15, "", [5], "late 5",
    ),
    "discarding emits no empty pane": (
        TEN, {"trigger": EARLY, "accumulation": "discarding"}, [1, 2], "0..10=2 early", 10, "",
    ),
    "merged sessions retract each part": (
        GAP, {"allowed_lateness": 1, "accumulation": "retracting"},
        [0, 8], "", 20, "0..5=1 8..13=1", [4], "not 0..5=1 not 8..13=1 0..13=3 late",
    ),
    "an expiring window shows the rest": (TEN, {"trigger": triggers.Count(5)}, [1, 2], "", 10, "0..10=2"),
    "processing time": (TEN, {"time": "processing"}, [999], "", timedelta(milliseconds=10), "0..10=1"),
}  # fmt: skip


def shown(r):
    return f"{'not ' * r.retracted}{r.start_ms}..{r.end_ms}={r.value} {r.timing}".removesuffix(" on_time")


@pytest.mark.parametrize("name", TRANSCRIPTS)
async def test_transcript(name):
    assigner, options, *steps = TRANSCRIPTS[name]
    async with Harness(windowed(assigner, agg.Count(), **options), watermarks="manual") as h:
        for step, expected in zip(steps[::2], steps[1::2]):
            if isinstance(step, list):
                await h.send("in", *[("a", time, 0) for time in step])
            else:
                await (h.watermark("in", step) if isinstance(step, int) else h.advance(step))
            assert " ".join([*map(shown, h.take("out")), *(f"late {r[1]}" for r in h.take("late"))]) == expected
            await h.restart()


@pytest.mark.parametrize("options", [{}, {"allowed_lateness": 0.001}], ids=["plain", "panes"])
@pytest.mark.parametrize("assigner", [TEN, GAP, windows.Sliding(0.01, 0.01)], ids=["tumbling", "session", "sliding"])
async def test_a_quiet_keys_window_fires_after_a_crash_and_nothing_of_it_remains(assigner, options):
    async with Harness(windowed(assigner, agg.Count(), **options), cache_bytes=1) as h:
        await h.send("in", *[(key, 1, 0) for key in range(100)])
        await h.restart()
        await h.send("in", ("b", 100, 0))
        await h.watermark("in", 1000)
        assert {r.key for r in h.take("out")} == {*range(100), "b"}
        await h.restart()
        assert all(table.empty for table in tables_of(h.job))


@pytest.mark.parametrize(
    ("tz", "size", "moment", "start", "hours"),
    [
        ("America/New_York", 24, "2024-03-10T12:00Z", "2024-03-10T00:00:00-05:00", 23),
        ("America/New_York", 24, "2024-11-03T12:00Z", "2024-11-03T00:00:00-04:00", 25),
        ("America/New_York", 1, "2024-11-03T06:30Z", "2024-11-03T01:00:00-05:00", 1),
        ("America/Havana", 24, "2024-03-10T12:00Z", "2024-03-10T01:00:00-04:00", 23),
        ("America/Havana", 24, "2024-11-03T12:00Z", "2024-11-03T00:00:00-04:00", 25),
        ("Asia/Kolkata", 1, "2024-11-03T06:00Z", "2024-11-03T11:00:00+05:30", 1),
    ],
)
async def test_windows_follow_a_zones_clock(tz, size, moment, start, hours):
    async with Harness(windowed(windows.Tumbling(timedelta(hours=size), tz=tz), agg.Count())) as h:
        await h.send("in", ("a", datetime.fromisoformat(moment).astimezone(UTC), 0))
        await h.end()
        assert [(r.start.isoformat(), (r.end_ms - r.start_ms) / 3_600_000) for r in h.take("out")] == [(start, hours)]


async def test_count_windows_need_no_time_and_show_the_rest_at_the_end():
    async with Harness(windowed(windows.Count(3, every=2), agg.Collect(2), timed=False)) as h:
        await h.send("in", *[("a", None, number) for number in range(5)])
        await h.end()
        assert [r.value for r in h.take("out")] == [[0, 1], [1, 2, 3], [3, 4]]


async def test_ingestion_time_is_the_clock_also_after_a_restart():
    flow = Flow("ingested")
    stream = flow.source(IterableSource([]), time=IngestionTime(), name="in")
    stream.window(windows.Session(1)).aggregate(agg.Count()).sink(ListSink(), name="out")
    async with Harness(flow, start_ms=5000) as h:
        await h.send("in", "a", "b")
        await h.restart()
        await h.advance(1)
        assert list(map(shown, h.take("out"))) == ["5000..6000=2"]


@pytest.mark.parametrize("options", [{}, {"allowed_lateness": 1}, {"time": "processing"}])
@pytest.mark.parametrize("assigner", [GAP, windows.Sliding(0.01, 0.01)], ids=["session", "sliding"])
async def test_results_are_in_time_for_the_next_window(assigner, options):
    def twice(window):
        return window.aggregate(agg.Count()).window(windows.Tumbling(0.001)).aggregate(agg.Sum("value"))

    async with Harness(windowed(assigner, twice, parallelism=2, **options), batch_size=7) as h:
        await h.send("in", *[(time % 7, time, 0) for time in range(60)])
        await h.end()
        assert sum(r.value for r in h.take("out")) == 60


@pytest.mark.parametrize(
    ("assigner", "options", "message"),
    [
        (windows.Sliding(0, 1), {}, "size is 0 ms"),
        (windows.Sliding(1, -1), {}, "`every` is -1000 ms"),
        (windows.Session(0), {}, "gap is 0 ms"),
        (windows.Count(0), {}, "at least 1"),
        (windows.Sliding(timedelta(days=1), 0.001), {}, "86,400,000 windows, and the limit is 100,000"),
        (GAP, {}, "needs merge"),
        (TEN, {"trigger": triggers.Count(0)}, "at least 1"),
        (TEN, {"trigger": triggers.OnWatermark(early=triggers.Every(0))}, "duration is 0 ms"),
        (TEN, {"trigger": windows.Count(2)}, "one of `triggers`"),
        (TEN, {"allowed_lateness": -1}, "must not be negative"),
        (TEN, {"time": "processing", "allowed_lateness": 1}, "remove allowed_lateness"),
        (TEN, {"accumulation": "all"}, "must be one of"),
        (TEN, {"name": "x"}, "give it to aggregate"),
        (windows.Global(), {"timed": False, "trigger": triggers.Every(1, "event")}, "needs a stream with time"),
    ],
)
def test_a_bad_window_names_its_step_and_the_fix(assigner, options, message):
    with pytest.raises(FlowError, match=f"step 'window': .*{message}"):
        windowed(assigner, agg.Fields(own=Unmergeable()), **options)


def test_a_window_refuses_retractions():
    def twice(window):
        return window.aggregate(agg.Count()).key_by("key").window(TEN).aggregate(agg.Count())

    with pytest.raises(FlowError, match="step 'window-2': it would count the retractions of step 'window-1'"):
        windowed(TEN, twice, trigger=EARLY, accumulation="retracting")
