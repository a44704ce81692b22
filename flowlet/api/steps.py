"""Checks what a step is given, and fills in its node."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, TypedDict, get_args

from flowlet.core.errors import FlowError, brief
from flowlet.core.event_time import EventTime, IngestionTime, rules_of
from flowlet.core.keys import KEY_GROUPS
from flowlet.core.options import require_choice, require_count, require_sync
from flowlet.core.retry import Retry, require_retry
from flowlet.core.sink import Sink, TransactionalSink
from flowlet.core.source import Source
from flowlet.core.times import Duration, to_seconds
from flowlet.delivery.outbox import Outbox
from flowlet.delivery.stage import StageOutput
from flowlet.embedding.replies import Replies, keep_answers
from flowlet.operators.assign_time import stamp_operator
from flowlet.operators.asynchronous.caller import Caller
from flowlet.operators.asynchronous.map_async import Overlap
from flowlet.operators.guard import ON_ERROR_CHOICES, OnError
from flowlet.operators.outputs import MAIN
from flowlet.operators.sink import WriteToSink
from flowlet.operators.stored_values import MIGRATING_KINDS
from flowlet.plan.graph import CHAIN_CHOICES, Chain, Columnar, Graph, Migrate, Node, Tap

from .schemas import reading, settle_schema

How = Literal["inner", "left", "right", "outer"]

# Steps that pass records on without the user's code having had a chance to deal with a retraction.
_PASSING_KINDS = ("key_by", "partition_by", "union", "assign_time", "distinct", "in_time_order")


class StepOptions(TypedDict, total=False):
    name: str | None
    """Stored state belongs to it. The default is the step's kind and rank, such as "window-1".

    The rank counts all steps of that kind, named or not, in the order in which they are declared.
    """
    parallelism: int | None
    """The number of subtasks, from 1 to 128. On a source, `key_by` or `partition_by` it is that of the next step.

    It defaults to 1 for a sink, a union, a window without keys, and a step after a source, `key_by` or routing.
    Other steps have that of the step before. A parallel sink is one object, whose `write` calls overlap.
    """
    chain: Chain
    """With "head" the step is not fused with the one before it, and with "never" with neither neighbour.

    By default, neighbours with equal parallelism and no routing between them fuse into one task. A sink, a union, a
    step with state, the step after `key_by`, and an `assign_time` that watches the clock always start a new one.
    """
    on_error: OnError
    """The default is the flow's."""
    migrate: Migrate | None
    """Converts each of the step's stored values, once.

    The function gets a copy of each key's state in `stateful_map` and `stateful_flat_map`, each waiting record in
    `in_time_order`, each accumulator in an `aggregate` or a window's `table`, and each value so far in a `reduce`. In a
    `process` it gets each value, list item other than None, map value and broadcast value, and `{"name": fn}` converts
    only the state of that name, or "broadcast". It may also get values that were since replaced or deleted.

    An object that no longer fits its class comes as a SimpleNamespace of its old fields, and an enum member as one with
    its `name`. None of these may be left in the result. Tables and lookups that are built on a converted table get all
    its rows again.
    """


@contextmanager
def new_step(
    graph: Graph, kind: str, inputs: Sequence[Tap], options: StepOptions, node: Node | None = None
) -> Iterator[Node]:
    """Yields a node to fill in, and adds it to the graph. A FlowError in the block gets the step's name."""
    name = options.get("name")
    if name is not None and (not isinstance(name, str) or not name):
        raise FlowError(f"a {kind} step's name must be a string that is not empty, not {brief(name)}")
    node = node or Node(kind)
    node.inputs, node.name, node.named = list(inputs), name or graph.default_name(kind), name is not None
    try:
        _apply(options, node)
        yield node
        settle_schema(node)
    except FlowError as error:
        raise FlowError(f"step {node.name!r}: {error}") from None
    if "on_error" not in options and graph.on_error != "fail" and not _reads_dead_letters(node, graph):
        node.on_error = graph.on_error
    graph.add(node)


def _reads_dead_letters(node: Node, graph: Graph) -> bool:
    """Through any number of steps. One that gave a dead letter up would lose it, or feed it to itself."""
    reached, latest = {node}, {node}
    while latest and graph.dead_letters is not None:
        latest = {tap.node for each in latest for tap in each.inputs} - reached
        reached |= latest
    return graph.dead_letters in reached


def _apply(options: StepOptions, node: Node) -> None:
    if unknown := options.keys() - StepOptions.__optional_keys__:
        raise FlowError(f"{node.kind} has no option {min(unknown)!r}")
    node.chain = options.get("chain", "always")
    node.on_error = options.get("on_error", "fail")
    require_choice(node.chain, "chain", CHAIN_CHOICES)
    require_choice(node.on_error, "on_error", ON_ERROR_CHOICES)
    if (parallelism := options.get("parallelism")) is not None:
        node.parallelism = require_count(parallelism, "parallelism", most=KEY_GROUPS)
    node.migrate = options.get("migrate")
    if node.migrate is not None:
        if node.kind not in MIGRATING_KINDS:
            raise FlowError(f"{node.kind} takes no migrate, which is for {', '.join(MIGRATING_KINDS)}")
        by_name = node.kind == "process" and isinstance(node.migrate, dict)
        for fn in node.migrate.values() if isinstance(node.migrate, dict) and by_name else [node.migrate]:
            require_sync(fn, "migrate")


def deals_out(node: Node) -> None:
    """For a step whose own parallelism would only reorder records: it sets that of the steps it feeds instead."""
    node.deals_to, node.parallelism = node.parallelism, None


def keeps_keyed_state(node: Node) -> None:
    """State is divided by key group, so the step's keyed inputs are always routed by key."""
    node.heads_chain, node.keyed_state = True, any(tap.keyed for tap in node.inputs)
    node.inputs = [tap._replace(routing="key") if tap.routing == "keep keys" else tap for tap in node.inputs]


def checked_caller(node: Node, fn: Callable[[Any], Any], timeout: Duration | None, retry: Retry | None) -> Caller:
    if not callable(fn):
        raise FlowError(f"{node.kind} needs a function, not {brief(fn)}")
    if inspect.isasyncgenfunction(fn) or inspect.isgeneratorfunction(fn):
        raise FlowError(f"{node.kind} cannot take a generator: return a list from map_async, and flat_map it")
    seconds = None if timeout is None else to_seconds(timeout, "timeout")
    if seconds == 0:
        raise FlowError("timeout must be more than 0: for no timeout, leave it out")
    node.options |= {"fn": fn, "timeout": seconds, "retry": retry}
    return Caller(fn, seconds, require_retry(retry), takes_plain=node.kind == "for_each")


def checked_overlap(node: Node, concurrency: int, per_key: int | None, ordered: bool) -> Overlap:
    if node.inputs[0].keyed:
        per_key = 1 if per_key is None else require_count(per_key, "per_key")
    elif per_key is not None:
        raise FlowError("per_key needs a keyed stream: call key_by first")
    if not isinstance(ordered, bool):
        raise FlowError(f"ordered must be True or False, not {brief(ordered)}")
    node.options |= {"concurrency": concurrency, "per_key": per_key}
    return Overlap(require_count(concurrency, "concurrency"), per_key, ordered)


def attach_source(node: Node, source: Source[Any]) -> None:
    if not isinstance(source, Source):
        raise FlowError(f"{brief(source)} is not a flowlet.Source: wrap a list in IterableSource")
    node.build = partial(stamp_operator, time=node.time, source=source)
    node.definition = {"connector": type(source).__name__}
    node.connector, node.columnar = source, reading_time(node.time)


def reading_time(time: EventTime[Any] | IngestionTime | None) -> Columnar:
    return reading(rules_of(time).selector if isinstance(time, EventTime) else None, "its EventTime")


def attach_sink(node: Node, sink: Sink[Any] | TransactionalSink[Any]) -> None:
    if isinstance(sink, TransactionalSink):
        node.build, node.share = partial(StageOutput, sink=sink), Outbox
        node.definition = {"connector": type(sink).__name__}
    elif isinstance(sink, Replies):
        if node.parallelism not in (None, 1):
            raise FlowError("Replies keeps all its answers in one subtask: remove parallelism")
        node.build, node.definition = partial(keep_answers, replies=sink), {"connector": "Replies"}
    elif isinstance(sink, Sink):
        node.build = partial(WriteToSink, sink=sink, retry=node.retry)
    else:
        raise FlowError(f"{brief(sink)} is not a flowlet.Sink or TransactionalSink: for a function, use for_each")
    base, method = (Sink, "write_frame") if isinstance(sink, Sink) else (TransactionalSink, "encode_batch")
    if sink.uses_frames and getattr(type(sink), method) is getattr(base, method):
        raise FlowError(f"{type(sink).__name__} sets uses_frames, and so needs the method {method}")
    node.connector = sink
    node.columnar = Columnar("gladly" if sink.uses_frames else "never", why_rows="its sink takes records")


def outer_sides(how: How) -> tuple[bool, bool]:
    """Whether the left side, and the right, is kept when it has no match."""
    require_choice(how, "how", get_args(How))
    return how in ("left", "outer"), how in ("right", "outer")


def add_right_side(node: Node, tap: Tap, *, gates_watermark: bool = True) -> None:
    node.inputs.append(tap._replace(side=1, gates_watermark=gates_watermark))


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


def divide_by_key(node: Node) -> None:
    """Unless it is given one, the step has the largest parallelism that its keyed inputs have or ask for."""
    node.parallelism = node.parallelism or max(_keyed_parallelism(tap.node) for tap in node.inputs)
    keeps_keyed_state(node)


def _keyed_parallelism(node: Node) -> int:
    if node.kind == "key_by":
        return node.deals_to or 1
    return node.parallelism or _keyed_parallelism(node.inputs[0].node)
