"""ParquetSource with `type`."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple, TypedDict

import msgspec
import polars as pl
import pyarrow as pa
import pydantic
import pytest
from pyarrow.parquet import write_table

from flowlet import ConnectorError
from flowlet.connectors.parquet import ParquetSource
from flowlet.testing import check_source
from tests.parquet.sources import Context, chunks_of, rows_in, rows_of, write

FIELDS = {"price": Decimal, "month": int, "code": str, "day": date}
KINDS = [
    msgspec.defstruct("Sale", FIELDS.items()),
    dataclass(type("Sale", (), {"__annotations__": FIELDS})),
    NamedTuple("Sale", FIELDS.items()),
    TypedDict("Sale", FIELDS),
    pydantic.create_model("Sale", **FIELDS),
]


class Bid(msgspec.Struct, rename="camel"):
    unit_price: int
    note: str = ""


class AliasedBid(pydantic.BaseModel, extra="forbid"):
    unit_price: int = pydantic.Field(alias="unitPrice")


@pytest.mark.parametrize("cls", KINDS)
async def test_each_kind_of_class_gets_its_fields_from_columns_and_folders(tmp_path, cls):
    write(tmp_path / "month=01" / "code=007" / "day=2024-01-31" / "a.parquet", price=[Decimal("9.50")], other=[1])
    source = ParquetSource(tmp_path, type=cls)
    assert (source.uses_frames, source.chunk_record_type) == (False, cls)
    assert await rows_of(source) == [cls(price=Decimal("9.50"), month=1, code="007", day=date(2024, 1, 31))]


async def test_files_may_differ_as_long_as_their_rows_fit(tmp_path):
    write(tmp_path / "a", unitPrice=pl.Series([1], dtype=pl.Int32))
    write(tmp_path / "b", unitPrice=[2], note=["new"])
    assert await rows_of(ParquetSource(tmp_path, type=Bid)) == [Bid(1), Bid(2, "new")]
    assert [bid.unit_price for bid in await rows_of(ParquetSource(tmp_path, type=AliasedBid))] == [1, 2]


async def test_a_row_that_does_not_fit_is_a_failure_with_its_file_row_and_field(tmp_path):
    path = write(tmp_path / "a", unitPrice=[*range(40), None, 41], unread=range(42))
    other = write(tmp_path / "b", unread=[1])
    chunks = await chunks_of(ParquetSource(tmp_path, type=Bid), Context(limit=2))
    assert rows_in(chunks) == [Bid(n) for n in (*range(40), 41)] and max(len(each.records) for each in chunks) == 2
    assert [(row, str(error)) for chunk in chunks for row, error in chunk.failures] == [
        ({"unitPrice": None}, f"{path}, row 41 does not fit Bid: Expected `int`, got `null` - at `$.unitPrice`"),
        ({}, f"{other}, row 1 does not fit Bid: Object missing required field `unitPrice`"),
    ]


async def test_it_keeps_the_contract(tmp_path):
    def add(bids):
        for part in range(3):
            write(tmp_path / str(part), unitPrice=[bid.unit_price for bid in bids[part::3]])

    make = lambda: ParquetSource(tmp_path, type=Bid)  # noqa: E731
    await check_source(make, add=add, record=Bid, guarantee="exactly_once", bounded=True)


@pytest.mark.parametrize(("text", "hint"), [("2024", datetime), ("05", timedelta), ("9007199254740993.0", int)])
async def test_a_partition_is_not_made_into_another_value(tmp_path, text, hint):
    write(tmp_path / f"part={text}" / "a.parquet", n=[1])
    chunks = await chunks_of(ParquetSource(tmp_path, type=msgspec.defstruct("Row", [("part", hint)])))
    assert not rows_in(chunks)
    assert "$.part" in str(chunks[0].failures[0][1])


@pytest.mark.parametrize(
    "column",
    [
        pa.array([Decimal(1)], pa.decimal256(50, 0)),
        pa.array([0], pa.timestamp("us", "Mars/Olympus")),
        pa.array([b"\xff"]).view(pa.string()),
    ],
)
async def test_a_later_file_with_what_cannot_be_read_is_named(tmp_path, column):
    write(tmp_path / "a.parquet", value=["text"])
    write_table(pa.table({"value": column}), tmp_path / "b.parquet")
    with pytest.raises(ConnectorError, match=r"b\.parquet is damaged, or holds what cannot be read"):
        await rows_of(ParquetSource(tmp_path))
