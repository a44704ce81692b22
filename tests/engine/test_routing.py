import asyncio

import pytest

from flowlet import Checkpoints, Chunk, Flow, Job
from flowlet.connectors.memory import ListSink
from tests.helpers import Gated, Scripted, crash, until_still

from .flows import collect, start, through


async def shares(records, route, parallelism, **source_options):
    """What each subtask of the step after `route` receives, told apart by the task that runs it."""
    flow, stream = start(records, **source_options)
    return await run_and_tell_apart(flow, route(stream), parallelism=parallelism)


async def run_and_tell_apart(flow, stream, **options):
    received = {}
    collect(stream.map(lambda n: received.setdefault(asyncio.current_task(), []).append(n), **options))
    await flow.run()
    return sorted(received.values())


def layout(flow, **options):
    """Each chain's steps, and its parallelism."""
    return {
        "+".join(step.name for step in head.chain): head.parallelism
        for head in Job(flow, **options)._supervisor.plan.heads
    }


@pytest.mark.parametrize("route", [lambda s: s.rebalance(), lambda s: s.rescale(), lambda s: s])
async def test_records_are_dealt_in_turn(route):
    assert await shares(range(100), route, 3) == [list(range(first, 100, 3)) for first in range(3)]


async def test_shuffle_gives_each_record_to_one_subtask():
    received = await shares(range(600), lambda s: s.shuffle(), 3)
    assert len(received) == 3
    assert sorted(n for share in received for n in share) == list(range(600))
    assert received[0] != list(range(0, 600, 3))


async def test_broadcast_gives_each_record_to_all():
    assert await shares(range(50), lambda s: s.broadcast(), 3) == [list(range(50))] * 3


async def test_partition_by_takes_a_number_modulo_the_parallelism():
    assert await shares([-1, 0, 1, 2, 3.0, 4], lambda s: s.partition_by(lambda n: n), 3) == [[-1, 2], [0, 3], [1, 4]]


@pytest.mark.parametrize("method", ["key_by", "partition_by"])
async def test_each_key_goes_to_one_subtask(method):
    received = await shares(range(400), lambda s: getattr(s, method)(lambda n: f"k{n % 40}", parallelism=4), None)
    assert len(received) == 4
    assert sorted(key for share in received for key in {n % 40 for n in share}) == list(range(40))


@pytest.mark.parametrize(("method", "senders_heard"), [("rescale", 1), ("rebalance", 2)])
async def test_rescale_stays_with_its_neighbours_and_rebalance_does_not(method, senders_heard):
    received = await shares(range(400), lambda s: getattr(s.map(int, parallelism=2), method)(), 4)
    assert [len({n % 2 for n in share}) for share in received] == [senders_heard] * 4


async def test_a_parallel_source_keeps_each_split_on_one_subtask():
    source = Scripted(*(Chunk([(split, turn)], split=f"p{split}") for turn in range(5) for split in range(12)))
    source.end()
    flow = Flow("test")
    received = await run_and_tell_apart(flow, flow.source(source, parallelism=3))
    assert len(received) == 3
    for split in range(12):
        assert sorted([turn for s, turn in share if s == split] for share in received) == [[], [], [0, 1, 2, 3, 4]]


@pytest.mark.parametrize("options", [{}, {"batch_size": 3, "capacity": 2}, {"chaining": False}], ids=str)
async def test_one_keys_order_survives_changes_of_parallelism(options):
    def build(stream):
        keyed = stream.key_by(lambda n: n % 11, parallelism=4).map(int).filter(lambda n: True, parallelism=3)
        return keyed.stateful_map(lambda last, n: (n, n), parallelism=5).map(int, parallelism=2)

    out = await through(range(500), build, **options)
    for key in range(11):
        assert [n for n in out if n % 11 == key] == list(range(key, 500, 11))


@pytest.mark.parametrize(
    ("options", "chains"),
    [
        ({}, {"source-1+a+b+c": 1}),
        ({"chain": "head"}, {"source-1+a": 1, "b+c": 1}),
        ({"chain": "never"}, {"source-1+a": 1, "b": 1, "c": 1}),
        ({"parallelism": 2}, {"source-1+a": 1, "b+c": 2}),
    ],
    ids=str,
)
def test_steps_fuse_unless_told_not_to(options, chains):
    flow, stream = start()
    collect(stream.map(str, name="a").map(str, name="b", **options).map(str, name="c"))
    assert layout(flow) == {**chains, "sink-1": 1}
    assert list(layout(flow, chaining=False)) == ["source-1", "a", "b", "c", "sink-1"]


def test_routing_and_unions_start_a_chain_and_reset_the_parallelism():
    flow, stream = start(parallelism=2)
    keyed = stream.map(str, name="a").key_by(0, parallelism=3).map(str, name="b").stateful_map(max, name="c")
    collect(keyed.rebalance().map(str, name="d").union(keyed).key_by(0).map(str, name="e"))
    assert layout(flow) == {
        "source-1": 1,
        "a+key_by-1": 2,
        "b": 3,
        "c": 3,
        "d": 1,
        "union-1+key_by-2": 1,
        "e": 1,
        "sink-1": 1,
    }


@pytest.mark.parametrize("parallelism", [3, 2])
async def test_keys_find_their_state_when_queued_records_are_restored(parallelism, tmp_path):
    def build(sink, parallelism):
        flow, stream = start(range(600))
        keyed = stream.key_by(lambda n: n % 20, parallelism=parallelism).map(int)
        keyed.stateful_map(lambda seen, n: ((seen or 0) + 1, (n, seen or 0))).sink(sink)
        return Job(flow, checkpoints=Checkpoints(tmp_path), batch_size=4, capacity=8)

    async with build(Gated(), 3) as job:
        await until_still(lambda: job.metrics().steps["source-1"].records_out)
        assert job.metrics().steps["stateful_map-1"].queued
        await job.checkpoint()
        await crash(job)
    async with build(sink := ListSink(), parallelism) as job:
        await job.wait()
    assert sorted(sink.items) == [(n, n // 20) for n in range(600)]
