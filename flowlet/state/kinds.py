"""Tables for the state that user code holds: one entry for a key, many, or a copy in every subtask."""

from collections.abc import Iterator
from typing import Any

from flowlet.store import addresses
from flowlet.store.base import Changes

from .disk import PairsOnDisk
from .scope import StateScope
from .table import IndexedTable, StateTable

# A key, and what tells its entries apart.
Pair = tuple[Any, Any]


class ValueTable(StateTable):
    """One entry for each key, of `process` or a table. Only its stored kind sets it apart."""

    kind = "steady"


class PairTable(StateTable):
    """`{(key, subkey): value}`, in the key's group."""

    kind = "pairs"
    layout = PairsOnDisk


class NestedTable(IndexedTable, PairTable):
    """A PairTable that can list one key's entries: by an index in memory, and by their prefix on disk."""

    kind = "nested"
    _index_bytes = 60

    def entries_of(self, key: Any) -> dict[Any, Any]:
        """By subkey, in no particular order, for a caller that will not change them in place."""
        entries = {subkey: self.peek((key, subkey)) for subkey in self._subkeys.get(key, ())}
        if self.on_disk:
            prefix = self.disk.prefix + addresses.group_and_key(key)
            stored: dict[bytes, bytes | None] = dict(self._scope.disk.scan(addresses.span_of(prefix)))
            stored.update(entry for entry in self.disk.unwritten.values.items() if entry[0].startswith(prefix))
            present = [(address, data) for address, data in stored.items() if data is not None]
            entries.update((pair[1], value) for pair, value in self.visible(present))
        return entries

    def get(self, key: Pair, default: Any = None) -> Any:
        value = super().get(key, default)
        if self.on_disk and key in self.changed:
            self._index(key)
        return value

    def put(self, key: Pair, value: Any) -> None:
        self.changed[key] = value
        self._index(key)

    def delete(self, key: Pair) -> None:
        super().delete(key)
        self._left_memory([key])

    def _reset_index(self) -> None:
        self._subkeys: dict[Any, set[Any]] = {}

    def _left_memory(self, keys: list[Pair]) -> None:
        for key, subkey in keys:
            if subkeys := self._subkeys.get(key):
                subkeys.discard(subkey)
                if not subkeys:
                    del self._subkeys[key]

    def _index(self, key: Pair) -> None:
        subkeys = self._subkeys.get(key[0])
        if subkeys is None:
            self._subkeys[key[0]] = {key[1]}
        else:
            subkeys.add(key[1])


class BroadcastTable(StateTable):
    """It stays in memory. When the parallelism changes, each subtask starts from the first one's copy."""

    kind = "broadcast"

    def __init__(self, scope: StateScope, table_id: int, time: int = 0) -> None:
        super().__init__(scope, table_id, time)
        # `saved` and `changed` as one dict, which is never replaced.
        self.entries: dict[Any, Any] = {}

    @property
    def resident_bytes(self) -> float:
        """The budget counts only what a spill could free."""
        return 0

    def put(self, key: Any, value: Any) -> None:
        self.entries[key] = self.changed[key] = value

    def delete(self, key: Any) -> None:
        self.entries.pop(key, None)
        super().delete(key)

    def spill(self, changes: Changes) -> Iterator[None]:
        return self.save(changes)

    def recovered(self) -> Iterator[None]:
        return self._scope.in_pieces(self.saved.items(), self.entries.update)
