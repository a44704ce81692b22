"""Records wait by their bytes as well as by their number, wherever they wait."""

import asyncio
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace

import pytest

from flowlet import FlowError, Job, windows
from flowlet.connectors.memory import ListSink
from flowlet.core.heap import SteadyHeap
from flowlet.core.sizer import Sizer
from tests.checkpoints.parts import job_in
from tests.helpers import Gated, Result, crash, until

from .flows import collect, driven, own_time, start

LARGE, CAPACITY = 20_000, 200_000
FITTING = CAPACITY // LARGE


@dataclass
class Mail:
    number: int
    parts: dict


class Maker:
    """Counts the large values that it has made."""

    def __init__(self):
        self.made = 0

    def __call__(self, _=None):
        self.made += 1
        return bytes(LARGE)

    async def later(self, _):
        return self()

    async def on_record(self, _, ctx):
        ctx.emit(self())


STREAMS = {
    "source": lambda make: start(make() for _ in range(2000)),
    "nested": lambda make: start({**dict.fromkeys(range(70)), "to": [Mail(n, {"body": make()})]} for n in range(2000)),
    "among many parts": lambda make: start([*range(500), make(), *range(500)] for _ in range(2000)),
}
STEPS = {
    "map": lambda stream, make: stream.map(make),
    "flat_map": lambda stream, make: stream.flat_map(lambda _: [make(), make()]),
    "window": lambda stream, make: stream.key_by(int).window(windows.Tumbling(60)).aggregate(Result(make)),
    "map_async": lambda stream, make: stream.map_async(make.later, concurrency=4),
    "unordered map_async": lambda stream, make: stream.map_async(make.later, concurrency=4, ordered=False),
    "async process": lambda stream, make: stream.key_by(int).process(make, concurrency=4),
}


@pytest.mark.parametrize("kind", [*STREAMS, *STEPS])
async def test_a_stuck_sink_stops_large_records_within_the_bytes_and_all_arrive_afterwards(kind):
    make = Maker()
    if kind in STREAMS:
        flow, stream = STREAMS[kind](make)
    else:
        flow, stream = start(range(2000), time=own_time())
        stream = STEPS[kind](stream, make)
    stream.sink(sink := Gated())
    async with driven(flow, capacity_bytes=CAPACITY) as run:
        assert 0 < make.made <= 5 * FITTING
        stuck_at = make.made
        sink.gate.set()
        await until(lambda: len(sink.items) > stuck_at + 100)
        await run.job.stop()
    assert len(sink.items) == make.made


async def test_one_large_record_in_a_hundred_counts():
    make = Maker()
    flow, stream = start(make() if n % 100 == 57 else n for n in count())
    stream.sink(Gated())
    async with driven(flow, capacity=100_000, capacity_bytes=CAPACITY) as run:
        await crash(run.job)
    assert make.made <= 5 * FITTING


async def test_a_sinks_batch_holds_no_more_than_one_channel():
    class Sizes(ListSink):
        async def write(self, records):
            self.items.append(len(records))
            await asyncio.sleep(0.001)

    flow, stream = start(range(200))
    stream.map(Maker(), parallelism=4).sink(sink := Sizes(), parallelism=1)
    await flow.run(capacity_bytes=CAPACITY)
    assert sum(sink.items) == 200 and max(sink.items) <= FITTING


@pytest.mark.parametrize("step", ["map_async", "process"])
async def test_an_async_step_holds_few_large_inputs_but_still_makes_all_its_calls(step):
    async def wait(record, ctx=None):
        running.append(None)
        await asyncio.Event().wait()

    make, running = Maker(), []
    flow, stream = start((number, make()) for number in count())
    if step == "process":
        collect(stream.key_by(0).process(SimpleNamespace(on_record=wait), concurrency=30))
    else:
        collect(stream.map_async(wait, concurrency=30))
    async with driven(flow, capacity_bytes=CAPACITY) as run:
        await until(lambda: len(running) == 30)
        await run.settle()
        await crash(run.job)
    assert make.made <= 30 + 4 * FITTING


@pytest.mark.parametrize("ordered", [True, False])
async def test_results_that_wait_for_a_call_behind_its_key_do_not_stop_it(ordered):
    async def enlarge(number):
        await asyncio.sleep(0)
        return number, bytes(LARGE)

    flow, stream = start(range(100))
    out = collect(stream.key_by(lambda n: n if n % 3 else 0).map_async(enlarge, concurrency=2, ordered=ordered).map(0))
    async with asyncio.timeout(30):
        await flow.run(capacity_bytes=1)
    assert (out if ordered else sorted(out)) == list(range(100))


async def test_one_record_always_fits_also_after_a_recovery(tmp_path):
    def job(sink, capacity_bytes):
        flow, stream = start([bytes([n]) * LARGE for n in range(30)])
        stream.map(lambda record: record, parallelism=2).sink(sink, parallelism=1)
        built = job_in(tmp_path, flow)
        built._supervisor.environment.capacity_bytes = capacity_bytes
        return built

    async with job(stuck := Gated(), CAPACITY) as first:
        await until(lambda: stuck.calls)
        assert (await first.checkpoint()).in_flight_records
        await crash(first)
    async with job(sink := ListSink(), 1) as second:
        await second.wait()
    assert sorted(record[0] for record in sink.items) == list(range(30))


def test_capacity_bytes_is_checked():
    flow, stream = start()
    collect(stream)
    with pytest.raises(FlowError, match="capacity_bytes"):
        Job(flow, capacity_bytes=0)


class Leaping(SteadyHeap):
    bytes = 50 << 20

    def size(self):
        return self.bytes


class Counted:
    measured = 0

    def __sizeof__(self):
        Counted.measured += 1
        return 16


def settled_on_small_records(heap=None):
    sizer = Sizer(8192, CAPACITY * 10, heap)
    for _ in range(20):
        sizer.bytes_per_record(list(range(1000, 1100)))
    return sizer


def test_hardly_any_small_records_are_measured():
    sizer, Counted.measured = Sizer(8192), 0
    for _ in range(400):
        sizer.bytes_per_record([Counted() for _ in range(256)])
    assert Counted.measured < 600


def test_a_change_of_size_is_noticed_within_a_few_batches_both_ways():
    sizer = settled_on_small_records()
    assert [sizer.bytes_per_record([bytes(LARGE), bytes(LARGE)]) for _ in range(8)][-1] > LARGE
    assert [sizer.bytes_per_record([1000, 1001]) for _ in range(8)][-1] < 100


def test_a_leap_of_the_heap_uncovers_a_rare_large_record_and_later_ones_need_none():
    sizer = settled_on_small_records(heap := Leaping())
    heap.bytes += 20 << 20
    for _ in range(20):
        assert sizer.bytes_per_record([*range(300), bytes(1_000_000), *range(300, 499)]) > 2000
        assert sizer.bytes_per_record(list(range(500))) < 100


def test_what_all_records_share_does_not_count_however_large():
    sizer, model = Sizer(8192, CAPACITY), {n: str(n) for n in range(100)} | {"weights": bytes(10 * CAPACITY)}
    assert [sizer.bytes_per_record([(n, model)]) for n in range(5)][-1] < 200


def test_no_record_makes_measuring_fail_or_run_away():
    class Broken:
        def __sizeof__(self):
            raise RuntimeError

    deep, circular = [], []
    for _ in range(2000):
        deep = [deep]
    circular += [circular] * 100_000
    for record in (Broken(), deep, circular, asyncio, Broken):
        assert 0 <= Sizer(8192).bytes_per_record([record]) < 2_000_000


def test_a_view_counts_the_memory_that_it_shows():
    assert Sizer(8192).bytes_per_record([memoryview(bytes(LARGE))]) >= LARGE
