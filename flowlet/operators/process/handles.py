"""What `ctx.value`, `ctx.list` and `ctx.map` return. Each reads its key from the context, so one serves all keys."""

from collections.abc import Iterable, Iterator, MutableMapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from flowlet.core.errors import brief
from flowlet.core.keys import encode_key
from flowlet.core.times import START_OF_TIME
from flowlet.core.ttl import Lifetime
from flowlet.state.kinds import BroadcastTable, NestedTable, PairTable, ValueTable
from flowlet.state.table import ABSENT, StateTable

from .key_context import KeyContext

# Reading one of these need not mark it as changed.
UNCHANGING = frozenset({type(None), bool, int, float, str, bytes, date, datetime, timedelta, Decimal, UUID})

# Part of the stored format.
_CHUNK = 32
_LARGEST_MAP_SEARCHED = 100


def require_key(key: object) -> None:
    """Now, and not in the checkpoint that first needs its bytes."""
    if type(key) is not str and type(key) is not int:
        encode_key(key)


class Handle:
    def __init__(self, context: KeyContext, name: str, ttl: Lifetime | None) -> None:
        self._context = context
        self._name = name
        self._ttl = ttl
        self._reads_refresh = ttl is not None and ttl.refresh == "read"

    def _remove(self, subkey: Any) -> None:
        """Removes one part, and its deadline."""
        raise NotImplementedError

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


class List(Handle):
    """Items keep their positions while the front moves on. No item has a later deadline than the one after it."""

    def __init__(self, context: KeyContext, name: str, ttl: Lifetime | None) -> None:
        super().__init__(context, name, ttl)
        # {key: (first position, position after the last)} and {(key, position // _CHUNK): items}
        self._ends: StateTable = context.open_table(name, ValueTable)
        self._chunks: PairTable = context.open_table(name, PairTable)

    def append(self, item: Any) -> None:
        key = self._context.key
        first, stop = self._span()
        if stop % _CHUNK:
            self._chunks.get((key, stop // _CHUNK)).append(item)
        else:
            self._chunks.put((key, stop // _CHUNK), [item])
        self._ends.changed[key] = (first, stop + 1)
        if self._ttl is not None:
            # Items from before the list had a TTL would hold up all that follow them.
            start = stop
            while start > first and self._context.deadline((self._name, start - 1)) is None:
                start -= 1
            self._refresh(start, stop + 1)

    def extend(self, items: Iterable[Any]) -> None:
        for item in items:
            self.append(item)

    def popleft(self) -> Any:
        first, stop = self._span()
        if first == stop:
            raise IndexError(f"popleft from the empty {self._name}")
        item = self._chunks.get((self._context.key, first // _CHUNK))[first % _CHUNK]
        self._remove(first)
        return item

    def clear(self) -> None:
        if ends := self._ends.peek(self._context.key):
            self._remove(ends[1] - 1)

    def __getitem__(self, index: int) -> Any:
        position = self._read_span()[index]
        if not isinstance(position, int):
            raise TypeError(f"the {self._name} takes no slice: make a list(...) of it first")
        return self._chunk(position // _CHUNK)[position % _CHUNK]

    def __iter__(self) -> Iterator[Any]:
        span = self._read_span()
        items = [item for n in range(span.start // _CHUNK, -(-span.stop // _CHUNK)) for item in self._chunk(n)]
        return iter(items[span.start % _CHUNK :])

    def __len__(self) -> int:
        first, stop = self._span()
        return stop - first

    def _span(self) -> tuple[int, int]:
        context = self._context
        ends: tuple[int, int] = self._ends.peek(context.key, (0, 0))
        if context.expiring:
            alive = ends[0]
            while alive < ends[1] and context.expired((self._name, alive)):
                alive += 1
            if alive > ends[0]:
                self._remove(alive - 1)
                ends = self._ends.peek(context.key, (0, 0))
        return ends

    def _read_span(self) -> range:
        first, stop = self._span()
        if self._reads_refresh:
            self._refresh(first, stop)
        return range(first, stop)

    def _chunk(self, number: int) -> list[Any]:
        pair = (self._context.key, number)
        chunk: list[Any] = self._chunks.peek(pair)
        return chunk if UNCHANGING.issuperset(map(type, chunk)) else self._chunks.get(pair)

    def _refresh(self, start: int, stop: int) -> None:
        assert self._ttl is not None
        for position in range(start, stop):
            before = self._context.deadline((self._name, position - 1))
            comparable = before is not None and before[2] == (self._ttl.time == "event")
            self._context.refresh(
                (self._name, position), self._ttl, before[0] if before and comparable else START_OF_TIME
            )

    def _remove(self, subkey: int) -> None:
        """Removes the items up to and including that position."""
        context, key, front = self._context, self._context.key, subkey + 1
        first, stop = self._ends.peek(key)
        if context.expiring:
            for position in range(first, front):
                context.release((self._name, position))
        for number in range(first // _CHUNK, -(-stop // _CHUNK) if front == stop else front // _CHUNK):
            self._chunks.delete((key, number))
        if front == stop:
            self._ends.delete(key)
            return
        self._ends.changed[key] = (front, stop)
        if gone := front % _CHUNK:
            self._chunks.get((key, front // _CHUNK))[:gone] = [None] * gone


class Map(Handle, MutableMapping[Any, Any]):
    """Entries have ranks, so that they come in the order of a dict whether or not they have been on disk."""

    def __init__(self, context: KeyContext, name: str, ttl: Lifetime | None) -> None:
        super().__init__(context, name, ttl)
        # {key: (entries, next rank)} and {(key, subkey): (rank, value)}
        self._sizes: StateTable = context.open_table(name, ValueTable)
        self._entries: NestedTable = context.open_table(name, NestedTable)

    def get(self, key: Any, default: Any = None) -> Any:
        entry = self._entry(key)
        if entry is None:
            return default
        if self._reads_refresh:
            self._context.refresh((self._name, key), self._ttl)
        return entry[1] if type(entry[1]) in UNCHANGING else self._entries.get((self._context.key, key))[1]

    def __getitem__(self, key: Any) -> Any:
        value = self.get(key, ABSENT)
        if value is ABSENT:
            raise KeyError(key)
        return value

    def __contains__(self, key: object) -> bool:
        return self.get(key, ABSENT) is not ABSENT if self._reads_refresh else self._entry(key) is not None

    def __setitem__(self, key: Any, value: Any) -> None:
        context, entry = self._context, self._entry(key)
        if entry is None:
            size, rank = self._sizes.peek(context.key, (0, 0))
            self._sizes.changed[context.key] = (size + 1, rank + 1)
        else:
            rank = entry[0]
        self._entries.put((context.key, key), (rank, value))
        if context.expiring or self._ttl is not None:
            context.refresh((self._name, key), self._ttl)

    def __delitem__(self, key: Any) -> None:
        if self._entry(key) is None:
            raise KeyError(key)
        self._remove(key)

    def __iter__(self) -> Iterator[Any]:
        """Over the keys as they are now, so the loop may change the map."""
        context = self._context
        entries = self._entries.entries_of(context.key) if self._size() else {}
        subkeys = sorted(entries, key=lambda subkey: entries[subkey][0])
        if context.may_see_expired():
            subkeys = [subkey for subkey in subkeys if self._entry(subkey) is not None]
        return iter(subkeys)

    def __len__(self) -> int:
        context = self._context
        if context.may_see_expired():
            context.sweep(self._size())  # No dearer than the count that it may save, and it has to be done anyway.
        return sum(1 for _ in self) if context.may_see_expired() else self._size()

    def clear(self) -> None:
        for subkey in self:
            self._remove(subkey)

    def _size(self) -> int:
        size: int = self._sizes.peek(self._context.key, (0, 0))[0]
        return size

    def _entry(self, subkey: Any) -> tuple[int, Any] | None:
        require_key(subkey)
        context = self._context
        entry: tuple[int, Any] | None = self._entries.peek((context.key, subkey))
        if entry is not None and context.expiring and context.expired((self._name, subkey)):
            self._remove(subkey)
            return None
        return entry

    def _remove(self, subkey: Any) -> None:
        context = self._context
        self._entries.delete((context.key, subkey))
        if context.expiring:
            context.release((self._name, subkey))
        size, rank = self._sizes.peek(context.key)
        if size > 1:
            self._sizes.changed[context.key] = (size - 1, rank)
        else:
            self._sizes.delete(context.key)

    def _stored(self) -> Iterable[Any]:
        if not 0 < self._size() <= _LARGEST_MAP_SEARCHED:
            return ()
        return [value for _, value in self._entries.entries_of(self._context.key).values()]


KINDS: dict[str, type[Handle]] = {"value": Value, "list": List, "map": Map}


class BroadcastState(MutableMapping[Any, Any]):
    """The `state` that `on_broadcast` is given."""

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
