"""One order in each of the five kinds of class."""

from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from typing import NamedTuple, NotRequired, TypedDict
from uuid import UUID

import msgspec
import pydantic
import pytest

from flowlet import Flow, Job
from flowlet.connectors.memory import ListSink


class Side(Enum):
    BUY = "buy"
    SELL = "sell"


class AsStruct(msgspec.Struct):
    n: int
    price: Decimal
    at: datetime
    day: date
    id: UUID
    side: Side
    rate: float | None = None


@dataclass
class AsDataclass:
    n: int
    price: Decimal
    at: datetime
    day: date
    id: UUID
    side: Side
    rate: float | None = None


class AsTuple(NamedTuple):
    n: int
    price: Decimal
    at: datetime
    day: date
    id: UUID
    side: Side
    rate: float | None = None


class AsDict(TypedDict):
    n: int
    price: Decimal
    at: datetime
    day: date
    id: UUID
    side: Side
    rate: NotRequired[float | None]


class AsModel(pydantic.BaseModel):
    n: int
    price: Decimal
    at: datetime
    day: date
    id: UUID
    side: Side
    rate: float | None = None


KINDS = [AsStruct, AsDataclass, AsTuple, AsDict, AsModel]
each_kind = pytest.mark.parametrize("kind", KINDS)

VALUES = {
    "price": Decimal("1.50"),
    "at": datetime(2024, 5, 1, 10, tzinfo=UTC),
    "day": date(2024, 5, 1),
    "id": UUID(int=7),
    "side": Side.BUY,
}
_REST = f'"price":"1.50","at":"2024-05-01T10:00:00+00:00","day":"2024-05-01","id":"{UUID(int=7)}","side":"buy"'


def order(kind, n, **more):
    return kind(n=n, **VALUES | more)


def line(n, more=""):
    return f'{{"n":{n},{_REST}{more}}}'.encode()


async def read(source):
    flow, records, failures = Flow("typed"), ListSink(), ListSink()
    flow.source(source, on_error="dead_letter").sink(records)
    flow.dead_letters.sink(failures)
    async with Job(flow) as job:
        await job.wait()
    return records.items, [(each.record, each.error.message) for each in failures.items]
