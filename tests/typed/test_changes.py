"""Record classes that change their kind between two runs, and Structs that cannot be made twice."""

from dataclasses import make_dataclass
from datetime import date
from types import SimpleNamespace

import msgspec
import pydantic
import pytest

from flowlet import StateError
from flowlet.state.classes import for_migration
from tests.operations.test_changed_classes import define, loaded, stored  # noqa: F401

# ruff: noqa: F811


class Visit(msgspec.Struct):
    day: str | date
    tags: list[str]

    def __post_init__(self):
        self.tags = ["new", *self.tags]
        self.day = date.fromisoformat(self.day)


class Cached(Visit, dict=True):
    def __post_init__(self):
        super().__post_init__()
        self.year = self.day.year


def model(**fields):
    return pydantic.create_model("Cart", **fields)


@pytest.mark.parametrize("count", [1, 100])
def test_a_struct_is_loaded_though_its_post_init_fails_on_its_own_results(count):
    visits = [Visit("2024-05-01", [str(n)]) for n in range(count)]
    assert loaded(stored((visits, None))) == (visits, None)


def test_such_a_struct_is_refused_if_it_could_lack_attributes():
    with pytest.raises(StateError, match="argument must be str"):
        loaded(stored(Cached("2024-05-01", [])))


@pytest.mark.parametrize("make", [lambda: make_dataclass("Cart", ["total"]), lambda: model(total=int)])
def test_a_class_that_has_become_a_struct_is_refused_or_left_to_migrate(define, make):
    data = stored(define(make())(total=5))
    define(msgspec.defstruct("Cart", ["total"]))
    with pytest.raises(StateError, match=r"Cart was stored as another kind of class.*migrate="):
        loaded(data)
    with for_migration():
        assert loaded(data) == SimpleNamespace(total=5)


def test_a_struct_that_has_become_a_model_loses_no_value(define):
    data = stored(define(msgspec.defstruct("Cart", ["owner", "total"]))("ann", 5))
    new = define(model(owner=str, total=(int, pydantic.Field(0, alias="Total")), note=(str, "none")))
    assert loaded(data) == new(owner="ann", Total=5)
    define(model(owner=str))
    with pytest.raises(StateError, match="was stored with the fields"):
        loaded(data)
    with for_migration():
        assert loaded(data) == SimpleNamespace(owner="ann", total=5)


def test_a_struct_that_has_become_a_dataclass_is_not_converted_again(define):
    methods = {"__post_init__": lambda self: setattr(self, "total", self.total * 100)}
    data = stored(define(msgspec.defstruct("Cart", ["total"], namespace=methods))(5))
    new = define(make_dataclass("Cart", ["total", ("note", str, "none")], namespace=methods))
    assert loaded(data) == new(5)
