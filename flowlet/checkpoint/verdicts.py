"""What a start is to do with a stored checkpoint, as fit.py decides it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from flowlet.core.errors import StateError
from flowlet.plan.planner import Plan

from .concat import Move
from .manifest import Manifest

Action = Literal["new", "keep", "convert", "drop", "refuse"]


class Verdict(NamedTuple):
    step: str
    action: Action
    # A refusal names its step and the way out. Any other reason follows the step's name, as in the log.
    reason: str
    # Whether a start should say it, and how loudly.
    level: Literal["info", "warning"] | None = None


@dataclass
class Fit:
    """What a start would do. Only if nothing is refused do the fields after `verdicts` count."""

    # The flow's own, unless records in flight need the parallelism and chaining that they were stored with.
    plan: Plan
    # One for each step of the flow or the checkpoint, and for a step that is refused one for each reason.
    verdicts: list[Verdict] = field(default_factory=list)
    # The manifest to go on from, without the steps that start empty.
    manifest: Manifest = field(init=False)
    # The time that this start rewinds to.
    rewind_ms: int | None = None
    # The sources whose splits get other names.
    moves: dict[str, Move] = field(default_factory=dict)
    # Of the sources that start afresh, those with an inbox, and its splits. Only their queued records are kept.
    inboxes: dict[str, Move] = field(default_factory=dict)
    # The steps whose watermarks start over, also those in the records that they have sent each other.
    turned_back: Collection[str] = ()

    @property
    def refusals(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.action == "refuse"]


def refuse(refusals: Iterable[Verdict]) -> None:
    if reasons := [verdict.reason for verdict in refusals]:
        raise StateError("\n".join(reasons))
