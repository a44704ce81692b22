import pickle
from dataclasses import InitVar, dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, NamedTuple, Optional, TypedDict

import msgspec
import pydantic
import pytest

from flowlet import FlowError
from flowlet.connectors.typed import Converter, Misfit
from tests.typed.kinds import VALUES, each_kind, order


class Point(NamedTuple):
    x: Decimal
    y: int = 0


class Tree(NamedTuple):
    name: str
    children: list["Tree"] = []  # noqa: RUF012
    parent: Optional["Tree"] = None


class Stop(TypedDict, total=False):
    place: Point


class Owner(pydantic.BaseModel):
    name: str = pydantic.Field(alias="Name", min_length=2)


class Trip(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    first_point: Point | None
    stops: Annotated[list[Stop], msgspec.Meta(max_length=2)] = []
    by_hour: dict[int, Point] = {}
    owner: Owner | None = None

    def __post_init__(self):
        if self.first_point == (0, 0):
            raise KeyError("nowhere")


@dataclass
class Priced:
    net: int
    tax: InitVar[int] = 2
    gross: int = field(init=False)
    tags: list[str] = field(default_factory=list)

    def __post_init__(self, tax):
        self.gross = self.net + tax


@pydantic.dataclasses.dataclass
class Checked:
    name: str

    @pydantic.field_validator("name")
    @classmethod
    def upper(cls, name):
        return name.upper()


class HoldsChecked(msgspec.Struct):
    inner: Checked


@each_kind
def test_dicts_of_real_values_become_records_with_errors_by_index(kind):
    converter = pickle.loads(pickle.dumps(Converter(kind)))
    good = {"n": 1, **VALUES}
    assert converter.convert_all([good, good]) == ([order(kind, 1)] * 2, {})
    records, errors = converter.convert_all([good | {"n": "x"}, good, VALUES])
    assert records == [None, order(kind, 1), None]
    assert list(errors) == [0, 2]
    assert "`$.n`" in str(errors[0])
    assert "n`" in str(errors[2])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"x":0.10000000000000000001}', Point(Decimal("0.10000000000000000001"))),
        ("[1,2]", Point(Decimal(1), 2)),
        ('{"name":"a","children":[{"name":"b","parent":{"name":"c"}}]}', Tree("a", [Tree("b", [], Tree("c"))])),
        (
            '{"firstPoint":{"x":1},"stops":[{},{"place":[2,3]}],"byHour":{"4":{"x":5}},"owner":{"Name":"Al"}}',
            Trip(Point(Decimal(1)), [{}, {"place": Point(Decimal(2), 3)}], {4: Point(Decimal(5))}, Owner(Name="Al")),
        ),
        ('{"net":1,"tax":5,"gross":0}', Priced(1, 5)),
        ('{"net":1}', Priced(1)),
        ('{"name":"al"}', Checked("AL")),
        ('{"inner":{"name":"al"}}', HoldsChecked(Checked("AL"))),
    ],
)
def test_each_class_is_made_as_its_users_expect(text, expected):
    assert repr(Converter(type(expected)).loads(text.encode())) == repr(expected)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"firstPoint":{"x":1,"y":"2"}}', r"does not fit Trip: Expected `int`, got `str` - at `\$.firstPoint.y`"),
        ('{"firstPoint":{"y":2}}', "missing required field `x`"),
        ('{"firstPoint":null,"other":1}', "unknown field `other`"),
        ('{"firstPoint":null,"stops":[{},{},{}]}', "length <= 2"),
        ('{"firstPoint":null,"owner":{"Name":"A"}}', r"at least 2 characters - at `\$.Name` - at `\$.owner`"),
        ('{"firstPoint":{"x":0}}', "KeyError: 'nowhere'"),
    ],
)
def test_a_misfit_names_its_field(text, problem):
    with pytest.raises(Misfit, match=problem):
        Converter(Trip).loads(text.encode())


def test_a_class_that_cannot_be_decoded_is_refused_at_once():
    for annotation, problem in [
        (list[Path], "cannot make the Path of Bad.x"),
        (list[int] | set[int], "more than one array-like"),
        ("Missing", "Missing"),
    ]:
        with pytest.raises(FlowError, match=f"type=Bad cannot be decoded: .*{problem}"):
            Converter(msgspec.defstruct("Bad", [("x", annotation)]))
    with pytest.raises(FlowError, match="type=Bad cannot be decoded"):
        Converter(pydantic.create_model("Bad", x=("Missing", ...)))
    with pytest.raises(FlowError, match=r"must be a msgspec\.Struct"):
        Converter(dict)
