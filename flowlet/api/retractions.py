"""Keeps the results of a retracting window from steps that would count a retraction as one more record."""

from flowlet.core.errors import FlowError
from flowlet.operators.outputs import MAIN
from flowlet.plan.graph import Tap

# Steps that pass every record on as it is. Any other has a function of the user's, which can act on `retracted`.
_TRANSPARENT = ("key_by", "partition_by", "union", "assign_time")


def refuse_retractions(tap: Tap, what: str) -> None:
    node = tap.node
    if tap.port != MAIN:
        return
    if node.definition.get("accumulation") == "retracting":
        raise FlowError(
            f"{what} cannot take the retractions of step {node.name!r}, and would count each as a record: "
            "use window(...).table(aggregator).group_by(...), or act on `retracted` in a map or filter first"
        )
    if node.kind in _TRANSPARENT:
        for earlier in node.inputs:
            refuse_retractions(earlier, what)
