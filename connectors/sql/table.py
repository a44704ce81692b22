"""What a sink knows of its table, and the form in which it stores rows."""

import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from flowlet import ConnectorError

Names = tuple[str, ...]
Values = tuple[Any, ...]
Shape = tuple[Literal["write", "delete"], Names]
StoredRow = tuple[Shape, Values]
"""Checkpoints store it, so its form is fixed for good. Rows share their shape, which a pickle holds once.

The values are built-in ones or those of `datetime`, so that stored rows depend on no other class.
"""


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(quote, names))


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    convert: Callable[[Any], Any]
    """Gives what is sent for a value, or raises for None and for what the column would refuse."""
    nullable: bool
    has_default: bool
    generated: bool
    exact: bool
    """Whether two converted values are equal in the database only if they are in Python."""


@dataclass(frozen=True)
class Table:
    schema: str
    name: str
    columns: dict[str, Column]
    unique: list[frozenset[str]]
    """The column sets that ON CONFLICT can name."""

    @property
    def sql(self) -> str:
        return self.neighbour(self.name)

    def neighbour(self, name: str) -> str:
        """The quoted name of a table in the same schema."""
        return f"{quote(self.schema)}.{quote(name)}"

    def writable(self, name: object) -> Column:
        column = self.columns.get(name) if isinstance(name, str) else None
        if column is None:
            spellings = {each.lower(): each for each in self.columns}
            similar = difflib.get_close_matches(str(name).lower(), spellings, 1)
            hint = f"Did you mean {spellings[similar[0]]!r}?" if similar else f"It has {listed(self.columns)}"
            raise ConnectorError(f"the table {self.name!r} has no column {name!r}. {hint}")
        if column.generated:
            raise ConnectorError(f"the column {name!r} of the table {self.name!r} is generated: leave it out")
        return column

    def check_key(self, key: Names) -> None:
        for name in key:
            self.writable(name)
        if frozenset(key) not in self.unique:
            raise ConnectorError(
                f"the table {self.name!r} has no primary key or plain unique index on exactly ({listed(key)}), "
                "which key= needs: add one with CREATE UNIQUE INDEX"
            )

    def on_conflict(self, key: Names, names: Names) -> str:
        """What makes an insert an upsert. The insert gives the table an alias, in case its name is `excluded`."""
        if not key:
            return ""
        updates = ", ".join(f"{quote(name)} = excluded.{quote(name)}" for name in names if name not in key)
        return f" ON CONFLICT ({listed(key)}) DO " + (f"UPDATE SET {updates}" if updates else "NOTHING")
