"""Every aggregator on None, NaN, infinities and extreme numbers: in any order, merged, stored and retracted."""

import math
from collections import defaultdict
from random import Random

import duckdb
import pytest

from flowlet import agg, windows
from flowlet.state import codec
from flowlet.testing import Harness
from tests.tables.flows import start

from .flows import windowed

# Values are text, so that each NaN is an object of its own and DuckDB gets it as it is. "" is None.
KINDS = {
    "DOUBLE": (float, ["nan", "inf", "-inf", "0.0", "-0.0", "0.1", "1", "-2.5", "1e20", "-1e20", "1e300", "5e-324"]),
    "HUGEINT": (int, ["0", "1", "-1", "7", str(2**53 + 1), str(2**63), str(-(2**63) - 1), str(2**100)]),
}
DATABASE = duckdb.connect(config={"threads": 1})
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(1, 30))]

# By name: the aggregator of what `of` reads, and the same in SQL. `n` is the order of the records.
AGGREGATES = {
    "count": (lambda of: agg.Count(), "count(*)"),
    "sum": (agg.Sum, "sum(x)"),
    "mean": (agg.Mean, "avg(x)"),
    "min": (agg.Min, "min(x)"),
    "max": (agg.Max, "max(x)"),
    "max of pairs": (
        lambda of: agg.Max(lambda record: None if of(record) is None else (of(record), 1)),
        "max((x, 1)) filter (x is not null)",
    ),
    "distinct": (agg.CountDistinct, "count(distinct x) + max((x is null)::int)"),
    "distinct pairs": (lambda of: agg.CountDistinct(lambda record: (of(record), 1)), "count(distinct (x, 1))"),
    "top": (lambda of: agg.TopK(3, of), "coalesce(max(x, 3), [])"),
    "first": (agg.First, "first(x order by n)"),
    "last": (agg.Last, "last(x order by n)"),
    "collect": (agg.Collect, "list(x order by n)"),
}


def all_at_once(of):
    return agg.Fields(**{name: make(of) for name, (make, _) in AGGREGATES.items()})


def some_values(random, kind, count):
    """From a few of the choices, or nearly every sum would be NaN."""
    parse, choices = KINDS[kind]
    few = random.sample(["", "", "", *choices], random.randint(1, 4))
    return [parse(text) if text else None for text in random.choices(few, k=count)]


def by_duckdb(kind, cases):
    rows = [(case, n, value) for case, values in enumerate(cases) for n, value in enumerate(values)]
    text = ",".join(f"{case} {n} {value}" for case, n, value in rows)
    query = f"""
        with cells as (select string_split(unnest(string_split(?, ',')), ' ') as cell),
        rows as (select cell[1]::int as id, cell[2]::int as n, nullif(cell[3], 'None')::{kind} as x from cells)
        select {", ".join(sql for _, sql in AGGREGATES.values())} from rows group by id order by id"""
    return [dict(zip(AGGREGATES, row)) for row in DATABASE.execute(query, [text]).fetchall()]


def comparable(value):
    if isinstance(value, list | tuple):
        return [comparable(part) for part in value]
    return "NaN" if value != value else value


def check(kind, of, cases):
    """Each case is the values, and the results by name."""
    assert cases
    for (values, results), expected in zip(cases, by_duckdb(kind, [values for values, _ in cases]), strict=True):
        for name, result in results.items():
            wanted = expected[name]
            if name == "top":
                result = [of(record) for record in result]
            if name in ("sum", "mean") and isinstance(wanted, float) and math.isfinite(wanted):
                # Floats are added in another order. Only the values that are there may excuse a difference.
                assert abs(result - wanted) <= 1e-14 * sum(abs(value or 0) for value in values) + 1e-323, (name, values)
            else:
                assert comparable(result) == comparable(wanted), (name, values)


def third(record):
    return record[2]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", SEEDS)
def test_added_in_any_order_stored_and_merged(seed, kind):
    random, cases = Random(seed), []
    for _ in range(60):
        values = some_values(random, kind, random.randint(1, 7))
        records, results = [(None, time, value) for time, value in enumerate(values)], {}
        for name, (make, _) in AGGREGATES.items():
            aggregator = make(third)
            parts = [aggregator.create() for _ in range(3)]
            for record in random.sample(records, len(records)):
                parts.append(aggregator._add_at(parts.pop(random.randrange(3)), record, record[1]))
            first, second, last = (codec.decode(codec.dumps(part), "step") for part in parts)
            results[name] = aggregator.result(aggregator.merge(first, aggregator.merge(second, last)))
        cases.append((values, results))
    check(kind, third, cases)


WINDOWS = {
    "tumbling": (windows.Tumbling(0.01), {}),
    "sliding": (windows.Sliding(0.012, 0.004), {}),
    "session": (windows.Session(0.004), {}),
    "panes": (windows.Session(0.004), {"allowed_lateness": 1}),
}


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("seed", SEEDS)
async def test_in_windows_across_a_restart(seed, window):
    """Alone, several aggregators take a quicker path than in Fields."""
    random, kind, (assigner, options) = Random(f"{seed} {window}"), "DOUBLE", WINDOWS[window]
    records = [
        (key, time, value)
        for key in range(6)
        for time, value in zip(sorted(random.sample(range(30), 10)), some_values(random, kind, 10))
    ]

    def each_and_all(window):
        alone = [
            window.aggregate(make(third)).map(lambda r, name=name: (r, {name: r.value}))
            for name, (make, _) in AGGREGATES.items()
        ]
        return window.aggregate(all_at_once(third)).map(lambda r: (r, r.value)).union(*alone)

    shuffled = random.sample(records, len(records))
    async with Harness(windowed(assigner, each_and_all, delay_ms=100, **options)) as h:
        await h.send("in", *shuffled[:30])
        await h.restart()
        await h.send("in", *shuffled[30:])
        await h.end()
        results = defaultdict(list)
        for r, by_name in h.take("out"):
            results[r.key, r.start_ms, r.end_ms].append(by_name)
    cases = []
    for (key, start_ms, end_ms), alone in results.items():
        assert len(alone) == len(AGGREGATES) + 1
        values = [value for own, time, value in records if own == key and start_ms <= time < end_ms]
        cases += [(values, each) for each in alone]
    check(kind, third, cases)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", SEEDS)
async def test_in_groups_whose_rows_change_move_and_go(seed, kind):
    def of(row):
        return row.value[2]

    random, (flow, stream) = Random(seed), start()
    latest = stream.key_by(0).aggregate(agg.Last(1), name="latest")
    groups = latest.group_by(lambda row: row.value[0], name="by").aggregate(all_at_once(of), name="groups")
    rows, cases = {}, []
    async with Harness(flow) as h:
        for turn in range(120):
            if turn % 8 == 0:
                values = some_values(random, kind, 8)
            if turn % 50 == 49:
                await h.restart()
            key, value = random.randrange(6), values.pop()
            row = None if random.random() < 0.15 else (random.randrange(2), turn, value)
            await h.send("in", (key, row))
            rows.pop(key, None)
            rows[key] = row
            for group in range(2):
                present = [row[2] for row in rows.values() if row and row[0] == group]
                result = await h.job.table(groups).get(group)
                assert (result is None) == (not present)
                if present:
                    cases.append((present, result))
    check(kind, of, cases)
