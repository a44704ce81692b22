import asyncio
import logging
from random import Random

import pytest
from click.testing import CliRunner

from flowlet import Change, Checkpoints, EventTime, Flow, FlowError, Job, JobError, agg, windows
from flowlet.cli import main
from flowlet.client import connect_async
from flowlet.connectors.app import Inbox
from flowlet.connectors.files import JsonLinesSink
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.job import eraser
from flowlet.testing import Harness
from tests.embedding.shop import order, sharing
from tests.helpers import read_json_lines, until

from .people import SECOND, everything

PEOPLE = ["erased", "erase", "bystander", ("erased",), "x" * 300]


def records(random, start, stop, tag, people=PEOPLE):
    return [
        [person, second * SECOND + random.randrange(-8 * SECOND, SECOND), f"{tag} of {person!s:.9} {second}"]
        for second in range(start, stop)
        for person in people
        if random.random() < 0.5
    ]


async def rows_of(job, names):
    return {name: sorted([repr(row) async for row in job.table(name).items()]) for name in names}


@pytest.mark.parametrize(
    ("key", "cache_bytes", "parallelism"),
    [("erased", 1 << 28, 1), ("erased", 1, 2), ("x" * 300, 1, 1)],
    ids=["memory", "disk", "long key"],
)
async def test_afterwards_all_is_as_if_the_person_had_not_been_there(key, cache_bytes, parallelism):
    random = Random(parallelism)
    before, after = records(random, 20, 50, "old"), records(random, 60, 70, "new")

    async def outcome(before, erasing):
        flow, outputs, tables = everything(Inbox(), parallelism)
        async with Harness(flow, watermarks="manual", cache_bytes=cache_bytes if erasing else 1 << 28) as harness:
            await harness.send("in", *before)
            await harness.watermark("in", 35 * SECOND)
            await harness.restart()
            if erasing:
                assert {*outputs, "latest", "minutes", "kept", "audit"} <= {*await harness.job.erase(key)}
                assert await harness.job.erase(key) == []
                if parallelism > 1:
                    await harness.crash()
            for name in outputs:
                harness.take(f"{name} out")
            rows = await rows_of(harness.job, tables)
            await harness.send("in", *after)
            await harness.watermark("in", 300 * SECOND)
            later_rows = await rows_of(harness.job, tables)
            await harness.end()
            return rows, later_rows, {name: sorted(map(repr, harness.take(f"{name} out"))) for name in outputs}

    assert await outcome(before, True) == await outcome([each for each in before if each[0] != key], False)


@pytest.mark.parametrize("cache_bytes", [1 << 28, 1])
async def test_when_the_bytes_are_gone(tmp_path, cache_bytes, caplog):
    caplog.set_level(logging.INFO)
    remote, people = tmp_path / "bucket", ["erased", "bystander"]
    options = {"remote": remote.as_uri()} if cache_bytes == 1 else {}
    flow, _, _ = everything(inbox := Inbox(), sink=lambda name: Published(tmp_path / name))
    async with Job(flow, checkpoints=Checkpoints(tmp_path / "state", cache_bytes=cache_bytes, **options)) as job:
        await inbox.send_many(records(Random(0), 20, 50, "secret", people))
        await job.savepoint(tmp_path / "before")
        await inbox.send_many(records(Random(1), 50, 55, "secret", people), durable=False)
        await job.erase("erased")
        await job.savepoint(tmp_path / "after")

    def holders(folder):
        data = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file()).lower()
        return [person for person in people if person.encode() in data]

    stored = remote if options else tmp_path / "state"
    assert (holders(tmp_path / "before"), holders(tmp_path / "after")) == (people, ["bystander"])
    assert holders(stored) == people
    compacting = await asyncio.to_thread(
        CliRunner().invoke, main, ["state", "compact", options.get("remote", str(stored))]
    )
    assert (compacting.exit_code, holders(stored)) == (0, ["bystander"])
    if options:
        async with Job(flow, checkpoints=Checkpoints(tmp_path / "state", **options)):
            assert holders(tmp_path / "state") == ["bystander"]
    assert "erased a key" in caplog.text
    assert "'erased'" not in caplog.text


class Published(JsonLinesSink):
    def encode(self, record):
        return super().encode(repr(record))


def counting(sink=None, source=None, **options):
    flow, inbox = Flow("counts"), Inbox()
    keyed = flow.source(source or inbox, name="in").key_by(lambda name: name)
    counts = keyed.aggregate(agg.Count(), name="counts")
    counts.changes().sink(sink or ListSink(), name="out")
    keyed.aggregate(agg.Last(), name="names").filter(lambda row: True, name="filtered")
    if source:
        flow.source(inbox, name="live").sink(ListSink())
    return Job(flow, **options), inbox


async def test_a_table_emits_the_deletion_and_its_watchers_hear_of_it():
    job, inbox = counting(sink := ListSink())
    async with job:
        await inbox.send_many(["ann", "bob", "ann"], durable=False)
        assert await job.table("counts").get("ann", fresh=True) == 2
        watch = job.table("filtered").watch("ann")
        while await anext(watch) is None:
            pass
        assert await job.erase("ann") == ["counts", "names"]
        assert sink.items[-1] == Change("ann", 2, None)
        assert await anext(watch) is None
        await watch.aclose()


async def test_a_deletion_is_not_late_for_a_window_after_the_table():
    flow = Flow("churn")
    counts = (
        flow.source(Inbox(), time=EventTime(1, unit="s"), name="in").key_by(0).aggregate(agg.Count(), name="counts")
    )
    gone = counts.changes().filter(lambda change: change.new is None).key_by(lambda _: "gone")
    gone.window(windows.Tumbling(10)).aggregate(agg.Count()).sink(ListSink(), name="out")
    async with Harness(flow) as harness:
        await harness.send("in", ["ann", 1], ["bob", 25])
        await harness.job.erase("ann")
        await harness.end()
        assert [(result.start_ms, result.value) for result in harness.take("out")] == [(20_000, 1)]


async def test_steps_choose_and_a_table_of_windows_includes_those_still_open():
    flow, _, _ = everything(Inbox())
    async with Harness(flow) as harness:
        await harness.send("in", ["ann", 1000, "a"], ["ann", 31_000, "b"])
        assert await harness.job.erase("ann", ["minutes", "counts"]) == ["counts", "minutes windows", "minutes"]
        await harness.end()
        rows = await rows_of(harness.job, ["minutes", "both", "total"])
        assert rows == {"minutes": [], "both": ["('ann', ('b', None))"], "total": []}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([None], "needs a key, and was given None"),
        ([{"id": 1}], "cannot be a key"),
        (["ann", "counts"], r"write steps=\['counts'\]"),
        (["ann", []], "leave it out"),
        (["ann", ["count"]], r"no step 'count': erase from any of \['counts', 'names'\]"),
        (["ann", ["in"]], "keeps no state by key"),
        (["ann", ["filtered"]], "follows from another table"),
    ],
)
async def test_mistakes_are_named(arguments, message):
    with pytest.raises(FlowError, match=message):
        await counting()[0].erase(*arguments)


async def test_a_job_that_does_not_run_says_so(tmp_path):
    job, _ = counting(checkpoints=Checkpoints(tmp_path))
    with pytest.raises(JobError, match="cannot erase a key"):
        await job.erase("ann")
    async with job:
        pass
    with pytest.raises(JobError, match="its status is stopped"):
        await job.erase("ann")


async def test_a_table_whose_input_has_ended_still_publishes_the_deletion(tmp_path):
    sink = JsonLinesSink(tmp_path / "out.jsonl")
    job, _ = counting(sink, IterableSource(["ann", "bob"]), checkpoints=Checkpoints(tmp_path / "state"))
    async with job:
        await until(lambda: sum(task.ended for task in job._supervisor.run.execution.tasks) >= 5)
        await job.erase("ann")
        assert read_json_lines(tmp_path / "out.jsonl")[-1] == {"key": "ann", "old": 1, "new": None}
        assert await job.table("filtered").get("ann") is None


async def test_any_process_of_a_shared_job_and_a_client_can_erase(tmp_path):
    async with sharing(tmp_path) as (runner, follower), connect_async(tmp_path) as client:
        await client.inbox("orders").send_many([order(1, "ann"), order(2, "bob"), order(3, "cy"), order(4, "di")])
        for caller, person in ((runner.job, "ann"), (follower.job, "bob"), (client, "cy")):
            assert await caller.erase(person, {"totals": None}.keys()) == ["totals"]
        with pytest.raises(FlowError, match="no step 'total'"):
            await client.erase("di", ["total"])
        assert await rows_of(follower.job, ["totals"]) == {"totals": ["('di', 1)"]}


async def test_the_steps_after_an_idle_table_are_idle_again_after_its_deletion():
    flow, quiet = Flow("idle"), EventTime(1, unit="s", idle_after=5, when_all_idle="hold")
    counts = flow.source(Inbox(), time=quiet, name="quiet").key_by(0).aggregate(agg.Count())
    changes = counts.changes().stateful_map(lambda _, change: (None, [change.key]))
    both = changes.union(flow.source(Inbox(), time=EventTime(1, unit="s"), name="busy")).key_by(0)
    both.window(windows.Tumbling(10)).aggregate(agg.Count()).map("key").sink(ListSink(), name="out")
    async with Harness(flow) as harness:
        await harness.send("quiet", ["ann", 1])
        await harness.advance(7)
        await harness.job.erase("ann")
        await harness.send("busy", ["bob", 11], ["cy", 21])
        assert harness.take("out") == ["bob"]


async def test_a_deletion_has_the_latest_watermark_also_if_no_step_acts_on_watermarks():
    flow = Flow("audit")
    counts = flow.source(Inbox(), time=EventTime(1, unit="s"), name="in").key_by(0).aggregate(agg.Count())
    counts.changes().key_by(lambda _: "all").aggregate(agg.Last(), name="last")
    async with Harness(flow) as harness:
        await harness.send("in", ["ann", 1], ["bob", 2])
        await harness.job.erase("ann")
        assert await harness.job.table("last").get("all") == Change("ann", 1, None)


async def test_many_calls_at_once_do_not_wake_each_other(tmp_path, monkeypatch):
    job, inbox = counting(checkpoints=Checkpoints(tmp_path, interval=None))
    looks, at_rest = [], eraser.Eraser._at_rest
    monkeypatch.setattr(eraser.Eraser, "_at_rest", lambda self: looks.append(None) or at_rest(self))
    async with job:
        await inbox.send_many(range(50))
        assert await asyncio.gather(*map(job.erase, range(50))) == [["counts", "names"]] * 50
        assert await rows_of(job, ["counts", "filtered"]) == {"counts": [], "filtered": []}
    assert len(looks) < 10 * 50
