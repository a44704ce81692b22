"""Streams whose records have keys."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack, cast, overload

from flowlet.agg import Aggregator
from flowlet.agg.aggregation import Aggregation
from flowlet.agg.reduce import Reduce
from flowlet.core.errors import FlowError
from flowlet.core.options import require_sync
from flowlet.core.process import ProcessFunction, SideOutput
from flowlet.core.retry import Retry
from flowlet.core.selectors import Field
from flowlet.core.times import Duration
from flowlet.core.ttl import TTL, lifetime_of
from flowlet.core.typevars import K, R, S, T, U, V
from flowlet.operators.in_time_order import InTimeOrder
from flowlet.operators.outputs import LATE, MAIN
from flowlet.operators.process.key_context import needs_event_time
from flowlet.operators.stateful_map import stateful_map_operator
from flowlet.operators.tables.aggregate import Aggregate
from flowlet.operators.tables.derive import Lookup
from flowlet.plan.graph import Columnar, Node, Tap
from flowlet.windows import Assigner

from .connected import ConnectedStreams, port_of, process_step
from .joins import JoinSteps
from .steps import StepOptions, add_right_side, divide_by_key, keeps_keyed_state, refuse_retractions
from .stream import Stream
from .table import Table, keeps_a_table, require_table
from .windowed import WindowedStream, WindowOptions

if TYPE_CHECKING:
    from polars import DataFrame, Expr


class KeyedStream(JoinSteps[K, T]):
    """Each record keeps its key through `filter`, `split`, `distinct`, `in_time_order` and every kind of map."""

    def stateful_map(
        self,
        fn: Callable[[S | None, T], tuple[S | None, U]],
        ttl: TTL | Duration | None = None,
        **options: Unpack[StepOptions],
    ) -> "KeyedStream[K, U]":
        """`fn(state or None, record)` returns `(new state or None to clear it, output)`.

        Emit a copy of mutable state, never the state itself. State that has outlived its `ttl` is None again.
        """
        return self._stateful("stateful_map", fn, ttl, options)

    def stateful_flat_map(
        self,
        fn: Callable[[S | None, T], tuple[S | None, Iterable[U]]],
        ttl: TTL | Duration | None = None,
        **options: Unpack[StepOptions],
    ) -> "KeyedStream[K, U]":
        """As `stateful_map`, but `fn` returns `(new state, outputs)`, and each of the outputs is emitted.

        If it fails halfway through the outputs, none is emitted and the new state is not set.
        """
        return self._stateful("stateful_flat_map", fn, ttl, options)

    def in_time_order(self, **options: Unpack[StepOptions]) -> "OrderedStream[K, T]":
        """Holds each record until the watermark reaches it, and so sorts each key's by event time.

        Records of one time keep the order in which they came. Those that come behind the watermark go to `.late`.

        Records keep their timestamps, and none of the sorted ones is late for the next step. They wait in keyed state,
        so a longer `delay` costs state as well as latency. What is left goes out at the end of the input. `migrate`
        converts each waiting record.
        """
        with self._step("in_time_order", options) as node:
            if not self._timed:
                raise FlowError(
                    "in_time_order needs a stream with time: "
                    "give every source before it time=EventTime(...), or call assign_time first"
                )
            node.build, node.uses_watermarks = InTimeOrder, True
            # It reads all columns, since a record may wait here for a flow that needs more of them.
            node.columnar = Columnar(passes_on=True, why_rows="it holds records back")
            keeps_keyed_state(node)
        ordered: OrderedStream[K, T] = OrderedStream(self._graph, Tap(node, MAIN, "keep keys"), timed=True)
        ordered._ordering = node
        return ordered

    def process(
        self, fn: ProcessFunction[K, T, U], *, concurrency: int | None = None, **options: Unpack[StepOptions]
    ) -> "KeyedProcessedStream[K, U]":
        """Calls `fn.on_record(record, ctx)` and `fn.on_timer(timer, ctx)`, with state and timers for each key.

        If they are `async def`, up to `concurrency` keys have a call running at once.

        Under `on_error="skip"` or "dead_letter" a failed timer is used up, and the Failure has the Timer as its
        record. Emitting to a side output that no step consumes always fails the job.

        An async call works on a private copy of what it reads. Its changes and output take effect together when it
        returns. One key's records and timers take turns, and keys overtake each other. Further:

        - A watermark passes on when the calls before it have returned. Later records do not wait for it, so a late
          record's output may still be in time for the next step.
        - A broadcast record waits for the calls before it, and later records wait for it.
        - A subtask takes no more input when it holds as much as `map_async` would, so one slow key can hold up the
          others.
        - A stop and the end of input wait for the calls, which have no time limit of their own. After a crash or a
          stop that timed out, a start is refused if stored calls find the function no longer async, or their second
          input gone.
        """
        node, timed = process_step(self, None, fn, concurrency, options)
        return KeyedProcessedStream(self._graph, Tap(node, MAIN, "keep keys"), timed)

    def connect(self, other: Stream[U]) -> "KeyedConnectedStreams[K, T, U]":  # type: ignore[override]
        """Feeds this and another keyed stream, or a broadcast one, to one `process` function."""
        return KeyedConnectedStreams(self, self._same_flow(other))

    def window(self, assigner: Assigner, **options: Unpack[WindowOptions]) -> WindowedStream[K, T]:  # type: ignore[override]
        """Windows for each key."""
        return WindowedStream(self, assigner, options, keyed=True)

    def aggregate(self, aggregator: Aggregator[T, Any, R], **options: Unpack[StepOptions]) -> Table[K, R]:
        """A table of the aggregate of each key's records so far."""
        with self._step("aggregate", options) as node:
            self._aggregate_in(node, Aggregation(aggregator))
            node.options = {"aggregator": node.aggregator}
        return Table(self._graph, node, self._timed)

    def reduce(self, fn: Callable[[T, T], T], **options: Unpack[StepOptions]) -> Table[K, T]:
        """A table that has a key's first record, and then `fn(its value, the next record)`."""
        with self._step("reduce", options) as node:
            require_sync(fn, "reduce")
            self._aggregate_in(node, Aggregation(Reduce(fn)))
            node.options = {"fn": fn}
        return Table(self._graph, node, self._timed)

    def lookup(self, table: Table[K, V], **options: Unpack[StepOptions]) -> "KeyedStream[K, tuple[T, V | None]]":
        """Emits `(record, the value that the table now has for its key, or None)`. A record never waits for a row.

        Records keep their keys and times, and the table holds back no watermark. A record whose key is None finds
        nothing.
        """
        with self._step("lookup", options) as node:
            add_right_side(node, require_table(table, self._graph, "lookup")._tap, gates_watermark=False)
            node.build = Lookup
            divide_by_key(node)
        return cast("KeyedStream[K, tuple[T, V | None]]", self._following(node))

    def _stateful(
        self, kind: str, fn: Callable[[Any, T], Any], ttl: TTL | Duration | None, options: StepOptions
    ) -> "KeyedStream[K, Any]":
        with self._step(kind, options) as node:
            require_sync(fn, kind)
            lifetime = lifetime_of(ttl)
            node.uses_watermarks = lifetime is not None and lifetime.time == "event"
            if node.uses_watermarks and not self._timed:
                raise needs_event_time("a TTL")
            node.build = partial(stateful_map_operator, fn=fn, ttl=lifetime, flat=kind == "stateful_flat_map")
            node.options = {"fn": fn, "ttl": ttl}
            keeps_keyed_state(node)
        return self._following(node)

    def _aggregate_in(self, node: Node, aggregator: Aggregation) -> None:
        refuse_retractions(self._tap)
        keeps_a_table(node, Aggregate, aggregator=aggregator)
        node.aggregator = aggregator
        node.definition, node.columnar = aggregator.definition, Columnar(paths=aggregator.paths)

    def _following(self, node: Node, port: str = MAIN) -> Self:
        return type(self)(self._graph, Tap(node, port, "keep keys"), self._timed)

    if TYPE_CHECKING:

        @overload
        def map(self, fn: Callable[[T], U], **options: Unpack[StepOptions]) -> "KeyedStream[K, U]": ...
        @overload
        def map(self, fn: Field, **options: Unpack[StepOptions]) -> "KeyedStream[K, Any]": ...
        def map(self, fn: Any, **options: Any) -> Any: ...

        @overload
        def flat_map(self, fn: Callable[[T], Iterable[U]], **options: Unpack[StepOptions]) -> "KeyedStream[K, U]": ...
        @overload
        def flat_map(self, fn: Field, **options: Unpack[StepOptions]) -> "KeyedStream[K, Any]": ...
        def flat_map(self, fn: Any, **options: Any) -> Any: ...

        @overload
        def filter(self, fn: Callable[[T], object] | Field, **options: Unpack[StepOptions]) -> Self: ...
        @overload
        def filter(self, fn: Expr, **options: Unpack[StepOptions]) -> "KeyedStream[K, dict[str, Any]]": ...
        def filter(self, fn: Any, **options: Any) -> Any: ...

        def select(self, *exprs: Any, **options: Unpack[StepOptions]) -> "KeyedStream[K, dict[str, Any]]": ...

        def with_columns(self, *exprs: Any, **named: Any) -> "KeyedStream[K, dict[str, Any]]": ...

        def map_frame(
            self, fn: Callable[[DataFrame], DataFrame], **options: Unpack[StepOptions]
        ) -> "KeyedStream[K, dict[str, Any]]": ...

        def map_batch(
            self, fn: Callable[[list[T]], Iterable[U]], **options: Unpack[StepOptions]
        ) -> "KeyedStream[K, U]": ...

        def map_async(
            self,
            fn: Callable[[T], Awaitable[U]],
            *,
            concurrency: int = 16,
            ordered: bool = True,
            per_key: int | None = None,
            timeout: Duration | None = None,
            retry: Retry | None = None,
            **options: Unpack[StepOptions],
        ) -> "KeyedStream[K, U]":
            """Awaits `fn(record)`: different keys at once, and `per_key` calls of one key (one by default).

            One key's results keep their order, even without `ordered`. `timeout` is for each attempt.
            """


class OrderedStream(KeyedStream[K, T]):
    """The output of `in_time_order`."""

    _ordering: Node

    @property
    def late(self) -> KeyedStream[K, T]:
        """The records that came behind the watermark, with their keys."""
        return KeyedStream(self._graph, Tap(self._ordering, LATE, "keep keys"), timed=True)

    def _following(self, node: Node, port: str = MAIN) -> Self:
        stream = super()._following(node, port)
        stream._ordering = self._ordering
        return stream


class KeyedProcessedStream(KeyedStream[K, T]):
    """The main output of a keyed `process` step. Each record has the key of the call that emitted it."""

    def side_output(self, side: SideOutput[S]) -> KeyedStream[K, S]:
        """What the function emits `to=side`."""
        return cast("KeyedStream[K, S]", self._following(self._tap.node, port_of(side)))

    def _following(self, node: Node, port: str = MAIN) -> Any:
        return KeyedStream(self._graph, Tap(node, port, "keep keys"), self._timed)


class KeyedConnectedStreams(ConnectedStreams[K, T, U]):
    def process(  # type: ignore[override]
        self, fn: ProcessFunction[K, T, R], *, concurrency: int | None = None, **options: Unpack[StepOptions]
    ) -> KeyedProcessedStream[K, R]:
        """`fn.on_record` gets the first stream. `on_other` gets the second, or `on_broadcast` if that is broadcast."""
        node, timed = process_step(self._first, self._second, fn, concurrency, options)
        return KeyedProcessedStream(self._first._graph, Tap(node, MAIN, "keep keys"), timed)
