"""Adds a batch to the accumulators of its keys."""

from typing import Any

from flowlet.agg.base import Aggregator, OfValues
from flowlet.core.batch import Batch
from flowlet.state.table import StateTable

from .guard import Guard, last_index
from .key_by import keys_of


def inputs_of(aggregator: Aggregator[Any, Any, Any], batch: Batch, guard: Guard) -> tuple[Batch, list[Any]]:
    """The records that could be read, and what the aggregator's `_adder` takes of each."""
    if aggregator._orders_by_time:
        return batch, list(zip(batch.values, batch.timestamps or [0] * len(batch.values)))
    if isinstance(aggregator, OfValues) and aggregator._input is not None:
        return guard.select(aggregator._input, batch)
    return batch, batch.values


def fold(aggregator: Aggregator[Any, Any, Any], table: StateTable, batch: Batch, guard: Guard) -> None:
    batch, inputs = inputs_of(aggregator, batch, guard)
    keys = keys_of(batch)
    table.load(keys)
    remaining_keys, remaining_inputs = iter(keys), iter(inputs)
    while True:
        try:
            return aggregator._fold(table.changed, table.saved, remaining_keys, remaining_inputs)
        except Exception as error:
            guard.reject(batch.values[last_index(keys, remaining_keys)], error)
