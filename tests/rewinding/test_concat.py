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


async def past_the_seam(directory, then):
    """Twice, since a start after the seam no longer opens `first`."""
    for _ in range(2):
        await run(directory, piped(Concat(Archive(events(0, 5), ends=True), then), ListSink()))


@pytest.mark.parametrize("nested", [False, True])
async def test_the_live_half_is_followed_by_another_of_its_class(tmp_path, nested):
    await past_the_seam(tmp_path, Log(events(5, 10)))
    first, sink = Log(events(5, 15), ends=True), ListSink()
    halves = Concat(Archive(ends=True), first) if nested else first, Log(events(15, 25))
    await refused(tmp_path, piped(Concat(*halves), sink), "step 'in'.*resumes='first' or resumes='then'")
    for _ in range(2):
        await run(tmp_path, piped(Concat(*halves, resumes="first"), sink))
    assert sink.items == events(10, 25)


async def test_a_live_half_that_has_given_nothing_is_not_taken_for_a_backfill_that_is_over(tmp_path):
    await past_the_seam(tmp_path, Log())
    await run(tmp_path, piped(Concat(Log(events(5, 10), ends=True), Live(events(10, 15))), sink := ListSink()))
    assert sink.items == events(5, 15)


async def test_a_backfill_that_is_over_may_be_replaced_and_is_never_read_again(tmp_path):
    await past_the_seam(tmp_path, Log(events(5, 10)))
    old, live, sink = Archive(events(0, 5), ends=True), Log(events(5, 15)), ListSink()
    await refused(tmp_path, piped(Concat(Live(ends=True), Concat(old, live)), sink), "step 'in'.*out of its Concat")
    await run(tmp_path, piped(Concat(Live(events(0, 5)), live), sink))
    assert sink.items == events(10, 15)


async def test_the_nesting_may_change_and_what_is_over_stays_over(tmp_path):
    sink = ListSink()
    for stop, left in [(5, False), (10, True), (15, False)]:
        old, middle, new = Archive(events(0, 5), ends=True), Log(events(5, stop)), Live()
        await run(tmp_path, piped(Concat(Concat(old, middle), new) if left else Concat(old, Concat(middle, new)), sink))
        assert sink.items == events(0, stop)


async def test_a_half_that_cannot_go_back_refuses_a_rewind_also_when_its_concat_is_over(tmp_path):
    flow = piped(Concat(Concat(Archive(ends=True), Live(events(0, 5), ends=True)), Log()), ListSink())
    for _ in range(2):
        await run(tmp_path, flow)
    with pytest.raises(StateError, match="Live, that cannot give its records again"):
        await run(tmp_path, flow, rewind_to=second(0))


@pytest.mark.parametrize("to", [None, second(0)])
@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
async def test_a_dropped_inbox_keeps_its_queue_in_a_concat_too(tmp_path, before, after, to):
    def build(wrapped, sink, backfill=()):
        flow, inbox = Flow("test"), Inbox()
        source = Concat(Archive(backfill, ends=True), inbox) if wrapped else inbox
        (stream := flow.source(source, name="in", time=BY_SECOND)).sink(sink, name="out")
        tens(stream, windows)
        return flow, inbox

    windows, sink = ListSink(), ListSink()
    flow, inbox = build(before, Gated())
    async with job_in(tmp_path, flow) as job:
        await inbox.send_many(events(10, 50))
        await job.stop(timeout=0)
    flow, inbox = build(after, sink, events(0, 10))
    async with job_in(tmp_path, flow, drop_state=["in"], rewind_to=to) as job:
        await inbox.send_many(events(50, 65))
        await at_rest(job)
    assert sorted(at for _, at in sink.items if at >= 30) == list(range(30, 65))
    assert sorted(windows.items)[-1] == ("b", 50, 5)


async def test_a_backfill_that_is_queued_before_an_inbox_comes_only_once(tmp_path):
    await run(tmp_path, piped(Concat(Archive(events(0, 60)), Inbox()), Gated()), killed=True)
    flow = piped(Concat(Archive(events(0, 60)), Inbox()), sink := ListSink())
    await run(tmp_path, flow, rewind_to=second(0))
    assert sink.items == events(0, 60)


async def test_a_rewind_does_not_give_up_the_queue_of_an_inbox_whose_concat_is_gone(tmp_path):
    async with job_in(tmp_path, piped(Concat(Archive(ends=True), inbox := Inbox()), Gated())) as job:
        await inbox.send_many(events(0, 50))
        await job.stop(timeout=0)
    with pytest.raises(StateError, match=r"step 'in'.*drop_state=\['in'\]"):
        await run(tmp_path, piped(Log(), ListSink()), rewind_to=second(0))


async def test_a_rewind_skips_the_old_backfill_before_a_half_that_is_given_up(tmp_path):
    for options in ({}, {"rewind_to": second(20), "drop_state": ["in"]}):
        source = Concat(Archive(events(0, 35), ends=True), Live(events(35, 45)))
        await run(tmp_path, counting(source, sink := ListSink()), **options)
    assert sorted(sink.items) == counts(20, 40)


class Place:
    pass


@pytest.mark.parametrize("how", [{"drop_state": ["in"]}, {"rewind_to": second(0)}], ids=min)
async def test_a_position_that_no_longer_loads_can_be_given_up(tmp_path, monkeypatch, how):
    class Placed(Log):
        async def open(self, context):
            context.set_position("place", Place())

    await run(tmp_path, piped(Concat(Archive(ends=True), Placed()), ListSink()))
    monkeypatch.delitem(globals(), "Place")
    flow = piped(Concat(Archive(events(0, 5), ends=True), Log()), sink := ListSink())
    await refused(tmp_path, flow, "Place")
    await run(tmp_path, flow, **how)
    assert sink.items == events(0, 5)
