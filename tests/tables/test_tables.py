from collections import Counter
from itertools import pairwise

import pytest

from flowlet import Change, Checkpoints, EventTime, FlowError, Job, Row, StepError, agg, triggers, windows
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.testing import Harness
from tests.helpers import Gated, crash, until, until_still

from .flows import contents, log_changes, start

TIMED = {"time": EventTime(1, unit="ms")}
TEN_MS = windows.Tumbling(0.01)


class Total(agg.Aggregator):
    def create(self):
        return 0

    def add(self, total, row):
        if row.value == 13:
            raise ValueError("unlucky")
        return total + row.value

    def result(self, total):
        return total


class RetractingTotal(Total):
    def retract(self, total, row):
        if row.value == 7:
            raise ValueError("too lucky")
        return total - row.value


def latest(records, **options):
    return records.key_by(0).aggregate(agg.Last(1), **options)


def as_one_group(table, aggregator, **options):
    return table.group_by(lambda row: "all").aggregate(aggregator, name="all", **options)


@pytest.mark.parametrize("batch_size", [1, 1024])
async def test_each_record_that_alters_a_row_is_one_change(batch_size):
    flow, records = start([("a", 1), ("a", 1), ("b", 5), ("a", 2), ("a", None), ("c", None)])
    latest(records).changes().sink(out := ListSink())
    await flow.run(batch_size=batch_size)
    assert out.items == [Change("a", None, 1), Change("b", None, 5), Change("a", 1, 2), Change("a", 2, None)]


async def test_a_change_has_the_time_of_its_record():
    flow, records = start([("a", 1), ("a", 12), ("a", 15)], **TIMED)
    changes = records.key_by(0).aggregate(agg.Count()).changes()
    changes.window(TEN_MS).aggregate(agg.Count()).map(lambda r: (r.key, r.start_ms, r.value)).sink(out := ListSink())
    await flow.run()
    assert out.items == [("a", 0, 1), ("a", 10, 2)]


async def test_an_update_within_a_group_is_one_change_and_an_emptied_group_is_deleted():
    flow, records = start()
    log_changes(as_one_group(latest(records), agg.Max("value")))
    async with Harness(flow, batch_size=1) as h:
        await h.send("in", ("a", 5), ("a", 9), ("b", 7), ("a", 1), ("b", None), ("a", None))
        values = [None, 5, 9, 7, 1, None]
        assert h.take("changes") == [("all", old, new) for old, new in pairwise(values)]
        assert all(
            h.job._supervisor.run.execution.operators[step][0].context.state.empty for step in ("group_by-1", "all")
        )


async def test_a_row_that_falls_out_of_the_top_lets_the_next_in():
    flow, records = start()
    as_one_group(latest(records), agg.TopK(2, by="value"))
    async with Harness(flow) as h:
        await h.send("in", ("a", 3), ("b", 2), ("c", 1), ("a", 0))
        assert await h.job.table("all").get("all") == [Row("b", 2), Row("c", 1)]


async def test_a_row_leaves_the_group_it_was_put_in_although_the_function_has_changed():
    def grouped(group):
        flow, records = start()
        latest(records).group_by(lambda row: group).aggregate(agg.Count(), name="groups")
        return flow

    async with Harness(grouped("old")) as h:
        await h.send("in", ("a", 1), ("b", 1))
        await h.restart(grouped("new"))
        await h.send("in", ("a", 2))
        assert await contents(h.job, "groups") == {"old": 1, "new": 1}


async def test_user_code_that_changes_what_it_is_given_changes_no_table():
    def spoil(value):
        value.clear()
        return True

    flow, records = start()
    lists = records.key_by(0).map(lambda record: [record[1]]).reduce(list.__iadd__, name="lists")
    copies = lists.map_values(list, name="copies")
    for table in (lists, copies):
        table.map_values(spoil)
        table.filter(lambda row: spoil(row.value))
        table.group_by(lambda row: spoil(row.value)).aggregate(agg.Sum(lambda row: spoil(row.value)))
        table.changes().map(lambda change: spoil(change.new)).sink(ListSink())
    probes = flow.source(IterableSource([]), name="probes").key_by(str).lookup(copies)
    probes.map(lambda pair: (len(pair[1]), spoil(pair[1]))[0]).sink(ListSink(), name="lengths")
    async with Harness(flow) as h:
        await h.send("in", ("a", 1), ("a", 2))
        await h.send("probes", "a", "a")
        assert h.take("lengths") == [2, 2]
        assert await contents(h.job, "lists") == await contents(h.job, "copies") == {"a": [1, 2]}


FAILING_ON_13 = {
    "filter": lambda table, **o: table.filter(lambda row: 1 / (row.value - 13), name="all", **o),
    "map_values": lambda table, **o: table.map_values(lambda value: value + 0 // (value - 13), name="all", **o),
    "group_by": lambda table, **o: table.group_by(lambda row: [] if row.value == 13 else row.key, **o).aggregate(
        agg.Sum("value"), name="all"
    ),
    "aggregate": lambda table, **o: table.group_by("key").aggregate(RetractingTotal(), name="all", **o),
}


@pytest.mark.parametrize("step", FAILING_ON_13.values(), ids=FAILING_ON_13)
async def test_a_row_that_fails_is_left_out_until_it_changes(step):
    flow, records = start()
    step(latest(records), on_error="dead_letter")
    flow.dead_letters.map("record").sink(ListSink(), name="dead")
    async with Harness(flow) as h:
        await h.send("in", ("a", 1), ("b", 2), ("a", 13))
        assert (await contents(h.job, "all"), h.take("dead")) == ({"b": 2}, [Row("a", 13)])
        await h.send("in", ("a", 4))
        assert (await contents(h.job, "all"), h.take("dead")) == ({"a": 4, "b": 2}, [])


@pytest.mark.parametrize("followed", [False, True])
async def test_a_record_that_an_aggregator_refuses_leaves_its_row_as_it_was(followed):
    flow, records = start()
    sums = records.key_by(0).aggregate(agg.Sum(1), name="sums", on_error="skip")
    if followed:
        log_changes(sums)
    async with Harness(flow) as h:
        await h.send("in", ("a", 1), ("a", "x"), ("b", "x"), ("a",), ("a", 2))
        assert await contents(h.job, sums) == {"a": 3}
        assert not followed or h.take("changes") == [("a", None, 1), ("a", 1, 3)]


async def test_a_failed_retraction_cannot_be_skipped():
    flow, records = start([("a", 7), ("b", 1), ("a", 2)])
    as_one_group(latest(records), RetractingTotal(), on_error="skip")
    with pytest.raises(StepError, match=r"'all' failed on Row.*too lucky"):
        await flow.run()


async def test_changes_in_flight_at_a_crash_are_applied_once(tmp_path):
    items = [(n % 37, n) for n in range(1500)]

    def job_with(sink, parallelism):
        flow, records = start(items)
        counts = records.key_by(0, parallelism=parallelism).aggregate(agg.Count())
        sizes = counts.group_by("value").aggregate(agg.Count(), name="sizes")
        sizes.changes().sink(sink, name="out")
        return Job(flow, checkpoints=Checkpoints(tmp_path, interval=None), batch_size=8, capacity=16)

    async with job_with(stuck := Gated(), 2) as job:
        await until(lambda: stuck.calls)
        await until_still(lambda: job.metrics().steps["sizes"].records_in)
        assert (await job.checkpoint()).in_flight_records > 30
        await crash(job)
    async with job_with(ListSink(), 3) as job:
        await job.wait()
    assert await contents(job, "sizes") == Counter(Counter(key for key, _ in items).values())


async def test_a_table_takes_the_parallelism_of_its_keys():
    flow, records = start()
    records.key_by(0, parallelism=3).map(1).aggregate(agg.Sum()).filter("value", name="last")
    async with Harness(flow) as h:
        assert len(h.job._supervisor.run.execution.operators["last"]) == 3


async def test_a_lookup_sees_the_present_row_and_its_table_holds_back_no_watermark():
    flow, records = start(**TIMED)
    names = latest(flow.source(IterableSource([]), name="names", time=EventTime(2, unit="ms")))
    found = records.key_by(0).lookup(names).map(1)
    found.window(TEN_MS).aggregate(agg.Collect()).map("value").sink(ListSink(), name="out")
    async with Harness(flow) as h:
        await h.send("in", (1, 1))
        await h.send("names", (1, "ann", 0))
        await h.send("in", (1, 2))
        await h.send("names", (1, None, 0))
        await h.send("in", (1, 3), (1, 10))
        assert h.take("out") == [[None, "ann", None]]


async def test_a_preloaded_table_is_complete_before_the_first_lookup():
    flow, records = start([(n,) for n in reversed(range(300))])
    squares = latest(flow.source(IterableSource([(n, n * n) for n in range(300)]), preload=True))
    records.key_by(0).lookup(squares).sink(out := ListSink())
    await flow.run(batch_size=16)
    assert out.items == [((n,), n * n) for n in reversed(range(300))]


async def test_sessions_that_merge_leave_one_row():
    flow, records = start(**TIMED)
    live = triggers.OnWatermark(early=triggers.Count(1))
    log_changes(records.key_by(0).window(windows.Session(0.005), trigger=live).table(agg.Count()))
    async with Harness(flow, watermarks="manual", batch_size=1) as h:
        await h.send("in", ("k", 0), ("k", 8), ("k", 4))
        assert h.take("changes") == [(("k", 0), None, 1), (("k", 8), None, 1), (("k", 8), 1, None), (("k", 0), 1, 3)]


async def test_a_late_firing_updates_its_row_and_a_later_record_goes_to_late():
    flow, records = start(**TIMED)
    windowed = records.window(TEN_MS, allowed_lateness=0.01, accumulation="retracting")
    log_changes(windowed.table(agg.Count()))
    windowed.late.sink(ListSink(), name="late")
    async with Harness(flow) as h:
        await h.send("in", ("k", 1), ("k", 10), ("k", 2), ("k", 19), ("k", 20), ("k", 3))
        assert h.take("changes") == [((None, 0), None, 1), ((None, 0), 1, 2), ((None, 10), None, 2)]
        assert h.take("late") == [("k", 3)]


async def test_rows_that_are_kept_for_a_while_leave_nothing_behind():
    flow, records = start(**TIMED)
    records.key_by(0).window(TEN_MS).table(agg.Count(), keep=0.05, name="recent")
    async with Harness(flow, batch_size=4) as h:
        await h.send("in", *[(n, n) for n in range(100)])
        assert sorted(key for key, _ in await contents(h.job, "recent")) == list(range(40, 90))
        await h.watermark("in", 150)
        assert h.job._supervisor.run.execution.operators["recent"][0].context.state.empty


def retracting(records):
    windowed = records.key_by(0).window(TEN_MS, allowed_lateness=1, accumulation="retracting")
    return windowed.aggregate(agg.Count(), name="counts").key_by("key")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: as_one_group(latest(s), Total()), "'all'.*needs retract"),
        (lambda s: as_one_group(latest(s), agg.Fields(n=agg.Count(), total=Total())), "needs retract"),
        (lambda s: retracting(s).aggregate(agg.Count()), "'aggregate-1'.*retractions of step 'counts'"),
        (lambda s: retracting(s).reduce(max), "retractions of step 'counts'"),
        (lambda s: s.key_by(0).join(retracting(s), TEN_MS), "retractions of step 'counts'"),
        (lambda s: retracting(s).interval_join(s.key_by(0), lower=0, upper=1), "retractions of step 'counts'"),
        (lambda s: s.key_by(0).aggregate(sum), "needs an aggregator"),
        (lambda s: latest(s).map_values(until), "async def"),
        (lambda s: latest(s).join(s.key_by(0)), "needs a table"),
        (lambda s: latest(s).join(latest(s), how="cross"), "how must be one of"),
        (lambda s: s.key_by(0).lookup({}), "'lookup-1'.*needs a table"),
        (lambda s: s.key_by(0).lookup(latest(start()[1])), "not a table of the flow"),
        (lambda s: s.window(TEN_MS, accumulation="discarding").table(agg.Count()), "remove accumulation"),
        (lambda s: s.window(windows.Count(2)).table(agg.Count(), keep=1), "remove keep"),
        (lambda s: s.window(TEN_MS).table(agg.Count(), keep=-1), "must not be negative"),
    ],
)
def test_a_mistake_fails_when_the_step_is_added(mistake, message):
    with pytest.raises(FlowError, match=message):
        mistake(start(**TIMED)[1])
