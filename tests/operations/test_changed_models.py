"""Pydantic models, attrs classes and msgspec Structs whose fields change under stored state."""

import pickle
from functools import cached_property
from types import SimpleNamespace

import attrs
import msgspec
import pydantic
import pytest

from flowlet import StateError, agg
from flowlet.state import codec
from flowlet.state.classes import for_migration
from flowlet.testing import Harness
from tests.tables.flows import start

from . import test_changed_classes
from .test_changed_classes import loaded, stored

define = test_changed_classes.define

OWNER, TOTAL, COUPON, ITEMS = ("owner", str), ("total", int), ("coupon", str, "none"), ("items", list, [])


def model(*fields, **options):
    declared = {name: (kind, *(default or [...])) for name, kind, *default in fields}
    return pydantic.create_model("Cart", __config__=options, **declared)


def struct(*fields, **options):
    return msgspec.defstruct("Cart", fields, **options)


def attrs_class(*fields, **options):
    def field(default=attrs.NOTHING):
        return attrs.field(factory=list) if default == [] else attrs.field(default=default)

    return attrs.make_class("Cart", {name: field(*default) for name, _, *default in fields}, **options)


MAKERS = {
    "pydantic": model,
    "frozen pydantic": lambda *fields: model(*fields, frozen=True),
    "struct": struct,
    "frozen struct of keywords": lambda *fields: struct(*fields, kw_only=True, frozen=True),
    "attrs": attrs_class,
    "frozen attrs with slots": lambda *fields: attrs_class(*fields, slots=True, frozen=True),
}


def by_release_0_1(value):
    """It left these classes to their libraries."""
    return pickle.dumps(value, 5)


each_library = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
each_release = pytest.mark.parametrize("store", [stored, by_release_0_1])


@each_library
@each_release
def test_a_field_that_is_gained_has_its_default(define, make, store):
    old = define(make(OWNER, TOTAL))
    ann = old(owner="ann", total=5)
    data = store([ann, old(owner="bob", total=6), ann])
    assert loaded(data)[0] == ann
    new = define(make(OWNER, TOTAL, COUPON, ITEMS))
    first, second, again = loaded(data)
    assert (first, second) == (new(owner="ann", total=5), new(owner="bob", total=6))
    assert first is again and first.items is not second.items
    assert loaded(stored(first)) == first


@each_library
@each_release
@pytest.mark.parametrize("fields", [[TOTAL, OWNER], [OWNER, COUPON, ("total", int, 0)]], ids=["swapped", "inserted"])
def test_values_stay_with_their_names(define, make, store, fields):
    data = store(define(make(OWNER, TOTAL))(owner="ann", total=5))
    new = define(make(*fields))
    if make is struct and store is by_release_0_1:  # Only the types show it.
        with pytest.raises(StateError, match=r"Cart was stored as \(str, int\), and now has.*migrate="):
            loaded(data)
        with for_migration():
            assert loaded(data) == SimpleNamespace(values=("ann", 5))
    else:
        assert repr(loaded(data)) == repr(new(owner="ann", total=5))


@each_library
@each_release
@pytest.mark.parametrize(
    "fields", [[OWNER], [OWNER, ("sum", int, 0)], [OWNER, TOTAL, ("coupon", str)]], ids=["lost", "renamed", "required"]
)
def test_any_other_change_is_refused_or_left_to_migrate(define, make, store, fields):
    cart = define(make(OWNER, TOTAL))(owner="ann", total=5)
    data = store([cart, cart])
    new = define(make(*fields))
    # Nothing tells these from a class that has not changed.
    if store is by_release_0_1 and (make, len(fields)) == (struct, 2):
        assert loaded(data)[0] == new("ann", 5)
        return
    if store is by_release_0_1 and len(fields) == 1 and hasattr(cart, "__dict__"):
        assert (type(loaded(data)[0]), vars(loaded(data)[0])) == (new, {"owner": "ann", "total": 5})
        return
    with pytest.raises(StateError, match=r"step 'cart'.*Cart was stored.*migrate="):
        loaded(data)
    nameless = store is by_release_0_1 and (make, len(fields)) == (struct, 1)
    with for_migration():
        former = SimpleNamespace(values=("ann", 5)) if nameless else SimpleNamespace(owner="ann", total=5)
        assert loaded(data) == [former, former]


@each_release
def test_a_model_in_a_set_is_found_with_its_new_field(define, store):
    data = store({define(model(OWNER, frozen=True))(owner="ann")})
    new = define(model(OWNER, COUPON, frozen=True))
    assert new(owner="ann") in loaded(data)


@each_release
def test_a_model_is_dumped_in_order_and_knows_what_was_set(define, store):
    data = store(define(model(OWNER, extra="allow"))(owner="ann", total=5, note="hi"))

    class Cart(pydantic.BaseModel, extra="allow"):
        coupon: str = "none"
        owner: str
        total: int = 0
        label: str = pydantic.Field(default_factory=lambda data: data["owner"].title())
        _seen: list = pydantic.PrivateAttr(default_factory=list)
        _tries: int = 3

    Cart.__qualname__ = "Cart"
    define(Cart)
    cart = loaded(data)
    assert cart.model_dump_json() == '{"coupon":"none","owner":"ann","total":5,"label":"Ann","note":"hi"}'
    assert (cart.model_fields_set, cart._seen, cart._tries) == ({"owner", "total", "note"}, [], 3)


def test_a_pydantic_dataclass_gains_the_default_and_not_its_description(define):
    def cart(**namespace):
        annotations = {"owner": str, **dict.fromkeys(namespace, int)}
        return define(pydantic.dataclasses.dataclass(type("Cart", (), {"__annotations__": annotations, **namespace})))

    data = stored(cart()("ann"))
    cart(total=pydantic.Field(default=3, gt=0))
    assert loaded(data).total == 3


class Page(pydantic.BaseModel):
    title: str
    next: object = None

    @cached_property
    def heading(self):
        return self.title.upper()


@attrs.define(slots=False)
class Visit:
    page: str
    ended: int = attrs.field(init=False, eq=False)

    def __attrs_post_init__(self):
        self.label = self.page.upper()


@attrs.frozen(cache_hash=True)
class Place:
    name: str


class Loose(msgspec.Struct):
    count: int
    visit: "OnlyForTypeCheckers"  # noqa: F821


class Sloppy(msgspec.Struct):
    count: int
    name: str


class Secret(pydantic.BaseModel):
    text: str

    def __getstate__(self):
        return super().__getstate__() | {"__dict__": {"text": ""}}


@each_release
def test_a_class_that_has_not_changed_comes_back_whole(store):
    page = Page(title="home")
    page.next, _ = page, page.heading
    others = [Visit("home"), {Place("x")}, Loose(1, 2), Sloppy(None, "a"), pydantic.RootModel([1]), Page, Loose]
    ring, secret, rest = loaded(store((page, Secret(text="key"), others)))
    assert (ring.next is ring, vars(ring)["heading"], secret.text) == (True, "HOME", "")
    assert (rest, rest[0].label) == (others, "HOME")


@each_release
def test_a_copy_that_was_given_what_is_no_field_comes_back_with_it(store):
    page = Page(title="home").model_copy(update={"views": 3})
    assert vars(loaded(store(page))) == {"title": "home", "next": None, "views": 3}


def test_a_model_that_was_made_without_a_field_comes_back_so():
    assert vars(loaded(stored(Page.model_construct()))) == {"next": None}


async def test_a_job_starts_with_the_default_or_not_at_all(define):
    def program(**options):
        flow, stream = start()
        stream.key_by("owner").aggregate(agg.Last(), name="carts", **options)
        return flow

    def to_sum(last):
        return last[0], renamed(owner=last[1].owner, sum=last[1].total)

    async with Harness(program()) as h:
        await h.send("in", define(model(OWNER, TOTAL))(owner="ann", total=5))
        await h.restart()
        define(model(OWNER, TOTAL, COUPON))
        await h.crash()
        assert (await h.job.table("carts").get("ann")).model_dump() == {"owner": "ann", "total": 5, "coupon": "none"}
        renamed = define(model(OWNER, ("sum", int)))
        await h.restart(program(migrate=to_sum))
        assert await h.job.table("carts").get("ann") == renamed(owner="ann", sum=5)
        await h.job.checkpoint()
        define(model(OWNER))
        with pytest.raises(StateError, match="Cart was stored"):
            await h.crash()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("struct\n(c{}\nSloppy\n(Vname\nVcount\nt(Va\nI1\nttR.", Sloppy(1, "a")),
        (
            "fill_model\n(cflowlet.state.classes\nblank_model\n(c{}\nPlace\n(Vname\nttRp0\n(Vname\nVx\ndtR0g0\n.",
            Place("x"),
        ),
    ],
)
def test_the_functions_that_stored_pickles_call_keep_their_places_and_arguments(text, value):
    assert codec.decode(f"cflowlet.state.classes\n{text.format(__name__)}".encode(), "step") == value
