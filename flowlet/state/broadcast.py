"""State of which every subtask has a whole copy."""

from collections.abc import Iterator
from typing import Any

from flowlet.store.changes import Changes

from .scope import StateScope
from .table import StateTable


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
