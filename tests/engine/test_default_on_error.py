"""`Flow(name, on_error=...)`."""

import pytest

from flowlet import EventTime, Flow, FlowError, Job, StepError, agg, windows
from flowlet.connectors.memory import IterableSource

from .flows import collect


def numbers(on_error):
    flow = Flow("test", on_error=on_error)
    return flow, flow.source(IterableSource(["1", "two", "0"])).map(int, name="parse")


async def test_it_is_the_default_of_every_kind_of_step():
    flow = Flow("test", on_error="dead_letter")
    records = [("a", 0, 1), ("a", "never", 1), ([], 0, 1), ("a", 0, "text"), ("b", 0, 0)]
    keyed = flow.source(IterableSource(records), time=EventTime(1, unit="s"), name="in").key_by(0, name="keys")
    sums = keyed.window(windows.Session(1)).table(agg.Sum(2), name="sums")
    shares = sums.map_values(lambda total: 1 / total, name="shares")
    out = collect(shares.group_by(lambda row: "all").aggregate(agg.Count()).changes().map("new"))
    failed = collect(flow.dead_letters.map("step"))
    await flow.run()
    assert (out, sorted(failed)) == ([1], ["in", "keys", "shares", "sums windows"])


async def test_a_steps_own_option_comes_first():
    flow, parsed = numbers("skip")
    collect(parsed.map(lambda number: 1 / number, name="divide", on_error="fail"))
    with pytest.raises(StepError, match="'divide' failed on 0"):
        await flow.run()


def late_ones(letters, others):
    window = letters.assign_time(EventTime(lambda _: 0, unit="s")).window(windows.Tumbling(1))
    late = window.late.map(str, name="consumer")
    window.aggregate(agg.Count())
    return late


CONSUMERS = {
    "at once": lambda letters, others: letters.map(str, name="consumer"),
    "after a union": lambda letters, others: others.union(letters).map(str).map(str, name="consumer"),
    "by a lookup": lambda letters, others: (
        others.key_by(str).lookup(letters.key_by("step").aggregate(agg.Count())).map(str, name="consumer")
    ),
    "as late records": late_ones,
}


@pytest.mark.parametrize("on_error", ["skip", "dead_letter"])
@pytest.mark.parametrize("consume", CONSUMERS.values(), ids=CONSUMERS)
async def test_a_step_that_consumes_dead_letters_still_fails(on_error, consume):
    flow, parsed = numbers(on_error)
    collect(consume(flow.dead_letters, parsed), name="out")
    collect(parsed.map(str, name="beside"))
    await flow.run()
    policies = {node.name: node.on_error for node in flow._graph.nodes}
    assert [policies[name] for name in ("consumer", "out", "beside")] == ["fail", "fail", on_error]


def test_mistakes_are_refused():
    with pytest.raises(FlowError, match="a flow's on_error must be one of 'fail', 'skip', 'dead_letter'"):
        Flow("test", on_error="ignore")
    flow, parsed = numbers("dead_letter")
    collect(parsed)
    with pytest.raises(FlowError, match="nothing consumes them"):
        Job(flow)
