"""A table of each key's records so far."""

from typing import Any

from flowlet.agg.aggregation import Aggregation
from flowlet.agg.reduce import private_copy
from flowlet.core.batch import Batch
from flowlet.state.table import ABSENT

from ..base import Context
from ..fold import fold, inputs_of
from ..key_by import keys_of
from .base import TableOperator, shown_by


class Aggregate(TableOperator):
    """Its entries are accumulators. A result is made only for a later step or a reader."""

    def __init__(self, context: Context, aggregator: Aggregation) -> None:
        super().__init__(context)
        self._aggregator = aggregator

    def value_of(self, entry: Any) -> Any:
        return private_copy(self._aggregator.result(entry))

    def process(self, batch: Batch, port: int) -> None:
        if self._followed:
            self._add_one_by_one(*inputs_of(self._aggregator, batch, self.guard))
        else:
            fold(self._aggregator, self.entries, batch, self.guard)
            self._tell_watchers(batch)

    def _add_one_by_one(self, batch: Batch, inputs: list[Any]) -> None:
        table, keys, guard = self.entries, keys_of(batch), self.guard
        value_of = self._aggregator.result if self._aggregator.leaves_results_alone else self.value_of
        create, add = self._aggregator.create, self._aggregator.add_input
        table.load(keys)
        latest: dict[Any, Any] = {}
        olds, news = [], []
        for key, item, record in zip(keys, inputs, batch.values):
            accumulator = table.get(key, ABSENT)
            if key not in latest:
                latest[key] = None if accumulator is ABSENT else shown_by(value_of, accumulator)
            olds.append(latest[key])
            try:
                accumulator = table.changed[key] = add(create() if accumulator is ABSENT else accumulator, item)
            except Exception as error:
                guard.reject(record, error)
            else:
                latest[key] = shown_by(value_of, accumulator, guard, record)
            news.append(latest[key])
        self._publish(batch, olds, news)
