import gzip
import random
from itertools import permutations

import pytest

from flowlet import Checkpoints, EventTime, Flow, StateError, StepError, agg, triggers, windows
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.testing import Harness
from tests.operations import changing, format_1

CACHES = pytest.mark.parametrize("cache_bytes", [1 << 20, 1])
EARLY = {"trigger": triggers.OnWatermark(triggers.Count(2))}
WINDOWS = {
    "tumbling": (windows.Tumbling(10), {}),
    "sliding": (windows.Sliding(12, 2), {}),
    "session": (windows.Session(1), {}),
    "session panes": (windows.Session(2), EARLY),
    "discarding": (windows.Sliding(6, 2), EARLY | {"accumulation": "discarding"}),
    "count": (windows.Count(3), {}),
    "sliding count": (windows.Count(11, 2), {}),
    "global": (windows.Global(), {}),
}
KINDS = [*WINDOWS, "table"]
# So long that slices which have left stay in the queue.
WINDOWS["long sliding"] = windows.Sliding(150, 1), {}


def flow_of(step):
    """Records are (key, second, amount)."""
    flow = Flow("test")
    step(flow.source(IterableSource([]), time=EventTime(1, unit="s"), name="in").key_by(0)).sink(ListSink(), name="out")
    return flow


def using(kind, aggregator, **options):
    if kind == "table":
        return flow_of(lambda keyed: keyed.aggregate(aggregator, name="step", **options).changes().map("new"))
    assigner, how = WINDOWS[kind]
    return flow_of(
        lambda keyed: keyed.window(assigner, **how).aggregate(aggregator, name="step", **options).map("value")
    )


async def results(kind, first, second, cache_bytes=1 << 20):
    """What comes after the change. Amounts are negative before it, and records are out of order."""
    draw, (span, step) = random.Random(kind), (170, 1) if kind == "long sliding" else (20, 3)
    async with Harness(first, watermarks="manual", cache_bytes=cache_bytes) as h:
        await h.send("in", *[(draw.choice("ab"), at // 2, -draw.randint(1, 9)) for at in range(0, 2 * span + 9, step)])
        await h.watermark("in", 1000 * (span - 3))
        await h.send("in", ("a", span - 7, -4))
        h.take("out")
        await h.restart(second)
        for now in range(span, span + 15, 5):
            await h.send("in", *[(draw.choice("ab"), now + draw.randint(-9, 3), draw.randint(1, 9)) for _ in range(6)])
            await h.watermark("in", 1000 * now)
        await h.end()
        return sorted(h.take("out"), key=repr)


def later(record):
    return record[2] if record[2] > 0 else None


class Share(agg.Aggregator):
    """Unless it is tolerant, its result fails while it is empty."""

    class Totals:
        total = count = 0

    def __init__(self, tolerant=False):
        self._tolerant = tolerant

    def create(self):
        return self.Totals()

    def add(self, totals, record):
        if record[2] > 0:
            totals.total, totals.count = totals.total + record[2], totals.count + 1
        return totals

    def merge(self, totals, other):
        if other.count:
            totals.total, totals.count = totals.total + other.total, totals.count + other.count
        return totals

    def result(self, totals):
        return None if self._tolerant and not totals.count else totals.total / totals.count


# Sliding windows have another kind of queue for each. A part that reads `later` is as if it had come with the change.
PARTS = {
    "running total": lambda fn: {},
    "two stacks": lambda fn: {"a_top": agg.Max(fn)},
    "all slices": lambda fn: {"a_sum": agg.Sum(fn), "z": agg.Fields(values=agg.Collect(lambda record: 0))},
}


def without_z(values):
    return sorted(({**value, "z": None} for value in values), key=repr)


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        *((kind, old, new) for kind in ("sliding", "sliding count") for old, new in permutations(PARTS, 2)),
        *(("long sliding", old, new) for old, new in permutations(["running total", "two stacks"])),
        pytest.param("long sliding", "two stacks", "all slices", marks=pytest.mark.soak),
    ],
)
async def test_a_queue_of_any_kind_goes_on_as_one_of_any_other(kind, old, new):
    def flow(name, fn):
        return using(kind, agg.Fields(n=agg.Count(), **PARTS[name](fn)))

    changed = await results(kind, flow(old, 2), flow(new, 2))
    expected = await results(kind, flow(new, later), None)
    assert without_z(changed) == without_z(expected) != []


@CACHES
@pytest.mark.parametrize("kind", KINDS)
async def test_parts_come_go_and_move_and_a_new_one_starts_empty(kind, cache_bytes, caplog):
    def new(fn):
        inner = agg.Fields(n=agg.Count(), a=agg.Min(fn))
        return using(kind, agg.Fields(sum=agg.Sum(2), inner=inner, mean=agg.Mean(fn), share=Share(tolerant=True)))

    old = agg.Fields(gone=agg.Max(2), inner=agg.Fields(b=agg.First(2), n=agg.Count()), sum=agg.Sum(2))
    changed = await results(kind, using(kind, old), new(2), cache_bytes)
    assert changed == await results(kind, new(later), None) != []
    assert "loses 'gone', 'inner.b', whose data is given up" in caplog.text


async def test_a_part_that_fails_on_an_accumulator_which_looks_empty_fails_the_job():
    with pytest.raises(StepError, match="ZeroDivisionError"):
        async with Harness(using("table", agg.Fields(part=Share()))) as h:
            await h.send("in", ("a", 0, 0))


async def test_migrate_cannot_leave_out_a_part_that_fails_while_it_is_empty():
    new = using("table", counts(a=Share()), migrate=lambda count: {"n": count})
    with pytest.raises(StepError, match=r"part 'a' starts empty.*ZeroDivisionError"):
        await results("table", using("table", agg.Count()), new)


async def test_a_retraction_repeats_the_result_as_it_was_shown():
    def flow(**parts):
        options = {"allowed_lateness": 60, "accumulation": "retracting"}
        figures = agg.Fields(n=agg.Count(), **parts)
        return flow_of(lambda keyed: keyed.window(windows.Tumbling(10), **options).aggregate(figures))

    async with Harness(flow()) as h:
        await h.send("in", ("a", 1, 1), ("b", 10, 1))
        await h.restart(flow(top=agg.Max(2)))
        await h.send("in", ("a", 2, 5))
        shown = [(each.value, each.retracted) for each in h.take("out")]
    assert shown == [({"n": 1}, False), ({"n": 1}, True), ({"n": 2, "top": 5}, False)]


def groups(aggregator, **options):
    def step(keyed):
        by_parity = keyed.aggregate(agg.Last(2), name="last").group_by(lambda row: row.value % 2, name="by")
        return by_parity.aggregate(aggregator, name="groups", **options).changes()

    return flow_of(step)


@CACHES
@pytest.mark.parametrize("old", [agg.Count(), agg.Fields(n=agg.Count(), top=agg.Min("value"), gone=agg.Sum("value"))])
async def test_a_groups_aggregate_is_made_anew_from_its_rows_and_can_retract_them(old, cache_bytes):
    new = agg.Fields(n=agg.Count(), top=agg.Max("value"), keys=agg.Collect("key"), kinds=agg.CountDistinct("value"))
    async with Harness(groups(old), cache_bytes=cache_bytes) as h:
        for records in ([("a", 0, 8), ("b", 0, 3), ("c", 0, 2)], [("d", 0, 6), ("b", 0, 2)], [("e", 0, 4)]):
            await h.send("in", *records)
            await h.restart()
        await h.restart(groups(new))
        assert await h.job.table("groups").get(0) == {"n": 5, "top": 8, "keys": list("acdbe"), "kinds": 4}
        await h.send("in", ("a", 0, 1))
        assert [change.new for change in h.take("out")[-2:]] == [
            {"n": 4, "top": 6, "keys": list("cdbe"), "kinds": 3},
            {"n": 1, "top": 1, "keys": ["a"], "kinds": 1},
        ]


async def test_the_tables_that_are_built_on_a_changed_one_get_its_new_rows():
    def flow(**parts):
        def step(keyed):
            figures = keyed.aggregate(agg.Fields(n=agg.Count(), **parts), name="figures")
            widths = figures.map_values(len, name="widths").group_by("value", name="by")
            return widths.aggregate(agg.Collect("key"), name="groups").changes()

        return flow_of(step)

    async with Harness(flow()) as h:
        await h.send("in", ("a", 0, 1))
        await h.restart(flow(top=agg.Max(2)))
        assert dict([row async for row in h.job.table("groups").items(fresh=True)]) == {2: ["a"]}


async def test_groups_that_can_read_only_the_new_rows_are_dropped_and_filled():
    def flow(part, **parts):
        def step(keyed):
            figures = keyed.aggregate(agg.Fields(n=agg.Count(), **parts), name="figures")
            figures.group_by(lambda row: 0, name="by").aggregate(agg.Sum(lambda row: row.value[part]), name="groups")
            return figures.changes()

        return flow_of(step)

    async with Harness(flow("n")) as h:
        await h.send("in", ("a", 0, 1))
        h.take("out")
        await h.restart(flow("since", since=agg.Count()), drop_state=["groups"])
        assert h.take("out") == []
        await h.send("in", ("a", 0, 1))
        assert await h.job.table("groups").get(0) == 1


async def test_a_groups_accumulators_are_converted_by_migrate():
    async with Harness(groups(agg.Count())) as h:
        await h.send("in", ("a", 0, 2))
        await h.restart(groups(agg.Count(), migrate=lambda count: count + 10))
        assert await h.job.table("groups").get(0) == 11


def sum_and_count(mean):
    return {"sum": mean[0] if mean[1] else None, "n": mean[1]}


@pytest.mark.parametrize("kind", KINDS)
async def test_migrate_allows_another_aggregator(kind):
    def new(fn, **options):
        return using(kind, agg.Fields(sum=agg.Sum(2), n=agg.Count(), top=agg.Max(fn)), **options)

    changed = await results(kind, using(kind, agg.Mean(2)), new(2, migrate=sum_and_count))
    assert changed == await results(kind, new(later), None) != []


@pytest.mark.parametrize("window", [None, windows.Sliding(12, 2)])
async def test_migrate_leads_from_reduce_to_an_aggregator_and_back(window):
    def flow(step):
        def build(keyed):
            amounts = keyed.map(2)
            return step(amounts.window(window)).map("value") if window else step(amounts).changes().map("new")

        return flow_of(build)

    summing = flow(lambda amounts: amounts.aggregate(agg.Sum(), name="step", migrate=int))
    reducing = flow(lambda amounts: amounts.reduce(lambda a, b: a + b, name="step", migrate=round))
    expected = await results("sliding", summing, None)
    assert await results("sliding", reducing, summing) == await results("sliding", summing, reducing) == expected


class Unmerging(changing.Visits):
    pass


def counts(**parts):
    return agg.Fields(n=agg.Count(), **parts)


@pytest.mark.parametrize(
    ("kind", "old", "new", "message"),
    [
        ("table", agg.Sum(2), agg.Max(2), "convert the accumulators with migrate="),
        ("table", agg.Count(), counts(), "convert the accumulators with migrate="),
        ("table", changing.Visits(), Unmerging(), "old name as an alias"),
        ("table", counts(a=agg.Sum(1)), counts(a=agg.Sum(2), b=agg.Count()), "give 'a' another name to start it empty"),
        ("table", counts(a=agg.TopK(1)), counts(a=agg.TopK(2)), "give 'a' another name"),
        ("tumbling", counts(a=counts()), counts(a=counts(b=Share())), "'a.b' starts empty.*ZeroDivisionError"),
        ("sliding", counts(), counts(a=Unmerging()), "only aggregators that have merge"),
        ("sliding count", counts(), counts(a=Unmerging()), "only aggregators that have merge"),
        ("sliding", counts(a=Unmerging()), counts(), "cannot be cut into slices"),
    ],
)
async def test_other_changes_are_refused(kind, old, new, message):
    with pytest.raises(StateError, match=f"step 'step'.*{message}"):
        await results(kind, using(kind, old), using(kind, new))


async def test_a_count_window_without_slices_may_gain_and_lose_parts_that_have_no_merge():
    async with Harness(using("sliding count", counts(a=Unmerging()))) as h:
        for parts in ({"a": Unmerging(), "b": Unmerging()}, {}):
            await h.send("in", *[("a", 0, 0)] * 3)
            await h.restart(using("sliding count", counts(**parts)))
        await h.send("in", *[("a", 0, 0)] * 8)
        assert [value["n"] for value in h.take("out")] == [2, 4, 6, 8, 10, 11, 11]


async def test_a_migrate_that_has_acted_lets_no_second_change_through():
    with pytest.raises(StateError, match="not float, which has acted already"):
        async with Harness(using("table", agg.Count())) as h:
            await h.send("in", ("a", 0, 5))
            await h.restart(using("table", agg.Sum(2), migrate=float))
            await h.send("in", ("a", 0, 5))
            assert h.take("out") == [1, 6.0]
            await h.restart(using("table", agg.Max(2), migrate=float))


@pytest.mark.parametrize("wrong", [tuple, lambda parts: {"typo": 1}])
async def test_a_migrate_must_give_the_parts_that_the_fields_has(wrong):
    with pytest.raises(StepError, match=r"for an agg\.Fields with the parts a, n: return a tuple"):
        await results("table", using("table", counts()), using("table", counts(a=agg.Count()), migrate=wrong))


async def test_a_part_may_be_renamed_too():
    old = counts(part=type("Hits", (changing.Visits,), {})())
    new = using("table", counts(part=changing.Visits()))
    assert await results("table", using("table", old), new) == await results("table", new, None)


async def test_a_store_of_format_1_may_change_its_parts(tmp_path, monkeypatch):
    (tmp_path / "state.mdb").write_bytes(gzip.decompress((format_1.FOLDER / "state.mdb.gz").read_bytes()))
    fields = agg.Fields
    monkeypatch.setattr(agg, "Fields", lambda most, count, **lost: fields(most=most, again=agg.Count(), count=count))
    figures = []
    for checkpoints in (None, Checkpoints(tmp_path)):
        flow, ledger = format_1.program(stuck=False)
        ledger.encode = lambda record: record
        await flow.run(checkpoints=checkpoints)
        results = [line[1] for line in ledger.lines if line[0] == "tumbling" and "again" in line[1].value]
        figures.append({(each.key, each.start_ms): each.value for each in results})
    whole, resumed = figures
    assert all(value | {"again": value["count"]} == whole[window] for window, value in resumed.items())
    assert {value["again"] == value["count"] for value in resumed.values()} == {True, False}
