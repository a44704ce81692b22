import asyncio
from collections import Counter
from itertools import count

import pytest

from flowlet import Job, windows
from flowlet.connectors.memory import IterableSource
from flowlet.core.clock import Clock
from flowlet.runtime.scheduler import Scheduler, Waker
from tests.helpers import Gated, Result, least_when_full, rounds

from .flows import collect, driven, own_time, start


@pytest.mark.parametrize(("chaining", "channels"), [(True, 1), (False, 3)])
async def test_reading_stops_within_the_credit_and_then_goes_on(chaining, channels):
    read = []
    flow, stream = start(read.append(n) or n for n in range(2000))
    stream.map(int).map(int).sink(sink := Gated())
    async with driven(flow, batch_size=10, capacity=50, chaining=chaining) as run:
        # Beyond the channels, the reader holds one batch and the sink another.
        assert channels * least_when_full(50, 10) <= len(read) <= channels * 50 + 2 * 10
        sink.gate.set()
        await run.job.wait()
    assert sink.items == list(range(2000))


async def test_a_full_channel_holds_up_no_other_sender():
    flow, blocked = start(range(1000))
    blocked.sink(stuck := Gated())
    out = collect(blocked.union(flow.source(IterableSource(range(-1000, 0)))))
    async with driven(flow, batch_size=10, capacity=20):
        assert [n for n in out if n < 0] == list(range(-1000, 0))
        assert len(out) < 1050
        stuck.gate.set()


async def test_an_expansion_larger_than_the_credit_gets_through_in_batches():
    flow, stream = start([500, 500])
    out = collect(stream.flat_map(range).map_batch(lambda batch: [len(batch)] * len(batch), chain="head"))
    await flow.run(batch_size=8, capacity=16)
    assert len(out) == 1000
    assert max(out) <= 8


class Costly(Clock):
    """A stopwatch that only `work` moves, with a count of the calls in each round of the loop."""

    def __init__(self):
        self.seconds = 0.0
        self.round = 0
        self.calls = Counter()

    def stopwatch(self):
        return self.seconds

    def work(self, record):
        self.seconds += 0.0002
        self.calls[self.round] += 1
        return record


@pytest.mark.parametrize("slow", ["source", "chained map", "map", "parallel map", "firing"])
async def test_slow_code_gets_small_slices(slow):
    clock = Costly()
    flow, stream = start(map(clock.work, range(1000)) if slow == "source" else range(1000), time=own_time())
    steps = {
        "source": lambda: stream,
        "chained map": lambda: stream.map(clock.work),
        "map": lambda: stream.map(clock.work, chain="head"),
        "parallel map": lambda: stream.map(clock.work, parallelism=8),
        "firing": lambda: stream.key_by(int).window(windows.Tumbling(60)).aggregate(Result(lambda: clock.work(1))),
    }
    out = collect(steps[slow]())
    job = Job(flow)
    job._supervisor.environment.clock = clock
    async with job:
        for clock.round in count():
            if len(out) == 1000:
                break
            await asyncio.sleep(0)
    assert max(clock.calls.values()) <= 10


async def test_a_task_that_is_woken_during_its_own_turn_gets_one_more():
    waker = Waker(Scheduler())
    await waker.turn(ready=True)
    waker.wake()
    await asyncio.wait_for(waker.turn(ready=False), 10)
    parked = asyncio.create_task(waker.turn(ready=False))
    await rounds(10)
    assert not parked.done()
    parked.cancel()
