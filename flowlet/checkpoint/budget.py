"""Keeps keyed state in memory within `cache_bytes`."""

from flowlet.runtime.network import Network
from flowlet.state.table import StateTable

# Tasks come to rest thousands of times a second, and a look costs as much as there are tables.
_BETWEEN_LOOKS_SECONDS = 0.1


class Budget:
    """Only an unaligned checkpoint spills, so state that outgrows the budget demands one."""

    def __init__(self, network: Network, cache_bytes: int) -> None:
        self._network = network
        self._cache_bytes = cache_bytes
        self._stopwatch = network.environment.clock.stopwatch
        self._looked_at = self._stopwatch()
        self._exceeded = False

    def tables_to_spill(self) -> set[StateTable]:
        """The largest tables, until half the budget is free. A table in the middle of a scan must keep its order."""
        tables = [table for task in self._network.tasks for table in task.head.context.state.tables.values()]
        resident = sum(table.resident_bytes for table in tables)
        chosen: set[StateTable] = set()
        if resident > self._cache_bytes:
            for table in sorted(tables, key=lambda table: table.resident_bytes, reverse=True):
                if resident > self._cache_bytes / 2 and table.resident_bytes and table.scan_position is None:
                    chosen.add(table)
                    resident -= table.resident_bytes
        return chosen

    async def run(self) -> None:
        while True:
            await self._network.conditions.until(self._look)
            self._exceeded = False
            self._network.demand.make()

    def _look(self) -> bool:
        now = self._stopwatch()
        if now - self._looked_at >= _BETWEEN_LOOKS_SECONDS and not self._network.scheduler.paused:
            self._looked_at = now
            self._exceeded = bool(self.tables_to_spill())
        return self._exceeded
