"""A flow's length is not bounded by Python's stack."""

import asyncio
import inspect
import sys

import pytest

from flowlet import Checkpoints, EventTime, Flow, StepError, agg, windows
from flowlet.cli.plan import _as_mermaid, _as_text
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.plan.graph import graph_of
from flowlet.plan.planner import make_plan
from flowlet.testing import Harness

STEPS = 1100


def timed(flow, items=(), **options):
    return flow.source(IterableSource(items), time=EventTime(int, unit="s"), **options)


def lengthened(stream, steps=STEPS):
    for _ in range(steps):
        stream = stream.filter(bool)
    return stream


def test_a_long_chain_runs_from_a_deep_stack_as_one_task(tmp_path):
    flow, out = Flow("long"), ListSink()
    lengthened(timed(flow, [1, 2, 11])).window(windows.Tumbling(10)).aggregate(agg.Count()).sink(out)

    def run_below(frames):
        return run_below(frames - 1) if frames else asyncio.run(flow.run(checkpoints=Checkpoints(tmp_path)))

    run_below(sys.getrecursionlimit() - len(inspect.stack(0)) - 150)
    assert [result.value for result in out.items] == [2, 1]
    plan = make_plan(graph_of(flow))
    assert len(plan.heads[0].chain) == STEPS + 1
    assert min(len(list(_as_text(plan))), len(list(_as_mermaid(plan)))) > STEPS
    assert "filter" in repr(plan.heads[0].chain[-1])


async def test_every_branch_of_a_long_chain_gets_records_and_watermarks_in_order():
    flow = Flow("branches")
    stream, names = timed(flow, name="in"), ["a", "b", "c"]
    for name in names:
        stream = lengthened(stream, 13)
        window = lengthened(stream, 21).window(windows.Tumbling(10))
        window.aggregate(agg.Collect()).map("value").union(window.late).sink(ListSink(), name=name)
    async with Harness(flow) as h:
        await h.send("in", 1, 2, 11)
        await h.restart()
        await h.send("in", 3)
        await h.send("in", 12, 21)
        assert [h.take(name) for name in names] == [[[1, 2], 3, [11, 12]]] * 3


async def test_a_failure_deep_in_a_chain_names_its_step():
    flow = Flow("failing")
    lengthened(timed(flow, [1]), 30).map(lambda number: number / 0, name="divide").sink(ListSink())
    with pytest.raises(StepError, match="'divide'"):
        await flow.run()


def test_dead_letters_may_take_a_long_way():
    flow = Flow("dead letters")
    timed(flow).map(abs, on_error="dead_letter").sink(ListSink())
    lengthened(flow.dead_letters).sink(ListSink())
    assert len(make_plan(graph_of(flow)).steps) > STEPS
