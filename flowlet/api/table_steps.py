"""The steps of a keyed stream that make or read a table."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack, cast

from flowlet.agg import Aggregator
from flowlet.agg.fields import require_aggregator
from flowlet.agg.reduce import Reduce
from flowlet.core.options import require_sync
from flowlet.operators.tables.aggregate import Aggregate
from flowlet.operators.tables.lookup import Lookup
from flowlet.plan.graph import Node

from .sides import add_right_side, divide_by_key
from .steps import StepOptions
from .stream import Stream
from .table import Table, keeps_a_table, require_table
from .windowed import refuse_retractions

if TYPE_CHECKING:
    from .keyed import KeyedStream

K = TypeVar("K")
R = TypeVar("R")
T = TypeVar("T")
V = TypeVar("V")


class TableSteps(Stream[T], Generic[K, T]):
    def aggregate(self, aggregator: Aggregator[T, Any, R], **options: Unpack[StepOptions]) -> Table[K, R]:
        """A table of the aggregate of each key's records so far."""
        with self._step("aggregate", options) as node:
            require_aggregator(aggregator, "aggregate")
            self._aggregate_in(node, aggregator)
        return Table(self._graph, node, self._timed)

    def reduce(self, fn: Callable[[T, T], T], **options: Unpack[StepOptions]) -> Table[K, T]:
        """A table that has a key's first record, and then `fn(its value, the next record)`."""
        with self._step("reduce", options) as node:
            require_sync(fn, "reduce")
            self._aggregate_in(node, Reduce(fn))
        return Table(self._graph, node, self._timed)

    def lookup(self, table: Table[K, V], **options: Unpack[StepOptions]) -> "KeyedStream[K, tuple[T, V | None]]":
        """Emits `(record, the value that the table now has for its key, or None)`. A record never waits for a row."""
        with self._step("lookup", options) as node:
            add_right_side(node, require_table(table, self._graph, "lookup")._tap, gates_watermark=False)
            node.build = Lookup
            divide_by_key(node)
        return cast("KeyedStream[K, tuple[T, V | None]]", self._following(node))

    def _aggregate_in(self, node: Node, aggregator: Aggregator[T, Any, Any]) -> None:
        refuse_retractions(self._tap)
        keeps_a_table(node, Aggregate, aggregator=aggregator)
        node.definition = aggregator._definition()
