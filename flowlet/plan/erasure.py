"""Which steps a key is erased from, and in what order."""

from collections.abc import Collection, Iterator
from typing import Any

from flowlet.core.errors import FlowError, brief
from flowlet.core.keys import checked_key

from .planner import Plan, Step

# What they hold follows from a table, and goes when that table's rows do.
_FOLLOWERS = ("table_filter", "map_values", "table_join", "group_by", "group_aggregate", "lookup")

Stages = list[list[str]]


def erasable_key(key: object) -> Any:
    if key is None:
        raise FlowError("erase needs a key, and was given None")
    try:
        return checked_key(key)
    except (TypeError, ValueError) as error:
        raise FlowError(f"erase needs a key: {error}") from None


def stages_of_erasure(plan: Plan, names: Collection[str] | None) -> Stages:
    """A step that reads a table's changes may store the deletion, so it comes a stage after that table."""
    chosen = set(filter(_has_own_state, plan.steps.values()) if names is None else _named(plan, names))
    stages: dict[int, list[str]] = {}
    after: dict[Step, int] = {}
    for step in plan.steps.values():
        stage = max([after[edge.sender] for edge in step.inputs], default=0)
        after[step] = stage + (step in chosen and step.node.keeps_table)
        if step in chosen:
            stages.setdefault(stage, []).append(step.name)
    return [stages[number] for number in sorted(stages)]


def _has_own_state(step: Step) -> bool:
    return step.node.keyed_state and step.node.kind not in _FOLLOWERS


def _named(plan: Plan, names: Collection[str]) -> Iterator[Step]:
    if isinstance(names, str):
        raise FlowError(f"erase's steps is a list of step names: write steps=[{names!r}]")
    if not names:
        raise FlowError("erase's steps is empty: leave it out to erase the key from every step")
    for name in names:
        step = plan.steps.get(name)
        if step is None or not _has_own_state(step):
            raise _not_erasable(plan, name, step)
        yield step
        if step.node.kind == "window_table":  # Its open windows would bring rows back.
            while step.node.kind != "window":
                if _has_own_state(step := step.inputs[0].sender):
                    yield step


def _not_erasable(plan: Plan, name: object, step: Step | None) -> FlowError:
    if step is None:
        problem = f"the flow has no step {brief(name)}"
    elif step.node.kind in _FOLLOWERS:
        problem = f"step {name!r} follows from another table, and loses its rows when that one does"
    else:
        problem = f"step {name!r} keeps no state by key"
    return FlowError(
        f"{problem}: erase from any of {[each.name for each in plan.steps.values() if _has_own_state(each)]}"
    )
