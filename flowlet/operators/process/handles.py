"""What `ctx.value` returns, and its kin. A handle reads its key from the context, so one serves all keys."""

from collections.abc import Iterable, Iterator, MutableMapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import islice
from typing import Any
from uuid import UUID

from flowlet.core.errors import brief
from flowlet.core.ttl import Lifetime
from flowlet.state.kinds import BroadcastTable, ValueTable
from flowlet.state.table import ABSENT, StateTable

from .key_context import KeyContext
from .walks import Walks

# Reading one of these need not mark it as changed.
UNCHANGING = frozenset({type(None), bool, int, float, str, bytes, date, datetime, timedelta, Decimal, UUID})


class Handle:
    def __init__(self, context: KeyContext, name: str, ttl: Lifetime | None) -> None:
        self._context = context
        self._name = name
        self._ttl = ttl
        self._reads_refresh = ttl is not None and ttl.refresh == "read"

    def _remove(self, subkey: Any) -> None:
        """Removes one part, and its deadline."""
        raise NotImplementedError

    def _revisit(self, subkey: Any) -> None:
        """Removes a part that was filed to expire by now, or files it anew if it has been refreshed since."""
        context, place = self._context, (self._name, subkey)
        if context.expired(place):
            self._remove(subkey)
        elif (found := context.deadline(place)) is not None:
            context.postpone(place, found[0])

    def _stored(self) -> Iterable[Any]:
        """The objects that must not be emitted."""
        return ()

    def __repr__(self) -> str:
        return f"<{self._name} of key {brief(self._context.key)}>"


class Value(Handle):
    def __init__(self, context: KeyContext, name: str, ttl: Lifetime | None, table: StateTable | None = None) -> None:
        super().__init__(context, name, ttl)
        self._table: StateTable = table or context.open_table(name, ValueTable)
        self._place = (name, None)

    def get(self, default: Any = None) -> Any:
        context, table = self._context, self._table
        if context.expiring and context.expired(self._place):
            self.clear()
            return default
        value = table.changed.get(context.key, ABSENT)
        if value is ABSENT:
            value = table.peek(context.key, ABSENT)
            if value is ABSENT:
                return default
            if type(value) not in UNCHANGING:
                value = table.get(context.key)
        if self._reads_refresh:
            context.refresh(self._place, self._ttl)
        return value

    def set(self, value: Any) -> None:
        context = self._context
        if context.expiring or self._ttl is not None:
            if context.expired(self._place):
                context.release(self._place)
            context.refresh(self._place, self._ttl)
        self._table.changed[context.key] = value

    def clear(self) -> None:
        context = self._context
        self._table.delete(context.key)
        if context.expiring:
            context.release(self._place)

    def _remove(self, subkey: None) -> None:
        self.clear()

    def _stored(self) -> Iterable[Any]:
        return (self._table.changed.get(self._context.key),)


class BroadcastState(MutableMapping[Any, Any]):
    """The `state` that `on_broadcast` is given."""

    def __init__(self, table: BroadcastTable) -> None:
        self._table = table
        self._walks = Walks()

    def __getitem__(self, key: Any) -> Any:
        if key not in self:
            raise KeyError(key)
        return self._table.get(key)

    def __contains__(self, key: object) -> bool:
        return self._table.peek(key, ABSENT) is not ABSENT

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._walks and key not in self:
            self._walks.finish()
        self._table.put(key, value)

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self._walks.finish()
        self._table.delete(key)

    def __iter__(self) -> Iterator[Any]:
        entries = self._table.entries
        keys = iter(entries)
        return self._walks.begin("", lambda at, count: (list(islice(keys, count)), at + count), range(len(entries)))

    def __len__(self) -> int:
        return len(self._table.entries)

    def clear(self) -> None:
        for key in self:
            del self[key]
