"""The joins that a keyed stream offers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, Literal, Self, Unpack, overload

from flowlet.core.errors import FlowError, brief
from flowlet.core.times import Duration, to_ms
from flowlet.core.typevars import K, P, T, U
from flowlet.operators.joins.asof import AsofJoin
from flowlet.operators.joins.interval import IntervalJoin
from flowlet.operators.joins.windowed import SessionJoin, SlidingJoin, TumblingJoin, ZonedJoin
from flowlet.operators.outputs import LATE, MAIN
from flowlet.plan.graph import Node, Tap
from flowlet.windows import Calendar, Session, Sliding, Tumbling, assigner_definition, check_assigner, zone_finder

from .steps import How, StepOptions, add_right_side, divide_by_key, outer_sides, refuse_retractions
from .stream import Stream

_WINDOW_JOINS: dict[type, Any] = {
    Tumbling: TumblingJoin,
    Calendar: TumblingJoin,
    Sliding: SlidingJoin,
    Session: SessionJoin,
}


class _Interval(StepOptions):
    lower: Duration
    upper: Duration


class JoinedStream(Stream[P], Generic[P, T]):
    """The `(left, right)` pairs of a join. Each pair has its own copies of the records.

    A record waits as a copy or a pickle, and spills to disk as other state does. One that does not pickle is
    deep-copied, which serves only without checkpoints, and one that cannot be copied follows `on_error`. Records wait
    in small pages in time order, so finding a match or checkpointing a new record costs one page, however many wait
    for its key.

    A join has the `parallelism` that it is given, or else the larger of its two `key_by`s'.
    """

    _join: Node

    @property
    def late(self) -> Stream[T]:
        """The records of both sides that came too late to be joined."""
        return Stream(self._graph, Tap(self._join, LATE), timed=True)

    def _following(self, node: Node, port: str = MAIN) -> Self:
        stream = super()._following(node, port)
        stream._join = self._join
        return stream


class JoinSteps(Stream[T], Generic[K, T]):
    """A keyed stream, as far as joins go."""

    def join(
        self, other: "JoinSteps[K, U]", window: Tumbling | Calendar | Sliding | Session, **options: Unpack[StepOptions]
    ) -> JoinedStream[tuple[T, U], T | U]:
        """When a window ends, pairs each of a key's records in it with each of the other stream's.

        A pair has the time `end_ms - 1` of its window. A record is late once the watermark has reached the end of all
        its windows, or of the session that it would be merged into.
        """
        with self._join_step("join", other, options) as node:
            if type(window) not in _WINDOW_JOINS:
                raise FlowError(f"join needs windows.Tumbling, Calendar, Sliding or Session, not {brief(window)}")
            check_assigner(window)
            operator: Any = ZonedJoin if zone_finder(window) else _WINDOW_JOINS[type(window)]
            node.build = partial(operator, assigner=window)
            node.definition = assigner_definition(window)
            node.options = {"window": window}
        return self._joined(node)

    @overload
    def interval_join(
        self, other: "JoinSteps[K, U]", *, how: Literal["inner"] = "inner", **options: Unpack[_Interval]
    ) -> JoinedStream[tuple[T, U], T | U]: ...
    @overload
    def interval_join(
        self, other: "JoinSteps[K, U]", *, how: Literal["left"], **options: Unpack[_Interval]
    ) -> JoinedStream[tuple[T, U | None], T | U]: ...
    @overload
    def interval_join(
        self, other: "JoinSteps[K, U]", *, how: Literal["right"], **options: Unpack[_Interval]
    ) -> JoinedStream[tuple[T | None, U], T | U]: ...
    @overload
    def interval_join(
        self, other: "JoinSteps[K, U]", *, how: How, **options: Unpack[_Interval]
    ) -> JoinedStream[tuple[T | None, U | None], T | U]: ...
    def interval_join(
        self,
        other: "JoinSteps[K, U]",
        *,
        lower: Duration,
        upper: Duration,
        how: How = "inner",
        **options: Unpack[StepOptions],
    ) -> JoinedStream[Any, Any]:
        """Pairs records of one key whose times have `left + lower <= right <= left + upper`.

        `how` says which side's records are emitted beside None, once the watermark shows that they have no match.

        A pair has the later of its two times, and a record without a match has its own. So that this is not late for
        later steps, an outer join's output watermark trails its input's: by `upper` for a left join, by `-lower` for a
        right join, and by the larger for both. A record whose key is None has no match, and is emitted at once. A
        record is late if the watermark is past its time.
        """
        with self._join_step("interval_join", other, options) as node:
            lower_ms, upper_ms = to_ms(lower, "lower", signed=True), to_ms(upper, "upper", signed=True)
            if lower_ms > upper_ms:
                raise FlowError(f"lower ({lower_ms} ms) is above upper ({upper_ms} ms), so nothing could match")
            node.build = partial(IntervalJoin, lower_ms=lower_ms, upper_ms=upper_ms, outer=outer_sides(how))
            node.definition = {"lower_ms": lower_ms, "upper_ms": upper_ms, "how": how}
            node.options = {"lower": lower, "upper": upper, "how": how}
        return self._joined(node)

    def asof_join(
        self, other: "JoinSteps[K, U]", tolerance: Duration | None = None, **options: Unpack[StepOptions]
    ) -> JoinedStream[tuple[T, U | None], T | U]:
        """Pairs each record with its key's latest in `other` at or before its time, or else with None.

        A pair is emitted once the watermark has passed its time. A match is at most `tolerance` older.

        The records of `other` are the versions. Of those with one key and time, the last to arrive wins. A late
        version goes to `.late`, and also serves the pairs still to come unless a newer one is in force. When `other`
        has ended, its versions stay in force. Without `tolerance`, each key's latest stays in state for good.

        A pair has the left record's time, and one key's pairs leave in time order. A left record whose key is None is
        emitted at once, beside None. A late one has no pair.
        """
        with self._join_step("asof_join", other, options) as node:
            tolerance_ms = None if tolerance is None else to_ms(tolerance, "tolerance")
            node.build = partial(AsofJoin, tolerance_ms=tolerance_ms)
            node.definition, node.options = {"tolerance_ms": tolerance_ms}, {"tolerance": tolerance}
        return self._joined(node)

    @contextmanager
    def _join_step(self, kind: str, other: Stream[Any], options: StepOptions) -> Iterator[Node]:
        with self._step(kind, options) as node:
            if not isinstance(self._same_flow(other), JoinSteps):
                raise FlowError(f"{kind} needs a keyed stream on both sides: call key_by on the other one too")
            for side, stream in (("left", self), ("right", other)):
                refuse_retractions(stream._tap)
                if not stream._timed:
                    raise FlowError(
                        f"{kind} needs streams with time, and the {side} one has none: "
                        "give every source before it time=EventTime(...), or call assign_time first"
                    )
            add_right_side(node, other._tap)
            divide_by_key(node)
            node.uses_watermarks = True
            yield node

    def _joined(self, node: Node) -> JoinedStream[Any, Any]:
        joined: JoinedStream[Any, Any] = JoinedStream(self._graph, Tap(node, MAIN), timed=True)
        joined._join = node
        return joined
