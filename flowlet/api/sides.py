"""The inputs of joins and tables."""

from typing import Literal, get_args

from flowlet.core.options import require_choice
from flowlet.plan.graph import Node, Tap

from .steps import keeps_keyed_state

How = Literal["inner", "left", "right", "outer"]


def outer_sides(how: How) -> tuple[bool, bool]:
    """Whether the left side, and the right, is kept when it has no match."""
    require_choice(how, "how", get_args(How))
    return how in ("left", "outer"), how in ("right", "outer")


def add_right_side(node: Node, tap: Tap, *, gates_watermark: bool = True) -> None:
    node.inputs.append(tap._replace(side=1, gates_watermark=gates_watermark))


def divide_by_key(node: Node) -> None:
    """Unless it is given one, the step has the largest parallelism that its keyed inputs have or ask for."""
    node.parallelism = node.parallelism or max(_keyed_parallelism(tap.node) for tap in node.inputs)
    keeps_keyed_state(node)


def _keyed_parallelism(node: Node) -> int:
    if node.kind == "key_by":
        return node.deals_to or 1
    return node.parallelism or _keyed_parallelism(node.inputs[0].node)
