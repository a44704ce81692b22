"""State that samples misjudge, that is too hot to leave memory, or that lies in very many tables."""

import sys

import pytest

from flowlet import EventTime, Flow, agg, windows
from flowlet.checkpoint import unseen
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.core import heap
from flowlet.core.heap import Heap, SteadyHeap
from flowlet.state import hot
from flowlet.state.table import StateTable
from flowlet.store.base import Changes
from tests.checkpoints.parts import finish, job_in, numbered
from tests.diagnosis.parts import finding, running
from tests.helpers import Scripted, crash, until

from .test_sizes import new_table

CACHE_BYTES = 200_000
LARGE = 100_000

pytestmark = pytest.mark.usefixtures("prompt_budget")


def states(job):
    return [task.state for task in job._supervisor.run.execution.tasks if task.state.tables]


def calls_of(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    counting = lambda self, *arguments: calls.append(None) or getattr(original, "fget", original)(self, *arguments)  # noqa: E731
    monkeypatch.setattr(owner, name, property(counting) if isinstance(original, property) else counting)
    return calls


class Ballast:
    """Knows how many of its kind are in memory."""

    alive = most = 0

    def __init__(self):
        self.data = bytes(LARGE)
        Ballast.alive += 1
        Ballast.most = max(Ballast.most, Ballast.alive)

    def __reduce__(self):
        return Ballast, (), {"data": self.data}

    def __del__(self):
        Ballast.alive -= 1


class BallastHeap(SteadyHeap):
    def in_use(self):
        return Ballast.alive * LARGE


@pytest.mark.parametrize("shape", ["alone", "inside a container", "grown in place"])
async def test_rare_large_values_leave_memory_without_an_interval(tmp_path, monkeypatch, shape):
    def remember(state, key):
        part = Ballast() if key % 50 == 7 and (state or shape != "grown in place") else None
        if shape == "alone":
            return part or 1, key
        state = state or [0] * (100 if shape == "inside a container" else 1)
        state.insert(len(state) // 3, part)
        return state, key

    monkeypatch.setattr(unseen, "_HEAP_NOISE_BYTES", LARGE)
    Ballast.alive = Ballast.most = 0
    keys, sink = [*range(1500)] * (2 if shape == "grown in place" else 1), ListSink()
    job = job_in(tmp_path, numbered(IterableSource(keys), sink, remember), cache_bytes=10 * LARGE, capacity=50)
    job._supervisor.environment.heap = BallastHeap()
    await finish(job)
    assert sink.items == keys and Ballast.most <= 20


def test_what_a_checkpoint_found_is_expected_again_though_the_heap_stands_still():
    guesses = unseen.Unseen(SteadyHeap())
    assert guesses.guess(1000, 0, 0) == 0
    guesses.restart(1000, 10e6)
    assert guesses.guess(1500, 0, 0) == 5e6
    for records in range(2000, 12_000, 1000):
        guesses.restart(records, 10e6)
    assert guesses.guess(records + 1000, 0, 0) == 0


def test_the_real_heap_shows_values_that_are_kept_even_if_untouched():
    in_use = Heap().in_use()
    kept = [bytes(1_000_000) for _ in range(40)]
    assert Heap().size() >= Heap().in_use() > in_use + 0.75 * sum(map(len, kept))


def test_a_python_without_ctypes_goes_by_the_size_of_the_heap(monkeypatch):
    monkeypatch.setitem(sys.modules, "ctypes", None)
    monkeypatch.setattr(heap, "_mallinfo", heap._mallinfo.__wrapped__)
    assert Heap().in_use() > 0


def test_values_that_replace_small_ones_count_after_the_checkpoint():
    table = new_table()
    table.changed.update(dict.fromkeys(range(1000), 1))
    list(table.save(Changes()))
    for key in range(0, 1000, 100):
        table.put(key, bytes(LARGE))
    list(table.save(Changes()))
    assert 10 * LARGE < table.resident_bytes < 13 * LARGE


async def test_large_panes_come_back_from_disk_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("flowlet.state.disk._PAGE_BYTES", 2 * LARGE)
    Ballast.alive = Ballast.most = 0
    flow, sink = Flow("test"), ListSink()
    keys = flow.source(IterableSource(range(80)), time=EventTime(int, unit="ms")).key_by(int)
    panes = keys.window(windows.Tumbling(60), allowed_lateness=1).aggregate(agg.Collect(lambda _: Ballast()))
    panes.map(lambda result: result.key).sink(sink)
    await finish(job_in(tmp_path, flow, cache_bytes=10 * LARGE, batch_size=2, capacity=2))
    assert sorted(sink.items) == list(range(80)) and Ballast.most <= 40


def append(state, record):
    state = state or []
    state.append(record)
    return state, len(state)


def in_windows(assigner, **options):
    return lambda keyed: keyed.window(assigner, **options).aggregate(agg.Collect()).map("value").map(len)


HOT = {
    "tumbling": in_windows(windows.Tumbling(600)),
    "session": in_windows(windows.Session(600)),
    "panes": in_windows(windows.Tumbling(600), allowed_lateness=1),
    "stateful_map": lambda keyed: keyed.stateful_map(append),
}


def hot_flow(source, sink, kind="stateful_map"):
    flow = Flow("test")
    HOT[kind](flow.source(source, time=EventTime(1, unit="ms")).key_by(0)).sink(sink)
    return flow


def records(numbers, keys):
    return [(n % keys, n, str(n) * 400) for n in numbers]


@pytest.mark.parametrize(("kind", "keys"), [*((kind, 1) for kind in HOT), ("tumbling", 4)])
async def test_values_that_outgrow_the_cache_stay_in_memory_while_they_are_in_use(tmp_path, kind, keys):
    flow = hot_flow(IterableSource(records(range(1200), keys)), sink := ListSink(), kind)
    job = await finish(job_in(tmp_path, flow, cache_bytes=CACHE_BYTES))
    assert sink.items[-keys:] == [1200 // keys] * keys
    assert job.metrics().checkpoints.completed <= 15


async def test_a_hot_value_is_named_survives_a_crash_and_leaves_when_other_keys_take_over(tmp_path):
    source, sink = Scripted(), ListSink()
    job = job_in(tmp_path, hot_flow(source, sink), cache_bytes=CACHE_BYTES)

    async def grow_and_read_back(start, stop):
        for some in (range(start, stop - 2), [stop - 2], [stop - 1]):
            source.add(*records(some, 1))
            await until(lambda last=some[-1]: sink.items[-1:] == [last + 1])
            await job.checkpoint()

    async with job:
        await grow_and_read_back(0, 600)
        [found] = [each for each in job.diagnose() if "cache_bytes" in each.problem]
        assert "in constant use" in found.problem and "that of 0" in found.evidence
        assert job.metrics().steps[found.step].state_bytes > 600_000
        await crash(job)
    async with job:
        await grow_and_read_back(600, 900)
        [state] = states(job)
        [table] = state.tables.values()
        assert list(table.hot_keys) == [0]
        source.add(("other", 900, ""))
        await until(lambda: sink.items[-1] == 1)
        await job.checkpoint()
        await until(lambda: 0 not in table.saved)
        source.add((0, 901, ""))
        await until(lambda: sink.items[-1] == 901)


async def test_more_large_values_than_can_be_hot_go_to_disk_and_the_diagnosis_says_so(tmp_path, monkeypatch):
    def keep(state, key):
        return state or [str(n) for n in range(10_000)], key

    monkeypatch.setattr(hot, "_SMALL_TOGETHER_BYTES", 0)
    monkeypatch.setattr(hot, "_FEW", 2)
    flow = numbered(IterableSource(n % 6 for n in range(10**9)), ListSink(), keep)
    job = job_in(tmp_path, flow, cache_bytes=CACHE_BYTES, batch_size=1, capacity=1)
    job._supervisor.observer.sample_seconds = 0.05
    monkeypatch.setattr("flowlet.observe.diagnosis.cache._BUSY_READING", 0)
    async with running(job):
        found = await finding(job, "does not fit in cache_bytes")
        assert "back from disk" in found.evidence and not states(job)[0].scope.hot
        assert not [each for each in job.diagnose() if "its code" in each.problem]


@pytest.mark.parametrize("cache_bytes", [20_000, 1 << 30])
async def test_neither_the_budget_nor_checkpoints_visit_windows_that_stand_still(tmp_path, monkeypatch, cache_bytes):
    source, sink, flow = Scripted(), ListSink(), Flow("test")
    seconds = flow.source(source, time=EventTime(int, unit="s", delay=10_000))
    seconds.window(windows.Tumbling(1)).aggregate(agg.Count()).map(lambda result: result.value).sink(sink)
    source.add(*range(1000))
    async with job_in(tmp_path, flow, cache_bytes=cache_bytes, batch_size=100, capacity=100) as job:
        await until(lambda: states(job) and len(states(job)[0].tables) == 1000)
        for _ in range(3):
            await job.checkpoint()
        visits = [calls_of(monkeypatch, StateTable, name) for name in ("resident_bytes", "dirty")]
        for second in range(10):
            source.add(second)
            await job.checkpoint()
            job.metrics()
        assert sum(map(len, visits)) < 500
        source.end()
        await job.wait()
    assert sink.items == [2] * 10 + [1] * 990
