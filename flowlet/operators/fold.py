"""Adds a batch to the accumulators of its keys."""

from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any, Protocol

from flowlet.agg.aggregation import Aggregation
from flowlet.core.batch import Batch

from .guard import Guard, last_index
from .key_by import keys_of


class Accumulators(Protocol):
    """By key, as a StateTable has them."""

    changed: dict[Any, Any]
    saved: dict[Any, Any]

    def load(self, keys: Iterable[Any]) -> None: ...


def inputs_of(aggregator: Aggregation, batch: Batch, guard: Guard) -> tuple[Batch, list[Any]]:
    """The records that could be read, and what the aggregator's `add_input` takes of each."""
    if aggregator.orders_by_time:
        return batch, list(zip(batch.values, batch.timestamps or [0] * len(batch)))
    if aggregator.input is not None:
        return guard.select(aggregator.input, batch)
    return batch, batch.values


def fold(aggregator: Aggregation, table: Accumulators, batch: Batch, guard: Guard) -> None:
    fold_inputs(aggregator, table, *inputs_of(aggregator, batch, guard), guard)


def fold_inputs(
    aggregator: Aggregation,
    table: Accumulators,
    batch: Batch,
    inputs: list[Any],
    guard: Guard,
    mask: bytes | None = None,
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
            return aggregator.fold(table.changed, table.saved, *columns)
        except Exception as error:
            guard.reject(batch.values[last_index(keys, remaining)], error)


def fold_scattered(
    aggregator: Aggregation,
    at: Callable[[int], Accumulators],
    batch: Batch,
    inputs: list[Any],
    guard: Guard,
    indices_by_end: dict[int, list[int]],
) -> None:
    """For records of many slices. Each may have only a few, so none gets a batch of its own."""
    all_keys = keys_of(batch)
    for end, indices in indices_by_end.items():
        table, keys = at(end), [all_keys[index] for index in indices]
        table.load(keys)
        remaining, items = iter(keys), map(inputs.__getitem__, indices)
        while True:
            try:
                aggregator.fold(table.changed, table.saved, remaining, items)
                break
            except Exception as error:
                guard.reject(batch.values[indices[last_index(keys, remaining)]], error)


def merge_partials(aggregator: Aggregation, table: Accumulators, keys: list[Any], partials: list[Any]) -> set[Any]:
    """Returns the keys whose accumulators refused theirs. Only their records can say which of them is at fault."""
    table.load(keys)
    refused: set[Any] = set()
    columns = iter(keys), iter(partials)
    while True:
        try:
            aggregator.fold_partials(table.changed, table.saved, *columns)
            return refused
        except Exception:
            refused.add(keys[last_index(keys, columns[0])])
