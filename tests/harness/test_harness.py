import pytest

from flowlet import EventTime, Flow, FlowError, JobError, StepError, agg, windows
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.testing import Harness


def counting(sink, step=1):
    flow = Flow("counting")
    clicks = flow.source(JsonLinesSource("no such file"), name="clicks").key_by(lambda click: click)
    clicks.stateful_map(lambda seen, click: ((seen or 0) + step,) * 2, name="count").sink(sink, name="out")
    return flow


def windowed(**time):
    flow = Flow("windowed")
    times = flow.source(IterableSource([]), time=EventTime(lambda ms: ms, unit="ms", **time), name="in")
    times.window(windows.Tumbling(1)).aggregate(agg.Count()).map(lambda r: (r.start_ms, r.value)).sink(
        ListSink(), name="out"
    )
    return flow


async def test_take_gives_what_came_since_the_last_take_and_the_real_sink_gets_nothing():
    sink = ListSink()
    async with Harness(counting(sink)) as h:
        await h.send("clicks", "a", "a")
        assert h.take("out") == [1, 2]
        await h.send("clicks", "a")
        assert (h.take("out"), h.take("out"), sink.items) == ([3], [], [])


async def test_a_crash_repeats_output_for_an_at_least_once_sink():
    async with Harness(counting(ListSink())) as h:
        await h.send("clicks", "a")
        await h.restart()
        await h.send("clicks", "a")
        await h.crash()
        await h.send("clicks", "a")
        assert h.take("out") == [1, 2, 2, 3]


async def test_a_crash_repeats_nothing_for_an_exactly_once_sink(tmp_path):
    async with Harness(counting(JsonLinesSink(tmp_path / "out"))) as h:
        await h.send("clicks", "a")
        await h.crash()
        await h.restart()
        await h.send("clicks", "a")
        assert h.take("out") == [1, 2]
        await h.send("clicks", "a")
        await h.crash()
        await h.crash()
        await h.send("clicks", "a")
        assert h.take("out") == [3, 4]
    assert not (tmp_path / "out").exists()


async def test_restart_with_another_flow_keeps_the_state():
    async with Harness(counting(ListSink())) as h:
        await h.send("clicks", "a")
        await h.restart(counting(ListSink(), step=10))
        await h.send("clicks", "a")
        assert h.take("out") == [1, 11]


async def test_a_replay_sees_records_as_they_were_sent():
    flow = Flow("changing")
    flow.source(IterableSource([]), name="in").map(lambda items: items.pop()).sink(ListSink(), name="out")
    async with Harness(flow) as h:
        await h.send("in", [1, 2])
        await h.crash()
        assert h.take("out") == [2, 2]


@pytest.mark.parametrize(("watermarks", "after_records"), [("auto", [(0, 1)]), ("manual", [])])
async def test_records_move_the_watermark_only_in_auto(watermarks, after_records):
    async with Harness(windowed(), watermarks=watermarks) as h:
        await h.send("in", 500, 1500)
        assert h.take("out") == after_records
        await h.watermark("in", 2000)
        assert after_records + h.take("out") == [(0, 1), (1000, 1)]


async def test_advance_closes_a_quiet_streams_windows():
    async with Harness(windowed(idle_after=10)) as h:
        await h.send("in", 500)
        await h.advance(10.4)
        assert h.take("out") == []
        await h.advance(0.1)
        assert (h.take("out"), h.now_ms) == ([(0, 1)], 10_500)


async def test_end_fires_every_window_and_finishes_the_job():
    async with Harness(windowed()) as h:
        await h.send("in", 500)
        await h.end()
        assert (h.take("out"), h.job.status) == ([(0, 1)], "finished")
        with pytest.raises(JobError, match="has ended"):
            await h.send("in", 600)


async def test_kept_connectors_are_the_real_ones():
    flow, sink = Flow("kept"), ListSink()
    flow.source(IterableSource([1, 2]), name="real").union(flow.source(IterableSource([9]), name="in")).sink(sink)
    async with Harness(flow, keep=["real", "sink-1"]) as h:
        await h.send("in", 3)
        assert sink.items == [1, 2, 3]


async def test_a_failure_is_raised_by_the_call_that_caused_it():
    async with Harness(windowed()) as h:
        with pytest.raises(StepError, match="'in'"):
            await h.send("in", "not a time")


async def test_a_wrong_name_lists_the_right_ones():
    async with Harness(windowed()) as h:
        with pytest.raises(FlowError, match=r"no replaced source named 'nope'.*\['in'\]"):
            await h.send("nope", 1)
        with pytest.raises(FlowError, match=r"\['out'\]"):
            h.take("nope")
