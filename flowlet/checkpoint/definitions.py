"""Compares what a step was when its state was stored with what it is now. It reads no state, and writes nothing."""

from typing import Any, Literal, NamedTuple

from flowlet.agg.difference import DEFINITION_KEYS, Difference, differences
from flowlet.core.selectors import ANY_FUNCTION
from flowlet.operators.stored_values import Convert
from flowlet.operators.windows.counts import QUEUES
from flowlet.operators.windows.spec import merges_by_choice
from flowlet.plan.graph import Node

from .manifest import StoredStep

# By the name of the state that each converts, or None for all of the step's.
Functions = dict[str | None, Convert]
# A step's entry in the manifest's `migrations`.
Done = list[list[str | None]]

_STORED_ALIKE = {"aggregate", "reduce"}


class Comparison(NamedTuple):
    """What a start does with a step's stored state."""

    action: Literal["keep", "convert", "refuse"]
    # How it is converted, or why it is refused and what would help. It reads on from "step 'name': ".
    reason: str = ""
    # What converts it: the new `migrate`, the moving of a Fields' parts, or the rows of each group.
    means: Literal["migrate", "parts", "rows"] | None = None
    new_aggregator: bool = False
    # Whether results so far are given up.
    loses: bool = False


def compare(stored: StoredStep, node: Node, done: Done) -> Comparison:
    before, now = {"kind": stored["kind"], **stored["definition"]}, {"kind": node.kind, **node.definition}
    changed = f"its definition has changed from {before} to {now}"
    found: list[Difference] = []
    if node.aggregator is not None and "aggregator" in before:
        found = list(differences(before, node.aggregator.given))
        # They follow from the aggregator.
        free = {*DEFINITION_KEYS, "slices", *(["kind"] if {stored["kind"], node.kind} <= _STORED_ALIKE else [])}
        before, now = ({key: each[key] for key in each.keys() - free} for each in (before, now))
    if not _same_meaning(before, now):
        return Comparison("refuse", f"{changed}. Change it back")
    names = ", ".join(map(name_of, new_functions(node, done).values()))
    new_aggregator = any(each.what != "renamed" for each in found)
    if problem := _other_slicing(stored, node, new_aggregator):
        return Comparison("refuse", f"{changed}, {problem}")
    if new_aggregator and node.kind == "group_aggregate":
        return Comparison("convert", "its new aggregator is computed from the rows of each group", "rows", True)
    if names:
        purpose = " for its new aggregator" if new_aggregator else ""
        return Comparison("convert", f"its state is converted with {names}{purpose}", "migrate", new_aggregator)
    if replaced := _parts(found, "replaced"):
        return Comparison("refuse", f"{changed}. Change it back, {_ways_to_replace(node, found, replaced)}")
    if not new_aggregator:
        return Comparison("keep", "its aggregator's old name is an alias" if found else "")
    if problem := next((each.problem for each in found if each.problem), None):
        return Comparison("refuse", problem)
    gained, lost = _parts(found, "gained"), _parts(found, "lost")
    news = [gained and f"gains {gained}, which starts empty", lost and f"loses {lost}, whose data is given up"]
    return Comparison("convert", f"its agg.Fields {', and '.join(filter(None, news))}", "parts", True, bool(lost))


def _same_meaning(before: Any, now: Any) -> bool:
    if isinstance(before, dict) and isinstance(now, dict):
        return before.keys() == now.keys() and all(_same_meaning(before[key], now[key]) for key in before)
    return bool(before == now) or ANY_FUNCTION in (before, now)


def _other_slicing(stored: StoredStep, node: Node, new_aggregator: bool) -> str | None:
    """Overlapping windows store slices if their aggregator can merge, and whole windows if it cannot."""
    if node.aggregator is None:
        return None
    in_time, now_in_time = "slices" in stored["definition"], "slices" in node.definition
    if now_in_time and not in_time:
        return "and whole windows are stored, which cannot be cut into slices. Keep an aggregator that has no merge"
    by_count = new_aggregator and any(table == QUEUES for table, _ in stored["tables"])
    if (in_time and not now_in_time) or (by_count and not merges_by_choice(node.aggregator)):
        return "and slices of windows are stored, which have to be merged. Use only aggregators that have merge"
    return None


def _parts(found: list[Difference], what: str) -> str:
    return ", ".join(repr(".".join(each.path)) for each in found if each.what == what)


def _ways_to_replace(node: Node, found: list[Difference], replaced: str) -> str:
    new_name = f"give {replaced} another name to start it empty, " if found[0].path else ""
    spent = f" (not {name_of(node.migrate)}, which has acted already)" if callable(node.migrate) else ""
    return f"{new_name}keep a renamed class's old name as an alias, convert the accumulators with migrate={spent}"


def functions_of(node: Node) -> Functions:
    if node.migrate is None:
        return {}
    return dict(node.migrate.items()) if isinstance(node.migrate, dict) else {None: node.migrate}


def new_functions(node: Node, done: Done) -> Functions:
    return {state: fn for state, fn in functions_of(node).items() if not has_acted(fn, state, done)}


def done_after(node: Node, done: Done) -> Done:
    return done + [[state, name_of(fn)] for state, fn in new_functions(node, done).items()]


def name_of(fn: Convert) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def has_acted(fn: Convert, state: str | None, done: Done) -> bool:
    return [state, name_of(fn)] in done or [None, name_of(fn)] in done
