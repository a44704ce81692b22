"""Whole jobs whose state is larger than their cache, and than one transaction."""

import asyncio
import threading

import pytest

from flowlet import EventTime, Flow, agg, windows
from flowlet.checkpoint import budget
from flowlet.checkpoint.manifest import pending_output
from flowlet.connectors.memory import ListSink
from flowlet.state import eviction
from flowlet.store import addresses
from flowlet.store.lmdb_store import LmdbStore
from tests.checkpoints.parts import Marked, at_rest, finish, job_in, numbered, piped, stored
from tests.helpers import Scripted, crash, until

CACHE_BYTES = 100_000
SIZES = {"cache_bytes": CACHE_BYTES, "batch_size": 50, "capacity": 100}


@pytest.fixture(autouse=True)
def small_transactions(monkeypatch, prompt_budget):
    monkeypatch.setattr(eviction, "MOST_ENTRIES", 50)


def tables(job):
    return [table for task in job._supervisor.run.execution.tasks for table in task.state.tables.values()]


def is_move(changes):
    return addresses.MANIFEST not in changes.values


def before_each_write(monkeypatch, action):
    write = LmdbStore._write
    monkeypatch.setattr(LmdbStore, "_write", lambda store, changes: action(changes) or write(store, changes))


@pytest.mark.parametrize("mode", ["unaligned", "aligned"])
async def test_each_record_counts_once_through_crashes_in_the_middle_of_evictions(tmp_path, monkeypatch, mode):
    moves = []
    before_each_write(monkeypatch, lambda changes: moves.append(len(changes.values)) if is_move(changes) else None)
    source, sink = Scripted(), Marked()
    for _ in range(3):
        source.add(*range(1500))
    source.end()
    job = job_in(tmp_path, numbered(source, sink, parallelism=2), mode=mode, interval=0.02, **SIZES)
    for crash_at in (1, 3, 5):
        async with job:
            await until(lambda: len(moves) >= crash_at)  # noqa: B023
            await crash(job)
    async with job:
        await job.wait()
    assert sorted(sink.items) == [(key, nth) for key in range(1500) for nth in (1, 2, 3)]


async def test_large_values_are_noticed_before_any_checkpoint_and_memory_stays_bounded(tmp_path):
    def keep(state, key):
        in_memory.append(tables(job)[0].resident_entries)
        return bytes(20_000), key

    source, sink, in_memory = Scripted(), ListSink(), []
    source.add(*range(300))
    source.end()
    job = job_in(tmp_path, numbered(source, sink, keep), cache_bytes=CACHE_BYTES, batch_size=2, capacity=2)
    async with job:
        await job.wait()
    assert len(sink.items) == 300 and max(in_memory) < 25


@pytest.mark.parametrize("failing", ["checkpoints", "moves"])
async def test_input_waits_while_the_store_fails_and_goes_on_afterwards(tmp_path, monkeypatch, failing):
    def fail(changes):
        if broken and is_move(changes) == (failing == "moves"):
            raise OSError("No space left on device")

    source, sink, broken = Scripted(), ListSink(), True
    before_each_write(monkeypatch, fail)
    async with job_in(tmp_path, numbered(source, sink), **SIZES) as job:
        source.add(*range(3000))
        await until(lambda: "No space" in (job._supervisor.observer.checkpoints.problem or ""))
        await at_rest(job)
        [table] = tables(job)
        allowed = (1 + budget._OVERDRAFT_SHARE) * CACHE_BYTES / (table.resident_bytes / table.resident_entries)
        # State is measured between turns, and one turn can use a channel's whole credit.
        assert len(sink.items) <= allowed + SIZES["capacity"] < 2000
        broken = False
        await until(lambda: len(sink.items) == 3000 and job._supervisor.observer.checkpoints.problem is None)
    assert sink.items == [(key, 1) for key in range(3000)]


async def test_records_flow_while_an_eviction_is_being_written(tmp_path, monkeypatch):
    def stall(changes):
        if is_move(changes):
            writing.set()
            proceed.wait(30)

    writing, proceed = threading.Event(), threading.Event()
    monkeypatch.setattr(budget, "_LEAST_OVERDRAFT_BYTES", 1 << 20)
    before_each_write(monkeypatch, stall)
    source, sink = Scripted(), ListSink()
    source.add(*range(2000))
    async with job_in(tmp_path, numbered(source, sink), **SIZES) as job:
        await until(lambda: len(sink.items) == 2000)
        checkpoint = asyncio.create_task(job.checkpoint())
        await until(writing.is_set)
        source.add(*range(2000))
        await until(lambda: len(sink.items) == 4000)
        proceed.set()
        await checkpoint
    assert sink.items[2000:] == [(key, 2) for key in range(2000)]


async def test_keys_that_come_and_go_leave_nothing_behind(tmp_path):
    source, sink = Scripted(), ListSink()
    source.add(*range(2000), *range(2000))
    flow = numbered(source, sink, lambda seen, key: (None if seen else 1, key))
    async with job_in(tmp_path, flow, interval=0.01, **SIZES) as job:
        await until(lambda: len(sink.items) == 4000 and tables(job)[0].empty)
    assert job._supervisor.observer.checkpoints.completed
    assert not [address for address in stored(tmp_path)[1] if address[5:6] in (addresses.COLD, addresses.JOURNAL)]


@pytest.mark.parametrize(
    "assigner", [windows.Tumbling(600), windows.Sliding(600, 300), windows.Session(500)], ids=lambda a: type(a).__name__
)
async def test_windows_give_the_same_results_when_they_are_evicted(tmp_path, monkeypatch, assigner):
    async def results(cache_bytes):
        source, sink, flow = Scripted(), ListSink(), Flow("test")
        source.add(*[(second * 7 % 450, second) for second in range(1500)])
        source.end()
        flow.source(source, time=EventTime(1, unit="s")).key_by(0).window(assigner).aggregate(agg.Count()).sink(sink)
        await finish(job_in(tmp_path / str(cache_bytes), flow, **SIZES | {"cache_bytes": cache_bytes}))
        return sorted((result.key, result.start_ms, result.value) for result in sink.items)

    moves = []
    before_each_write(monkeypatch, lambda changes: moves.append(is_move(changes)))
    assert await results(20_000) == await results(1 << 30)
    assert any(moves)


async def test_a_trickle_of_pending_output_is_stored_as_few_batches(tmp_path):
    source, sink = Scripted(), Marked()
    sink.before.clear()
    source.add(*range(300))
    job = job_in(tmp_path, piped(source, sink, name="out"), batch_size=1)
    async with job:
        await until(lambda: job._supervisor.environment.counters["out", 0].records_in == 300)
        await job.checkpoint()
        await crash(job)
    assert len(pending_output(stored(tmp_path)[0]["steps"]["out"])) == 1
    sink.before.set()
    async with job:
        await until(lambda: sink.items)
    assert sink.items == list(range(300))
