"""What sets it apart from stateful_map, whose operator it has."""

from random import Random

import polars as pl
import pytest

from flowlet import TTL, EventTime, Flow, StepError
from flowlet.testing import Harness
from tests.frames.parts import Pieces
from tests.process.flows import function
from tests.steps.flows import around, by_key, disordered, lived

with_or_without_ttl = pytest.mark.parametrize("ttl", [None, 60])


def flat(fn, ttl=None, **options):
    return around(lambda s: s.key_by(0).stateful_flat_map(fn, ttl, name="step", **options))


def in_threes(held, record):
    held = [*(held or ()), record[3]]
    return (None, held) if len(held) == 3 else (held, [])


@pytest.mark.parametrize("seed", range(3))
async def test_each_output_has_the_key_and_the_time_of_its_record(seed):
    records, held, expected = disordered(random := Random(seed), 60, 4, 5), {}, []
    for record in records:
        held[record[0]], outputs = in_threes(held.get(record[0]), record)
        expected += [(record[0], record[1], each) for each in outputs]
    witness = function(lambda output, ctx: ctx.emit((ctx.key, ctx.timestamp_ms, output)))

    def flow_with(parallelism):
        options = {"ttl": TTL(100, time="event"), "name": "step", "parallelism": parallelism}
        return around(lambda s: s.key_by(0).stateful_flat_map(in_threes, **options).process(witness))

    [out] = await lived(random, flow_with, records)
    assert by_key(out) == by_key(expected)


@with_or_without_ttl
async def test_a_call_that_fails_halfway_emits_nothing_and_sets_no_state(ttl):
    def count(seen, record):
        return (seen or 0) + 1, (((seen or 0), 6 // each) for each in record[2])

    async with Harness(flat(count, ttl, on_error="dead_letter")) as h:
        await h.send("in", ("a", 0, [1, 2]), ("a", 0, [3, 0]), ("a", 0, []), ("a", 0, [6]))
        assert h.take("out") == [(0, 6), (0, 3), (2, 1)]
        assert [each.record for each in h.take("dead")] == [("a", 0, [3, 0])]


@with_or_without_ttl
async def test_the_state_may_be_the_outputs_but_not_one_of_them(ttl):
    def so_far(held, record):
        (held := held or []).append(record[1])
        return held, [held] if record[1] == 9 else held

    async with Harness(flat(so_far, ttl)) as h:
        await h.send("in", *[("a", 1), ("a", 2)] * 3)
        assert h.take("out") == [each for size in range(1, 7) for each in ([1, 2] * 3)[:size]]
        with pytest.raises(StepError, match="emitted a list that is also its state"):
            await h.send("in", ("a", 9))


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, r"must return \(new state, outputs\), not None"),
        ((1, None), r"not \(1, None\): the outputs are a list"),
        ((1, [], 2), r"must return \(new state, outputs\)"),
        ((1, pl.DataFrame({"a": [1]})), r"return frame.to_dicts\(\) as the outputs"),
    ],
)
async def test_a_wrong_result_is_explained(returned, message):
    async with Harness(flat(lambda state, record: returned)) as h:
        with pytest.raises(StepError, match=message):
            await h.send("in", ("a", 0))


@pytest.mark.parametrize("cache_bytes", [1, 1 << 28])
async def test_migrate_converts_its_state(cache_bytes):
    async with Harness(flat(lambda state, record: (2, [])), cache_bytes=cache_bytes) as h:
        await h.send("in", ("a", 0))
        await h.restart(flat(lambda state, record: (None, state), migrate=range))
        await h.send("in", ("a", 0))
        assert h.take("out") == [0, 1]


async def test_frames_become_rows():
    rows = Flow("test").source(Pieces({"k": [1, 1, 2], "ts": [1, 0, 2]}), time=EventTime("ts", unit="ms"))
    repeated = rows.key_by("k").stateful_flat_map(lambda state, row: (None, [row["k"]] * row["ts"]))
    assert await repeated.collect() == [1, 2, 2]


async def test_a_type_for_state_changes_nothing_at_run_time():
    def on_record(record, ctx):
        ctx.value("last", type=int).set(record[1])
        ctx.list("all", 60, type=int).append(record[1])
        ctx.map("by", type=(int, str))[record[1]] = ctx.key
        ctx.emit((ctx.value("last").get(), list(ctx.list("all", 60)), dict(ctx.map("by"))))

    async with Harness(around(lambda s: s.key_by(0).process(function(on_record)))) as h:
        await h.send("in", ("a", 1))
        assert h.take("out") == [(1, [1], {1: "a"})]
