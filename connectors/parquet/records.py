"""Makes records of the user's class from the rows of Parquet files."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

import msgspec
import polars as pl

from flowlet import ConnectorError

from ..arguments import Frame
from ..stand_ins import inputs_of, is_validated
from ..typed import Converter
from .reader import Reader
from .table import Columns, Partitions, require_columns, types_of


class Records:
    """It stands in for the `Table`. The class is the schema here, so files may differ as long as their rows fit."""

    stored, settled = None, True

    def __init__(self, converter: Converter[Any], chosen: Sequence[str] | None) -> None:
        self._converter = converter
        self._chosen = chosen
        cls = converter.cls
        self._constants: dict[str, Any] = {}
        # pydantic reads numbers from text by itself.
        self._hints = {} if is_validated(cls) else {key: hint for key, hint, _ in inputs_of(cls).values()}
        self._inputs = _pydantic_inputs(cls) if is_validated(cls) else self._hints.keys()

    def admit(self, reader: Reader, partitions: Partitions) -> Columns:
        types = types_of(reader, partitions)
        require_columns(reader, types, self._chosen or ())
        return {name: types[name] for name in self._chosen or types if self._inputs is None or name in self._inputs}

    def complete(self, frame: pl.DataFrame, columns: Columns, partitions: Partitions) -> pl.DataFrame:
        """A frame cannot hold what a field may make of a folder's name, so `convert` adds those."""
        inside = set(frame.columns)
        self._constants = {name: self._value(name, partitions[name]) for name in columns if name not in inside}
        return frame

    def convert(self, rows: Any, file: object, first: int) -> tuple[list[Any], list[tuple[Any, Exception]]]:
        """Of a part of the frame that was completed last. `first` counts from 1."""
        values = Frame(rows).rows().values if rows.width else [{} for _ in range(len(rows))]
        if self._constants:
            for value in values:
                value.update(self._constants)
        records, errors = self._converter.convert_all(values)
        if not errors:
            return records, []
        failures = [(values[at], ConnectorError(f"{file}, row {first + at} {error}")) for at, error in errors.items()]
        return [record for at, record in enumerate(records) if at not in errors], [*failures]

    def _value(self, name: str, text: str | None) -> Any:
        """`month=01` is text to a field that takes text, and otherwise a number. If neither fits, the row will say."""
        if text is not None and name in self._hints:
            with suppress(msgspec.ValidationError):
                return msgspec.convert(text, self._hints[name])
            with suppress(msgspec.ValidationError):
                value = msgspec.convert(re.sub(r"^(-?)0+(?=\d)", r"\1", text), self._hints[name], strict=False)
                # msgspec would take `year=2024` for so many seconds, and reads "7.0" through a float.
                if not isinstance(value, datetime | timedelta) and (type(value) is not int or value == Decimal(text)):
                    return value
        return text


def _pydantic_inputs(cls: Any) -> Collection[str] | None:
    """None if it may read any column."""
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    validators = cls.__pydantic_decorators__.model_validators.values()
    names = [key for name, each in cls.__pydantic_fields__.items() for key in (name, each.validation_alias or name)]
    reads_more = config.get("extra") == "allow" or any(each.info.mode != "after" for each in validators)
    return None if reads_more or not all(isinstance(name, str) for name in names) else set(names)
