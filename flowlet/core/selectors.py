"""A function of a record, or the name or index of a field standing in for one."""

from collections.abc import Callable, Mapping
from operator import attrgetter, itemgetter
from typing import Any, cast

from .options import require_sync

Field = str | int

# Stands for any function in a step's stored definition: code may change between runs.
ANY_FUNCTION = "<function>"

_INDEXED = (tuple, list, dict)


class Selector:
    def __init__(self, choice: Field | Callable[[Any], Any], what: str) -> None:
        self.field: Field | None = None
        self.get: Callable[[Any], Any]
        if isinstance(choice, str | int) and not isinstance(choice, bool):
            self.field = choice
            self.get = _field_reader(choice)
        else:
            require_sync(choice, what)
            self.get = cast(Callable[[Any], Any], choice)

    @property
    def definition(self) -> Field:
        return ANY_FUNCTION if self.field is None else self.field

    def whole_column(self, records: list[Any]) -> list[Any] | None:
        """The field of every record, or None if they have to be read one by one.

        Only for built-in containers: a property is user code, which must not run again after a neighbour fails.
        """
        field = self.field
        if field is None or not records or not isinstance(records[0], _INDEXED if isinstance(field, int) else dict):
            return None
        try:
            return [record[field] for record in records]
        except Exception:
            return None

    def getter_for(self, records: list[Any]) -> Callable[[Any], Any]:
        """The quickest function that does what `get` does, for these records."""
        field = self.field
        if not isinstance(field, str) or "." in field:
            return self.get
        mappings = {issubclass(kind, Mapping) for kind in set(map(type, records))}
        if len(mappings) != 1:
            return self.get
        return itemgetter(field) if True in mappings else attrgetter(field)


def _field_reader(field: Field) -> Callable[[Any], Any]:
    def read(record: Any) -> Any:
        if isinstance(field, int) or isinstance(record, dict | Mapping):
            return record[field]
        return getattr(record, field)

    return read
