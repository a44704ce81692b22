import asyncio
import threading
from contextlib import aclosing

import pytest

from flowlet import Checkpoints, Flow, FlowError, Job, JobError, Restart, StepError, agg
from flowlet.connectors.memory import IterableSource
from flowlet.store.lmdb_store import LmdbStore
from flowlet.testing import Harness
from tests.helpers import Scripted, until

from .flows import contents, start

in_memory_and_spilled = pytest.mark.parametrize("cache_bytes", [Checkpoints.cache_bytes, 1])


def latest(items=(), parallelism=1):
    """The table "latest" is an aggregate that nothing follows, and "rows" one from which rows can go."""
    flow, records = start(items)
    records.key_by(0).aggregate(agg.Last(1), name="latest", parallelism=parallelism)
    records.key_by(0).aggregate(agg.Last(1), parallelism=parallelism).filter(lambda row: True, name="rows")
    return flow


either_table = pytest.mark.parametrize("name", ["latest", "rows"])


async def everything(iterator):
    return [item async for item in iterator]


async def test_a_flow_may_end_in_a_table_whose_view_outlives_the_job():
    flow, records = start("abca")
    counts = records.key_by(str).aggregate(agg.Count())
    job = Job(flow)
    view = job.table(counts)
    with pytest.raises(JobError, match="has not been started"):
        await view.get("a")
    watching = asyncio.create_task(everything(view.watch("a")))
    async with job:
        await job.wait()
    assert (await view.get("a"), await view.get("z")) == (2, None)
    assert await contents(job, "aggregate-1") == {"a": 2, "b": 1, "c": 1}
    assert (await watching)[-1] == 2
    assert await everything(view.watch("b")) == [1]


def test_a_wrong_table_or_key_is_refused():
    job = Job(latest())
    foreign = Flow("other").source(IterableSource([])).key_by(0).aggregate(agg.Count(), name="latest")
    for wrong in ("in", "typo", foreign, ["latest"]):
        with pytest.raises(FlowError, match=r"has no table.*choose from \['latest', 'aggregate-2', 'rows'\]"):
            job.table(wrong)
    with pytest.raises(FlowError, match="cannot be a key"):
        job.table("latest").watch(["a"])


@either_table
async def test_a_caller_that_changes_a_value_changes_no_state(name):
    async with Harness(latest()) as h, aclosing((view := h.job.table(name)).watch("a")) as watch:
        await h.send("in", ("a", {"tags": ["x"]}))
        for value in (await view.get("a"), (await contents(h.job, name))["a"], await anext(watch)):
            value["tags"].clear()
        assert await view.get("a") == {"tags": ["x"]}


@either_table
@in_memory_and_spilled
async def test_a_watched_key_gives_its_present_value_and_then_only_the_newest(name, cache_bytes):
    async with Harness(latest(parallelism=2), cache_bytes=cache_bytes) as h:
        await h.send("in", ("a", 1))
        await h.job.checkpoint()
        async with aclosing(h.job.table(name).watch("a")) as watch:
            assert await anext(watch) == 1
            for value in (2, 3, 4):
                await h.send("in", ("a", value))
            await h.job.checkpoint()
            assert await anext(watch) == 4
            waiting = asyncio.ensure_future(anext(watch))
            await h.send("in", ("b", 1), ("a", 4))
            assert not waiting.done()
            await h.send("in", ("a", None))
            assert await waiting is None


@either_table
async def test_a_watched_table_gives_its_rows_and_then_each_changed_key_once(name):
    async with Harness(latest(parallelism=2)) as h:
        await h.send("in", ("a", 1), ("b", 1))
        watch = h.job.table(name).watch()
        assert dict([await anext(watch), await anext(watch)]) == {"a": 1, "b": 1}
        await h.send("in", ("a", 2), ("b", None), ("brief", 1), ("c", 1))
        await h.send("in", ("a", 3), ("brief", None))
        await h.end()
        assert sorted(await everything(watch)) == [("a", 3), ("b", None), ("c", 1)]


async def test_rows_that_come_and_go_do_not_pile_up_for_a_stuck_reader():
    async with Harness(latest()) as h, aclosing(h.job.table("rows").watch()) as watch:
        await h.send("in", ("a", 1))
        await anext(watch)
        await h.send("in", *[(n, 1) for n in range(100)])
        await h.send("in", *[(n, None) for n in range(100)])
        [watcher] = h.job._supervisor.tables.watchers["rows"][None]
        assert (dict(watcher.unread), watcher.shown) == ({}, {"a"})


@pytest.mark.parametrize("key", [None, "a"])
@pytest.mark.parametrize("leaves_by", ["break", "cancel"])
async def test_a_reader_that_leaves_is_forgotten(key, leaves_by):
    async def read():
        async for _ in h.job.table("rows").watch(key):
            has_read.set()
            if leaves_by == "break":
                break

    async with Harness(latest()) as h:
        await h.send("in", ("a", 1))
        has_read, reader = asyncio.Event(), asyncio.create_task(read())
        await has_read.wait()
        reader.cancel()
        await until(lambda: not h.job._supervisor.tables.watchers["rows"])


async def test_no_result_is_made_for_a_table_that_nobody_reads():
    class Shown(agg.Aggregator):
        create, add, calls = int, staticmethod(lambda total, _: total + 1), 0

        def result(self, total):
            self.calls += 1
            return total

    flow, records = start()
    table = records.key_by(str).aggregate(aggregator := Shown())
    async with Harness(flow) as h:
        await h.send("in", *"aaab")
        assert (await h.job.table(table).get("a"), aggregator.calls) == (3, 1)


@in_memory_and_spilled
@pytest.mark.parametrize("checkpoint_first", [False, True])
async def test_items_gives_each_lasting_row_once_while_the_table_changes(cache_bytes, checkpoint_first, monkeypatch):
    monkeypatch.setattr("flowlet.runtime.listing._KEYS_AT_ONCE", 2 if checkpoint_first else 1000)
    async with Harness(latest(parallelism=2), cache_bytes=cache_bytes) as h:
        await h.send("in", *[(n, 1) for n in range(600)])
        await h.job.checkpoint()
        await h.send("in", *[(n, 2) for n in range(0, 700, 3)])
        checkpoint, seen = asyncio.create_task(h.job.checkpoint() if checkpoint_first else asyncio.sleep(0)), []
        async for key, _ in h.job.table("rows").items():
            seen.append(key)
            if len(seen) % 100 == 0:
                await h.send("in", (len(seen) // 100, None), (599 - len(seen) // 100, 3), (-len(seen), 1))
                await h.job.checkpoint()
        await checkpoint
        assert len(seen) == len(set(seen))
        assert set(seen) >= {*range(10, 600), *range(600, 700, 3)}


async def test_a_reader_that_never_awaits_lets_the_loop_in():
    async with Job(latest([(n, 1) for n in range(6000)])) as job:
        await job.wait()
    for rows in (job.table("latest").items(), job.table("latest").watch()):
        ticks, seen = [], set()
        async for _ in rows:
            if len(ticks) not in seen:
                seen.add(len(ticks))
                asyncio.get_running_loop().call_soon(ticks.append, None)
        assert len(seen) > 2


async def test_a_cancelled_listing_lets_the_job_go_on(monkeypatch):
    monkeypatch.setattr("flowlet.runtime.listing._KEYS_AT_ONCE", 1)
    async with Harness(latest()) as h:
        await h.send("in", *[(n, 1) for n in range(50)])
        listing = asyncio.create_task(contents(h.job, "latest"))
        while not h.job._supervisor.run.execution.scheduler._pauses:
            await asyncio.sleep(0)
        listing.cancel()
        await h.send("in", (0, 2))
        assert await h.job.table("latest").get(0) == 2


async def test_rows_can_be_read_while_their_spill_is_being_written(monkeypatch):
    durable, write = threading.Event(), LmdbStore._write
    async with Harness(latest(), cache_bytes=1) as h:
        monkeypatch.setattr(LmdbStore, "_write", lambda *args: durable.wait(30) and write(*args))
        try:
            await h.send("in", ("a", 1), ("b", 2))
            checkpoint = asyncio.create_task(h.job.checkpoint())
            await until(lambda: h.job._supervisor.run.execution.operators["latest"][0].context.state.unreadable)
            listing = asyncio.create_task(contents(h.job, "latest"))
            assert await h.job.table("latest").get("a") == 1
        finally:
            durable.set()
        assert await listing == {"a": 1, "b": 2}
        await checkpoint
        await h.end()
        with pytest.raises(JobError, match="closed store"):
            await h.job.table("latest").get("a")


async def test_a_view_follows_the_job_back_to_its_checkpoint(tmp_path):
    def fail_once(record):
        if record == "fail":
            del source.chunks[1:]
            raise ValueError("once")
        return record

    flow, source = Flow("restarting"), Scripted()
    flow.source(source).map(fail_once).key_by(str).aggregate(agg.Count(), name="counts")
    job = Job(flow, checkpoints=Checkpoints(tmp_path, interval=None), restart=Restart(1, backoff=0.01))
    view, mirror = job.table("counts"), {}

    async def follow():
        async for key, value in view.watch():
            mirror[key] = value

    following = asyncio.create_task(follow())
    async with job:
        source.add("a")
        await until(lambda: mirror == {"a": 1})
        await job.checkpoint()
        source.add("a", "b")
        await until(lambda: mirror == {"a": 2, "b": 1})
        source.add("fail")
        await until(lambda: mirror == {"a": 1, "b": None})
        source.add("c")
        await until(lambda: mirror.get("c"))
        assert await contents(job, "counts") == {"a": 1, "c": 1}
    await following


async def test_a_failure_ends_a_watch_and_is_the_cause_of_a_later_read():
    flow, records = start([1, 0])
    records.key_by(lambda n: 1 / n).aggregate(agg.Count(), name="counts")
    job = Job(flow)
    watching = asyncio.create_task(everything(job.table("counts").watch()))
    with pytest.raises(StepError):
        async with job:
            await job.wait()
    await watching
    with pytest.raises(JobError, match="has failed") as raised:
        await job.table("counts").get(1)
    assert isinstance(raised.value.__cause__, StepError)
