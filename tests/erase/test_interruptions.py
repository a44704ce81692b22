"""An erasure that meets a timeout, a cancellation, a restart or a stop."""

import asyncio

import pytest

from flowlet import Change, Checkpoints, Flow, Job, JobError, Restart
from flowlet.connectors.app import Inbox
from flowlet.connectors.memory import ListSink
from flowlet.core.pace import run_paced
from flowlet.job import eraser
from flowlet.store.lmdb_store import LmdbStore
from tests.erase.test_erase import counting, rows_of
from tests.helpers import Gated, Scripted, crash, rounds, until


@pytest.mark.parametrize("mode", ["unaligned", "aligned"])
async def test_it_waits_for_records_in_flight_and_a_timeout_or_cancellation_lets_the_job_go_on(tmp_path, mode):
    options = {"checkpoints": Checkpoints(tmp_path, mode=mode, interval=0.005), "capacity": 2, "batch_size": 1}
    job, inbox = counting(sink := Gated(), **options)
    async with job:
        for _ in range(4):
            await inbox.send("ann", durable=False)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(job.erase("ann"), 0.02)
        await inbox.send("ann", durable=False)
        erasing = asyncio.create_task(job.erase("ann"))
        await asyncio.sleep(0.02)
        sink.gate.set()
        await erasing
        await inbox.send("ann")
        assert await job.table("counts").get("ann", fresh=True) == 1
    assert sink.items[-2:] == [Change("ann", 5, None), Change("ann", None, 1)]


async def test_it_times_out_with_the_checkpoints(tmp_path):
    job, inbox = counting(sink := Gated(), checkpoints=Checkpoints(tmp_path, timeout=0.2, interval=None))
    async with job:
        await inbox.send("ann", durable=False)
        with pytest.raises(JobError, match=r"erase timed out after 0.2 s"):
            await job.erase("ann")
        sink.gate.set()
        await crash(job)


async def test_a_restart_midway_erases_again(tmp_path):
    class FailsOnce(ListSink):
        failed = False

        async def write(self, records):
            if records[-1].new is None and not self.failed:
                self.failed = True
                raise OSError("the network is down")
            await super().write(records)

    checkpoints = Checkpoints(tmp_path, interval=None)
    job, inbox = counting(sink := FailsOnce(), checkpoints=checkpoints, restart=Restart(1, backoff=0.001))
    async with job:
        await inbox.send_many(["ann", "bob"])
        await job.erase("ann")
        assert (sink.failed, job.metrics().restarts) == (True, 1)
        await crash(job)
    async with job:
        assert await rows_of(job, ["counts", "filtered"]) == {"counts": ["('bob', 1)"], "filtered": ["('bob', 'bob')"]}


async def test_no_checkpoint_has_half_of_a_key_and_a_cancelled_caller_leaves_none(tmp_path, monkeypatch):
    class Hoard:
        def on_record(self, count, ctx):
            entries = ctx.map("entries")
            ctx.emit((len(entries), len(list(entries))))
            entries.update(dict.fromkeys(range(count), "value"))

    flow, inbox, sink = Flow("hoard"), Inbox(), ListSink()
    flow.source(inbox, name="in").key_by(lambda _: "ann").process(Hoard(), name="hoard").sink(sink)
    job, sizes, write = Job(flow, checkpoints=Checkpoints(tmp_path, interval=0.001)), set(), LmdbStore.write

    def size():
        tables = job._supervisor.run.execution.operators["hoard"][0].context.state.tables.values()
        return sum(len(table.saved) for table in tables)

    async def watched(store, changes):
        sizes.add(size())
        await write(store, changes)

    async with job:
        await inbox.send(20_000)
        await until(lambda: sink.items)
        await job.checkpoint()
        monkeypatch.setattr(LmdbStore, "write", watched)
        whole, erasing = size(), asyncio.create_task(job.erase("ann"))
        while size() == whole:
            await asyncio.sleep(0)
        assert size()
        erasing.cancel()
        await job.checkpoint()
        assert sizes <= {whole, 0}
        await inbox.send(0)
    assert sink.items == [(0, 0), (0, 0)]


async def test_a_restart_midway_does_not_read_the_old_records_again(tmp_path):
    class FailsOnce(ListSink):
        async def write(self, records):
            await super().write(records)
            if len(self.items) == 3:
                raise OSError("the network is down")

    (source := Scripted()).add("ann", "bob")
    options = {"checkpoints": Checkpoints(tmp_path, interval=None), "restart": Restart(1, backoff=0.001)}
    job, _ = counting(sink := FailsOnce(), source, **options)
    async with job:
        await until(lambda: len(sink.items) == 2)
        await job.erase("ann")
        source.add("cy")
        await until(lambda: sink.items[-1].key == "cy")
        assert job.metrics().restarts == 1
        assert await rows_of(job, ["counts"]) == {"counts": ["('bob', 1)", "('cy', 1)"]}


async def test_slow_timers_that_set_timers_wait_for_it_and_for_a_savepoint_or_a_stop(tmp_path):
    class Beating:
        def on_record(self, key, ctx):
            ctx.set_timer(ctx.now_ms, time="processing")

        async def on_timer(self, timer, ctx):
            await asyncio.sleep(0.001 * ctx.key)
            beats.append(ctx.key)
            self.on_record(ctx.key, ctx)

    flow, inbox, beats = Flow("beats"), Inbox(), []
    flow.source(inbox).key_by(int).process(Beating(), name="beats").for_each(print)
    async with Job(flow, checkpoints=Checkpoints(tmp_path / "state", timeout=20)) as job:
        await inbox.send_many(range(10))
        await until(lambda: len(beats) > 20)
        assert await job.erase(3) == ["beats"]
        await job.savepoint(tmp_path / "saved")
        beats.clear()
        await until(lambda: len(set(beats)) == 9)
        assert 3 not in beats
    await job.savepoint(tmp_path / "stopped")  # It refuses records in flight.


async def test_a_stop_waits_for_the_deletions_of_a_stage_that_has_begun(tmp_path, monkeypatch):
    async def slowly(work, clock):
        begun.set()
        await rounds()
        await run_paced(work, clock)

    begun = asyncio.Event()
    monkeypatch.setattr(eraser, "run_paced", slowly)
    job, inbox = counting(sink := ListSink(), checkpoints=Checkpoints(tmp_path))
    async with job:
        await inbox.send("ann")
        erasing = asyncio.create_task(job.erase("ann"))
        await begun.wait()
    await asyncio.gather(erasing, return_exceptions=True)
    assert sink.items[-1] == Change("ann", 1, None)
