"""State and cost that keep growing, and those that level off."""

from itertools import count
from random import Random

import pytest

from flowlet import Checkpoints, EventTime, Flow, agg, windows
from flowlet.connectors.memory import IterableSource
from tests.helpers import Scripted

from .parts import Discard, burn, finding, findings_during, hurried, skip, skipping


def remembering(source, fn=lambda state, key: (1, key), ttl=None):
    flow = Flow("test")
    flow.source(source).key_by(lambda key: key).stateful_map(fn, ttl=ttl, name="seen").sink(Discard())
    return flow


def windowed(source, assigner, time_of):
    flow = Flow("test")
    keys = flow.source(source, time=EventTime(time_of, unit="ms")).key_by(lambda key: key)
    keys.window(assigner).aggregate(agg.Count(), name="seen").sink(Discard())
    return flow


def new_keys(second):
    return range(second * 1000, (second + 1) * 1000)


async def feed(job, source, keys_of, seconds=20):
    diagnoses = []
    for second in range(seconds):
        source.add(*keys_of(second))
        diagnoses.append(await skip(job))
    return diagnoses


async def test_state_that_gains_keys_for_good_is_named_until_it_levels_off():
    source = Scripted()
    async with skipping(remembering(source)) as job:
        *early, [found] = await feed(job, source, new_keys)
        assert not any(early[:12])
        assert (found.step, found.problem) == ("seen", "its state keeps growing")
        assert "from 0 to 20,000 entries" in found.evidence and "ttl=" in found.advice
        assert (await feed(job, source, new_keys, seconds=4))[-1] == []


async def test_a_value_that_keeps_growing_is_named():
    def append(state, key):
        state = state or []
        state.append(bytes(1000))
        return state, key

    source = Scripted()
    async with skipping(remembering(source, append)) as job:
        *_, [found] = await feed(job, source, lambda second: [0, 1, 2, 3] * 10, seconds=80)
        assert found.step == "seen" and found.evidence.startswith("Its values grow") and "(4 entries)" in found.evidence


async def test_state_that_keeps_growing_on_disk_is_named(tmp_path):
    source = Scripted()
    flow = remembering(source, lambda state, key: (bytes(2000), key))
    async with skipping(flow, checkpoints=Checkpoints(tmp_path, interval=None, cache_bytes=100_000)) as job:
        for second in range(16):
            source.add(*range(second * 200, (second + 1) * 200))
            await skip(job, 0)
            await job.checkpoint()
            findings = await skip(job)
        assert [(found.step, "outgrown cache_bytes" in found.evidence) for found in findings] == [("seen", True)]


@pytest.mark.parametrize(
    ("assigner", "time_of", "advice"),
    [(windows.Tumbling(60), lambda key: 0, "watermark"), (windows.Global(), lambda key: key, "Global")],
    ids=["watermark stands", "global"],
)
async def test_windows_that_never_close_are_named(assigner, time_of, advice):
    source = Scripted()
    async with skipping(windowed(source, assigner, time_of)) as job:
        *_, [found] = await feed(job, source, new_keys)
        assert found.step == "seen" and advice in found.advice


@pytest.mark.parametrize(
    ("build", "keys_of"),
    [
        (remembering, lambda second: new_keys(min(second, 11))),
        (remembering, lambda second: Random(second).choices(range(20_000), k=1500)),
        (lambda source: remembering(source, ttl=3600), new_keys),
        (lambda source: windowed(source, windows.Tumbling(3600), lambda key: key), new_keys),
    ],
    ids=["levels off", "a fixed set of keys fills up", "has a ttl", "a long window fills"],
)
async def test_bounded_state_is_no_finding(build, keys_of):
    source = Scripted()
    async with skipping(build(source)) as job:
        assert not any(await feed(job, source, keys_of))


async def test_the_state_of_a_backfill_whose_end_is_in_sight_is_no_finding():
    def keys_of(second):
        source.context.report_backlog({"": 100 - second})
        return new_keys(second)

    source = Scripted()
    async with skipping(remembering(source)) as job:
        assert not any(await feed(job, source, keys_of))


def costing(seconds_for):
    flow = Flow("test")
    numbers = flow.source(IterableSource(count())).map(abs)
    numbers.map(lambda n: burn(seconds_for(n)), name="scan").sink(Discard())
    return flow


async def test_a_step_whose_records_get_ever_dearer_is_named():
    async with hurried(costing(lambda n: n * 1e-7), beat=0.1) as job:
        found = await finding(job, "cost per record keeps growing")
        assert found.step == "scan" and "CPU time for a record went" in found.evidence


async def test_a_steady_cost_is_no_finding():
    async with hurried(costing(lambda n: 50e-6)) as job:
        assert await findings_during(job, 16) == []
