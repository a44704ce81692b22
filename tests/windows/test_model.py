"""Each key's results and late records are the model's, however the job is cut up and wherever it crashes."""

import asyncio
import os
from contextlib import nullcontext
from operator import itemgetter

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from flowlet import agg, triggers, windows
from flowlet.testing import Harness

from .flows import Mergeable, Unmergeable, cramped, tables_of, windowed
from .model import Case, Model, Rule

EXAMPLES = int(os.environ.get("EXAMPLES", "12"))


def values(records):
    return [record[2] for record in records]


def merged_in_place(one, other):
    one[2].extend(other[2])
    one[2].sort()
    return one


# Each with what it should make of a window's records in time order. Between them they use every kind of slice queue.
AGGREGATES = {
    "count": (agg.Count(), len),
    "distinct": (agg.CountDistinct(2), lambda records: len(set(values(records)))),
    "sum": (agg.Sum(2), lambda records: sum(values(records))),
    "collect": (agg.Collect(), list),
    "bounded": (
        agg.Fields(first=agg.First(), last=agg.Last(), low=agg.Min(2), top=agg.TopK(2, 2)),
        lambda records: {
            "first": records[0],
            "last": records[-1],
            "low": min(values(records)),
            "top": sorted(records, key=lambda record: -record[2])[:2],
        },
    ),
    "reduce": (
        lambda window: window.reduce(merged_in_place, name="window"),
        lambda records: sorted(values(records)),
    ),
    "the user's": (Mergeable(), lambda records: sorted(values(records))),
    "without merge": (Unmergeable(), lambda records: sorted(values(records))),
}

RULES = st.builds(Rule, st.just("count"), st.integers(1, 3)) | st.builds(
    Rule, st.sampled_from(["event", "processing"]), st.integers(2, 12)
)


@st.composite
def cases(draw, kind, plain):
    size, second = {
        "tumbling": (st.integers(1, 25), st.integers(-30, 30)),
        "sliding": (st.integers(3, 30), st.integers(1, 7)),
        "session": (st.integers(2, 14), st.just(0)),
        "count": (st.integers(1, 12), st.integers(1, 5)),
        "global": (st.just(0), st.just(0)),
    }[kind]
    in_time = kind not in ("count", "global")
    clock = in_time and draw(st.integers(0, 5)) == 5
    firing = {}
    if not plain:
        at_end = draw(st.integers(0, 2)) < 2
        early = draw(st.none() | RULES if at_end else RULES)
        firing = {
            "at_end": at_end,
            "early": early,
            "late": draw(RULES | st.none()) if at_end else early,
            "lateness": draw(st.sampled_from([9, 0, 1, 30])) if in_time and not clock else 0,
            "accumulation": draw(st.sampled_from(["retracting", "discarding", "accumulating"])),
        }
    return Case(kind, draw(size), draw(second), clock, delay=draw(st.sampled_from([4, 0, 25])), **firing)


def trigger_of(rule):
    if rule is None:
        return None
    return triggers.Count(rule.amount) if rule.kind == "count" else triggers.Every(rule.amount / 1000, time=rule.kind)


def window_of(case):
    """The assigner and the options of `window`."""
    assigner = {
        "tumbling": lambda: windows.Tumbling(case.size / 1000, offset=case.second / 1000),
        "sliding": lambda: windows.Sliding(case.size / 1000, case.second / 1000),
        "session": lambda: windows.Session(case.size / 1000),
        "count": lambda: windows.Count(case.size, case.second),
        "global": windows.Global,
    }[case.kind]()
    early, late = trigger_of(case.early), trigger_of(case.late)
    return assigner, {
        "time": "processing" if case.clock else "event",
        "trigger": triggers.OnWatermark(early, late) if case.at_end else early,
        "allowed_lateness": case.lateness / 1000,
        "accumulation": case.accumulation,
    }


def flow_of(case, finish, keyed, parallelism):
    assigner, options = window_of(case)
    return windowed(assigner, finish, keyed=keyed, delay_ms=case.delay, parallelism=parallelism, **options)


def script_of(random, keys):
    """Chunks of disordered records, between waits, crashes and restarts with a new parallelism."""
    time = random.choice([-40, 200, 470])
    for _ in range(random.randint(3, 6)):
        records = []
        for _ in range(random.choice([1, 6, 25])):
            time += random.choice([0, 1, 1, 2, 3, 12])
            records.append((random.choice(keys), time - random.choice([0, 0, 2, 6, 15, 40]), random.randint(0, 9)))
        yield "send", records
        yield random.choice([("wait", 1), ("wait", 7), ("wait", 16), ("crash", 0), ("restart", random.randint(1, 3))])


async def compare(case, aggregate, script, keyed, parallelism, **options):
    finish, result = AGGREGATES[aggregate]
    reducing = aggregate == "reduce"
    model = Model(case, result)
    async with Harness(flow_of(case, finish, keyed, parallelism), **options) as h:

        def check():
            out = [
                (
                    r.key,
                    (r.start_ms, r.end_ms) if case.in_time else None,
                    r.value[2] if reducing else r.value,
                    r.timing,
                    r.retracted,
                )
                for r in h.take("out")
            ]
            late = [(key, time, value[0] if reducing else value) for key, time, value in h.take("late")]
            for got, expected in ((out, model.out), (late, model.late)):
                order = itemgetter(0) if keyed else lambda row: 0
                assert sorted(got, key=order) == sorted(expected, key=order)
                expected.clear()

        for action, argument in script:
            if action == "send":
                await h.send("in", *[(key, time, [value] if reducing else value) for key, time, value in argument])
                for record in argument:
                    model.send(record)
            elif action == "wait":
                await h.advance(argument / 1000)
                model.wait(argument)
            else:
                await (h.crash() if action == "crash" else h.restart(flow_of(case, finish, keyed, argument)))
            check()
        tables = tables_of(h.job)
        await h.end()
        model.end()
        check()
        if case.kind != "count":
            assert not any(table.changed or table.saved for table in tables)


@pytest.mark.parametrize(
    ("kind", "plain"),
    [(kind, False) for kind in ("tumbling", "sliding", "session", "count", "global")]
    + [(kind, True) for kind in ("tumbling", "sliding", "session", "count")],
)
@settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(data=st.data(), random=st.randoms(use_true_random=True))
def test_windows_agree_with_a_record_by_record_model(kind, plain, data, random):
    case = data.draw(cases(kind, plain))
    aggregate = random.choice([name for name in AGGREGATES if (kind, name) != ("session", "without merge")])
    keyed = random.random() < 0.85
    options = {
        "parallelism": random.randint(1, 3),
        "batch_size": random.choice([1, 2, 7, 1024, 1024]),
        "capacity": random.choice([1, 3, 8192, 8192]),
        "chaining": random.random() < 0.5,
        "cache_bytes": random.choice([1, 1 << 28]),
    }
    with cramped() if random.random() < 0.5 else nullcontext():
        asyncio.run(compare(case, aggregate, list(script_of(random, "abc" if keyed else [None])), keyed, **options))
