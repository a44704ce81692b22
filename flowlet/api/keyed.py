"""Streams whose records have keys."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack, overload

from flowlet.core.options import require_sync
from flowlet.core.selectors import Field
from flowlet.operators.outputs import MAIN
from flowlet.operators.stateful_map import StatefulMap
from flowlet.plan.graph import Node, Tap
from flowlet.windows import Assigner

from .joins import JoinSteps
from .steps import StepOptions, holds_keyed_state
from .table_steps import TableSteps
from .windowed import WindowedStream, WindowOptions

K = TypeVar("K")
S = TypeVar("S")
T = TypeVar("T")
U = TypeVar("U")


class KeyedStream(JoinSteps[K, T], TableSteps[K, T], Generic[K, T]):
    """Each record keeps its key through `map`, `filter`, `flat_map`, `map_batch`, `split` and `stateful_map`."""

    def stateful_map(
        self, fn: Callable[[S | None, T], tuple[S | None, U]], **options: Unpack[StepOptions]
    ) -> "KeyedStream[K, U]":
        """`fn(state or None, record)` returns `(new state or None to clear it, output)`.

        Emit a copy of mutable state, never the state itself.
        """
        with self._step("stateful_map", options) as node:
            require_sync(fn, "stateful_map")
            node.build = partial(StatefulMap, fn=fn)
            holds_keyed_state(node)
        mapped: KeyedStream[K, Any] = self._following(node)
        return mapped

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
