"""A source goes into a Concat, or comes out of one."""

import pytest

from flowlet import Flow, FlowError, StateError
from flowlet.connectors.app import Inbox
from flowlet.connectors.memory import Concat, ListSink
from tests.checkpoints.parts import at_rest, finish, stored
from tests.helpers import Gated
from tests.rewinding.parts import BY_SECOND, Archive, Live, Log, counting, counts, events, job_in, run, second, tens


def piped(source, sink):
    flow = Flow("test")
    flow.source(source, name="in").sink(sink, name="out")
    return flow


@pytest.mark.parametrize("stuck", [False, True])
async def test_each_record_comes_once_through_every_shape(tmp_path, stuck):
    def old(stop, ends=False):
        return Archive(events(0, stop), ends=ends)

    def middle(stop, ends=False):
        return Log(events(100, stop), ends=ends)

    def new(stop):
        return Live(events(200, stop))

    shapes = [
        lambda more: old(20 + more),
        lambda more: Concat(old(60 + more), middle(100)),
        lambda more: Concat(Concat(old(100, True), middle(100 + more)), new(200)),
        lambda more: Concat(middle(130 + more), new(200)),
        lambda more: Concat(old(0, True), Concat(middle(200, True), new(200 + more)), resumes="then"),
        lambda more: new(230 + more),
    ]
    sink = ListSink()
    for shape in shapes:
        await run(tmp_path, counting(shape(0), sink))
        if stuck:
            await run(tmp_path, counting(shape(30), Gated()), killed=True, batch_size=1, capacity=1)
            assert stored(tmp_path)[0]["channels"]
    await run(tmp_path, counting(new(271), sink))
    assert sorted(sink.items) == counts(0, 270)


@pytest.mark.parametrize("shape", ["first", "then", "out"])
async def test_splits_keep_their_watermarks(tmp_path, shape):
    def log(*more):
        return Log(fast=[*events(0, 50)], slow=[["c", 12], *more])

    before = Concat(Archive(ends=True), log()) if shape == "out" else log()
    await run(tmp_path, counting(before, sink := ListSink()))
    source = log(["c", 15], ["c", 45])
    after = {"first": Concat(source, Live()), "then": Concat(Archive(ends=True), source), "out": source}[shape]
    await run(tmp_path, counting(after, sink))
    assert sorted(sink.items) == [*counts(0, 40), ("c", 10, 2)]


async def test_a_backfill_before_the_stored_source_is_read_and_is_not_late_for_a_new_window(tmp_path):
    await run(tmp_path, counting(Log(events(50, 70)), ListSink()))
    source = Concat(Archive(events(0, 50), ends=True), Log(events(50, 85)))
    await run(tmp_path, counting(source, sink := ListSink()), drop_state=["tens"])
    assert sorted(sink.items) == sorted(counts(0, 50) + counts(70, 80))


async def test_an_inbox_keeps_its_ids_and_its_queue(tmp_path):
    def build(source, sink):
        flow = Flow("test")
        (stream := flow.source(source, name="in", time=BY_SECOND)).sink(sink, name="out")
        tens(stream, windows)
        return flow

    sink, windows = ListSink(), ListSink()
    shapes = [lambda inbox: inbox, lambda inbox: Concat(Archive(ends=True), inbox), lambda inbox: inbox]
    for stop, shape in zip((10, 20, 30), shapes):
        async with job_in(tmp_path, build(shape(inbox := Inbox(id=1)), sink)) as job:
            await inbox.send_many(events(0, stop))
            await at_rest(job)
    async with job_in(tmp_path, build(inbox := Inbox(id=1), Gated())) as job:
        await inbox.send_many(events(25, 60))
        await job.stop(timeout=0)
    assert stored(tmp_path)[0]["channels"][0]["id"][0] is None
    async with job_in(tmp_path, build(Concat(Archive(ends=True), inbox := Inbox(id=1)), sink)) as job:
        await inbox.send_many(events(0, 65))
        await at_rest(job)
    assert sink.items == events(0, 65) and sorted(windows.items) == counts(0, 60)


async def refused(directory, flow, message):
    before = stored(directory)
    with pytest.raises(StateError, match=message):
        await run(directory, flow)
    assert stored(directory) == before


@pytest.mark.parametrize("half", [Archive, Log])
async def test_no_half_comes_out_before_the_seam(tmp_path, half):
    await run(tmp_path, piped(Concat(Archive(events(0, 5)), Log()), ListSink()))
    await refused(tmp_path, piped(half(), ListSink()), "step 'in'.*not passed the seam, so its Archive is not read")
    await refused(tmp_path, piped(Concat(Log(), Live()), ListSink()), "`first` has changed from Archive to Log")


@pytest.mark.parametrize(("resumes", "expected"), [("first", events(5, 18)), ("then", events(0, 10) + events(15, 18))])
async def test_halves_of_one_class_need_to_be_told_apart(tmp_path, resumes, expected):
    await run(tmp_path, piped(Log(events(0, 5)), ListSink()))
    halves = Log(events(0, 10), ends=True), Log(events(10, 18))
    await refused(tmp_path, piped(Concat(*halves), ListSink()), "step 'in'.*resumes='first' or resumes='then'")
    await refused(tmp_path, piped(Concat(Archive(), Live()), ListSink()), "step 'in'.*definition has changed")
    sink = ListSink()
    for _ in range(2):
        await run(tmp_path, piped(Concat(*halves, resumes=resumes), sink))
    assert sink.items == expected
    with pytest.raises(FlowError, match="Concat's resumes"):
        Concat(*halves, resumes="second")


async def test_a_source_that_has_ended_goes_on_unless_it_has_closed_a_window(tmp_path):
    def build(source):
        flow = counting(source, sink)
        flow.source(Log(), name="open", time=BY_SECOND).sink(ListSink())
        return flow

    sink, wrapped = ListSink(), Concat(Archive(events(0, 20), ends=True), Log(events(20, 35)))
    await run(tmp_path, build(Archive(events(0, 20), ends=True)))
    await refused(tmp_path, build(wrapped), r"has closed step 'tens' for good.*drop_state=\['tens'\]")
    await run(tmp_path, build(wrapped), drop_state=["tens"])
    assert sorted(sink.items) == counts(0, 30)


async def test_a_finished_job_takes_a_new_half_only_with_a_rewind(tmp_path):
    await finish(job_in(tmp_path, counting(Archive(events(0, 15), ends=True), ListSink())))
    flow = counting(Concat(Archive(events(0, 15), ends=True), Live(events(15, 35))), sink := ListSink())
    await refused(tmp_path, flow, "step 'in'.*the job has finished.*rewind_to")
    await run(tmp_path, flow, rewind_to=second(10))
    assert sorted(sink.items) == counts(10, 30)
