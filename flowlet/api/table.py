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

    User code gets copies of the values. Where `on_error` lets a function fail on a row, the table that it makes lacks
    that row until the row changes again. A table has the parallelism of its keys unless it is given another.

    A start fills a step from the stored table that it is built on, if the step is new or in `drop_state`, if it is
    built on another table than before or on one in `drop_state`, or if the start has converted that table's values.
    The step then loses the rows that the table lacks. A table that is made from a stream starts empty.

    - Until the rows are through, only sources with `preload=True` are read. Reads of the table, a stop and a savepoint
      wait, and a watch shows the rows as they come. A restart goes on where the fill was.
    - Records that the checkpoint holds in flight wait at a new `lookup` for its rows. They do not if they come from
      the `changes()` of a table in the fill, nor for the groups of other workers.
    - Several workers must have stopped cleanly to rebuild a `group_by`, or to exchange the rows of a table whose input
      has ended. Otherwise the start is refused.
    """

    def __init__(self, graph: Graph, node: Node, timed: bool) -> None:
        super().__init__(graph.name, node)
        self._graph = graph
        self._tap = Tap(node, MAIN, "key")
        self._timed = node.timed = timed

    def changes(self) -> "KeyedStream[K, Change[K, V]]":
        """Each change of a row, with the key of the row and the time of the record that caused it.

        A row changes when it becomes unequal to what it was. One that stays NaN has not changed.

        A new reader of a stored table gets only later changes. To begin with every row, read those of a new table,
        such as `table.filter(lambda row: True, name="all")`. A table that is filled anew gives each row with
        `old=None`, and no deletion for a row that it had before. One that keeps its state gives only the rows that
        differ. Groups, joins and the tables built on them also give the values on the way there. The changes of a fill
        have the time of the watermark, or of the clock where there is none, and are not late.
        """
        from .keyed import KeyedStream

        return KeyedStream(self._graph, Tap(self._tap.node, CHANGES, "keep keys"), self._timed)

    def filter(self, fn: Callable[[Row[K, V]], object] | Field, **options: Unpack[StepOptions]) -> "Table[K, V]":
        """The rows for which `fn(row)` is true."""
        with self._step("table_filter", options) as node:
            keeps_a_table(node, Derive, derive=kept_by(Selector(fn, "filter")))
            node.options = {"fn": fn}
        return Table(self._graph, node, self._timed)

    @overload
    def map_values(self, fn: Callable[[V], U | None], **options: Unpack[StepOptions]) -> "Table[K, U]": ...
    @overload
    def map_values(self, fn: Field, **options: Unpack[StepOptions]) -> "Table[K, Any]": ...
    def map_values(self, fn: Callable[[V], Any] | Field, **options: Unpack[StepOptions]) -> "Table[K, Any]":
        """The same keys, with `fn(value)` as their values."""
        with self._step("map_values", options) as node:
            keeps_a_table(node, Derive, derive=mapped_by(Selector(fn, "map_values")))
            node.options = {"fn": fn}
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
            node.build, node.options = partial(Regroup, selector=Selector(fn, "group_by")), {"fn": fn}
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
            node.definition, node.options = {"how": how}, {"how": how}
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
        """The aggregate of each group's present rows. A group without rows is deleted.

        When a row changes, its old value is retracted and its new one is added, as one change if the group is the
        same. A failure in `retract` fails the job, whatever `on_error` says. `First`, `Last`, `Collect` and the ties
        of `TopK` go by the order of the rows' last changes.

        `Sum` and `Mean` keep an exact sum of integers, floats, Decimals and Fractions here, so a row that was NaN or
        huge leaves no trace once it is corrected. A direct call of `Sum.retract` or `Mean.retract` only subtracts. To
        build on the exact sums, put them in `agg.Fields` and use `map_values`.

        If the aggregator changes between runs, each group is computed anew from its stored rows, and `migrate` is not
        called. If it can read only the new form of a converted table's rows, name this step in `drop_state`.
        """
        with self._moves._step("group_aggregate", options) as node:
            retractable = Aggregation(aggregator, retracting=True)
            if not retractable.can_retract:
                raise FlowError(
                    "a row that changes is retracted from its group, so every aggregator here needs "
                    "retract(accumulator, row): add that method, or use agg.Collect() and map_values"
                )
            keeps_a_table(node, AggregateGroups, aggregator=retractable)
            node.definition, node.aggregator = retractable.definition, retractable
            node.options = {"aggregator": retractable}
        return Table(self._moves._graph, node, self._moves._timed)


def require_table(table: Table[K, V], graph: Graph, what: str) -> Table[K, V]:
    if not isinstance(table, Table):
        raise FlowError(f"{what} needs a table, not {brief(table)}: make one with key_by(...).aggregate(agg.Last())")
    if table._graph is not graph:
        raise FlowError(f"{brief(table)} is not a table of the flow {graph.name!r}")
    return table
