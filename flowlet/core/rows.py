"""What user code sees of a table."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Generic

from .typevars import K_co, V_co


@dataclass(slots=True)
class Row(Generic[K_co, V_co]):
    """One key of a table and its value."""

    key: K_co
    value: V_co

    def __reduce__(self) -> tuple[Any, ...]:
        return Row, (self.key, self.value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Row[K_co, V_co]":
        return Row(self.key, deepcopy(self.value, memo))


@dataclass(slots=True)
class Change(Generic[K_co, V_co]):
    """`old` is None for a row that is new, and `new` is None for one that is deleted."""

    key: K_co
    old: V_co | None
    new: V_co | None

    def __reduce__(self) -> tuple[Any, ...]:
        return Change, (self.key, self.old, self.new)


Row.__module__ = Change.__module__ = "flowlet"
