"""Adds a batch to the accumulators of its keys."""

from itertools import compress
from typing import Any

from flowlet.agg.base import Aggregator, OfValues
from flowlet.core.batch import Batch
from flowlet.state.table import StateTable

from .guard import Guard, last_index
from .key_by import keys_of


def inputs_of(aggregator: Aggregator[Any, Any, Any], batch: Batch, guard: Guard) -> tuple[Batch, list[Any]]:
    """The records that could be read, and what the aggregator's `_adder` takes of each."""
    if aggregator._orders_by_time:
        return batch, list(zip(batch.values, batch.timestamps or [0] * len(batch)))
    if isinstance(aggregator, OfValues) and aggregator._input is not None:
        return guard.select(aggregator._input, batch)
    return batch, batch.values


def fold(aggregator: Aggregator[Any, Any, Any], table: StateTable, batch: Batch, guard: Guard) -> None:
    fold_inputs(aggregator, table, *inputs_of(aggregator, batch, guard), guard)


def fold_inputs(
    aggregator: Aggregator[Any, Any, Any],
    table: StateTable,
    batch: Batch,
    inputs: list[Any],
    guard: Guard,
    mask: list[bool] | None = None,
) -> None:
    """With a `mask`, only some of the records, and without copying a column."""
    keys = keys_of(batch)
    remaining = iter(keys)
    if mask is None:
        table.load(keys)
        columns = remaining, iter(inputs)
    else:
        table.load(compress(keys, mask))
        columns = compress(remaining, mask), compress(inputs, mask)
    while True:
        try:
            return aggregator._fold(table.changed, table.saved, *columns)
        except Exception as error:
            guard.reject(batch.values[last_index(keys, remaining)], error)
