"""When checkpoints are taken, and what they write."""

import asyncio
import threading

import pytest

from flowlet import CheckpointError, Checkpoints, FlowError, StepError
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.store.lmdb_store import LmdbStore
from flowlet.testing.clock import VirtualClock
from tests.checkpoints.parts import Marked, at_rest, counted, finish, job_in, numbered, piped, stored
from tests.helpers import Gated, Scripted, crash, until

MODES = ["unaligned", "aligned", "at_least_once"]


def on_virtual_time(job):
    """Returns a function that moves the job's clock, and tells how many checkpoints it has then completed."""
    clock = job._supervisor.environment.clock = VirtualClock()

    async def advance(ms):
        await clock.advance(ms, lambda: at_rest(job))
        await until(lambda: not job._supervisor.run.coordinator._due)
        return job._supervisor.observer.checkpoints.completed

    return advance


@pytest.mark.parametrize(("min_pause", "gap_ms"), [(0, 1000), (3, 3000)])
async def test_periodic_checkpoints_keep_the_interval_and_the_pause(tmp_path, min_pause, gap_ms):
    source = Scripted()
    job = job_in(tmp_path, piped(source, ListSink()), interval=1, min_pause=min_pause)
    advance = on_virtual_time(job)
    async with job:
        for taken in range(2):
            source.add(taken)
            assert await advance(gap_ms - 1) == taken
            assert await advance(1) == taken + 1


async def test_an_idle_job_takes_no_checkpoints(tmp_path):
    source = Scripted()
    job = job_in(tmp_path, piped(source, ListSink()), interval=1)
    advance = on_virtual_time(job)
    async with job:
        source.add(1)
        assert await advance(1000) == 1
        assert await advance(3000) == 1
        source.add(2)
        assert await advance(1000) == 2


@pytest.mark.parametrize("mode", MODES[1:])
async def test_barriers_behind_a_stuck_sink_time_out_and_the_next_checkpoint_loses_nothing(tmp_path, mode):
    source, sink = Scripted(), Gated()
    source.add(*range(10))  # So few that the sink's channel still has credit.
    job = job_in(tmp_path, numbered(source, sink), mode=mode, timeout=5)
    advance = on_virtual_time(job)
    async with job:
        await at_rest(job)
        pending = asyncio.create_task(job.checkpoint())
        await advance(5000)
        with pytest.raises(CheckpointError, match=r"timed out after 5 s.*'sink-1'"):
            await pending
        assert job.status == "unhealthy"
        sink.gate.set()
        assert (await job.checkpoint()).in_flight_records == 0
        assert job.status == "running"
        await crash(job)
    source.add(*range(10))
    source.end()
    await finish(job_in(tmp_path, numbered(source, sink)))
    assert sink.items == [(key, nth) for nth in (1, 2) for key in range(10)]


async def test_a_demand_takes_the_place_of_a_pending_aligned_checkpoint(tmp_path):
    source, sink = Scripted(), ListSink()
    source.add(*range(100))
    async with job_in(tmp_path, numbered(source, Gated()), mode="aligned") as job:
        await at_rest(job)
        pending = asyncio.create_task(job.checkpoint())
        await at_rest(job)
        assert not pending.done()
        source.context.request_checkpoint()
        info = await pending
        assert (info.id, info.in_flight_records) == (1, 100)
        await crash(job)
    source.end()
    await finish(job_in(tmp_path, numbered(source, sink), mode="aligned"))
    assert sink.items == [(key, 1) for key in range(100)]


async def test_an_aligned_job_can_checkpoint_while_it_waits_for_its_last_commit(tmp_path):
    sink = Marked()
    sink.after.clear()
    async with asyncio.timeout(20), job_in(tmp_path, piped(IterableSource([1]), sink), mode="aligned") as job:
        await until(lambda: sink.items)
        assert (await job.checkpoint()).id == 2
        sink.after.set()


async def test_all_who_wait_share_one_checkpoint(tmp_path):
    async with job_in(tmp_path, piped(Scripted(), ListSink())) as job:
        assert {info.id for info in await asyncio.gather(*(job.checkpoint() for _ in range(5)))} == {1}


@pytest.mark.parametrize("mode", MODES)
async def test_a_checkpoint_writes_only_what_changed(tmp_path, mode):
    source, sink = Scripted(), ListSink()
    source.add(*range(10_000))
    async with job_in(tmp_path, numbered(source, sink), mode=mode, batch_size=1000, capacity=5000) as job:
        await until(lambda: len(sink.items) == 10_000)
        whole = await job.checkpoint()
        source.add(*range(10))
        await until(lambda: len(sink.items) == 10_010)
        assert 0 < (await job.checkpoint()).state_bytes < whole.state_bytes / 100
        assert (await job.checkpoint()).state_bytes == 0


@pytest.mark.parametrize("mode", MODES)
async def test_state_beyond_the_budget_forces_a_checkpoint_that_moves_it_to_disk(tmp_path, mode):
    source, sink = Scripted(), ListSink()
    source.add(*range(1000))
    async with job_in(tmp_path, numbered(source, sink), mode=mode, cache_bytes=10_000) as job:
        await until(lambda: source.add("more") or job._supervisor.observer.checkpoints.completed, timeout=20)
        source.add(*range(1000))
        source.end()
        await job.wait()
    assert sink.items[-1000:] == [(key, 2) for key in range(1000)]
    assert len(stored(tmp_path)[1]) > 1000


async def test_a_failed_spill_is_tried_again_and_its_state_is_not_read_meanwhile(tmp_path, monkeypatch):
    def full(store, changes):
        raise OSError("No space left on device")

    source, sink = Scripted(), ListSink()
    source.add(*range(50))
    async with job_in(tmp_path, numbered(source, sink), cache_bytes=2000) as job:
        monkeypatch.setattr(LmdbStore, "_write", full)
        await at_rest(job)
        with pytest.raises(CheckpointError, match="No space"):
            await job.checkpoint()
        source.add(*range(50))
        source.end()
        await at_rest(job)
        assert len(sink.items) == 50
        monkeypatch.undo()
        await job.wait()
    assert sink.items == [(key, nth) for nth in (1, 2) for key in range(50)]


async def test_a_source_learns_only_of_durable_positions(tmp_path):
    class Acknowledged(Scripted):
        async def commit(self, positions):
            told.append(dict(positions))

    told, source, sink = [], Acknowledged(), ListSink()
    source.add("a")
    async with job_in(tmp_path, piped(source, sink)) as job:
        await until(lambda: sink.items)
        assert not told
        await job.checkpoint()
        source.add("b")
        await until(lambda: len(sink.items) == 2)
    assert told == [{"": 1}, {"": 2}]


async def test_an_open_window_fires_after_a_crash_though_its_key_never_comes_again(tmp_path):
    source, sink = Scripted(), ListSink()
    source.add(("a", 1))
    async with job_in(tmp_path, counted(source, sink)) as job:
        await at_rest(job)
        await job.checkpoint()
        await crash(job)
    source.add(("b", 11))
    async with job:
        await until(lambda: sink.items)
    assert sink.items == [("a", 0, 1)]


@pytest.mark.parametrize("cache_bytes", [100_000, 1 << 30], ids=["on disk", "in memory"])
@pytest.mark.parametrize("keys", [10_000, pytest.param(1_000_000, marks=pytest.mark.soak)])
async def test_nothing_of_closed_windows_remains_in_memory_or_in_the_store(tmp_path, keys, cache_bytes):
    source, sink = Scripted(), ListSink()
    source.add(*[(key, 30 * key // keys) for key in range(keys)])
    flow = counted(source, sink, parallelism=2)
    async with job_in(tmp_path, flow, cache_bytes=cache_bytes, batch_size=1000, capacity=5000) as job:
        await at_rest(job)
        await job.checkpoint()
        source.add(("last", 30))
        await until(lambda: len(sink.items) == keys, timeout=150)
        await job.stop(drain=True)
        assert not any(window.context.state.tables for window in job._supervisor.run.execution.operators["window-1"])
    # The manifest, the source's position and its memo.
    assert len(stored(tmp_path)[1]) <= 3


async def test_state_that_does_not_pickle_names_its_step_and_type(tmp_path):
    flow = numbered(IterableSource([1]), ListSink(), lambda _, n: ([threading.Lock()], n), name="locks")
    with pytest.raises(StepError, match=r"'locks'.*state.*_thread.lock"):
        await finish(job_in(tmp_path, flow))
    assert stored(tmp_path)[0]["checkpoint"] == 0


@pytest.mark.parametrize(
    "bad", [{"mode": "exact"}, {"interval": 0}, {"timeout": None}, {"min_pause": -1}, {"cache_bytes": 0}], ids=str
)
def test_a_bad_option_is_refused_by_name(bad):
    with pytest.raises(FlowError, match=next(iter(bad))):
        Checkpoints("state", **bad)
