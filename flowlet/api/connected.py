"""Streams on their way into a `process` function, and what comes out of it."""

from functools import partial
from typing import Any, Generic, Unpack, cast

from flowlet.core.errors import FlowError, brief
from flowlet.core.options import require_count
from flowlet.core.process import ProcessFunction, SideOutput
from flowlet.core.typevars import K, R, S, T, U
from flowlet.operators.outputs import MAIN, side_port
from flowlet.operators.process.concurrent import AsyncProcess
from flowlet.operators.process.function import Function, SecondMethod
from flowlet.operators.process.plain import Process
from flowlet.plan.graph import Node, Tap

from .steps import StepOptions, add_right_side, keeps_keyed_state
from .stream import Stream

_DEFAULT_CONCURRENCY = 16


class ProcessedStream(Stream[T]):
    """The main output of a `process` step."""

    def side_output(self, side: SideOutput[S]) -> Stream[S]:
        """What the function emits `to=side`."""
        return cast("Stream[S]", self._following(self._tap.node, port_of(side)))

    def _following(self, node: Node, port: str = MAIN) -> Any:
        return Stream(self._graph, Tap(node, port), self._timed)


class ConnectedStreams(Generic[K, T, U]):
    """Two streams on their way to one function.

    They share each key's state, and the step has the lesser of their watermarks. It has event time only if both have.
    A broadcast stream counts for neither. What `on_broadcast` stores stays in memory and survives a change of
    parallelism, so it must depend only on the broadcast stream.

    Without `key_by` the key is None. State and timers then need `parallelism=1`, and async calls run one at a time.
    """

    def __init__(self, first: Stream[T], second: Stream[U]) -> None:
        self._first = first
        self._second = second

    def process(
        self, fn: ProcessFunction[K, T, R], *, concurrency: int | None = None, **options: Unpack[StepOptions]
    ) -> ProcessedStream[R]:
        """`fn.on_record` gets the first stream. `on_other` gets the second, or `on_broadcast` if that is broadcast."""
        node, timed = process_step(self._first, self._second, fn, concurrency, options)
        return ProcessedStream(self._first._graph, Tap(node, MAIN), timed)


def process_step(
    first: Stream[Any], second: Stream[Any] | None, fn: object, concurrency: int | None, options: StepOptions
) -> tuple[Node, bool]:
    """Adds the step, and says whether it has event time."""
    keyed, timed = first._tap.keyed, first._timed
    with first._step("process", options) as node:
        method = None if second is None else _second_method(first, second, fn)
        if second is not None:
            add_right_side(node, second._tap, gates_watermark=method == "on_other")
            timed = timed and (second._timed or method == "on_broadcast")
            if keyed:
                node.parallelism = node.parallelism or first._tap.node.deals_to
        function = Function.of(fn, method, keyed=keyed, timed=timed)
        node.options = {"fn": fn, "concurrency": None}
        if function.is_async:
            most = _DEFAULT_CONCURRENCY if concurrency is None else require_count(concurrency, "concurrency")
            node.build, node.options["concurrency"] = partial(AsyncProcess, function=function, concurrency=most), most
        elif concurrency is None:
            node.build = partial(Process, function=function)
        else:
            raise FlowError("concurrency is for a function with `async def` methods")
        node.definition = {"keyed": keyed}
        node.uses_watermarks = timed
        keeps_keyed_state(node)
    return node, timed


def _second_method(first: Stream[Any], second: Stream[Any], fn: object) -> SecondMethod:
    if first._tap.routing == "broadcast":
        raise FlowError("the broadcast stream must come second: records.connect(rules.broadcast())")
    if second._tap.routing == "broadcast":
        return "on_broadcast"
    if hasattr(fn, "on_broadcast") and not hasattr(fn, "on_other"):
        raise FlowError("on_broadcast needs a broadcast input: records.connect(rules.broadcast())")
    if first._tap.keyed != second._tap.keyed:
        raise FlowError("only one of the connected streams has keys: call key_by on both, or broadcast() on the second")
    return "on_other"


def port_of(side: SideOutput[Any]) -> str:
    if not isinstance(side, SideOutput):
        raise FlowError(f"side_output needs a SideOutput, not {brief(side)}")
    return side_port(side.name)
