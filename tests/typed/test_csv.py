from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import IntEnum
from typing import Annotated, Literal, NamedTuple
from uuid import UUID

import msgspec
import pydantic
import pytest

from flowlet import ConnectorError, FlowError
from flowlet.connectors.files import CsvSource
from tests.files.parts import assert_resumes_after_each_chunk, chunks_from, read
from tests.typed.kinds import each_kind, order


class Level(IntEnum):
    LOW = 1


class Item(msgspec.Struct, rename={"made": "Made on"}):
    unit_price: Decimal
    made: date
    name: str = "unnamed"
    note: str | None = "none"
    count: int = 1


class Pair(NamedTuple):
    a: int
    b: bool


@pytest.fixture
def source(tmp_path):
    def make(text, kind, **options):
        (path := tmp_path / "in.csv").write_text(text)
        return CsvSource(path, type=kind, **options)

    return make


@each_kind
async def test_a_spreadsheets_spellings(source, kind):
    rest = f"1,50;1 May 2024 10:00:00 GMT;2024-05-01;{UUID(int=7)};buy"
    text = f"Orders\n\nN;Price;AT;day;id;side;other\n1;{rest};x\n2.0;{rest};y\n"
    await assert_resumes_after_each_chunk(lambda: source(text, kind), [order(kind, 1), order(kind, 2)])


@each_kind
async def test_a_row_that_does_not_fit_names_line_and_column_and_keeps_its_text(source, kind):
    rest = f"1.50,2024-05-01T10:00:00Z,2024-05-01,{UUID(int=7)}"
    rows = [f"x,{rest},buy", f",{rest},buy", f"3,{rest},hold", f"4,{rest},buy"]
    [chunk] = await chunks_from(source("\n".join(["n,price,at,day,id,side", *rows]), kind))
    assert chunk.records == [order(kind, 4)]
    assert [raw for raw, _ in chunk.failures] == rows[:3]
    for (_, error), parts in zip(chunk.failures, [("line 2", "column 'n'"), ("line 3", "$.n"), ("line 4", "$.side")]):
        assert all(part in str(error) for part in parts)


async def test_empty_cells_nulls_defaults_and_other_names(source):
    text = "Unit Price,made on,name,note,count\n1.5,2024-01-31,,NA,NA\n2,31 Jan 2024, a , b ,7\n"
    day = date(2024, 1, 31)
    expected = [Item(Decimal("1.5"), day, "", None, 1), Item(Decimal(2), day, " a ", " b ", 7)]
    assert await read(source(text, Item, nulls=["NA"])) == expected


@pytest.mark.parametrize("name", ["made", "Made on"])
async def test_types_reads_a_column_in_its_own_way(source, name):
    types = {name: lambda text: datetime.strptime(text, "%d.%m.%Y").date()}
    found = await read(source('unitPrice,Made on\n"1.234,5",31.01.2024\n', Item, types=types, decimal=","))
    assert found == [Item(Decimal("1234.5"), date(2024, 1, 31))]


async def test_without_a_header_the_fields_or_columns_name_the_cells(source):
    assert await read(source("1,yes\n", Pair, header_line=0)) == [Pair(1, True)]
    assert await read(source("no,x,2\n", Pair, header_line=0, columns=["b", "other", "a"])) == [Pair(2, False)]


async def test_choices_bytes_and_nested_fields(source):
    @dataclass
    class Wide:
        level: Level
        size: Literal[1, 2, None]
        data: bytes
        pairs: list[Pair]

    text = 'level,size,data,pairs\n1,2,é,"[{""a"":1,""b"":true}]"\n1,,x,[]\n'
    expected = [Wide(Level.LOW, 2, "é".encode(), [Pair(1, True)]), Wide(Level.LOW, None, b"x", [])]
    assert await read(source(text, Wide)) == expected


async def test_pydantics_aliases_extras_and_validators_of_text(source):
    class Sale(pydantic.BaseModel, extra="allow"):
        count: pydantic.PositiveInt = pydantic.Field(alias="qty")
        price: Annotated[Decimal, pydantic.BeforeValidator(lambda text: text.removeprefix("$"))]
        share: float

        @pydantic.field_validator("share", mode="before")
        @classmethod
        def percent(cls, text):
            return float(text.removesuffix("%")) / 100

    [sale] = await read(source("QTY,price,share,shop\n2,$1.5,50%,north\n", Sale))
    assert sale.model_dump() == {"count": 2, "price": Decimal("1.5"), "share": 0.5, "shop": "north"}


async def test_names_that_cannot_be_right_are_refused(source):
    with pytest.raises(FlowError, match="'cuont' is not a field of Item: did you mean 'count'"):
        source("", Item, types={"cuont": int})
    with pytest.raises(FlowError, match=r"Pair needs \['b'\], which columns leaves out"):
        source("", Pair, columns=["a"])
    with pytest.raises(ConnectorError, match="but not 'b'"):
        await read(source("a,c\n1,2\n", Pair))
    with pytest.raises(ConnectorError, match="has none of the columns"):
        await read(source("a,c\n1,2\n", msgspec.defstruct("Loose", [("x", int, 0)])))


async def test_a_field_of_int_or_float_keeps_whole_numbers_exact(tmp_path):
    (path := tmp_path / "a.csv").write_text("n;name\n9007199254740993;a\n1,5;b\n2,0;c\n;d\n")
    records = await read(CsvSource(path, type=msgspec.defstruct("Row", [("n", int | float | None), ("name", str)])))
    assert [repr(each.n) for each in records] == ["9007199254740993", "1.5", "2.0", "None"]
