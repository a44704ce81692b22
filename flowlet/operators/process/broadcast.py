"""The `state` that `on_broadcast` is given."""

from collections.abc import Iterator, MutableMapping
from typing import Any

from flowlet.state.broadcast import BroadcastTable
from flowlet.state.table import ABSENT


class BroadcastState(MutableMapping[Any, Any]):
    def __init__(self, table: BroadcastTable) -> None:
        self._table = table

    def __getitem__(self, key: Any) -> Any:
        if key not in self:
            raise KeyError(key)
        return self._table.get(key)

    def __contains__(self, key: object) -> bool:
        return self._table.peek(key, ABSENT) is not ABSENT

    def __setitem__(self, key: Any, value: Any) -> None:
        self._table.put(key, value)

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self._table.delete(key)

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._table.entries))

    def __len__(self) -> int:
        return len(self._table.entries)

    def clear(self) -> None:
        for key in self:
            self._table.delete(key)
