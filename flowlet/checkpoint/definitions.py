"""Compares what a step was when its state was stored with what it is now."""

from typing import Any

from flowlet.core.selectors import ANY_FUNCTION
from flowlet.plan.graph import Node

from .manifest import StoredStep

Done = list[list[str | None]]


def changed_definition(stored: StoredStep, node: Node, done: Done) -> str | None:
    """Why the stored state cannot serve this step, if it cannot."""
    before, now = {"kind": stored["kind"], **stored["definition"]}, {"kind": node.kind, **node.definition}
    return None if _same_meaning(before, now) else f"its definition has changed from {before} to {now}. Change it back"


def _same_meaning(before: Any, now: Any) -> bool:
    if isinstance(before, dict) and isinstance(now, dict):
        return before.keys() == now.keys() and all(_same_meaning(before[key], now[key]) for key in before)
    return bool(before == now) or ANY_FUNCTION in (before, now)
