"""Records as keys, in state and in flight."""

import sys
from dataclasses import dataclass, field, make_dataclass
from decimal import Decimal

import msgspec
import pydantic
import pytest

from flowlet import Checkpoints, Flow, Job, agg
from flowlet.cli.plain_json import plain
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.core.footprint import footprint
from flowlet.core.keys import checked_key, encode_key
from flowlet.state import codec
from flowlet.testing import Harness
from tests.helpers import Gated, crash, until
from tests.typed.kinds import AsStruct, each_kind, order


@dataclass(frozen=True)
class DataKey:
    shop: str
    n: int | None = None
    seen: int = field(default=0, compare=False)


class StructKey(msgspec.Struct, frozen=True, gc=False):
    shop: str
    n: int | None = None


class ModelKey(pydantic.BaseModel, frozen=True):
    shop: str
    n: int | float | None = None


class Cents(msgspec.Struct, kw_only=True):
    price: int

    def __post_init__(self):
        self.price *= 100


class Cart(msgspec.Struct):
    a: int
    b: str


@dataclass(frozen=True)
class Caseless:
    name: str

    def __eq__(self, other):
        return self.name.lower() == other.name.lower()

    def __hash__(self):
        return hash(self.name.lower())


class Private(pydantic.BaseModel, frozen=True):
    _n: int = 0


KEYS = pytest.mark.parametrize("key", [DataKey, StructKey, ModelKey])


@KEYS
def test_keys_have_equal_bytes_just_if_they_are_equal(key):
    keys = [key(shop="a"), key(shop="a", n=1), key(shop="a", n=1.0), key(shop="b", n=1), ("a", 1), (key(shop="a"), 1)]
    for one in keys:
        assert [encode_key(one) == encode_key(other) for other in keys] == [one == other for other in keys]


def test_a_keys_bytes_are_fixed_and_outlast_reordered_fields_and_a_new_optional_one():
    fixed = b"c\x07DataKeys\x01ni\x01\x01s\x04shops\x01a)"
    assert encode_key(DataKey("a", 1, seen=5)) == fixed
    assert encode_key(make_dataclass("DataKey", ["n", "shop", ("more", int, None)], frozen=True)(1, "a")) == fixed


@pytest.mark.parametrize(
    ("key", "problem"),
    [
        (Cart(1, "a"), "it can change"),
        (make_dataclass("Hashed", ["a"], unsafe_hash=True)(1), "it can change"),
        (Caseless("a"), "its equality"),
        (Private(), "its equality"),
        (msgspec.defstruct("Own", ["a"], frozen=True, eq=False)(1), "its equality"),
        (msgspec.defstruct("Zero", ["a", ("b", int, 0)], frozen=True)(1), "'b' has a default other than None"),
        (
            pydantic.create_model("Made", __base__=ModelKey, b=(str, pydantic.Field(default_factory=str)))(shop=""),
            "'b'",
        ),
        (DataKey("a", [1]), "of type list"),
    ],
)
def test_a_record_that_is_no_sound_key_is_refused(key, problem):
    with pytest.raises(TypeError, match=problem):
        checked_key(key)


@KEYS
@each_kind
async def test_keys_and_state_survive_a_restart(key, kind):
    flow = Flow("state")
    keyed = flow.source(IterableSource([]), name="in").key_by(lambda _: key(shop="a", n=1))
    keyed.stateful_map(lambda last, new: ([new], last), name="last", parallelism=2).sink(ListSink(), name="out")
    keyed.aggregate(agg.Count(), name="count").changes().map(lambda change: change.new).sink(ListSink(), name="n")
    async with Harness(flow) as harness:
        await harness.send("in", order(kind, 1))
        await harness.restart()
        await harness.send("in", order(kind, 2))
        assert (harness.take("out"), harness.take("n")) == ([None, [order(kind, 1)]], [1, 2])


@each_kind
async def test_records_in_flight_survive_a_crash(kind, tmp_path):
    records = [order(kind, n) for n in range(200)]

    def job_with(sink):
        flow = Flow("in flight")
        flow.source(IterableSource(records), name="in").sink(sink, name="out")
        return Job(flow, checkpoints=Checkpoints(tmp_path))

    async with job_with(first := Gated()) as job:
        await until(lambda: first.calls)
        assert (await job.checkpoint()).in_flight_records
        await crash(job)
    async with job_with(second := Gated()) as job:
        second.gate.set()
        await job.wait()
    assert second.items == records


@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize("make", [lambda n: order(AsStruct, n), lambda n: StructKey("a", n), lambda n: Cents(price=n)])
def test_a_batch_of_structs_comes_back_as_it_was(make, count):
    records = [make(n) for n in range(count)]
    for stored in [(records, None, records, None), ([*records, 1], None)]:
        assert codec.decode(codec.dumps(stored), "step") == stored


def test_a_changed_class_is_noticed_in_a_batch(monkeypatch):
    data = codec.dumps(([Cart(n, "x") for n in range(100)], None))
    monkeypatch.setitem(globals(), "Cart", msgspec.defstruct("Cart", ["b", "a", ("c", int, 7)]))
    assert codec.decode(data, "step")[0] == [Cart("x", n, 7) for n in range(100)]
    monkeypatch.setitem(globals(), "Cart", msgspec.defstruct("Cart", ["a"]))
    with pytest.raises(codec.UnloadableError, match="was stored with the fields"):
        codec.decode(data, "step")


def test_the_size_of_a_struct_that_the_collector_does_not_know():
    assert 100_000 < footprint([StructKey("x" * 100_000)], 128, set()) < 101_000


@each_kind
def test_flowlet_state_shows_the_fields(kind):
    shown = plain([order(kind, 1)])[0]
    assert (shown["n"], shown["day"], shown["price"]) == (1, "2024-05-01", repr(Decimal("1.50")))


def test_a_struct_that_is_held_twice_comes_back_as_one():
    carts = [Cart(n, "x") for n in range(100)]
    twice, _ = codec.decode(codec.dumps(([*carts, carts[0]], None)), "step")
    assert twice[0] is twice[-1]
    keys, values = codec.decode(codec.dumps((carts, carts[::-1])), "step")
    assert keys[0] is values[-1]
    values, by_name = codec.decode(codec.dumps((carts, {"first": carts[0]})), "step")
    assert values[0] is by_name["first"]


def test_a_struct_that_its_parts_point_to_comes_back_as_one():
    roots = [Cart(n, []) for n in range(100)]
    roots[7].b.append({"parent": roots[7]})
    _, roots = codec.decode(codec.dumps((list(range(100)), roots)), "step")
    assert roots[7].b[0]["parent"] is roots[7]


@pytest.mark.parametrize("count", [1, 100])
def test_post_init_does_not_convert_stored_values_again_when_the_class_has_changed(monkeypatch, count):
    data = codec.dumps(([Cents(price=n + 1) for n in range(count)], None))
    monkeypatch.setitem(globals(), "Cents", msgspec.defstruct("Cents", [("note", str, "new")], bases=(Cents,)))
    loaded, _ = codec.decode(data, "step")
    assert [(each.price, each.note) for each in loaded] == [(100 * n + 100, "new") for n in range(count)]


def test_a_model_of_pydantic_1_is_no_record_class(monkeypatch):
    from pydantic import v1

    monkeypatch.setitem(sys.modules, "pydantic", v1)
    assert plain(v1.create_model("Old", n=1)()) == "Old(n=1)"
