"""Keeps keyed state in memory within `cache_bytes`."""

from flowlet.runtime.network import Network
from flowlet.state.table import StateTable


def tables_to_spill(network: Network, cache_bytes: int) -> set[StateTable]:
    """The largest tables, until half the budget is free. A table in the middle of a scan must keep its order."""
    tables = [table for task in network.tasks for table in task.head.context.state.tables.values()]
    resident = sum(table.resident_bytes for table in tables)
    chosen: set[StateTable] = set()
    if resident > cache_bytes:
        for table in sorted(tables, key=lambda table: table.resident_bytes, reverse=True):
            if resident > cache_bytes / 2 and table.resident_bytes and table.scan_position is None:
                chosen.add(table)
                resident -= table.resident_bytes
    return chosen
