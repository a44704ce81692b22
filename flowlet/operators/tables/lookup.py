"""Gives each record of a stream the value that a table has for its key."""

from flowlet.agg.reduce import private_copy
from flowlet.core.batch import Batch
from flowlet.state.nested import ValueTable

from ..base import Context, Operator
from ..key_by import keys_of
from .base import store_rows


class Lookup(Operator):
    """It keeps the rows itself, so that a checkpoint cuts the table and the stream at the same place."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._rows = context.state.table("rows", ValueTable)

    def process(self, batch: Batch, port: int) -> None:
        keys = keys_of(batch)
        if port:
            store_rows(self._rows, keys, batch.values)
            return
        values = {key: self._rows.peek(key) for key in set(keys)}
        values[None] = None
        pairs = [(record, private_copy(values[key])) for record, key in zip(batch.values, keys)]
        self.outputs.emit(batch.with_values(pairs))
