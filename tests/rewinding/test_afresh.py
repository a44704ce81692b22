"""A source that starts from its beginning in a job that has watermarks."""

import asyncio

import pytest

from flowlet import Flow, IngestionTime, agg, windows
from flowlet.connectors.memory import ListSink
from tests.checkpoints.parts import count_per_key, stored
from tests.helpers import Gated
from tests.rewinding.parts import BY_SECOND, Archive, Log, counting, counts, events, run, tens, warnings_in


@pytest.mark.parametrize("chaining", [False, True])
@pytest.mark.parametrize("timed_later", [False, True])
async def test_steps_that_do_not_act_on_time_let_the_watermark_go_back(tmp_path, caplog, chaining, timed_later):
    for dropped in ([], ["in", "tens"]):
        flow, sink, late, numbers = Flow("test"), ListSink(), ListSink(), ListSink()
        stream = flow.source(Log(events(0, 35)), name="in", time=None if timed_later else BY_SECOND)
        keyed = (stream.assign_time(BY_SECOND) if timed_later else stream).key_by(0)
        keyed.stateful_map(lambda seen, event: count_per_key(seen, event[0]), name="seen").sink(numbers)
        tens(keyed.stateful_map(lambda seen, event: (1, event), name="kept"), sink, late)
        await run(tmp_path, flow, drop_state=dropped, chaining=chaining)
        assert sorted(sink.items) == counts(0, 30) and late.items == []
    assert numbers.items[-1] == ("a", 36) and warnings_in(caplog) == []


async def test_a_window_that_is_kept_fires_nothing_twice_and_says_so(tmp_path, caplog):
    for dropped, stop in [([], 35), (["in", "anew"], 45)]:
        flow, kept, anew, late = Flow("test"), ListSink(), ListSink(), ListSink()
        tens(stream := flow.source(Log(events(0, stop)), name="in", time=BY_SECOND), kept, late)
        tens(stream, anew, name="anew")
        await run(tmp_path, flow, drop_state=dropped)
    assert sorted(anew.items) == counts(0, 40) and late.items == events(0, 30)
    assert sorted(kept.items) == [("a", 30, 8), ("b", 30, 7)]
    warning = warnings_in(caplog)[0]
    assert "from before 1970-01-01T00:00:34+00:00 are late" in warning and "add 'tens' to drop_state" in warning


async def test_a_renamed_source_and_a_new_window_start_without_the_old_watermark(tmp_path):
    await run(tmp_path, counting(Log(events(0, 35)), ListSink()))
    flow = counting(Archive(events(0, 25)), sink := ListSink(), name="other")
    await run(tmp_path, flow, drop_state=["in", "tens"])
    assert sorted(sink.items) == counts(0, 20)


@pytest.mark.parametrize("dropped", [["tens"], ["tens", "old"]])
async def test_a_union_waits_for_the_source_that_starts_afresh(tmp_path, dropped):
    def build(with_old):
        flow = Flow("test")
        live = flow.source(Log(events(100, 105)), name="live", time=BY_SECOND)
        other = flow.source(Log(events(0, 35) if with_old else ()), name="old", time=BY_SECOND) if with_old else live
        tens(live.union(other).map(list, name="joined"), sink)
        return flow

    sink = ListSink()
    await run(tmp_path, build(with_old="old" in dropped))
    sink.items.clear()
    await run(tmp_path, build(with_old=True), drop_state=dropped)
    assert sorted(sink.items) == counts(0, 30)


async def test_a_source_that_has_ended_takes_its_end_back(tmp_path):
    for dropped in ([], ["in", "tens"]):
        flow = counting(Log(events(0, 35), ends=True), sink := ListSink())
        flow.source(Log(), name="open").sink(ListSink())
        await run(tmp_path, flow, drop_state=dropped)
        assert sorted(sink.items) == counts(0, 35)


@pytest.mark.parametrize("timed_later", [False, True])
async def test_records_in_flight_bring_no_old_watermark_back(tmp_path, timed_later):
    async def held(event):
        await gate.wait() if event[1] > 40 else None
        return event

    def build(records):
        flow = Flow("test")
        stream = flow.source(Log(records), name="in", time=None if timed_later else BY_SECOND)
        slow = stream.map_async(held, concurrency=2, name="slow")
        if not timed_later:
            slow.sink(ListSink(), name="for which they are kept")
        tens(slow.assign_time(BY_SECOND) if timed_later else slow, sink, late)
        return flow

    gate, sink, late = asyncio.Event(), ListSink(), ListSink()
    await run(tmp_path, build(events(0, 200)), killed=True)
    assert stored(tmp_path)[0]["steps"]["slow"]["subtasks"][0]["held"] and stored(tmp_path)[0]["channels"]
    gate.set()
    sink.items.clear()
    await run(tmp_path, build(events(0, 35)), drop_state=["in", "tens"])
    assert sorted(sink.items) == counts(0, 30) and late.items == []


async def test_records_that_are_read_again_do_not_count_twice_in_a_step_that_is_dropped(tmp_path):
    await run(tmp_path, counting(Log(events(0, 295)), Gated()), killed=True)
    assert "tens" in [channel["id"][3] for channel in stored(tmp_path)[0]["channels"]]
    await run(tmp_path, counting(Log(events(0, 295)), sink := ListSink()), drop_state=["in", "tens"])
    assert sorted(set(sink.items)) == counts(0, 290)


async def test_ingestion_time_is_never_late_and_needs_no_warning(tmp_path, caplog):
    for dropped in ([], ["in"]):
        flow = Flow("test")
        stream = flow.source(Log(events(0, 5)), name="in", time=IngestionTime())
        stream.window(windows.Tumbling(10**9)).aggregate(agg.Count()).sink(ListSink())
        await run(tmp_path, flow, drop_state=dropped)
    assert warnings_in(caplog) == []
