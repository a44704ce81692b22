"""The classes that the stored pickles name, and a spelling of values that no library's `repr` decides."""

import dataclasses
from datetime import datetime
from enum import Enum, Flag, IntEnum, StrEnum
from typing import NamedTuple

import attrs
import msgspec
import pydantic

from flowlet import WindowResult


@dataclasses.dataclass(frozen=True, slots=True)
class Event:
    number: int
    key: str
    ms: int


@dataclasses.dataclass
class Loose:
    number: int
    tags: list


@dataclasses.dataclass(frozen=True)
class Address:
    town: str
    floor: int | None = None
    code: int | None = None


class Flat(msgspec.Struct, frozen=True):
    number: int
    text: str


class Nested(msgspec.Struct, kw_only=True):
    parts: list
    number: int = 0


class Model(pydantic.BaseModel, frozen=True):
    number: int
    text: str | None = None


@attrs.frozen
class Slotted:
    number: int
    text: str


@attrs.define(slots=False)
class Unslotted:
    number: int


class Spot(NamedTuple):
    x: int
    y: int


class Hooked:
    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return Hooked, (self.number,)

    def __repr__(self):
        return f"Hooked({self.number})"


Colour = Enum("Colour", "RED GREEN")
Level = IntEnum("Level", {"LOW": 1000, "HIGH": 2000})
Side = StrEnum("Side", "LEFT RIGHT")
Access = Flag("Access", "READ WRITE")


def spelt(value):
    kind = type(value)
    if kind in (tuple, list):
        return f"{'(['[kind is list]}{', '.join(map(spelt, value))}{')]'[kind is list]}"
    if kind is dict:
        return "{" + ", ".join(f"{spelt(key)}: {spelt(item)}" for key, item in value.items()) + "}"
    if kind is float:
        return f"{value:.12e}"  # The last bits of a quantile are those of the platform's logarithm.
    if kind is datetime:
        return f"{value.isoformat()} {getattr(value.tzinfo, 'key', '')}".strip()
    if kind is WindowResult:
        return spelt((value.key, value.start, value.end, value.value, value.timing, value.retracted))
    if isinstance(value, Enum):
        return f"{kind.__name__}({value.value!r})"
    if names := _fields_of(kind):
        return f"{kind.__name__}({', '.join(f'{name}={spelt(getattr(value, name))}' for name in names)})"
    return repr(value)


def _fields_of(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if attrs.has(kind):
        return list(attrs.fields_dict(kind))
    if issubclass(kind, pydantic.BaseModel):
        return list(kind.model_fields)
    return getattr(kind, "__struct_fields__", None) or getattr(kind, "_fields", None)
