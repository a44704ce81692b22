"""A stream cut into windows, waiting to be told what to keep of each."""

from functools import partial
from typing import Any, Generic, TypedDict, TypeVar, Unpack

from flowlet.agg import Aggregator
from flowlet.agg.fields import require_aggregator
from flowlet.core.errors import FlowError, brief
from flowlet.core.results import WindowResult
from flowlet.operators.outputs import LATE, MAIN
from flowlet.operators.tumbling import TumblingWindows
from flowlet.plan.graph import Node, Tap
from flowlet.windows import Tumbling

from .steps import StepOptions, holds_keyed_state, new_step
from .stream import Stream

K = TypeVar("K")
R = TypeVar("R")
T = TypeVar("T")


class WindowOptions(TypedDict, total=False):
    pass


class WindowedStream(Generic[K, T]):
    def __init__(self, stream: Stream[T], assigner: Tumbling, options: WindowOptions, keyed: bool) -> None:
        self._stream = stream
        self._assigner = assigner
        self._keyed = keyed
        # The first step made from these windows. It exists ahead of time, so that `.late` can be used before it.
        self._first = Node("window")

    def aggregate(
        self, aggregator: Aggregator[T, Any, R], **options: Unpack[StepOptions]
    ) -> Stream[WindowResult[K, R]]:
        ahead = None if self._first in self._stream._graph.nodes else self._first
        with new_step(self._stream._graph, "window", [self._stream._tap], options, ahead) as node:
            require_aggregator(aggregator, "aggregate")
            self._check(node)
            node.build = partial(TumblingWindows, assigner=self._assigner, aggregator=aggregator)
            node.definition = {
                **self._assigner._definition(),
                **aggregator._definition(),
                "keyed": self._keyed,
            }
            node.uses_watermarks = True
            holds_keyed_state(node)
        return Stream(self._stream._graph, Tap(node, MAIN), timed=True)

    @property
    def late(self) -> Stream[T]:
        """The records that came after their window had closed."""
        return Stream(self._stream._graph, Tap(self._first, LATE), timed=True)

    def _check(self, node: Node) -> None:
        if not isinstance(self._assigner, Tumbling):
            raise FlowError(f"window needs an assigner, such as windows.Tumbling(60), not {brief(self._assigner)}")
        self._assigner._check()
        if not self._stream._timed:
            raise FlowError(
                "an event-time window needs a stream with time: "
                "give every source before it time=EventTime(...), or call assign_time first"
            )
        if not self._keyed:
            if (node.parallelism or 1) > 1:
                raise FlowError("a window over a whole stream cannot be parallel: call key_by first")
            node.parallelism = 1
