"""The root of a dataflow."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Unpack

from flowlet.core.errors import FlowError, brief
from flowlet.core.event_time import EventTime, IngestionTime
from flowlet.core.options import require_choice
from flowlet.core.results import Failure
from flowlet.core.source import Source
from flowlet.core.typevars import T
from flowlet.job.job import Job, JobOptions
from flowlet.operators.guard import ON_ERROR_CHOICES, OnError
from flowlet.operators.outputs import MAIN
from flowlet.plan.graph import Graph, Tap

from .resource import Resource
from .steps import StepOptions, attach_source, deals_out, new_step
from .stream import Stream, require_time

if TYPE_CHECKING:
    from flowlet.observe.instruments import Counter, Gauge, Histogram, Meter


class Flow:
    """Describes sources, steps and sinks. Nothing runs until a Job does.

    `on_error` is the default of its steps, apart from those that consume dead letters, whose default is "fail".
    `log_records=False` keeps the records that steps fail on out of the log and the dashboard.
    """

    def __init__(self, name: str, on_error: OnError = "fail", *, log_records: bool = True) -> None:
        if not isinstance(name, str) or not name:
            raise FlowError(f"a flow's name must be a string that is not empty, not {brief(name)}")
        require_choice(on_error, "a flow's on_error", ON_ERROR_CHOICES)
        require_choice(log_records, "log_records", (False, True), kind=bool)
        self._graph = Graph(name, on_error, log_records)

    @property
    def name(self) -> str:
        return self._graph.name

    def source(
        self,
        source: Source[T],
        *,
        time: EventTime[T] | IngestionTime | None = None,
        preload: bool = False,
        **options: Unpack[StepOptions],
    ) -> Stream[T]:
        """Reads a source. With `preload`, it is read to its present end before the others start.

        One reader sees all its splits; `parallelism` deals them out to that many subtasks of the next step.
        """
        with new_step(self._graph, "source", [], options) as node:
            if time is not None:
                require_time(time)
            node.time, node.preload = time, preload
            node.options = {"time": time, "preload": preload}
            attach_source(node, source)
            node.heads_chain = node.makes_watermarks = True
            deals_out(node)
        return Stream(self._graph, Tap(node, MAIN), timed=time is not None)

    def resource(self, factory: Callable[[], AbstractAsyncContextManager[T]]) -> Resource[T]:
        """Enters `factory()` before any connector opens, and leaves it after the last call of a step has ended.

        `factory` makes an async context manager. If that cannot be entered, the start fails. A restart leaves it and
        makes a new one, and a failure there counts as one more of the restart's attempts. A flow with resources runs
        in one job at a time.
        """
        resource = Resource(factory)
        self._graph.resources.append(resource._open)
        return resource

    @property
    def dead_letters(self) -> Stream[Failure]:
        """The failures of every step that has `on_error="dead_letter"`."""
        if self._graph.dead_letters is None:
            # It gives way to a step of the user's with this name, which is the obvious one for its sink.
            taken = any(node.name == "dead_letters" for node in self._graph.nodes)
            options: StepOptions = {"name": None if taken else "dead_letters", "on_error": "fail"}
            with new_step(self._graph, "dead_letters", [], options) as node:
                node.heads_chain, node.parallelism, node.named = True, 1, False
            self._graph.dead_letters = node
        return Stream(self._graph, Tap(self._graph.dead_letters, MAIN), timed=False)

    def counter(self, name: str, help: str = "", *, labels: Sequence[str] = ()) -> "Counter":
        """A total that any function may raise with `inc(amount, **labels)`. Reporters send it with the job's own."""
        from flowlet.observe.instruments import Counter, register

        return register(Counter(self.name, name, help, labels), self._graph.instruments)

    def gauge(self, name: str, help: str = "", *, labels: Sequence[str] = ()) -> "Gauge":
        """A value to `set(value, **labels)` or `add` to."""
        from flowlet.observe.instruments import Gauge, register

        return register(Gauge(self.name, name, help, labels), self._graph.instruments)

    def histogram(
        self, name: str, help: str = "", *, labels: Sequence[str] = (), buckets: Sequence[float] | None = None
    ) -> "Histogram":
        """Counts each `observe(value, **labels)` under upper bounds, by default from 0.001 to 10."""
        from flowlet.observe.instruments import Histogram, register

        return register(Histogram(self.name, name, help, labels, buckets), self._graph.instruments)

    def meter(self, name: str, help: str = "", *, labels: Sequence[str] = ()) -> "Meter":
        """Counts each `mark(events, **labels)`, and knows their rate over the last minute."""
        from flowlet.observe.instruments import Meter, register

        return register(Meter(self.name, name, help, labels), self._graph.instruments)

    async def run(self, **options: Unpack[JobOptions]) -> None:
        """Runs the flow to the end of its input. It takes the options of Job."""
        async with Job(self, **options) as job:
            await job.wait()

    def __repr__(self) -> str:
        return f"Flow({self.name!r})"
