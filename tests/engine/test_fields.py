"""Fields that stand for functions: nested ones, and what is said of one that is missing."""

import pickle
from collections import defaultdict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest

from flowlet import EventTime, FlowError, StateError, StepError, agg, field, windows
from flowlet.connectors.payloads import reader_of
from flowlet.testing import Harness

from .flows import collect, start, through

Pair = namedtuple("Pair", "user ts")


@dataclass(slots=True)
class Click:
    user: object
    ts: int = 0


def test_a_path_reads_items_attributes_and_indexes_in_any_mixture():
    user = {"id": 1}
    records = [{"user": user}, Click(user), Pair(SimpleNamespace(id=1), 0), MappingProxyType({"user": user})]
    records += [{"user": defaultdict(lambda: 1)}, {"user": SimpleNamespace(id=1)}]
    read = field("user", "id")
    assert [read(record) for record in records * 2] == [1] * 12
    assert field("a.b", -1, 0)({"a.b": ["x", "yz"]}) == "y"
    assert repr(pickle.loads(pickle.dumps(read))) == 'field("user", "id")'


@pytest.mark.parametrize("path", [(), ("user", None), (True,), (["user", "id"],), ("user", len)])
def test_a_path_is_made_of_names_and_indexes(path):
    with pytest.raises(FlowError, match="field needs names or indexes"):
        field(*path)


def rows(stream):
    return stream.key_by("ts").aggregate(agg.Last())


def news(table):
    return table.changes().map("new")


# How each place that takes a field is used, and what it makes of the record whose nested field is `value`.
PLACES = {
    "map": (lambda s, f: s.map(f), 7, 7),
    "filter": (lambda s, f: s.filter(f).map("ts"), 7, 0),
    "flat_map": (lambda s, f: s.flat_map(f), [7], 7),
    "split": (lambda s, f: s.split(f, [7])[7].map("ts"), 7, 0),
    "key_by": (lambda s, f: s.key_by(f).aggregate(agg.Count()).changes().map("key"), 7, 7),
    "partition_by": (lambda s, f: s.partition_by(f).map("ts"), 7, 0),
    "EventTime": (
        lambda s, f: s.assign_time(EventTime(f, unit="s")).window(windows.Tumbling(1)).reduce(max).map("start_ms"),
        7,
        7000,
    ),
    "Sum": (lambda s, f: news(s.key_by("ts").aggregate(agg.Sum(f))), 7, 7),
    "Last": (lambda s, f: news(s.key_by("ts").aggregate(agg.Last(f))), 7, 7),
    "TopK": (lambda s, f: news(s.key_by("ts").aggregate(agg.TopK(1, f))).map(len), 7, 1),
    "Fields": (lambda s, f: news(s.key_by("ts").aggregate(agg.Fields(top=agg.Max(f)))), 7, {"top": 7}),
    "map_values": (lambda s, f: news(rows(s).map_values(f)), 7, 7),
}


@pytest.mark.parametrize("kind", [dict, Click])
@pytest.mark.parametrize(("build", "value", "expected"), PLACES.values(), ids=PLACES)
async def test_a_dotted_name_is_answered_with_the_path_that_works(build, value, expected, kind):
    records = [kind(user={"id": value}, ts=0)]
    with pytest.raises(StepError) as caught:
        await through(records, lambda stream: build(stream, "user.id"))
    assert "'user.id' is not a field of the record, which has the fields 'user', 'ts'" in str(caught.value)
    assert str(caught.value).endswith('use flowlet.field("user", "id")')
    assert await through(records, lambda stream: build(stream, field("user", "id"))) == [expected]


async def test_a_path_leads_into_the_rows_of_a_table():
    def build(stream):
        groups = rows(stream).filter(field("value", "on")).group_by(field("value", "shop"))
        return groups.aggregate(agg.Sum(field("value", "ts"))).changes().map(lambda change: (change.key, change.new))

    assert await through([{"ts": 1, "on": False, "shop": "a"}, {"ts": 2, "on": True, "shop": "b"}], build) == [("b", 2)]


@pytest.mark.parametrize(
    ("path", "record", "kind", "ending"),
    [
        (["usr"], {"user": 1}, KeyError, "'usr' is not a field of the record, which has the fields 'user'"),
        (["usr"], Pair(1, 2), AttributeError, "which has the fields 'user', 'ts'"),
        (
            ["user", "id"],
            {"user": {"name": "ann"}},
            KeyError,
            """record's field("user"), which has the fields 'name'""",
        ),
        (["user", "id"], {"user": None}, AttributeError, "which is None"),
        (["user"], {}, KeyError, "which is empty"),
        (["user"], "{}", AttributeError, "which is of type str"),
        ([2], (0, 1), IndexError, "2 is not a field of the record, which is a tuple of length 2"),
        ([0], {"user": 1}, KeyError, "which has the fields 'user'"),
        (["x"], dict.fromkeys(range(10_000)), KeyError, "28, 29, ..."),
        (["cart", "items.0.id"], {"cart": {}}, KeyError, 'field("cart", "items", 0, "id")'),
    ],
)
def test_a_missing_field_is_the_usual_error_and_shows_what_there_is(path, record, kind, ending):
    with pytest.raises(kind) as caught:
        field(*path)(record)
    assert type(caught.value) is kind and str(caught.value).endswith(ending)
    assert kind is not KeyError or caught.value.args[0] == str(path[-1])


async def test_a_property_runs_once_and_keeps_its_own_error():
    calls = []

    class Lazy(SimpleNamespace):
        @property
        def id(self):
            calls.append(self)
            return self.number

    flow, stream = start([{"user": Lazy(number=1)}, {"user": Lazy()}, {"user": {"id": 3}}])
    out = collect(stream.map(field("user", "id"), on_error="dead_letter"))
    letters = collect(flow.dead_letters.map(field("error", "message")))
    await flow.run()
    assert (out, len(calls), letters) == ([1, 3], 2, ["'Lazy' object has no attribute 'number'"])


@pytest.mark.parametrize(
    ("before", "after", "fits"),
    [
        (field("a", "x"), field("a", "x"), True),
        ("b", field("b"), True),
        (lambda record: record["b"], field("a", "x"), True),
        (field("a", "x"), field("a", "y"), False),
        (field("a", "x"), "a.x", False),
    ],
)
async def test_stored_state_belongs_to_the_path(before, after, fits):
    def program(summed):
        flow, stream = start(name="in")
        stream.key_by("b").aggregate(agg.Sum(summed), name="sums")
        return flow

    async with Harness(program(before)) as h:
        await h.send("in", {"a": {"x": 1}, "b": 1})
        if fits:
            await h.restart(program(after))
            assert await h.job.table("sums").get(1) == 1
        else:
            with pytest.raises(StateError, match=r"definition has changed from .*\['a', 'x'\]"):
                await h.restart(program(after))


def test_a_connector_reads_and_explains_a_field_as_a_step_does():
    assert reader_of(field("user", "id"), "key")({"user": {"id": 1}}) == 1
    with pytest.raises(KeyError, match=r'use flowlet.field\("user", "id"\)'):
        reader_of("user.id", "key")({"user": {"id": 1}})


@pytest.mark.parametrize(
    "fn",
    [
        lambda record: record.user,
        lambda record: record["user"],
        lambda record: record[0],
        lambda record: record.ts.real,
        lambda record, name="ts": record[name],
        lambda *records: records[0],
        lambda record, other=Click("other"): other.user,  # noqa: B008
        lambda record: record["user", "ts"],
    ],
)
@pytest.mark.parametrize("first", range(5))
async def test_a_lambda_that_only_reads_a_field_gives_what_calling_it_would(fn, first):
    def called(record):
        return fn(record)

    async def outcome(records, fn):
        flow, stream = start(records)
        results = collect(stream.map(fn, on_error="dead_letter"))
        failures = collect(flow.dead_letters.map(lambda failure: (failure.record, failure.error.message)))
        await flow.run()
        return results, failures

    kinds = [Click("a", 1), {"user": "b", "ts": 2}, Pair("c", 3), ["d"], {0: "e"}]
    records = [kinds[first]] * 50 + kinds
    assert await outcome(records, fn) == await outcome(records, called)


async def test_a_lambda_reads_a_dict_of_the_users_own_once_though_its_neighbour_fails():
    reads = []

    class Lazy(dict):
        def __missing__(self, name):
            return reads.append(name)

    await through([Lazy()] * 99 + [{}], lambda stream: stream.map(lambda record: record["k"], on_error="skip"))
    assert len(reads) == 99
