"""Frames of records hold each value as it is, or refuse it by its field's name."""

import dataclasses
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum
from typing import Annotated, Any, Literal, NamedTuple, NewType, NotRequired, TypedDict
from uuid import UUID

import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pydantic
import pytest

from flowlet import FlowError, Row
from flowlet.frames.records import frame_of, schema_of


class Colour(Enum):
    RED = "red"


class Level(IntEnum):
    LOW = 1


class Point(NamedTuple):
    x: int
    tags: list[str]


@dataclasses.dataclass
class Tree:
    children: list["Tree"]


def holder(annotation):
    return dataclasses.make_dataclass("Holder", [("it", annotation)])


NOON = datetime(2024, 5, 1, 12)
SAME = object()


@pytest.mark.parametrize(
    ("annotation", "value", "back"),
    [
        (int | None, -(2**63), SAME),
        (NewType("Id", int), 5, SAME),
        (Annotated[float, "metres"], 2**53, SAME),
        (int | float, 1.5, SAME),
        (bool, False, SAME),
        (Literal["a", "b"], "b", SAME),
        (Colour, Colour.RED, "red"),
        (Level, Level.LOW, 1),
        (UUID, UUID(int=1), str(UUID(int=1))),
        (bytes, bytearray(b"\xff"), SAME),
        (Decimal, Decimal("-12345678901234567890123456789.123456789"), SAME),
        (Decimal, Decimal("0E+50"), SAME),
        (Decimal, 3, SAME),
        (Annotated[Decimal | None, pl.Decimal(38, 18)], Decimal("1e-18"), SAME),
        (datetime, NOON.replace(tzinfo=timezone(timedelta(hours=2))), SAME),
        (datetime, NOON, NOON.replace(tzinfo=UTC)),
        (Annotated[datetime, msgspec.Meta(tz=False)], datetime.max, SAME),
        (pydantic.NaiveDatetime, NOON, SAME),
        (date, date.min, SAME),
        (time, time.max, SAME),
        (timedelta, timedelta(microseconds=-1), SAME),
        (list[list[int | None]], [[], [1, None], None], SAME),
        (list[int], [], SAME),
        (tuple[int, ...], (1, 2), [1, 2]),
        (frozenset[str], frozenset("a"), ["a"]),
        (tuple[int, str], (1, "a"), {"field_0": 1, "field_1": "a"}),
        (list[Point | None], [None, Point(1, ["a"])], [None, {"x": 1, "tags": ["a"]}]),
        (Point, {"x": 1}, {"x": 1, "tags": None}),
    ],
)
def test_a_value_comes_back_whatever_its_neighbours(annotation, value, back):
    cls, back = holder(annotation), value if back is SAME else back
    for mask in ([1], [0], [0, 1, 1, 0, 1], []):
        frame = frame_of([cls(value if each else None) for each in mask], cls)
        assert frame.schema == schema_of(cls)
        assert frame["it"].to_list() == [back if each else None for each in mask]


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        *((int, each) for each in (2**63, 1.0, True, "1")),
        *((float, each) for each in (2**53 + 1, 10**400, Decimal(1), True)),
        *((str, each) for each in ("\ud800", 1, b"a")),
        *((Decimal, each) for each in (Decimal("1e-10"), Decimal("1e29"), Decimal("NaN"), Decimal("Inf"), 0.5)),
        (bool, 1),
        (date, NOON),
        (datetime, NOON.date()),
        (pydantic.NaiveDatetime, NOON.replace(tzinfo=UTC)),
        (time, time(1, tzinfo=UTC)),
        (timedelta, timedelta.max),
        (timedelta, pd.Timedelta(1500, "ns")),
        (datetime, pd.Timestamp(1500)),
        (list[int], [1, 1.5]),
        (list[str], "ab"),
        (Point, {"x": 1, "y": 2}),
        (Point, [1, []]),
    ],
)
def test_a_value_that_would_change_is_refused(annotation, value):
    cls = holder(annotation)
    for values in ([value], [None, None, value, None]):
        with pytest.raises(ValueError, match="the field 'it"):
            frame_of(list(map(cls, values)), cls)


@pytest.mark.parametrize("annotation", [Any, dict[str, int], int | str, list, object, complex, Tree])
def test_an_annotation_that_no_column_holds_is_named(annotation):
    with pytest.raises(FlowError, match="Holder: the field 'it"):
        schema_of(holder(annotation))


def test_the_five_kinds_give_the_same_frame():
    fields = {"n": int, "price": Annotated[Decimal, pl.Decimal(10, 2)]}
    for cls in (
        msgspec.defstruct("Bid", list(fields.items())),
        dataclasses.make_dataclass("Bid", fields.items()),
        NamedTuple("Bid", list(fields.items())),
        TypedDict("Bid", fields | {"n": NotRequired[int]}),
        pydantic.create_model("Bid", **{name: (each, ...) for name, each in fields.items()}),
    ):
        frame = frame_of([cls(n=1, price=Decimal("1.5"))], cls)
        assert frame.schema == {"n": pl.Int64, "price": pl.Decimal(10, 2)}
        assert frame.rows() == [(1, Decimal("1.5"))]


def test_without_a_type_annotations_decide_and_then_values():
    frame = frame_of([{"a": None, "b": np.int64(1), "c": {}}, {"a": NOON, "b": 1.5, "d": Row("k", Point(1, []))}], None)
    point = pl.Struct({"x": pl.Int64, "tags": pl.List(pl.String)})
    row = pl.Struct({"key": pl.String, "value": point})
    assert frame.schema == {"a": pl.Datetime("us"), "b": pl.Float64, "c": pl.Struct({}), "d": row}
    assert frame.rows() == [(None, 1.0, {}, None), (NOON, 1.5, None, {"key": "k", "value": {"x": 1, "tags": []}})]


@pytest.mark.parametrize(
    "values", [[1, "a"], [True, 2], [0.5, 2**53 + 1], [NOON, NOON.replace(tzinfo=UTC)], [{1: 2}], [object()]]
)
def test_without_a_type_values_that_share_no_column_are_refused(values):
    with pytest.raises(ValueError, match="the field 'it'"):
        frame_of([{"it": each} for each in values], None)
