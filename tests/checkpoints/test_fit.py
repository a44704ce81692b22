"""Changing a flow under its stored state."""

import pytest

from flowlet import Flow, StateError
from flowlet.checkpoint import manifest
from flowlet.connectors.memory import IterableSource, ListSink
from tests.checkpoints.parts import Marked, at_rest, count_per_key, counted, job_in, numbered, piped, stored
from tests.helpers import Gated, Scripted, crash


async def run(directory, flow, **options):
    """Leaves in the checkpoint whatever a stuck sink has not taken."""
    async with job_in(directory, flow, **options) as job:
        await at_rest(job)
        await job.checkpoint()
        await crash(job)


async def refused(directory, flow, message):
    before = stored(directory)
    with pytest.raises(StateError, match=message):
        await run(directory, flow)
    assert stored(directory) == before


@pytest.fixture
def source():
    source = Scripted()
    source.add(("a", 1))
    return source


async def test_state_without_a_step_is_refused_until_it_is_dropped(tmp_path, source):
    await run(tmp_path, numbered(source, ListSink(), name="seen"))
    with_state = stored(tmp_path)[1]
    await refused(tmp_path, piped(source, ListSink()), r"state for step 'seen'.*no step.*drop_state=\['seen'\]")
    await run(tmp_path, piped(source, ListSink()), drop_state=["seen"])
    assert set(stored(tmp_path)[1]) < set(with_state)


async def test_a_changed_window_is_refused(tmp_path, source):
    await run(tmp_path, counted(source, ListSink(), size=10))
    await refused(tmp_path, counted(source, ListSink(), size=20), "'window-1'.*definition has changed")


async def test_another_kind_of_step_or_source_under_the_same_name_is_refused(tmp_path, source):
    await run(tmp_path, counted(source, ListSink(), name="step"))
    await refused(tmp_path, numbered(source, ListSink(), name="step"), "'step'.*definition has changed")
    await refused(tmp_path, counted(IterableSource([]), ListSink(), name="step"), "'source-1'.*definition has changed")


async def test_a_shifted_rank_is_refused_and_the_old_name_keeps_the_state(tmp_path, source):
    def build(sink, **options):
        flow = Flow("test")
        keyed = flow.source(source).map(lambda record: record).key_by(lambda record: record)
        keyed.stateful_map(lambda _, record: (None, record)).stateful_map(count_per_key, **options).sink(sink)
        return flow

    sink = ListSink()
    await run(tmp_path, numbered(source, sink))
    await refused(tmp_path, build(sink), "come or gone.*name='stateful_map-1'")
    source.add(("a", 1))
    await run(tmp_path, build(sink, name="stateful_map-1"))
    assert [nth for _, nth in sink.items] == [1, 2]


async def test_a_step_with_nothing_stored_can_change_freely(tmp_path):
    source, sink = Scripted(), ListSink()
    await run(tmp_path, counted(source, sink, size=10))
    source.add(("a", 11), ("a", 20))
    await run(tmp_path, counted(source, sink, size=20))
    assert sink.items == [("a", 0, 1)]


async def test_drop_state_acts_once(tmp_path):
    source, sink = Scripted(), ListSink()
    for drop_state in ([], ["seen"], ["seen"], [], ["seen"]):
        source.add("a")
        await run(tmp_path, numbered(source, sink, name="seen"), drop_state=drop_state)
    assert [nth for _, nth in sink.items] == [1, 1, 2, 3, 1]


async def test_dropping_a_steps_state_keeps_the_records_on_their_way_to_it(tmp_path):
    source, sink = Scripted(), ListSink()
    source.add(*range(200))
    await run(tmp_path, numbered(source, Gated(), name="seen"))
    await run(tmp_path, numbered(source, sink, name="seen"), drop_state=["seen"])
    assert [key for key, _ in sink.items] == list(range(200))


async def test_records_for_a_step_that_is_gone_are_refused(tmp_path, source):
    await run(tmp_path, piped(source, Gated(), name="old"))
    await refused(tmp_path, piped(source, ListSink(), name="new"), "records in flight for step 'old'.*stop cleanly")


async def test_records_between_steps_that_are_no_longer_joined_are_refused(tmp_path):
    source, flow = Scripted(), Flow("test")
    source.add(*range(25))
    await run(tmp_path, piped(source, Gated()))
    flow.source(source).map(str).sink(ListSink())
    await refused(tmp_path, flow, r"from step 'source-1' to step 'sink-1'.*drop_state=\['sink-1'\]")
    await run(tmp_path, flow, drop_state=["sink-1"])
    assert stored(tmp_path)[0]["channels"] == []


async def test_unpublished_output_of_a_sink_that_is_gone_is_refused(tmp_path, source):
    sink = Marked()
    sink.before.clear()
    await run(tmp_path, piped(source, sink, name="old"))
    await refused(tmp_path, piped(source, Marked(), name="new"), "unpublished output for step 'old'")


async def test_a_sinks_marker_is_not_forgotten_when_another_sink_is_added(tmp_path, source):
    sink, flow = Marked(), Flow("test")
    async with job_in(tmp_path, piped(source, sink)) as job:
        await at_rest(job)
    stream = flow.source(source)
    stream.sink(sink)
    stream.sink(ListSink())
    await refused(tmp_path, flow, "come or gone.*name='sink-1'")


async def test_a_newer_format_is_refused(tmp_path, source, monkeypatch):
    await run(tmp_path, piped(source, ListSink()))
    monkeypatch.setattr(manifest, "FORMAT", 0)
    with pytest.raises(StateError, match="upgrade flowlet"):
        await run(tmp_path, piped(source, ListSink()))
