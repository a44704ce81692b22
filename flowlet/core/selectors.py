"""A function of a record, or the name or index of a field standing in for one."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

from .options import require_sync

Field = str | int

# Stands for any function in a step's stored definition: code may change between runs.
ANY_FUNCTION = "<function>"


class Selector:
    def __init__(self, choice: Field | Callable[[Any], Any], what: str) -> None:
        self.field: Field | None = None
        self.get: Callable[[Any], Any]
        if isinstance(choice, str | int):
            self.field = choice
            self.get = _field_reader(choice)
        else:
            require_sync(choice, what)
            self.get = choice

    @property
    def definition(self) -> Field:
        return ANY_FUNCTION if self.field is None else self.field

    def whole_column(self, records: list[Any]) -> list[Any] | None:
        """The field of every record, or None if they have to be read one by one with `get`."""
        field = self.field
        if field is None or not records:
            return None
        try:
            if isinstance(field, int) or isinstance(records[0], dict | Mapping):
                return [record[field] for record in records]
            # A mapping further on would answer a name such as "items" with its own method.
            if "." in field or hasattr(dict, field):
                return None
            return list(map(attrgetter(field), records))
        except Exception:
            return None


def _field_reader(field: Field) -> Callable[[Any], Any]:
    def read(record: Any) -> Any:
        if isinstance(field, int) or isinstance(record, dict | Mapping):
            return record[field]
        return getattr(record, field)

    return read
