import sys
from collections import namedtuple
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, datetime
from enum import Enum, Flag, IntEnum
from functools import cached_property
from types import SimpleNamespace

import pytest

from flowlet import StateError
from flowlet.state import codec
from flowlet.state.classes import for_migration

KINDS = [{}, {"frozen": True}, {"slots": True}, {"frozen": True, "slots": True}]


@pytest.fixture
def define(monkeypatch):
    """Makes a class the one that this module has under its name, as a new release of a program would."""

    def define(cls):
        cls.__module__ = __name__
        monkeypatch.setattr(sys.modules[__name__], cls.__name__, cls, raising=False)
        return cls

    return define


def stored(value):
    return codec.encode(value, "cart", "state")


def loaded(data):
    return codec.decode(data, "cart")


@pytest.mark.parametrize("before", KINDS)
@pytest.mark.parametrize("after", KINDS)
def test_a_dataclass_may_have_its_fields_reordered_and_gain_some_with_defaults(define, before, after):
    old = define(make_dataclass("Cart", ["owner", "total"], **before))
    data = stored([old("ann", 5), old("bob", 6)])
    gained = [("coupon", str, "none"), ("items", list, field(default_factory=list))]
    new = define(make_dataclass("Cart", ["total", "owner", *gained], **after))
    first, second = loaded(data)
    assert (first, second) == (new(5, "ann"), new(6, "bob"))
    assert first.items is not second.items


@pytest.mark.parametrize("fields", [["owner"], ["owner", ("sum", int, 0)], ["owner", "total", "coupon"]])
def test_a_field_that_is_gone_or_new_without_a_default_is_refused_or_left_to_migrate(define, fields):
    data = stored(define(make_dataclass("Cart", ["owner", "total"]))("ann", 5))
    define(make_dataclass("Cart", fields, slots=True))
    with pytest.raises(
        StateError, match=r"step 'cart'.*Cart was stored with the fields \('owner', 'total'\).*migrate="
    ):
        loaded(data)
    with for_migration():
        assert loaded(data) == SimpleNamespace(owner="ann", total=5)


def test_a_named_tuple_whose_fields_changed_is_refused(define):
    point = define(namedtuple("Point", "x y"))
    data = stored(point(1, 2))
    assert type(loaded(data)) is point
    define(namedtuple("Point", "y x"))
    with pytest.raises(StateError, match="Point was stored"):
        loaded(data)


class Colour(Enum):
    RED = 1


@dataclass
class Node:
    next: object = None

    @cached_property
    def made(self):
        return object.__hash__(self)


@dataclass
class Session:
    name: str
    connection: object = None

    def __getstate__(self):
        return {"name": self.name}


def test_cycles_extra_attributes_own_pickling_and_other_types_come_back():
    node = Node()
    node.next, made = node, node.made
    others = [Colour.RED, Colour, datetime.now(UTC), 1j, len, Node]
    ring, session, rest = loaded(stored((node, Session("s", connection=lambda: 0), others)))
    assert (ring.next is ring, ring.made, session, rest) == (True, made, Session("s"), others)


def test_a_subclass_of_a_named_tuple_is_checked_too_and_keeps_its_attributes(define):
    point = define(type("Point", (namedtuple("Base", "x y"),), {}))(1, 2)
    point.label = "home"
    data = stored(point)
    assert (type(loaded(data)), loaded(data), loaded(data).label) == (type(point), (1, 2), "home")
    define(type("Point", (namedtuple("Base", "y x"),), {}))
    with pytest.raises(StateError, match="Point was stored"):
        loaded(data)


def test_an_enum_member_comes_back_by_name_when_the_members_are_renumbered(define):
    data = stored(define(Enum("Status", "OPEN PAID")).PAID)
    status = define(Enum("Status", "OPEN SENT PAID"))
    assert loaded(data) is status.PAID
    define(Enum("Status", "OPEN SETTLED"))
    with pytest.raises(StateError, match=r"Status\.PAID"):
        loaded(data)
    with for_migration():
        assert loaded(data) == SimpleNamespace(name="PAID")


@pytest.mark.parametrize("kind", [IntEnum, Flag])
def test_a_member_that_is_known_by_its_number_is_refused_when_that_changes(define, kind):
    status = define(kind("Status", "OPEN PAID"))
    data = stored(status.PAID)
    assert loaded(data) is status.PAID
    define(kind("Status", "OPEN SENT PAID"))
    with pytest.raises(StateError, match=r"Status\.PAID"):
        loaded(data)


def test_combined_flags_come_back_while_each_keeps_its_number(define):
    rights = define(Flag("Rights", "READ WRITE"))
    data = stored([rights.READ | rights.WRITE, rights(0)])
    rights = define(Flag("Rights", "READ WRITE RUN"))
    assert loaded(data) == [rights.READ | rights.WRITE, rights(0)]
    define(Flag("Rights", "READ RUN WRITE"))
    with pytest.raises(StateError, match=r"Rights\.WRITE"):
        loaded(data)
