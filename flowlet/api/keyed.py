"""Streams whose records have keys."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack, overload

from flowlet.core.options import require_sync
from flowlet.core.process import ProcessFunction
from flowlet.core.retry import Retry
from flowlet.core.selectors import Field
from flowlet.core.times import Duration
from flowlet.core.ttl import TTL, as_ttl
from flowlet.operators.outputs import MAIN
from flowlet.operators.process.key_context import needs_event_time
from flowlet.operators.stateful_map import stateful_map_operator
from flowlet.plan.graph import Node, Tap
from flowlet.windows import Assigner

from .joins import JoinSteps
from .steps import StepOptions, keeps_keyed_state
from .stream import Stream
from .table_steps import TableSteps
from .windowed import WindowedStream, WindowOptions

if TYPE_CHECKING:
    from .connected import KeyedConnectedStreams, KeyedProcessedStream

K = TypeVar("K")
S = TypeVar("S")
T = TypeVar("T")
U = TypeVar("U")


class KeyedStream(JoinSteps[K, T], TableSteps[K, T], Generic[K, T]):
    """Each record keeps its key through `filter`, `split`, `flat_map`, `stateful_map` and the other kinds of map."""

    def stateful_map(
        self,
        fn: Callable[[S | None, T], tuple[S | None, U]],
        ttl: TTL | Duration | None = None,
        **options: Unpack[StepOptions],
    ) -> "KeyedStream[K, U]":
        """`fn(state or None, record)` returns `(new state or None to clear it, output)`.

        Emit a copy of mutable state, never the state itself. State that has outlived its `ttl` is None again.
        """
        with self._step("stateful_map", options) as node:
            require_sync(fn, "stateful_map")
            ttl = as_ttl(ttl)
            node.uses_watermarks = ttl is not None and ttl.time == "event"
            if node.uses_watermarks and not self._timed:
                raise needs_event_time("a TTL")
            node.build = partial(stateful_map_operator, fn=fn, ttl=ttl)
            keeps_keyed_state(node)
        mapped: KeyedStream[K, Any] = self._following(node)
        return mapped

    def process(
        self, fn: ProcessFunction[K, T, U], *, concurrency: int | None = None, **options: Unpack[StepOptions]
    ) -> "KeyedProcessedStream[K, U]":
        """Calls `fn.on_record(record, ctx)` and `fn.on_timer(timer, ctx)`, with state and timers for each key.

        If they are `async def`, up to `concurrency` keys have a call running at once.
        """
        from .connected import KeyedProcessedStream, process_step

        node, timed = process_step(self, None, fn, concurrency, options)
        return KeyedProcessedStream(self._graph, Tap(node, MAIN, "keep keys"), timed)

    def connect(self, other: Stream[U]) -> "KeyedConnectedStreams[K, T, U]":  # type: ignore[override]
        """Feeds this and another keyed stream, or a broadcast one, to one `process` function."""
        from .connected import KeyedConnectedStreams

        return KeyedConnectedStreams(self, self._same_flow(other))

    def window(self, assigner: Assigner, **options: Unpack[WindowOptions]) -> WindowedStream[K, T]:  # type: ignore[override]
        """Windows for each key."""
        return WindowedStream(self, assigner, options, keyed=True)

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
