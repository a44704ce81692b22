"""The columns of a folder of files, and how rows are fitted to them."""

from collections.abc import Iterator
from io import BytesIO
from typing import Any

import polars as pl
from polars.exceptions import PanicException

from flowlet import Failure
from flowlet.frames.records import Misfit, frame_of, schema_of, widen, within

from ..payloads import dumps, fields_of

Schema = dict[str, Any]
# Any column that a column of integers may become holds those up to this.
_SAFE_INTEGER = 2**53
_LARGEST_SAFE_SCALE = 22


class Columns:
    """Owns the schema that every row accepted so far fits exactly.

    Readers want all files to have the same columns. So without a type the schema grows until it is fixed, which is
    before the first file is written, and never after.
    """

    def __init__(self, record_type: type | None) -> None:
        self.schema: Schema = {} if record_type is None else dict(schema_of(record_type))
        self.fixed = record_type is not None
        self._type = record_type
        # The fields that have had an integer which a float may not hold.
        self._wide: set[str] = set()

    def frame(self, records: "list[Any] | pl.DataFrame") -> pl.DataFrame:
        if isinstance(records, pl.DataFrame):
            return records
        if self._type is None and Failure in set(map(type, records)):
            records = [_dead_letter(each) if type(each) is Failure else each for each in records]
        return frame_of(records, self._type)

    def fit(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Raises, and changes nothing, if a value would be changed or dropped."""
        own, schema = dict(frame.schema), self.schema
        if list(own.items()) != list(schema.items()):
            if not self.fixed:
                schema = self._grown_fields(schema, _each(own, _storable), "")
                if schema != self.schema:
                    pl.DataFrame(schema=_each(schema, _filled)).write_parquet(BytesIO())  # It may not be able to.
            try:
                frame = conform(frame, schema, naive_is_utc=self._type is not None)
            except Misfit as misfit:
                if self._type is not None:
                    raise
                whence = "the folder's first file" if self.fixed else "earlier records"
                raise ValueError(f"{misfit}. The columns are those of {whence}: to choose them, give type=") from None
        if not self.fixed:
            self.schema = schema
            self._wide.update(path for name, column in _columns_of(frame).items() for path in _wide(column, name))
        return frame

    def fix(self, schema: Schema) -> None:
        self.schema, self.fixed = writable(schema), True

    def _grown_fields(self, old: Schema, new: Schema, path: str) -> Schema:
        return old | {name: self._grown(old.get(name, pl.Null()), new[name], within(path, name)) for name in new}

    def _grown(self, old: Any, new: Any, path: str) -> Any:
        """Only into a type that holds all earlier values. Whether it holds the new ones is checked afterwards."""
        if isinstance(old, pl.Struct) and isinstance(new, pl.Struct):
            return pl.Struct(self._grown_fields(dict(old.to_schema()), dict(new.to_schema()), path))
        if isinstance(old, pl.List) and isinstance(new, pl.List):
            return pl.List(self._grown(old.inner, new.inner, path))
        if old.is_float():
            may_grow = new.is_float()
        else:
            is_safe = old.is_integer() and path not in self._wide
            may_grow = is_safe and new.is_numeric() and getattr(new, "scale", 0) <= _LARGEST_SAFE_SCALE
        return widen(old, new) if may_grow or old == pl.Null else old


def conform(frame: pl.DataFrame, schema: Schema, *, naive_is_utc: bool = False) -> pl.DataFrame:
    """With just these columns, of which those that it lacks are null. Raises a Misfit if that would change a value."""
    columns = _columns_of(frame)
    try:
        for name, column in columns.items():
            _require_fit(column, schema.get(name), name, naive_is_utc)
        return pl.DataFrame({name: _cast(columns.get(name), dtype, len(frame)) for name, dtype in schema.items()})
    except (pl.exceptions.PolarsError, PanicException) as error:
        raise Misfit("", f"does not fit the columns: {error}") from None


def writable(schema: Schema) -> Schema:
    return _each(_each(schema, _storable), _filled)


def dump_schema(schema: Schema) -> bytes:
    return pl.DataFrame(schema=schema).write_ipc_stream(None).getvalue()


def load_schema(data: bytes) -> Schema:
    return dict(pl.read_ipc_stream(data).schema)


def _columns_of(frame: pl.DataFrame) -> dict[str, pl.Series]:
    """They lose their own names, since Polars takes `*` and `^a$` for patterns."""
    return {column.name: column.alias("") for column in frame.get_columns()}


def _cast(column: pl.Series | None, dtype: Any, rows: int) -> pl.Series:
    if column is None or column.null_count() == rows:
        return pl.Series(dtype=dtype).clear(rows)
    # A strict cast would not match a struct's fields by name.
    return column if column.dtype == dtype else column.cast(dtype, strict=False)


def _require_fit(column: pl.Series, dtype: Any, path: str, naive_is_utc: bool) -> None:
    own: Any = column.dtype
    if column.null_count() == len(column) or (dtype is not None and own == dtype):
        return
    if dtype is None:
        raise Misfit(path, "has no column")
    if isinstance(own, pl.Struct) and isinstance(dtype, pl.Struct):
        fields = dtype.to_schema()
        for name, field in _columns_of(column.struct.unnest()).items():
            _require_fit(field, fields.get(name), within(path, name), naive_is_utc)
    elif isinstance(own, pl.List | pl.Array) and isinstance(dtype, pl.List):
        _require_fit(column.explode(), dtype.inner, path, naive_is_utc)
    elif not _are_akin(own, dtype, naive_is_utc):
        raise Misfit(path, f"is {own}, and its column is {dtype}")
    elif dtype != pl.String:
        changed = column.cast(dtype, strict=False).cast(own, strict=False).ne_missing(column)
        if changed.any():
            raise Misfit(path, f"is {column.filter(changed)[0]!r}, which its column of {dtype} cannot hold")


def _are_akin(own: Any, dtype: Any, naive_is_utc: bool) -> bool:
    if own.is_numeric() and dtype.is_numeric():
        return own.is_integer() or dtype.is_integer() or own.is_float() == dtype.is_float()  # type: ignore[no-any-return]
    if own == pl.Datetime and dtype == pl.Datetime:
        return bool(dtype.time_zone) if own.time_zone else naive_is_utc or not dtype.time_zone
    return bool(_storable(own) == dtype or (own == pl.Duration and dtype == pl.Duration))


def _wide(column: pl.Series, path: str) -> Iterator[str]:
    if column.dtype == pl.Struct:
        for name, field in _columns_of(column.struct.unnest()).items():
            yield from _wide(field, within(path, name))
    elif column.dtype == pl.List:
        yield from _wide(column.explode(), path)
    elif column.dtype.is_integer():
        bounds: Any = column.min() or 0, column.max() or 0
        if max(map(abs, bounds)) > _SAFE_INTEGER:
            yield path


def _each(schema: Any, change: Any) -> Schema:
    """With `change` applied to every type that holds no other."""

    def changed(dtype: Any) -> Any:
        if isinstance(dtype, pl.List | pl.Array):
            return pl.List(changed(dtype.inner))
        if isinstance(dtype, pl.Struct) and dtype.fields:
            return pl.Struct(_each(dtype.to_schema(), change))
        return change(dtype)

    return {name: changed(dtype) for name, dtype in schema.items()}


def _storable(dtype: Any) -> Any:
    """One that every reader knows, and that does not depend on a frame's values."""
    if dtype in (pl.Categorical, pl.Enum):
        return pl.String()
    return pl.Decimal(38, 0) if dtype in (pl.Int128, pl.UInt128) else dtype


def _filled(dtype: Any) -> Any:
    """For what has only been None, or a dict without keys, which Parquet cannot hold."""
    if isinstance(dtype, pl.Struct):
        return pl.Struct({"_empty": pl.String})
    return pl.String() if dtype == pl.Null else dtype


def _dead_letter(failure: Failure) -> Any:
    """Its record may be anything, so it is kept as JSON."""
    fields: Any = fields_of(failure)
    return {**fields, "record": dumps(fields["record"]).decode()}
