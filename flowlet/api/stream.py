"""Streams, and the steps that any stream can take."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, Unpack, cast, overload

from flowlet.core.errors import FlowError, brief
from flowlet.core.event_time import EventTime, IngestionTime
from flowlet.core.frame import is_expression
from flowlet.core.options import require_count, require_sync
from flowlet.core.retry import Retry, require_retry
from flowlet.core.selectors import Field, Selector
from flowlet.core.sink import Sink, TransactionalSink
from flowlet.core.times import Duration
from flowlet.core.typevars import K, T, U
from flowlet.job.preview import Collector, run_preview, upstream_of
from flowlet.operators.assign_time import needs_alarms, stamp_operator
from flowlet.operators.asynchronous.for_each import ForEach
from flowlet.operators.asynchronous.map_async import MapAsync
from flowlet.operators.key_by import KeyBy
from flowlet.operators.outputs import MAIN
from flowlet.operators.stateless import Filter, FlatMap, Map, MapBatch, Selecting, Split, branch_names, branch_port
from flowlet.plan.graph import PASSING, Columnar, Graph, Node, Routing, Tap
from flowlet.windows import Assigner

from .distinct import add_distinct
from .schemas import evaluates, maps_frames, reading
from .steps import StepOptions, attach_sink, checked_caller, checked_overlap, deals_out, new_step, reading_time

if TYPE_CHECKING:
    from polars import DataFrame, Expr

    from flowlet.frames.expressions import Kind

    from .connected import ConnectedStreams
    from .keyed import KeyedStream
    from .windowed import WindowedStream, WindowOptions


def require_time(time: object) -> None:
    if not isinstance(time, EventTime | IngestionTime):
        raise FlowError(f"time must be EventTime(...) or IngestionTime(), not {brief(time)}")


class Stream(Generic[T]):
    """Records of type T. No call changes the stream, and a stream that is used twice feeds both branches.

    A step owns the record that it receives and may change it, except in a sink and where branches share the object.
    Without a routing, records stay in their subtask. Where the parallelism changes, a keyed stream goes by key and any
    other as with `rescale`. A step that several subtasks feed has the least of their watermarks, so it may still count
    a record that is late on one path.
    """

    def __init__(self, graph: Graph, tap: Tap, timed: bool) -> None:
        self._graph = graph
        self._tap = tap
        self._timed = timed

    # One record at a time

    @overload
    def map(self, fn: Callable[[T], U], **options: Unpack[StepOptions]) -> "Stream[U]": ...
    @overload
    def map(self, fn: Field, **options: Unpack[StepOptions]) -> "Stream[Any]": ...
    def map(self, fn: Callable[[T], Any] | Field, **options: Unpack[StepOptions]) -> "Stream[Any]":
        """Emits `fn(record)`, or the field that `fn` names."""
        return self._selecting("map", Map, fn, options)

    @overload
    def filter(self, fn: Callable[[T], object] | Field, **options: Unpack[StepOptions]) -> Self: ...
    @overload
    def filter(self, fn: "Expr", **options: Unpack[StepOptions]) -> "Stream[dict[str, Any]]": ...
    def filter(self, fn: Any, **options: Unpack[StepOptions]) -> "Stream[Any]":
        """Keeps the records for which `fn` is true. It may be a Polars expression, as in `select`."""
        if is_expression(fn):
            return self._evaluating("filter", (fn,), {}, options)
        return self._selecting("filter", Filter, fn, options)

    @overload
    def flat_map(self, fn: Callable[[T], Iterable[U]], **options: Unpack[StepOptions]) -> "Stream[U]": ...
    @overload
    def flat_map(self, fn: Field, **options: Unpack[StepOptions]) -> "Stream[Any]": ...
    def flat_map(self, fn: Callable[[T], Iterable[Any]] | Field, **options: Unpack[StepOptions]) -> "Stream[Any]":
        """Emits each item of `fn(record)`, or none of them if it fails halfway.

        All the items of one record are held in memory at once.
        """
        return self._selecting("flat_map", FlatMap, fn, options)

    def map_batch(self, fn: Callable[[list[T]], Iterable[U]], **options: Unpack[StepOptions]) -> "Stream[U]":
        """`fn` takes a list of records, and returns one result for each. If it fails, the whole list has.

        The list has at most the job's `batch_size` records, and nothing waits to fill it.
        """
        with self._step("map_batch", options) as node:
            require_sync(fn, "map_batch")
            node.build, node.options = partial(MapBatch, fn=fn), {"fn": fn}
        return cast("Stream[Any]", self._following(node))

    def select(self, *exprs: Any, **options: Unpack[StepOptions]) -> "Stream[dict[str, Any]]":
        """Keeps only the columns that these Polars expressions make. The stream must be of frames, or have a type.

        An expression may look only at its own row. Later Python functions get dicts.
        """
        return self._evaluating("select", exprs, {}, options)

    def with_columns(self, *exprs: Any, **named: Any) -> "Stream[dict[str, Any]]":
        """As `select`, but keeps the other columns. An option such as `name=` is a column if it is an expression."""
        is_option = StepOptions.__optional_keys__.__contains__
        options: Any = {key: named.pop(key) for key in list(named) if is_option(key) and not is_expression(named[key])}
        return self._evaluating("with_columns", exprs, named, options)

    def map_frame(
        self, fn: "Callable[[DataFrame], DataFrame]", **options: Unpack[StepOptions]
    ) -> "Stream[dict[str, Any]]":
        """`fn` takes a Polars DataFrame, and returns one with a row for each. If it fails, it is given each half."""
        with self._step("map_frame", options) as node:
            maps_frames(node, fn)
            node.options = {"fn": fn}
        return cast("Stream[Any]", self._following(node))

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
    ) -> "Stream[U]":
        """Awaits `fn(record)`, for up to `concurrency` records at once. `timeout` is for each attempt.

        On a keyed stream one key has `per_key` calls at a time (one by default), and its results keep their
        order even without `ordered`. After a crash, calls that the last checkpoint saw unfinished are made again.

        The step takes no more input once it holds `batch_size` records, or 8 times `concurrency` if that is more.
        Large records stop it sooner, at `capacity_bytes`. A record that waits for its key uses up no `concurrency`,
        but one that pauses before a retry does. Each attempt gets the same record object. Calls share a few long-lived
        tasks, so a context variable that one call does not reset is seen by later ones.
        """
        with self._step("map_async", options) as node:
            caller = checked_caller(node, fn, timeout, retry)
            node.build = partial(MapAsync, caller=caller, overlap=checked_overlap(node, concurrency, per_key, ordered))
            node.heads_chain, node.options["ordered"] = True, ordered
        return cast("Stream[Any]", self._following(node))

    def assign_time(self, time: EventTime[T] | IngestionTime, **options: Unpack[StepOptions]) -> Self:
        """Gives the records new timestamps, and the stream new watermarks."""
        with self._step("assign_time", options) as node:
            require_time(time)
            node.build, node.columnar = partial(stamp_operator, time=time), reading_time(time)
            node.makes_watermarks, node.heads_chain = True, needs_alarms(time)
            node.options = {"time": time}
        stream = self._following(node)
        stream._timed = True
        return stream

    def distinct(
        self, fn: Callable[[T], object] | Field | None = None, *, within: Duration, **options: Unpack[StepOptions]
    ) -> Self:
        """Drops a record if one with an equal `fn(record)`, less than `within` away, has been let through.

        Without `fn`, whole records are compared. It goes by event time if the stream has it, and otherwise by the
        wall clock. On a keyed stream each key has its own repeats.

        A dropped record does not renew the time. The first to arrive is let through, even if a repeat has an earlier
        timestamp. A record behind the watermark counts as having the watermark's time, and there is no `.late`, so a
        copy gets through once the watermark is `within` past its original. `within` may change between runs, but what
        has expired stays forgotten.

        A value may be any key, a naive datetime, a time or a timedelta, or a dict, list, set or typed record of these.
        Typed records are compared by class name and fields, without `__eq__`, and NaN equals NaN. State holds the
        whole value, so an id is cheaper than a record. Without keys, a step named "<name> values" sends equal values
        to one subtask, so different values can overtake each other, and `erase` finds a value under itself.
        """
        return self._following(add_distinct(self._graph, self._tap, self._timed, fn, within, options))

    # Keys and windows

    @overload
    def key_by(self, fn: Callable[[T], K], **options: Unpack[StepOptions]) -> "KeyedStream[K, T]": ...
    @overload
    def key_by(self, fn: Field, **options: Unpack[StepOptions]) -> "KeyedStream[Any, T]": ...
    def key_by(self, fn: Callable[[T], Any] | Field, **options: Unpack[StepOptions]) -> "KeyedStream[Any, T]":
        """Sends each key's records to one subtask, in order. `parallelism` is that of the keyed step after it.

        A key is None, a bool, int, float, Decimal, Fraction, str, bytes, UUID, date, aware datetime or enum member, or
        a tuple or frozen record of these. NumPy's numbers serve as the equal built-in ones. Keys that are equal in
        Python are one key, such as 1, 1.0 and True. An enum member or a record is stored under the names of its class
        and of itself or its fields, without the module. So keep those names while state exists, and do not mix two
        classes of one name. A record's fields may be reordered, and one that defaults to None may be added.
        """
        from .keyed import KeyedStream

        return KeyedStream(self._graph, Tap(self._keying("key_by", fn, options), MAIN, "key"), self._timed)

    def window(self, assigner: Assigner, **options: "Unpack[WindowOptions]") -> "WindowedStream[None, T]":
        """Windows over the whole stream. Their key is None."""
        from .windowed import WindowedStream

        return WindowedStream(self, assigner, options, keyed=False)

    # Branching

    def union(self, *others: "Stream[U]", **options: Unpack[StepOptions]) -> "Stream[T | U]":
        """Merges streams as their records come. The result has event time only if all of them have."""
        with new_step(self._graph, "union", [self._tap], options) as node:
            node.inputs += [self._same_flow(other)._tap for other in others]
            node.heads_chain, node.columnar = True, PASSING
        return Stream(self._graph, Tap(node, MAIN), self._timed and all(other._timed for other in others))

    def connect(self, other: "Stream[U]") -> "ConnectedStreams[None, T, U]":
        """Feeds two streams to one `process` function."""
        from .connected import ConnectedStreams

        return ConnectedStreams(self, self._same_flow(other))

    def split(
        self, fn: Callable[[T], K] | Field, names: Iterable[K], **options: Unpack[StepOptions]
    ) -> Mapping[K, Self]:
        """Sends each record to the branch that `fn` names.

        A name that is not in `names` is a failure of the record. A branch that nothing consumes is dropped.
        """
        with self._step("split", options) as node:
            branches = branch_names(names)
            node.build = partial(Split, selector=(selector := Selector(fn, "split")), names=branches)
            node.columnar = Columnar(paths=[selector.path], passes_on=True)
            node.options = {"fn": fn, "names": branches}
        return {name: self._following(node, branch_port(name)) for name in branches}

    # Routing to the subtasks of the next step

    def shuffle(self) -> "Stream[T]":
        """To a subtask chosen at random."""
        return self._routed("shuffle")

    def rebalance(self) -> "Stream[T]":
        """To each subtask in turn."""
        return self._routed("rebalance")

    def rescale(self) -> "Stream[T]":
        """To each in turn of the subtasks that are next to the sender."""
        return self._routed("rescale")

    def broadcast(self) -> "Stream[T]":
        """To every subtask. They share the record, so none may change it."""
        return self._routed("broadcast")

    def partition_by(self, fn: Callable[[T], object] | Field, **options: Unpack[StepOptions]) -> "Stream[T]":
        """To subtask `fn(record) % parallelism`. Any other valid key is hashed."""
        return Stream(self._graph, Tap(self._keying("partition_by", fn, options), MAIN, "partition"), self._timed)

    # Output

    def sink(
        self, sink: Sink[T] | TransactionalSink[T], *, retry: Retry | None = None, **options: Unpack[StepOptions]
    ) -> None:
        """`retry` repeats a failed `write` or `commit`. `on_error` covers `encode`, or a whole `write`."""
        with self._step("sink", options) as node:
            node.retry = node.options["retry"] = require_retry(retry)
            attach_sink(node, sink)
            node.heads_chain = node.terminal = True

    def for_each(
        self,
        fn: Callable[[T], object],
        *,
        concurrency: int = 1,
        per_key: int | None = None,
        timeout: Duration | None = None,
        retry: Retry | None = None,
        **options: Unpack[StepOptions],
    ) -> None:
        """Calls `fn`, plain or async, at least once for each record. The options are those of `map_async`.

        A plain function runs on the event loop, and no `timeout` interrupts it or a thread that it awaits. If it
        returns an awaitable for only some records, it must not change those first.
        """
        with self._step("for_each", options) as node:
            caller = checked_caller(node, fn, timeout, retry)
            node.build = partial(ForEach, caller=caller, overlap=checked_overlap(node, concurrency, per_key, False))
            node.heads_chain = node.terminal = True

    async def collect(self, limit: int | None = None) -> list[T]:
        """Runs only the steps that this stream needs, with no sinks or checkpoints, and gives its records.

        It returns at the end of the input, or with the first `limit` records. Sources commit nothing.

        It starts with empty state and leaves the flow as it was. All resources are entered, and earlier steps may be
        given more than `limit` records. A PulsarSource reads on a subscription `<subscription>-collect-<random>`, and
        deletes it. A source of your own sees `context.checkpointing` as true, and gets no `commit`.
        """
        collector = Collector(None if limit is None else require_count(limit, "collect's limit", least=0))
        graph, tap = upstream_of(self._graph, self._tap)
        Stream[T](graph, tap, self._timed).sink(collector)
        return await run_preview(graph, collector)

    # For the classes of this package

    def _step(self, kind: str, options: StepOptions) -> AbstractContextManager[Node]:
        return new_step(self._graph, kind, [self._tap], options)

    def _following(self, node: Node, port: str = MAIN) -> Self:
        """The output of a step that keeps each record's key and time."""
        return type(self)(self._graph, Tap(node, port), self._timed)

    def _same_flow(self, other: "Stream[U]") -> "Stream[U]":
        if not isinstance(other, Stream) or other._graph is not self._graph:
            raise FlowError(f"{brief(other)} is not a stream of the flow {self._graph.name!r}")
        return other

    def _selecting(self, kind: str, operator: type[Selecting], fn: Any, options: StepOptions) -> Self:
        with self._step(kind, options) as node:
            node.build = partial(operator, selector=(selector := Selector(fn, kind)))
            node.columnar = reading(selector, "it") if operator is Filter else Columnar(paths=[selector.path])
            node.options = {"fn": fn}
        return self._following(node)

    def _evaluating(
        self, kind: "Kind", unnamed: tuple[Any, ...], named: dict[str, Any], options: StepOptions
    ) -> "Stream[Any]":
        with self._step(kind, options) as node:
            evaluates(node, kind, unnamed, named)
            node.options = (
                {"fn": unnamed[0]} if kind == "filter" else {"exprs": [*unnamed, *([named] if named else ())]}
            )
        return self._following(node)

    def _keying(self, kind: str, fn: Callable[[T], Any] | Field, options: StepOptions) -> Node:
        with self._step(kind, options) as node:
            node.build = partial(KeyBy, selector=(selector := Selector(fn, kind)))
            node.columnar, node.options = reading(selector, "it"), {"fn": fn}
            deals_out(node)
        return node

    def _routed(self, routing: Routing) -> "Stream[T]":
        return Stream(self._graph, self._tap._replace(routing=routing), self._timed)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} from step {self._tap.node.name!r}>"
