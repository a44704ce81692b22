"""The inputs of joins, tables and windows."""

from typing import Literal, get_args

from flowlet.core.errors import FlowError
from flowlet.core.options import require_choice
from flowlet.operators.outputs import MAIN
from flowlet.plan.graph import Node, Tap

from .steps import keeps_keyed_state

How = Literal["inner", "left", "right", "outer"]

# Steps that pass records on without the user's code having had a chance to deal with a retraction.
_PASSING_KINDS = ("key_by", "partition_by", "union", "assign_time")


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
