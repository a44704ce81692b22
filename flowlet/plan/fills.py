"""Which steps copy a table's rows, and the passes that bring such a copy up to date."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from flowlet.operators.outputs import MAIN

from .planner import Edge, Plan, Step

# After every key's place, which begins with its key group.
PASSED = b"\xff"


@dataclass
class Fill:
    """One pass over keys, in the order of their addresses, for the input `side` of a step that follows a table.

    With "rows" the table sends its own. With "stale" it deletes the step's rows that it does not have.
    """

    step: str
    side: int
    what: Literal["stale", "rows"]
    # Of the last key that has been dealt with.
    place: bytes = b""

    def move_to(self, place: bytes) -> None:
        self.place = place

    def edge(self, plan: Plan) -> Edge:
        return next(edge for edge in table_inputs(plan.steps[self.step]) if edge.tap.side == self.side)


def table_inputs(step: Step) -> list[Edge]:
    """They never cross workers, since both ends have the same keys."""
    return [edge for edge in step.inputs if edge.sender.node.keeps_table and edge.tap.port == MAIN]


def from_group_by(step: Step) -> list[Step]:
    """The steps from a `group_by` to this one, if it is its aggregate."""
    way = [step] if step.node.kind == "group_aggregate" else []
    while way and way[0].node.kind != "group_by":
        way.insert(0, way[0].inputs[0].sender)
    return way


def followed_by(step: Step) -> list[str]:
    """The steps whose state its own is made from."""
    return [each.name for each in from_group_by(step)[:1] or [edge.sender for edge in table_inputs(step)]]


def edges_behind(edges: Iterable[Edge]) -> set[Edge]:
    """These, and all that may carry something because of them. A lookup passes none of a table's rows on."""
    seen = set(unvisited := list(edges))
    for edge in unvisited:
        if not (edge.receiver.node.kind == "lookup" and edge.tap.side):
            unvisited += set(edge.receiver.outputs) - seen
            seen.update(edge.receiver.outputs)
    return seen
