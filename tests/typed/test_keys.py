"""Records as keys, in every kind of state."""

import random

import pytest

from flowlet import EventTime, Flow, agg, windows
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.testing import Harness
from tests.typed.test_state import KEYS


async def results_with(make_key, cache_bytes):
    flow, chance = Flow("keys"), random.Random(1)
    events = flow.source(IterableSource([]), time=EventTime(0, unit="s"), name="in")
    keyed = events.key_by(lambda event: make_key(shop=event[1], n=event[2]))
    assigners = [windows.Tumbling(10), windows.Sliding(10, 5), windows.Session(4), windows.Count(3)]
    streams = [keyed.window(each).aggregate(agg.Count(), parallelism=2).map("value") for each in assigners]
    streams.append(keyed.stateful_map(lambda n, _: ((n or 0) + 1, n or 0), parallelism=3))
    for number, stream in enumerate(streams):
        stream.sink(ListSink(), name=f"out{number}")
    async with Harness(flow, cache_bytes=cache_bytes) as harness:
        for second in range(60):
            await harness.send("in", (second, chance.choice("ab"), chance.choice([None, 1])))
            if second % 20 == 13:
                await harness.restart()
        return [sorted(harness.take(f"out{number}")) for number in range(len(streams))]


@KEYS
@pytest.mark.parametrize("cache_bytes", [1, 1 << 30], ids=["on disk", "in memory"])
async def test_they_give_the_results_of_tuples(key, cache_bytes):
    expected = await results_with(lambda shop, n: (shop, n), cache_bytes)
    assert all(expected) and await results_with(key, cache_bytes) == expected
