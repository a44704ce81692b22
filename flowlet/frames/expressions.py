"""A step's Polars expressions: which are allowed, which columns they read, and what they make of a frame."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import polars as pl
from polars.exceptions import ColumnNotFoundError, PolarsError

from flowlet.core.errors import FlowError, brief
from flowlet.core.frame import Frame
from flowlet.core.records import no_such_field

Kind = Literal["filter", "select", "with_columns"]

# Without the types of the columns, Polars cannot tell whether these look at other rows.
_UNDECIDED_WITHOUT_TYPES = (".is_in(", ".replace")


class Expressions:
    def __init__(self, kind: Kind, unnamed: Iterable[Any], named: dict[str, Any]) -> None:
        self._kind = kind
        self._all = [*map(_parsed, _flattened(unnamed)), *(_parsed(each).alias(name) for name, each in named.items())]
        if not self._all:
            raise FlowError(f"{kind} needs at least one expression, such as pl.col('price')")
        # None if only the columns of a frame can tell.
        self.reads: list[str] | None = []
        for expression in self._all:
            try:
                if not _by_row(expression, None) and not any(map(str(expression).count, _UNDECIDED_WITHOUT_TYPES)):
                    raise _depends_on_other_rows(expression)
            except PolarsError:  # It has a selector, or a function of the user's.
                self.reads = None
            if self.reads is not None:
                self.reads += expression.meta.root_names()

    def check(self, columns: pl.Schema) -> pl.Schema:
        """Refuses what could work for no row with these columns, and gives those of the result."""
        try:
            for expression in self._all:
                if not _by_row(expression, columns):
                    raise _depends_on_other_rows(expression)
            empty = self._evaluate(pl.DataFrame(schema=columns))
        except PolarsError as error:
            missing = [name for each in self._all for name in each.meta.root_names() if name not in columns]
            if missing and isinstance(error, ColumnNotFoundError):
                raise no_such_field(missing[0], "the records", tuple(columns)) from None
            raise FlowError(f"its expression does not fit the records: {str(error).splitlines()[0]}") from None
        if self._kind != "filter":
            return require_storable(empty).schema
        if empty.dtypes != [pl.Boolean]:
            raise FlowError(f"filter needs one expression that is true or false, and {self._all[0]} is {empty.dtypes}")
        return columns

    def apply(self, frame: Frame) -> Frame:
        result = self._evaluate(frame.values)
        if len(result) != len(frame):  # It has only literals.
            result = pl.DataFrame([column.new_from_index(0, len(frame)) for column in result.get_columns()])
        return frame.select(result.to_series()) if self._kind == "filter" else frame.with_values(result)

    def _evaluate(self, data: pl.DataFrame) -> pl.DataFrame:
        return data.with_columns(self._all) if self._kind == "with_columns" else data.select(self._all)


def require_storable(data: pl.DataFrame) -> pl.DataFrame:
    if not data.width:
        raise FlowError("its result has no column")
    for name, dtype in data.schema.items():
        if dtype == pl.Object:
            raise FlowError(f"its column {name!r} holds Python objects, which a checkpoint cannot store: use map")
    return data


def _flattened(expressions: Iterable[Any]) -> Iterator[Any]:
    for each in expressions:
        yield from each if isinstance(each, list | tuple | Iterator) else [each]


def _parsed(expression: Any) -> pl.Expr:
    """As in Polars, text names a column and another value stands for itself."""
    if isinstance(expression, pl.Expr):
        return expression.as_expr() if isinstance(expression, pl.selectors.Selector) else expression
    if callable(expression):
        raise FlowError(f"{brief(expression)} is a function, and no Polars expression: use map, or map_frame")
    try:
        return pl.col(expression) if isinstance(expression, str) else pl.lit(expression)
    except TypeError:
        raise FlowError(f"{brief(expression)} is no Polars expression, such as pl.col('price')") from None


def _by_row(expression: pl.Expr, columns: pl.Schema | None) -> bool:
    meta = expression.meta
    one_each = meta.is_length_preserving(schema=columns) or meta.is_scalar(schema=columns)
    return one_each and meta.is_row_separable(schema=columns)


def _depends_on_other_rows(expression: pl.Expr) -> FlowError:
    return FlowError(
        f"the expression {expression} depends on other rows, or changes their number, so its result would depend on "
        "where a frame ends. Use a window or stateful_map for the first, and filter or flat_map for the second. "
        "Parsing a time needs its format for the same reason"
    )
