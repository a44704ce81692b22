"""Where steps run, who owns a split, and who is too far ahead."""

from collections import Counter

import pytest

from flowlet import EventTime, Flow, agg, windows
from flowlet.cluster import alignment
from flowlet.cluster.stores import deal
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource
from flowlet.connectors.memory import IterableSource
from flowlet.core.keys import key_group, worker_of_group
from flowlet.core.share import Share
from flowlet.plan.division import divide
from flowlet.plan.graph import graph_of
from flowlet.plan.planner import make_plan


def plan_of(build, workers=4, source=None):
    flow = Flow("divided")
    build(flow.source(source or JsonLinesSource("*.jsonl"), time=EventTime("ts", unit="ms"), name="in"))
    return make_plan(divide(graph_of(flow), Share(0, workers)))


def exchanges(plan):
    return [name.removeprefix("send ") for name, step in plan.steps.items() if step.node.kind == "send"]


def alone(plan):
    return [name for name, step in plan.steps.items() if not step.divided and step.node.kind != "receive"]


def test_one_worker_has_the_plan_of_a_job():
    assert not exchanges(plan_of(lambda s: s.key_by(0).sink(JsonLinesSink("out")), workers=1))


def test_records_stay_where_they_are_until_a_step_needs_them_elsewhere():
    plan = plan_of(lambda s: s.map(str).key_by(0).map(str).stateful_map(max).sink(JsonLinesSink("out")))
    assert exchanges(plan) == ["key_by-1 to map-2", "stateful_map-1 to sink-1"]
    assert alone(plan) == ["sink-1"]


def test_what_follows_an_undivided_source_is_spread_by_rebalance():
    plan = plan_of(lambda s: s.map(str).rebalance().map(str).for_each(print), source=IterableSource([]))
    assert alone(plan) == ["in", "map-1", "send map-1 to map-2"]


@pytest.mark.parametrize("keys", [range(10), [f"shard-{number}" for number in range(10)]])
def test_keys_that_differ_in_their_last_digit_reach_every_worker(keys):
    for workers in (2, 3, 4):
        assert len({worker_of_group(key_group(key), workers) for key in keys}) == workers


@pytest.mark.parametrize(
    ("assigner", "aggregator", "options", "reads_late", "combined"),
    [
        (windows.Tumbling(1), agg.Sum(1), {}, False, True),
        (windows.Sliding(2, every=1), agg.Count(), {}, False, True),
        (windows.Session(1), agg.Mean(1), {}, False, True),
        (windows.Tumbling(1), agg.Sum(1), {}, True, False),
        (windows.Tumbling(1), agg.Sum(1), {"on_error": "skip"}, False, False),
        (windows.Tumbling(1), agg.Collect(), {}, False, False),
        (windows.Count(5), agg.Sum(1), {}, False, False),
    ],
)
def test_partial_results_cross_where_they_can_change_nothing(assigner, aggregator, options, reads_late, combined):
    def build(stream):
        windowed = stream.key_by(0).window(assigner)
        windowed.aggregate(aggregator, **options).for_each(print)
        if reads_late:
            windowed.late.for_each(print)

    assert exchanges(plan_of(build)) == ["partials of " * combined + "key_by-1 to window-1"]


@pytest.mark.parametrize("workers", [2, 3, 5])
def test_splits_are_even_when_known_and_when_numbered(workers):
    named, numbered = ["east", "north", "south", "west", "up", "down"], [f"orders-{number}" for number in range(30)]
    share = Share(0, workers, deal({"in": set(named)}, plan_of(lambda s: s.for_each(print), workers)))
    for splits in (named, numbered):
        counts = Counter(share.owner("in", split) for split in splits)
        assert len(counts) == workers and max(counts.values()) - min(counts.values()) <= 1


def test_the_owners_of_later_splits_never_change():
    names = ["orders-0", "logs/2026-01-31.jsonl", "é", "", "9" * 30]
    assert [Share(0, 7).owner("in", name) for name in names] == [0, 6, 4, 0, 0]


def test_a_worker_waits_once_it_has_read_too_much_beyond_the_hindmost():
    leads, most = alignment.Leads(), alignment.MOST_LEAD_RECORDS
    assert not leads.too_long("in", 10, 0, others=0)
    assert not leads.too_long("in", 20, most, others=0)
    assert leads.too_long("in", 30, most + 1, others=0)
    assert not leads.too_long("in", 30, most + 1, others=10)
    assert not leads.too_long("in", 40, 9 * most, others=None)


def test_the_hindmost_worker_never_waits():
    leads = alignment.Leads()
    assert not any(leads.too_long("in", 10, read * alignment.MOST_LEAD_RECORDS, others=10) for read in range(5))
    standings = [alignment.Standing(fronts, {}) for fronts in ({"in": 5}, {}, {"in": 3, "other": 9})]
    assert alignment.all_together([*standings, None]).fronts == {"in": 3, "other": 9}
