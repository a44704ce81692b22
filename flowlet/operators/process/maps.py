"""What `ctx.map` returns."""

from collections.abc import Iterable, Iterator, MutableMapping
from functools import cached_property
from typing import Any

from flowlet.core.keys import checked_key
from flowlet.core.ttl import Lifetime
from flowlet.state.kinds import NestedTable, ValueTable
from flowlet.state.table import ABSENT, StateTable
from flowlet.state.timelines import Timelines

from .handles import UNCHANGING, Handle
from .key_context import KeyContext

_LARGEST_MAP_SEARCHED = 100
# A map that has had no more entries than this is sorted for each loop over it.
_LARGEST_MAP_SORTED = 16


class Map(Handle, MutableMapping[Any, Any]):
    """Entries have ranks, so that they come in the order of a dict whether or not they have been on disk.

    A large map's subkeys are also kept by rank, from the first loop over it until it is empty.
    """

    def __init__(self, context: KeyContext, name: str, ttl: Lifetime | None) -> None:
        super().__init__(context, name, ttl)
        # {key: (entries, next rank)}, with a third item while it is in `_order`, and {(key, subkey): (rank, value)}
        self._sizes: StateTable = context.open_table(name, ValueTable)
        self._entries: NestedTable = context.open_table(name, NestedTable)

    @cached_property
    def _order(self) -> Timelines:
        """Of `(rank, subkey)`."""
        return Timelines(self._context.open_table, f"order {self._name}")

    def get(self, key: Any, default: Any = None) -> Any:
        entry = self._entry(key := checked_key(key))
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
        if self._reads_refresh:
            return self.get(key, ABSENT) is not ABSENT
        return self._entry(checked_key(key)) is not None

    def __setitem__(self, key: Any, value: Any) -> None:
        context, entry = self._context, self._entry(key := checked_key(key))
        if entry is None:
            size, rank, *ordered = self._sizes.peek(context.key, (0, 0))
            if ordered:
                self._order.add(context.key, (rank, key))
            elif not size and context.walks:  # Ranks begin again.
                context.walks.read_past(self._name)
            self._sizes.changed[context.key] = (size + 1, rank + 1, *ordered)
        else:
            rank = entry[0]
        self._entries.put((context.key, key), (rank, value))
        if context.expiring or self._ttl is not None:
            context.refresh((self._name, key), self._ttl)

    def __delitem__(self, key: Any) -> None:
        if (entry := self._entry(key := checked_key(key))) is None:
            raise KeyError(key)
        if self._context.walks:
            self._context.walks.read_past(self._name, entry[0])
        self._remove(key)

    def __iter__(self) -> Iterator[Any]:
        """Over the keys as they are now, so the loop may change the map."""
        context = self._context
        size, stop, *ordered = self._sizes.peek(context.key, (0, 0))
        if not ordered:
            entries = self._entries.entries_of(context.key) if size else {}
            subkeys = sorted(entries, key=lambda subkey: entries[subkey][0])
            if stop <= _LARGEST_MAP_SORTED:
                return iter(self._alive(subkeys))
            for subkey in subkeys:
                self._order.add(context.key, (entries[subkey][0], subkey))
            self._sizes.changed[context.key] = (size, stop, True)

        def read(rank: int, count: int) -> tuple[list[Any], int]:
            found = self._order.starting_at(context.key, rank, count)
            return self._alive([subkey for own, subkey in found if own < stop]), found[-1][0] + 1 if found else stop

        return context.walks.begin(self._name, read, range(stop))

    def __len__(self) -> int:
        context = self._context
        if context.may_see_expired():
            context.sweep(self._size())  # No dearer than the count that it may save, and it has to be done anyway.
        if context.may_see_expired():
            if (due := context.due_in(self._name, self._size())) is None:
                return sum(1 for _ in self)
            for subkey in due:
                self._revisit(subkey)
        return self._size()

    def clear(self) -> None:
        self._context.walks.read_past(self._name)
        for subkey in self._entries.entries_of(self._context.key) if self._size() else ():
            self._remove(subkey)

    def _alive(self, subkeys: list[Any]) -> list[Any]:
        if self._context.may_see_expired():
            return [subkey for subkey in subkeys if self._entry(subkey) is not None]
        return subkeys

    def _size(self) -> int:
        size: int = self._sizes.peek(self._context.key, (0, 0))[0]
        return size

    def _entry(self, subkey: Any) -> tuple[int, Any] | None:
        context = self._context
        entry: tuple[int, Any] | None = self._entries.peek((context.key, subkey))
        if entry is not None and context.expiring and context.expired((self._name, subkey)):
            self._remove(subkey)
            return None
        return entry

    def _remove(self, subkey: Any) -> None:
        context = self._context
        size, rank, *ordered = self._sizes.peek(context.key)
        if ordered:
            self._order.remove(context.key, self._entries.peek((context.key, subkey))[0])
        self._entries.delete((context.key, subkey))
        if context.expiring:
            context.release((self._name, subkey))
        if size > 1:
            self._sizes.changed[context.key] = (size - 1, rank, *ordered)
        else:
            self._sizes.delete(context.key)

    def _stored(self) -> Iterable[Any]:
        if not 0 < self._size() <= _LARGEST_MAP_SEARCHED:
            return ()
        return [value for _, value in self._entries.entries_of(self._context.key).values()]
