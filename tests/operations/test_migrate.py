import sys
from collections import namedtuple
from dataclasses import make_dataclass
from decimal import Decimal
from enum import Enum

import pytest

from flowlet import EventTime, Flow, FlowError, StateError, StepError, agg, windows
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.testing import Harness
from tests.checkpoints.parts import at_rest, finish, job_in, numbered, stored
from tests.helpers import Gated, Scripted, crash, until

CACHES = pytest.mark.parametrize("cache_bytes", [1 << 20, 1])


def flow_of(step):
    """Records are (key, second)."""
    flow = Flow("test")
    step(flow.source(IterableSource([]), time=EventTime(1, unit="s"), name="in").key_by(0)).sink(ListSink(), name="out")
    return flow


def boxed(count):
    return [count]


def doubled(box):
    return [2 * box[0]]


def count_plain(seen, _):
    return ((seen or 0) + 1,) * 2


def count_boxed(box, _):
    seen = box[0] + 1 if box else 1
    return [seen], seen


def counting(fn, **options):
    return flow_of(lambda keyed: keyed.stateful_map(fn, name="count", **options))


@CACHES
async def test_a_migration_acts_once_and_one_of_another_name_acts_next(cache_bytes):
    async with Harness(counting(count_plain), cache_bytes=cache_bytes) as h:
        await h.send("in", *[(key, 0) for key in range(20)])
        await h.restart(counting(count_boxed, migrate=boxed, parallelism=2))
        await h.crash()
        await h.restart()
        await h.send("in", (0, 0))
        await h.restart(counting(count_boxed, migrate=doubled))
        await h.send("in", (0, 0), (19, 0))
        assert h.take("out")[20:] == [2, 5, 3]


async def test_state_that_began_with_the_migration_is_not_converted():
    async with Harness(counting(count_boxed, migrate=boxed)) as h:
        await h.send("in", ("a", 0))
        await h.restart()
        await h.send("in", ("a", 0))
        assert h.take("out") == [1, 2]


async def test_a_class_that_no_longer_fits_comes_as_its_old_fields(monkeypatch):
    def release(field):
        cls = make_dataclass("Tally", [field], frozen=True, slots=True)
        cls.__module__ = __name__
        monkeypatch.setattr(sys.modules[__name__], "Tally", cls, raising=False)
        return cls

    old = release("n")
    async with Harness(counting(lambda tally, _: (old(5), None))) as h:
        await h.send("in", ("a", 0))
        await h.restart()
        await crash(h.job)
        new = release("total")
        h._flow = h._rewire(counting(lambda tally, _: (tally, tally.total)))
        with pytest.raises(StateError, match="migrate="):
            await h.crash()
        h._flow = h._rewire(counting(lambda tally, _: (tally, tally.total), migrate=lambda stored: new(stored.n)))
        await h.crash()
        await h.send("in", ("a", 0))
        assert h.take("out") == [None, 5]


@pytest.mark.parametrize("bad", [lambda seen: 1 / 0, lambda seen: None])
async def test_a_failed_or_unconfirmed_migration_leaves_the_state_as_it_was(tmp_path, bad):
    source, sink = Scripted(), ListSink()
    source.add("a")
    async with job_in(tmp_path, numbered(source, sink)) as job:
        await at_rest(job)
    before = stored(tmp_path)
    with pytest.raises(StepError, match="'stateful_map-1' failed on 1"):
        await job_in(tmp_path, numbered(source, sink, migrate=bad)).__aenter__()
    assert stored(tmp_path) == before
    async with job_in(tmp_path, numbered(source, sink, migrate=boxed)) as job:
        await crash(job)
    source.add("a")
    async with job_in(tmp_path, numbered(source, sink)) as job:
        await at_rest(job)
    assert sink.items == [("a", 1), ("a", 2)]
    assert {address[:5] for address in stored(tmp_path)[1]} == {address[:5] for address in before[1]}


def tally(wrap, unwrap):
    class Tally(agg.Aggregator):
        def create(self):
            return wrap(0)

        def add(self, accumulator, record):
            return wrap(unwrap(accumulator) + 1)

        def merge(self, accumulator, other):
            return wrap(unwrap(accumulator) + unwrap(other))

        def result(self, accumulator):
            return unwrap(accumulator)

    return Tally()


STEPS = {
    "tumbling": lambda keyed, *a, **o: keyed.window(windows.Tumbling(10)).aggregate(*a, **o),
    "sliding": lambda keyed, *a, **o: keyed.window(windows.Sliding(12, 2)).aggregate(*a, **o),
    "session": lambda keyed, *a, **o: keyed.window(windows.Session(2)).aggregate(*a, **o),
    "panes": lambda keyed, *a, **o: keyed.window(windows.Tumbling(10), allowed_lateness=1).aggregate(*a, **o),
    "table": lambda keyed, *a, **o: keyed.aggregate(*a, **o).changes(),
    "window table": lambda keyed, *a, **o: keyed.window(windows.Tumbling(10)).table(*a, **o).changes(),
}


@CACHES
@pytest.mark.parametrize("kind", STEPS)
async def test_every_accumulator_is_converted(kind, cache_bytes):
    async def results(upgrade):
        first = flow_of(lambda keyed: STEPS[kind](keyed, tally(int, int)))
        async with Harness(first, watermarks="manual", cache_bytes=cache_bytes) as h:
            await h.send("in", *[("a", second) for second in (1, 3, 5, 8, 9, 14, 19)])
            await h.watermark("in", 6000)
            await h.send("in", ("a", 5))
            await h.restart(upgrade)
            await h.send("in", ("a", 9), ("a", 15))
            await h.end()
            return h.take("out")

    upgraded = flow_of(lambda keyed: STEPS[kind](keyed, tally(boxed, lambda box: box[0]), migrate=boxed))
    assert await results(upgraded) == await results(None) != []


@CACHES
@pytest.mark.parametrize(("migrate", "expected"), [(str, ("2", ["2"], {"k": "2"})), ({"l": str}, (2, ["2"], {"k": 2}))])
async def test_values_lists_and_maps_are_converted_all_or_by_name(cache_bytes, migrate, expected):
    class Keep:
        def on_record(self, record, ctx):
            if record[1]:
                ctx.value("v").set(record[1])
                ctx.list("l").append(record[1])
                ctx.map("m")["k"] = record[1]
            else:
                ctx.list("l").popleft()
                ctx.emit((ctx.value("v").get(), list(ctx.list("l")), dict(ctx.map("m"))))

    async with Harness(flow_of(lambda keyed: keyed.process(Keep())), cache_bytes=cache_bytes) as h:
        await h.send("in", ("a", 1), ("a", 2))
        await h.restart(flow_of(lambda keyed: keyed.process(Keep(), migrate=migrate)))
        await h.send("in", ("a", 0))
        assert h.take("out") == [expected]


def test_a_step_without_values_of_the_users_refuses_it():
    with pytest.raises(FlowError, match="'map-1': map takes no migrate"):
        flow_of(lambda keyed: keyed.map(str, migrate=boxed))


def in_cents(sale):
    sale["price"] *= 100
    return sale


class Sales:
    """Keeps one object twice in a list, and once as a value."""

    def on_record(self, record, ctx):
        if record[1]:
            sale = {"price": record[1]}
            ctx.list("all").append(sale)
            ctx.list("all").append(sale)
            ctx.value("last").set(dict(sale))
        else:
            ctx.emit(([sale["price"] for sale in ctx.list("all")], ctx.value("last").get()["price"]))


async def prices_after(*releases):
    async with Harness(flow_of(lambda keyed: keyed.process(Sales()))) as h:
        await h.send("in", ("a", 1))
        for migrate in releases:
            await h.restart(flow_of(lambda keyed: keyed.process(Sales(), migrate=migrate)))  # noqa: B023
        await h.send("in", ("a", 0))
        return h.take("out")[0]


@pytest.mark.parametrize(
    "releases",
    [
        [in_cents],
        [in_cents, None, in_cents],
        [in_cents, dict, in_cents],
        [{"last": in_cents}, {"last": in_cents, "all": in_cents}],
        [{"last": in_cents}, in_cents],
        [in_cents, {"last": in_cents}],
    ],
    ids=["shared object", "removed and back", "rolled back", "one more state", "one then all", "all then one"],
)
async def test_no_value_is_converted_twice_by_one_function(releases):
    assert await prices_after(*releases) == ([100, 100], 100)


async def test_a_migration_that_does_less_than_it_seems_to_says_so(caplog):
    assert await prices_after({"lats": dict}, lambda sale: sale, lambda sale: in_cents(sale)) == ([1, 1], 1)
    assert "no state called 'lats'" in caplog.text and "called <lambda> has converted" in caplog.text


async def test_a_window_that_was_half_fired_from_disk_goes_on_where_it_was(tmp_path):
    def counts(sink, aggregator, **options):
        flow = Flow("test")
        keyed = flow.source(source, time=EventTime(1, unit="s")).key_by(0)
        keyed.window(windows.Tumbling(10)).aggregate(aggregator, **options).map(lambda r: (r.key, r.value)).sink(sink)
        return flow

    source, sink = Scripted(), Gated()
    source.add(*[(key, 0) for key in range(200)])
    async with job_in(tmp_path, counts(sink, tally(int, int)), cache_bytes=1) as job:
        await at_rest(job)
        await job.checkpoint()
        source.end()
        await until(lambda: sink.calls)
        await at_rest(job)
        await job.checkpoint()
        await crash(job)
    sink.gate.set()
    await finish(job_in(tmp_path, counts(sink, tally(boxed, lambda box: box[0]), migrate=boxed)))
    assert sorted(sink.items) == [(key, 1) for key in range(200)]


REDUCES = {
    "table": lambda keyed, *a, **o: keyed.reduce(*a, **o).changes().map("new"),
    "tumbling": lambda keyed, *a, **o: keyed.window(windows.Tumbling(10)).reduce(*a, **o).map("value"),
    "sliding": lambda keyed, *a, **o: keyed.window(windows.Sliding(12, 2)).reduce(*a, **o).map("value"),
}


@pytest.mark.parametrize("kind", REDUCES)
async def test_the_migration_of_a_reduce_is_given_its_value(kind):
    def program(form, **options):
        def step(keyed):
            return REDUCES[kind](keyed.map(lambda record: form(record[1])), lambda a, b: a + b, name="sum", **options)

        return flow_of(step)

    async def results(upgrade):
        async with Harness(program(int), watermarks="manual") as h:
            await h.send("in", *[("a", second) for second in (1, 3, 5, 8)])
            await h.watermark("in", 6000)
            h.take("out")
            await h.restart(upgrade)
            await h.send("in", ("a", 9))
            await h.end()
            return h.take("out")

    converted = await results(program(Decimal, migrate=Decimal))
    assert converted == await results(None) and {type(value) for value in converted} == {Decimal}


@CACHES
async def test_a_removed_member_may_be_a_dicts_key_but_may_not_be_left_in_the_state(tmp_path, monkeypatch, cache_bytes):
    def release(members):
        monkeypatch.setattr(sys.modules[__name__], "Status", Enum("Status", members, module=__name__), raising=False)
        return sys.modules[__name__].Status

    def renamed(tally):
        return {new[status.name.replace("PAID", "SETTLED")]: count for status, count in tally.items()}

    def job(fn, **options):
        return job_in(tmp_path, numbered(source, sink, fn, **options), cache_bytes=cache_bytes)

    old, source, sink = release("OPEN PAID"), Scripted(), ListSink()
    source.add("a")
    async with job(lambda tally, _: ({old.PAID: 5}, None)) as first:
        await at_rest(first)
    new = release("OPEN SETTLED")
    source.add("a")
    source.end()
    with pytest.raises(StepError, match=r"migrate left .*name='PAID'"):
        await finish(job(lambda tally, _: (tally, dict(tally)), migrate=dict))
    await finish(job(lambda tally, _: (tally, dict(tally)), migrate=renamed))
    assert sink.items == [None, {new.SETTLED: 5}]


async def test_keys_whose_class_has_changed_are_refused(tmp_path, monkeypatch):
    def release(fields):
        monkeypatch.setattr(sys.modules[__name__], "Spot", namedtuple("Spot", fields, module=__name__), raising=False)
        return sys.modules[__name__].Spot

    source = Scripted()
    source.add(release("x y")(1, 2))
    async with job_in(tmp_path, numbered(source, ListSink())) as job:
        await at_rest(job)
    release("y x")
    with pytest.raises(StateError, match="migrate converts only values"):
        await job_in(tmp_path, numbered(source, ListSink(), migrate=boxed)).__aenter__()
