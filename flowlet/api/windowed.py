"""A stream cut into windows, waiting to be told what to keep of each."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, Generic, Literal, TypedDict, Unpack

from flowlet.agg import Aggregator
from flowlet.agg.aggregation import Aggregation, of_partials
from flowlet.agg.reduce import Reduce
from flowlet.core.errors import FlowError, brief
from flowlet.core.options import require_choice, require_sync
from flowlet.core.results import WindowResult
from flowlet.core.times import Duration, to_ms
from flowlet.core.typevars import K, R, T
from flowlet.operators.outputs import LATE, MAIN
from flowlet.operators.tables.window_rows import ExpiringWindowRows, Starts, WindowRows, row_key, settle_merges
from flowlet.operators.windows.base import ACCUMULATION_CHOICES, Accumulation, Firing
from flowlet.operators.windows.spec import WindowSpec
from flowlet.plan.graph import Columnar, Combined, Node, Tap
from flowlet.triggers import OnWatermark, Trigger, check_trigger
from flowlet.windows import Assigner, Count, Global, Session, check_assigner, zone_finder

from .steps import StepOptions, keeps_keyed_state, new_step, refuse_retractions
from .stream import Stream
from .table import Table, keeps_a_table

# For a step that runs none of the user's code, where a record that is given up would leave a row wrong.
_OWN_STEP: StepOptions = {"on_error": "fail"}


class WindowOptions(TypedDict, total=False):
    time: Literal["event", "processing"]
    trigger: Trigger | None
    """The default is `triggers.OnWatermark()`."""
    allowed_lateness: Duration
    """How long after its end a window still takes records."""
    accumulation: Accumulation
    """Whether a result has all the records so far, has only the new ones, or follows a retraction of the last."""


class WindowedStream(Generic[K, T]):
    """A stream whose records are grouped by key and window.

    Tumbling, calendar, sliding and session windows are quickest with the default trigger and no lateness. Any other
    window adds a record to each of its windows. A checkpoint pays for each slice of time or calendar period that has
    had a record since the last. So if disorder keeps hundreds open, a short checkpoint interval can cost more than the
    records do.

    With "accumulating", `OnWatermark` gives an on-time result even if an early one had all the records. With
    "discarding", nothing is emitted without new records. A window that expires emits what it has not shown. In a
    processing-time window no record is late, and `triggers.Every` always goes by the clock.

    Stored state belongs to the assigner, aggregator, time, lateness, accumulation and kind of trigger. A trigger's
    count or duration may change between runs.
    """

    def __init__(self, stream: Stream[T], assigner: Assigner, options: WindowOptions, keyed: bool) -> None:
        self._stream = stream
        self._assigner = assigner
        self._options = options
        self._keyed = keyed
        # The first step made from these windows. It exists ahead of time, so that `.late` can be used before it.
        self._first = Node("window", inputs=[stream._tap])

    def aggregate(
        self, aggregator: Aggregator[T, Any, R], **options: Unpack[StepOptions]
    ) -> Stream[WindowResult[K, R]]:
        """Emits a WindowResult each time a key's window fires."""
        return self._add_step(lambda spec: aggregator, options)

    def reduce(self, fn: Callable[[T, T], T], **options: Unpack[StepOptions]) -> Stream[WindowResult[K, T]]:
        """`fn` makes one record of two. Sliding and session windows also give it their partial results.

        Those are merged in an order that is repeatable, but is not the order of arrival.
        """

        def reducer(spec: WindowSpec) -> Reduce[T]:
            require_sync(fn, "reduce")
            return Reduce(fn, shared_records=spec.shares_records)

        results = self._add_step(reducer, options)
        results._tap.node.options["fn"] = fn
        return results

    def table(
        self, aggregator: Aggregator[T, Any, R], *, keep: Duration | None = None, **options: Unpack[StepOptions]
    ) -> Table[tuple[K, int], R]:
        """Each window's last result, under `(key, start_ms)`. A row is deleted `keep` after its window's end.

        A row changes when the trigger fires, and sessions that merge leave one row. `keep` goes by the watermark. The
        window is a step of its own, named "<name> windows".
        """
        # The window is one step, and the table another, since a row's key is not the window's.
        windowed, name = self, options.get("name")
        # Sessions merge, and only their retractions say which rows are gone. Other results just replace their row.
        merging = isinstance(self._assigner, Session)
        accumulation = self._options.get("accumulation", "accumulating")
        if accumulation in ("accumulating", "retracting"):
            windowed = copy(self)
            windowed._options = self._options | {"accumulation": "retracting" if merging else "accumulating"}
        results: Stream[Any] = windowed.aggregate(aggregator, **options | {"name": name and f"{name} windows"})
        window = results._tap.node
        if window.definition.get("accumulation") == "retracting":
            by_key = results.key_by("key", **_OWN_STEP)
            merges = by_key.stateful_map(settle_merges, **_OWN_STEP | {"name": f"{window.name} merges"})
            results = merges.flat_map(iter, **_OWN_STEP | {"name": f"{window.name} rows"})
        rows = results.key_by(row_key, **_OWN_STEP)
        with rows._step("window_table", _OWN_STEP | {"name": name, "parallelism": window.parallelism}) as node:
            if accumulation == "discarding":
                raise FlowError("a row holds all of its window's records: remove accumulation='discarding'")
            if keep is None:
                keeps_a_table(node, WindowRows)
            elif isinstance(self._assigner, Count | Global):
                raise FlowError("this window has no end in time from which `keep` could count: remove keep")
            else:
                keeps_a_table(node, ExpiringWindowRows, keep_ms=to_ms(keep, "keep"))
                node.uses_watermarks = True
            node.definition, node.share = {"expires": keep is not None}, Starts
            node.options = {"keep": keep}
        return Table(results._graph, node, results._timed)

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
            aggregator = Aggregation(aggregator_for(spec))
            if isinstance(spec.assigner, Session) and not aggregator.can_merge:
                raise FlowError(
                    "sessions merge, so every aggregator in them needs merge(accumulator, other): "
                    "add that method, or use agg.Collect() and a map"
                )
            refuse_retractions(self._stream._tap)
            if not self._keyed:
                if (node.parallelism or 1) > 1:
                    raise FlowError("a window over a whole stream cannot be parallel: call key_by first")
                node.parallelism = 1
            node.build, node.aggregator = partial(spec.build, aggregator=aggregator), aggregator
            if spec.combines(aggregator):
                node.combined = Combined(
                    lambda context: spec.build_partials(context, aggregator, node.name),
                    partial(spec.build, aggregator=of_partials(aggregator)),
                    in_time_order=isinstance(spec.assigner, Session),
                )
            why_rows = spec.why_rows(aggregator)
            node.columnar = Columnar("never" if why_rows else "gladly", aggregator.paths, why_rows=why_rows)
            node.definition = {**spec.definition(aggregator), "keyed": self._keyed}
            node.options = {
                "assigner": spec.assigner,
                "aggregator": aggregator,
                "time": self._options.get("time", "event"),
                "trigger": spec.firing.trigger,
                "allowed_lateness": self._options.get("allowed_lateness", 0),
                "accumulation": spec.firing.accumulation,
            }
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
        check_assigner(assigner)
        if zone_finder(assigner) and not self._keyed:
            raise FlowError("the window's tz is a function of the key, and this stream has none: call key_by first")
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
        check_trigger(trigger)
        require_choice(accumulation, "accumulation", ACCUMULATION_CHOICES)
        return Firing(trigger, to_ms(self._options.get("allowed_lateness", 0), "allowed_lateness"), accumulation)
