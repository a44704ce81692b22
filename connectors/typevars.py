"""Type variables: T is a record, R a result, V a value and Row a row of a table."""

from typing import TYPE_CHECKING, Any, TypeVar

R = TypeVar("R")
T = TypeVar("T")
V_co = TypeVar("V_co", covariant=True)

if TYPE_CHECKING:
    import typing_extensions

    # Without `type` or `decode`, a value is whatever its JSON holds, and a row is a dict.
    V = typing_extensions.TypeVar("V", default=Any)
    Row = typing_extensions.TypeVar("Row", default=dict[str, Any])
else:
    V, Row = TypeVar("V"), TypeVar("Row")
