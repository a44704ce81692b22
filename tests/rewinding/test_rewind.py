"""`rewind_to` in one process."""

import asyncio
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

from flowlet import Checkpoints, EventTime, Flow, FlowError, Job, Restart, StateError, StepError, agg
from flowlet.checkpoint.fit import judge
from flowlet.checkpoint.manifest import read_manifest
from flowlet.connectors.app import Inbox
from flowlet.connectors.files import CsvSink, JsonLinesSink, JsonLinesSource
from flowlet.connectors.memory import AsyncIterableSource, Concat, IterableSource, ListSink
from flowlet.connectors.parquet import ParquetSink, ParquetSource
from flowlet.plan.graph import graph_of
from flowlet.plan.planner import make_plan
from flowlet.store.image import open_image
from flowlet.testing import check_source
from tests.checkpoints.parts import Marked, at_rest, finish, stored
from tests.helpers import Gated, read_json_lines, until, write_json_lines
from tests.rewinding.parts import (
    BY_SECOND,
    Archive,
    Live,
    Log,
    counting,
    counts,
    events,
    job_in,
    run,
    second,
    tens,
    warnings_in,
)


async def test_it_reads_again_once_for_each_value(tmp_path):
    source, sink, late = Log(events(0, 55)), Marked(), ListSink()
    await run(tmp_path, counting(source, sink, late))
    for to, expected in [(20, counts(20, 50)), (20, []), (None, []), (35, counts(35, 50)), (20, []), (35, [])]:
        sink.items.clear()
        await run(tmp_path, counting(source, sink, late), rewind_to=to and second(to))
        assert sorted(sink.items) == expected
    source.splits[""] += [["a", 30], *events(55, 61)]
    await run(tmp_path, counting(source, sink, late))
    assert sorted(sink.items) == counts(50, 60) and late.items == []


async def test_a_restart_after_a_failure_does_not_rewind_again(tmp_path):
    source, sink, failures = Log(events(0, 55)), Marked(), [ValueError("once")]
    await run(tmp_path, counting(source, sink))

    async def fail_once(event):
        if event[1] == 40 and failures:
            await job.checkpoint()
            raise failures.pop()

    flow = Flow("test")
    tens(stream := flow.source(source, name="in", time=BY_SECOND), sink)
    stream.for_each(fail_once)
    async with job_in(tmp_path, flow, rewind_to=second(20), restart=Restart(1, backoff=0)) as job:
        await until(lambda: job.metrics().restarts and job.status == "running")
        await at_rest(job)
    assert sorted(sink.items) == sorted(counts(0, 50) + counts(20, 50))


async def test_unpublished_output_is_kept_and_records_in_flight_are_not(tmp_path, caplog):
    source, sink = Log(events(0, 95)), Marked()

    def build(other):
        flow = Flow("test")
        tens(stream := flow.source(source, name="in", time=BY_SECOND), sink)
        stream.sink(other, name="other")
        return flow

    sink.before.clear()
    await run(tmp_path, build(Gated()), killed=True, capacity=30)
    assert stored(tmp_path)[0]["channels"] and sink.items == []
    sink.before.set()
    await run(tmp_path, build(other := ListSink()), rewind_to=second(10))
    assert sorted(sink.items[:4]) == counts(0, 20) and sorted(sink.items[-16:]) == counts(10, 90)
    assert other.items == events(10, 95)
    assert "records in flight" in warnings_in(caplog)[-1]


async def test_a_time_that_the_job_has_not_reached_is_warned_of(tmp_path, caplog):
    await run(tmp_path, counting(Log(events(0, 15)), ListSink()))
    await run(tmp_path, counting(Log(events(0, 15)), ListSink()), rewind_to=second(60))
    assert "had only come to 1970-01-01T00:00:14" in warnings_in(caplog)[-1]


async def test_a_finished_job_runs_again_and_its_files_grow(tmp_path):
    write_json_lines(tmp_path / "in.jsonl", events(0, 50))

    def build():
        flow = Flow("test")
        tens(stream := flow.source(JsonLinesSource(tmp_path / "in.jsonl"), time=BY_SECOND), JsonLinesSink(out))
        rows = stream.map(lambda event: {"at": event[1]})
        rows.sink(CsvSink(tmp_path / "out.csv"))
        rows.sink(ParquetSink(tmp_path / "lake"))
        return flow

    out, again = tmp_path / "out.jsonl", [*range(50), *range(30, 50)]
    for to in (None, second(30), second(30)):
        assert (await finish(job_in(tmp_path / "state", build(), rewind_to=to))).status == "finished"
    assert sorted(map(tuple, read_json_lines(out))) == sorted(counts(0, 50) + counts(30, 50))
    assert (tmp_path / "out.csv").read_text().split() == ["at", *map(str, again)]
    assert sorted(pl.read_parquet(tmp_path / "lake/*.parquet")["at"]) == sorted(again)


async def test_frames_and_a_later_assign_time_skip_what_is_older(tmp_path):
    pl.DataFrame({"at": [(7 * number) % 50 for number in range(50)]}).write_parquet(tmp_path / "in.parquet")
    for to, first in [(None, 0), (second(23), 23)]:
        flow, frames, later, untimed = Flow("test"), ListSink(), ListSink(), ListSink()
        rows = flow.source(ParquetSource(tmp_path / "in.parquet"), time=EventTime("at", unit="s", delay=60))
        rows.filter(pl.col("at") >= 0).sink(frames)
        (plain := flow.source(IterableSource(events(0, 50)))).sink(untimed)
        plain.assign_time(BY_SECOND).sink(later)
        await finish(job_in(tmp_path / "state", flow, rewind_to=to))
        assert sorted(row["at"] for row in frames.items) == list(range(first, 50))
        assert later.items == events(first, 50) and untimed.items == events(0, 50)


@pytest.mark.parametrize("preload", [False, True])
async def test_reference_data_is_read_whole(tmp_path, preload):
    for to in (None, second(20)):
        flow, names, main = Flow("test"), Log([["a", 1], ["b", 2]]), Log(events(0, 30))
        table = flow.source(names, time=BY_SECOND, preload=preload).key_by(0).aggregate(agg.Last(1), name="names")
        flow.source(main, time=BY_SECOND).key_by(0).lookup(table).sink(sink := ListSink())
        async with job_in(tmp_path, flow, rewind_to=to) as job:
            await at_rest(job)
            assert [await job.table("names").get(key) for key in "ab"] == [1, 2]
    assert [event for event, _ in sink.items] == events(20, 30)
    assert (names.context.rewind_ms, main.context.rewind_ms) == (0, 20_000)


async def test_the_flow_may_change_freely_but_for_its_sinks(tmp_path):
    source, sink, flow = Log(events(0, 25)), Marked(), Flow("test")
    await run(tmp_path, counting(source, sink))
    flow.source(source, name="other").key_by(0).aggregate(agg.Count(), name="tens")
    with pytest.raises(StateError, match=r"^the checkpoint holds state for step 'tens out'[^\n]*$"):
        await run(tmp_path, flow, rewind_to=second(0))
    await run(tmp_path, flow, rewind_to=second(0), drop_state=["tens out"])
    assert stored(tmp_path)[0]["steps"].keys() == {"other", "key_by-1", "tens"}


async def nothing():
    await asyncio.Event().wait()
    yield


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (Inbox, "Inbox"),
        (Live, "Live"),
        (lambda: AsyncIterableSource(nothing), "AsyncIterableSource"),
        (lambda: IterableSource(iter([])), "IterableSource"),
        (lambda: Concat(Archive(ends=True), Inbox()), "Inbox"),
    ],
)
async def test_a_source_that_cannot_go_back_refuses_until_it_is_given_up(tmp_path, make, kind):
    def build():
        flow = counting(Log(events(0, 25)), sink)
        flow.source(make(), name="live").sink(ListSink())
        return flow

    sink = Marked()
    await run(tmp_path, build())
    before = stored(tmp_path)
    with pytest.raises(StateError, match=rf"step 'live' has .* {kind}.*drop_state=\['live'\]"):
        await run(tmp_path, build(), rewind_to=second(10))
    assert stored(tmp_path) == before
    await run(tmp_path, build(), rewind_to=second(10), drop_state=["live"])
    assert sorted(sink.items) == sorted(counts(0, 20) + counts(10, 20))


async def test_a_source_that_has_lost_its_history_leaves_the_state_alone(tmp_path):
    class Expiring(Log):
        async def open(self, context):
            if context.rewind_ms is not None:
                raise LookupError("expired")

    await run(tmp_path, counting(Expiring(events(0, 25)), sink := Marked()))
    before = stored(tmp_path)
    with pytest.raises(StepError, match="expired"):
        await run(tmp_path, counting(Expiring(), sink), rewind_to=second(10))
    assert stored(tmp_path) == before


@pytest.mark.parametrize("past_seam", [False, True])
async def test_a_concat_is_rewound_on_either_side_of_its_seam(tmp_path, past_seam):
    then, sink = Log if past_seam else Live, Marked()
    await run(tmp_path, counting(Concat(Archive(events(0, 35), ends=past_seam), then(events(35, 55))), sink))
    sink.items.clear()
    source = Concat(Archive(events(0, 35), ends=True), then(events(35, 55)))
    await run(tmp_path, counting(source, sink), rewind_to=second(20))
    assert sorted(sink.items) == counts(20, 50) and source.inner_sources[1].context.rewind_ms == 20_000


async def test_savepoints_and_remotes_remember_a_rewind(tmp_path):
    source, sink, remote = Log(events(0, 35)), ListSink(), (tmp_path / "remote").as_uri()
    await (await run(tmp_path / "a", counting(source, sink))).savepoint(tmp_path / "before")
    for directory, savepoint, expected in [("b", "before", counts(10, 30)), ("c", None, []), ("d", "after", [])]:
        sink.items.clear()
        checkpoints = Checkpoints(tmp_path / directory, remote=None if savepoint == "after" else remote)
        options = {"from_savepoint": savepoint and tmp_path / savepoint, "rewind_to": second(10)}
        async with Job(counting(source, sink), checkpoints=checkpoints, **options) as job:
            await at_rest(job)
            if directory == "c":
                await job.savepoint(tmp_path / "after")
        assert sorted(sink.items) == expected


async def test_a_shared_job_is_rewound_by_its_first_runner_only(tmp_path):
    sink = Marked()
    await run(tmp_path, counting(Log(events(0, 35)), sink))
    first, standby = (
        job_in(tmp_path, counting(Log(events(0, stop)), sink), shared=True, rewind_to=second(10)) for stop in (35, 45)
    )

    async def published(job, start):
        while ("b", start, 5) not in sink.items[6:]:
            await job.checkpoint()

    async with first, standby:
        await published(first, 20)
        await first.stop()
        await published(standby, 30)
    assert sorted(sink.items) == sorted(counts(0, 30) + counts(10, 40))


async def test_verdicts_come_from_a_read_only_image(tmp_path):
    def verdicts(flow, *wishes):
        with open_image(tmp_path / "copy") as image:
            fit = judge(manifest := read_manifest(image), image, make_plan(graph_of(flow)), *wishes)
            assert manifest == read_manifest(image)
        return {each.step: each.action for each in fit.verdicts if "-" not in each.step}

    async with job_in(tmp_path / "state", counting(Log(events(0, 25)), Marked())) as job:
        await at_rest(job)
        await job.checkpoint()
        await until(lambda: job._supervisor.run.delivery.done)
        await job.savepoint(tmp_path / "copy")
    wrapped, other = counting(Concat(Log(), Live()), Marked(), ListSink()), Flow("test")
    other.source(Live(), name="in").sink(ListSink(), name="tens")
    assert verdicts(wrapped, []) == {"in": "convert", "tens": "keep", "tens out": "keep", "late": "new"}
    assert verdicts(wrapped, [], 0) == {"in": "drop", "tens": "drop", "tens out": "keep", "late": "new"}
    assert verdicts(other, ["tens out"]) == {"in": "refuse", "tens": "refuse", "tens out": "drop"}


@pytest.mark.parametrize(
    ("to", "message"),
    [
        ("2026-03-01", "must be a datetime"),
        (datetime(2026, 3, 1), "needs a time zone"),
        (datetime.now(UTC) + timedelta(days=1), "must be in the past"),
    ],
)
def test_a_bad_time_is_refused(tmp_path, to, message):
    with pytest.raises(FlowError, match=f"rewind_to {message}"):
        job_in(tmp_path, counting(Log(), ListSink()), rewind_to=to)
    with pytest.raises(FlowError, match="rewind_to needs somewhere to keep state"):
        Job(counting(Log(), ListSink()), rewind_to=second(0))


async def test_the_contract_suite_finds_a_source_that_goes_back_too_little():
    class Forgetful(IterableSource):
        async def open(self, context):
            if context.rewind_ms is not None:
                context.set_position("", 1)

    records = []
    with pytest.raises(AssertionError, match="at 'a rewind': 1 records are missing"):
        await check_source(lambda: Forgetful(records), add=records.extend, guarantee="exactly_once", bounded=True)
