"""A stream cut into windows, waiting to be told what to keep of each."""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack

from flowlet.agg import Aggregator
from flowlet.agg.fields import require_aggregator
from flowlet.agg.reduce import Reduce
from flowlet.core.errors import FlowError, brief
from flowlet.core.options import require_choice, require_sync
from flowlet.core.results import WindowResult
from flowlet.core.times import Duration, to_ms
from flowlet.operators.outputs import LATE, MAIN
from flowlet.operators.windows.firing import ACCUMULATION_CHOICES, Accumulation, Firing
from flowlet.operators.windows.spec import WindowSpec
from flowlet.plan.graph import Node, Tap
from flowlet.triggers import OnWatermark, Trigger
from flowlet.windows import Assigner, Count, Global, Session

from .steps import StepOptions, keeps_keyed_state, new_step
from .stream import Stream
from .table import Table
from .window_table import window_table

K = TypeVar("K")
R = TypeVar("R")
T = TypeVar("T")

# Steps that pass records on without the user's code having had a chance to deal with a retraction.
_PASSING_KINDS = ("key_by", "partition_by", "union", "assign_time")


class WindowOptions(TypedDict, total=False):
    time: Literal["event", "processing"]
    trigger: Trigger | None
    """The default is `triggers.OnWatermark()`."""
    allowed_lateness: Duration
    """How long after its end a window still takes records."""
    accumulation: Accumulation
    """Whether a result has all the records so far, has only the new ones, or follows a retraction of the last."""


def refuse_retractions(tap: Tap) -> None:
    """For a step that would take a window's retraction for one more record."""
    node = tap.node
    if tap.port == MAIN and node.definition.get("accumulation") == "retracting":
        raise FlowError(
            f"it would count the retractions of step {node.name!r} as records: "
            "deal with `retracted` in a filter or map first, or use accumulation='discarding' there"
        )
    if node.kind in _PASSING_KINDS:
        for earlier in node.inputs:
            refuse_retractions(earlier)


class WindowedStream(Generic[K, T]):
    """A stream whose records are grouped by key and window."""

    def __init__(self, stream: Stream[T], assigner: Assigner, options: WindowOptions, keyed: bool) -> None:
        self._stream = stream
        self._assigner = assigner
        self._options = options
        self._keyed = keyed
        # The first step made from these windows. It exists ahead of time, so that `.late` can be used before it.
        self._first = Node("window")

    def aggregate(
        self, aggregator: Aggregator[T, Any, R], **options: Unpack[StepOptions]
    ) -> Stream[WindowResult[K, R]]:
        """Emits a WindowResult each time a key's window fires."""
        return self._add_step(lambda spec: aggregator, options)

    def reduce(self, fn: Callable[[T, T], T], **options: Unpack[StepOptions]) -> Stream[WindowResult[K, T]]:
        """`fn` makes one record of two. Sliding and session windows also give it their partial results."""

        def reducer(spec: WindowSpec) -> Reduce[T]:
            require_sync(fn, "reduce")
            return Reduce(fn, shared_records=spec.shares_records)

        return self._add_step(reducer, options)

    def table(
        self, aggregator: Aggregator[T, Any, R], *, keep: Duration | None = None, **options: Unpack[StepOptions]
    ) -> Table[tuple[K, int], R]:
        """Each window's last result, under `(key, start_ms)`. A row is deleted `keep` after its window's end."""
        return window_table(self, aggregator, keep, options)

    @property
    def late(self) -> Stream[T]:
        """The records that came after all their windows had expired."""
        return Stream(self._stream._graph, Tap(self._first, LATE), self._stream._timed)

    def _add_step(
        self, aggregator_for: Callable[[WindowSpec], Aggregator[T, Any, R]], options: StepOptions
    ) -> Stream[WindowResult[K, R]]:
        ahead = None if self._first in self._stream._graph.nodes else self._first
        with new_step(self._stream._graph, "window", [self._stream._tap], options, ahead) as node:
            spec = self._spec()
            aggregator = aggregator_for(spec)
            require_aggregator(aggregator, "aggregate")
            if isinstance(spec.assigner, Session) and not aggregator._can_merge():
                raise FlowError(
                    "sessions merge, so every aggregator in them needs merge(accumulator, other): "
                    "add that method, or use agg.Collect() and a map"
                )
            refuse_retractions(self._stream._tap)
            if not self._keyed:
                if (node.parallelism or 1) > 1:
                    raise FlowError("a window over a whole stream cannot be parallel: call key_by first")
                node.parallelism = 1
            node.build = partial(spec.build, aggregator=aggregator)
            node.definition = {**spec.definition(aggregator), "keyed": self._keyed}
            node.makes_watermarks = spec.on_the_clock
            node.uses_watermarks = spec.timed and not spec.on_the_clock
            keeps_keyed_state(node)
        return Stream(self._stream._graph, Tap(node, MAIN), spec.timed)

    def _spec(self) -> WindowSpec:
        assigner, time = self._assigner, self._options.get("time", "event")
        if unknown := self._options.keys() - WindowOptions.__optional_keys__:
            hint = ": give it to aggregate or reduce" if min(unknown) in StepOptions.__optional_keys__ else ""
            raise FlowError(f"window has no option {min(unknown)!r}{hint}")
        if not isinstance(assigner, Assigner):
            raise FlowError(f"window needs an assigner, such as windows.Tumbling(60), not {brief(assigner)}")
        assigner._check()
        require_choice(time, "time", ("event", "processing"))
        firing, in_time = self._firing(), not isinstance(assigner, Count | Global)
        on_the_clock = in_time and time == "processing"
        if firing.lateness_ms and (on_the_clock or not in_time):
            raise FlowError(
                "no record can be late for this window, which has no end in event time: remove allowed_lateness"
            )
        timed = on_the_clock or self._stream._timed
        if not timed and (in_time or firing.needs_event_time):
            raise FlowError(
                f"an event-time {'window' if in_time else 'trigger'} needs a stream with time: "
                "give every source before it time=EventTime(...), or call assign_time first"
            )
        return WindowSpec(assigner, firing, on_the_clock, timed)

    def _firing(self) -> Firing:
        trigger, accumulation = self._options.get("trigger"), self._options.get("accumulation", "accumulating")
        trigger = OnWatermark() if trigger is None else trigger
        if not isinstance(trigger, Trigger):
            raise FlowError(f"trigger must be one of `triggers`, such as triggers.Count(100), not {brief(trigger)}")
        trigger._check()
        require_choice(accumulation, "accumulation", ACCUMULATION_CHOICES)
        return Firing(trigger, to_ms(self._options.get("allowed_lateness", 0), "allowed_lateness"), accumulation)
