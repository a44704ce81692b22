"""The options that every step takes, and the making of its node."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypedDict

from flowlet.core.errors import FlowError, brief
from flowlet.core.keys import KEY_GROUPS
from flowlet.core.options import require_choice, require_count, require_sync
from flowlet.operators.guard import ON_ERROR_CHOICES, OnError
from flowlet.operators.stored_values import MIGRATING_KINDS
from flowlet.plan.graph import CHAIN_CHOICES, Chain, Graph, Migrate, Node, Tap


class StepOptions(TypedDict, total=False):
    name: str | None
    """Stored state belongs to it. The default is the step's kind and rank, such as "window-1"."""
    parallelism: int | None
    chain: Chain
    """With "head" the step is not fused with the one before it, and with "never" with neither neighbour."""
    on_error: OnError
    migrate: Migrate | None
    """Converts each of the step's stored values, once."""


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
    except FlowError as error:
        raise FlowError(f"step {node.name!r}: {error}") from None
    graph.add(node)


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
    node.heads_chain = True
    node.inputs = [tap._replace(routing="key") if tap.routing == "keep keys" else tap for tap in node.inputs]
