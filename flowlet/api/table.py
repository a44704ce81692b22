"""Tables: the present value of each key."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Unpack, overload

from flowlet.agg import Aggregator
from flowlet.agg.aggregation import Aggregation
from flowlet.core.errors import FlowError, brief
from flowlet.core.results import Change, Row
from flowlet.core.selectors import Field, Selector
from flowlet.core.typevars import G, K, R, U, V
from flowlet.job.views import NamedTable
from flowlet.operators.outputs import MAIN
from flowlet.operators.tables.base import CHANGES, TableOperator
from flowlet.operators.tables.derive import Derive, JoinTables, kept_by, mapped_by
from flowlet.operators.tables.groups import AggregateGroups, Regroup
from flowlet.plan.graph import Graph, Node, Tap

from .steps import How, StepOptions, add_right_side, divide_by_key, new_step, outer_sides
from .stream import Stream

if TYPE_CHECKING:
    from .keyed import KeyedStream


def keeps_a_table(node: Node, operator: type[TableOperator], **arguments: Any) -> None:
    node.build = partial(operator, **arguments)
    node.terminal = node.keeps_table = True
    divide_by_key(node)


class Table(NamedTable[K, V]):
    """One value for each key, kept up to date. A key whose value is None has no row.

    A flow may end in a table, and `job.table(table)` reads it.
    """

    def __init__(self, graph: Graph, node: Node, timed: bool) -> None:
        super().__init__(graph.name, node)
        self._graph = graph
        self._tap = Tap(node, MAIN, "key")
        self._timed = node.timed = timed

    def changes(self) -> "KeyedStream[K, Change[K, V]]":
        """Each change of a row, with the key of the row and the time of the record that caused it."""
        from .keyed import KeyedStream

        return KeyedStream(self._graph, Tap(self._tap.node, CHANGES, "keep keys"), self._timed)

    def filter(self, fn: Callable[[Row[K, V]], object] | Field, **options: Unpack[StepOptions]) -> "Table[K, V]":
        """The rows for which `fn(row)` is true."""
        with self._step("table_filter", options) as node:
            keeps_a_table(node, Derive, derive=kept_by(Selector(fn, "filter")))
        return Table(self._graph, node, self._timed)

    @overload
    def map_values(self, fn: Callable[[V], U | None], **options: Unpack[StepOptions]) -> "Table[K, U]": ...
    @overload
    def map_values(self, fn: Field, **options: Unpack[StepOptions]) -> "Table[K, Any]": ...
    def map_values(self, fn: Callable[[V], Any] | Field, **options: Unpack[StepOptions]) -> "Table[K, Any]":
        """The same keys, with `fn(value)` as their values."""
        with self._step("map_values", options) as node:
            keeps_a_table(node, Derive, derive=mapped_by(Selector(fn, "map_values")))
        return Table(self._graph, node, self._timed)

    @overload
    def group_by(self, fn: Callable[[Row[K, V]], G], **options: Unpack[StepOptions]) -> "GroupedTable[G, K, V]": ...
    @overload
    def group_by(self, fn: Field, **options: Unpack[StepOptions]) -> "GroupedTable[Any, K, V]": ...
    def group_by(
        self, fn: Callable[[Row[K, V]], Any] | Field, **options: Unpack[StepOptions]
    ) -> "GroupedTable[Any, K, V]":
        """Puts each row in the group whose key is `fn(row)`."""
        with self._step("group_by", options) as node:
            node.build = partial(Regroup, selector=Selector(fn, "group_by"))
            divide_by_key(node)
        moves: Stream[Any] = Stream(self._graph, Tap(node, MAIN), self._timed)
        return GroupedTable(moves.key_by(0, on_error="fail"))

    @overload
    def join(
        self, other: "Table[K, U]", *, how: Literal["inner"] = "inner", **options: Unpack[StepOptions]
    ) -> "Table[K, tuple[V, U]]": ...
    @overload
    def join(
        self, other: "Table[K, U]", *, how: Literal["left"], **options: Unpack[StepOptions]
    ) -> "Table[K, tuple[V, U | None]]": ...
    @overload
    def join(
        self, other: "Table[K, U]", *, how: Literal["right"], **options: Unpack[StepOptions]
    ) -> "Table[K, tuple[V | None, U]]": ...
    @overload
    def join(
        self, other: "Table[K, U]", *, how: How, **options: Unpack[StepOptions]
    ) -> "Table[K, tuple[V | None, U | None]]": ...
    def join(self, other: "Table[K, U]", *, how: How = "inner", **options: Unpack[StepOptions]) -> "Table[K, Any]":
        """`(left, right)` for each key that both have. `how` says which side's other keys are kept, beside None."""
        with self._step("table_join", options) as node:
            add_right_side(node, require_table(other, self._graph, "a table's join")._tap)
            keeps_a_table(node, JoinTables, outer=outer_sides(how))
            node.definition = {"how": how}
        return Table(self._graph, node, self._timed and other._timed)

    def _step(self, kind: str, options: StepOptions) -> AbstractContextManager[Node]:
        return new_step(self._graph, kind, [self._tap], options)

    def __repr__(self) -> str:
        return f"<Table from step {self._tap.node.name!r}>"


class GroupedTable(Generic[G, K, V]):
    """The rows of a `Table[K, V]`, in groups with keys of type G."""

    def __init__(self, moves: Stream[Any]) -> None:
        self._moves = moves

    def aggregate(self, aggregator: Aggregator[Row[K, V], Any, R], **options: Unpack[StepOptions]) -> Table[G, R]:
        """The aggregate of each group's present rows. A group without rows is deleted."""
        with self._moves._step("group_aggregate", options) as node:
            retractable = Aggregation(aggregator, retracting=True)
            if not retractable.can_retract:
                raise FlowError(
                    "a row that changes is retracted from its group, so every aggregator here needs "
                    "retract(accumulator, row): add that method, or use agg.Collect() and map_values"
                )
            keeps_a_table(node, AggregateGroups, aggregator=retractable)
            node.definition, node.aggregator = retractable.definition, retractable
        return Table(self._moves._graph, node, self._moves._timed)


def require_table(table: Table[K, V], graph: Graph, what: str) -> Table[K, V]:
    if not isinstance(table, Table):
        raise FlowError(f"{what} needs a table, not {brief(table)}: make one with key_by(...).aggregate(agg.Last())")
    if table._graph is not graph:
        raise FlowError(f"{brief(table)} is not a table of the flow {graph.name!r}")
    return table
