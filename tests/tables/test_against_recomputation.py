"""After any input and any crash, every table is what a recomputation from all the records gives."""

import asyncio
from collections import defaultdict
from itertools import count

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from flowlet import Checkpoints, EventTime, Row, agg, triggers, windows
from flowlet.connectors.files import JsonLinesSink
from flowlet.connectors.memory import IterableSource
from flowlet.testing import Harness

from .flows import contents, log_changes, start

KEYS = [*range(6), "a", ("b", 1), None]
HOWS = "inner", "left", "right", "outer"
DELAY_MS, SIZE_MS, GAP_MS, KEEP_MS = 10**6, 10, 3, 7


def rank(row):
    return row.value, repr(row.key)


def by_key(pairs):
    grouped = defaultdict(list)
    for key, value in pairs:
        grouped[key].append(value)
    return grouped


def build_keyed(parallelisms, logged):
    flow, records = start()

    def named(name):
        return {"name": name, "parallelism": parallelisms()}

    keyed = records.key_by(0)
    sums = keyed.aggregate(agg.Sum(1), **named("sums"))
    positive = sums.filter(lambda row: row.value > 0, **named("positive"))
    odd = sums.map_values(lambda total: [total] if total % 2 else None, **named("odd"))
    figures = agg.Fields(
        n=agg.Count(),
        total=agg.Sum("value"),
        low=agg.Min("value"),
        high=agg.Max("value"),
        distinct=agg.CountDistinct("value"),
        top=agg.TopK(2, by=rank),
    )
    groups = positive.group_by(lambda row: row.value % 3, **named("by residue")).aggregate(figures, **named("groups"))
    sizes = groups.group_by(lambda row: row.value["n"], name="by size").aggregate(agg.Count(), **named("sizes"))
    seen = keyed.map(lambda record: [record[1]]).reduce(list.__iadd__, **named("seen"))
    joins = [positive.join(odd, how=how, **named(how)) for how in HOWS]
    for table in (sums, positive, odd, groups, sizes, seen, *joins) if logged else ():
        log_changes(table, f"log of {table._node.name}")
    probes = flow.source(IterableSource([]), name="probes").key_by(lambda key: key)
    probes.lookup(positive, **named("lookup")).sink(JsonLinesSink("found.jsonl"), name="found")
    return flow


def recompute_keyed(records):
    seen = dict(by_key(records))
    sums = {key: sum(numbers) for key, numbers in seen.items()}
    positive = {key: total for key, total in sums.items() if total > 0}
    odd = {key: [total] for key, total in sums.items() if total % 2}
    groups = {}
    for group, rows in by_key((total % 3, (total, repr(key), key)) for key, total in positive.items()).items():
        totals = [row[0] for row in rows]
        top = [Row(key, total) for total, _, key in sorted(rows, reverse=True)[:2]]
        groups[group] = {"n": len(rows), "total": sum(totals), "low": min(totals), "high": max(totals)}
        groups[group] |= {"distinct": len(set(totals)), "top": top}
    sizes = {size: len(members) for size, members in by_key((g["n"], g) for g in groups.values()).items()}
    keys = {"inner": positive.keys() & odd, "left": positive, "right": odd, "outer": positive | odd}
    joins = {how: {key: (positive.get(key), odd.get(key)) for key in keys[how]} for how in HOWS}
    return {"sums": sums, "positive": positive, "odd": odd, "groups": groups, "sizes": sizes, "seen": seen, **joins}


class Follower:
    """Rebuilds tables from their changes, each of which must start where the one before it ended."""

    def __init__(self):
        self.tables = defaultdict(dict)

    async def check(self, h, expected, logged):
        for name, rows in expected.items():
            assert await contents(h.job, name) == rows, name
            for key, old, new in h.take(f"log of {name}") if logged else ():
                assert self.tables[name].pop(key, None) == old != new
                if new is not None:
                    self.tables[name][key] = new
            assert not logged or self.tables[name] == rows, name


async def upset(h, random, rebuild):
    match random.choice([None, None, "restart", "crash", "rescale"]):
        case "restart":
            await h.restart()
        case "rescale":
            await h.restart(rebuild())
        case "crash":
            await h.crash()


async def compare_keyed(random, logged, options):
    def rebuild():
        return build_keyed(lambda: random.randint(1, 3), logged)

    sent, follower = [], Follower()
    async with Harness(rebuild(), **options) as h:
        for _ in range(random.randint(2, 5)):
            records = [(random.choice(KEYS), random.randint(-4, 5)) for _ in range(random.randint(1, 15))]
            sent += records
            await h.send("in", *records)
            await upset(h, random, rebuild)
            expected = recompute_keyed(sent)
            await follower.check(h, expected, logged=False)
            assert [await h.job.table("odd").get(key) for key in KEYS] == [expected["odd"].get(key) for key in KEYS]
        await follower.check(h, expected, logged)
        await h.send("probes", *KEYS)
        assert dict(h.take("found")) == {key: expected["positive"].get(key) for key in KEYS} | {None: None}


def build_windowed(parallelism, logged):
    flow, records = start(time=EventTime(1, unit="ms", delay=DELAY_MS / 1000))
    live = triggers.OnWatermark(early=triggers.Count(1))
    tumbling, session = windows.Tumbling(SIZE_MS / 1000), windows.Session(GAP_MS / 1000)
    tables = {}
    for name, assigner, trigger, keep in (
        ("closed", tumbling, None, None),
        ("live", tumbling, live, KEEP_MS / 1000),
        ("sessions", session, live, KEEP_MS / 1000),
    ):
        windowed = records.key_by(0).window(assigner, trigger=trigger)
        tables[name] = windowed.table(agg.Count(), keep=keep, name=name, parallelism=parallelism)
    tables["totals"] = tables["sessions"].group_by(lambda row: row.key[0]).aggregate(agg.Sum("value"), name="totals")
    for name, table in tables.items() if logged else ():
        log_changes(table, f"log of {name}")
    return flow


def recompute_windowed(records, watermark):
    counts = {key: len(members) for key, members in by_key(((k, t - t % SIZE_MS), t) for k, t in records).items()}
    sessions = {}
    for key, times in by_key(sorted(records, key=lambda record: record[1])).items():
        runs = [[times[0]]]
        for time in times[1:]:
            runs[-1].append(time) if time - runs[-1][-1] < GAP_MS else runs.append([time])
        sessions |= {(key, run[0]): len(run) for run in runs if run[-1] + GAP_MS + KEEP_MS > watermark}
    return {
        "closed": {key: n for key, n in counts.items() if key[1] + SIZE_MS <= watermark},
        "live": {key: n for key, n in counts.items() if key[1] + SIZE_MS + KEEP_MS > watermark},
        "sessions": sessions,
        "totals": {key: sum(ns) for key, ns in by_key((key[0], n) for key, n in sessions.items()).items()},
    }


async def compare_windowed(random, logged, options):
    def rebuild():
        return build_windowed(random.randint(1, 3), logged)

    sent, follower, watermarks = [], Follower(), count(0, random.randint(1, 12))
    async with Harness(rebuild(), **options) as h:
        watermark = next(watermarks)
        for _ in range(random.randint(2, 6)):
            records = [(random.choice("ab"), watermark + random.randint(0, 25)) for _ in range(random.randint(1, 10))]
            sent += records
            await h.send("in", *records)
            await h.watermark("in", watermark := next(watermarks))
            await upset(h, random, rebuild)
            await follower.check(h, expected := recompute_windowed(sent, watermark), logged=False)
        await follower.check(h, expected, logged)


runs = st.fixed_dictionaries(
    {
        "batch_size": st.sampled_from([1024, 3, 1]),
        "capacity": st.sampled_from([8192, 5, 1]),
        "chaining": st.booleans(),
        "cache_bytes": st.sampled_from([1, Checkpoints.cache_bytes]),
    }
)


def equals_a_recomputation(compare, examples):
    @settings(max_examples=examples, derandomize=True, deadline=None, phases=[Phase.generate])
    @given(st.randoms(use_true_random=True), st.booleans(), runs)
    def run(random, logged, options):
        asyncio.run(compare(random, logged, options))

    run()


@pytest.mark.parametrize("compare", [compare_keyed, compare_windowed])
def test_tables_equal_a_recomputation(compare):
    equals_a_recomputation(compare, 7)


@pytest.mark.soak
@pytest.mark.parametrize("compare", [compare_keyed, compare_windowed])
def test_tables_equal_a_recomputation_in_many_runs(compare):
    equals_a_recomputation(compare, 200)
