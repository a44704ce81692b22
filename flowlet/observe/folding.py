"""Shows a divided plan as its user wrote it. The two steps of an exchange become part of the steps around them."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple, TypeVar

from flowlet.operators.outputs import DEAD_LETTERS
from flowlet.plan.graph import RECEIVE, SEND
from flowlet.plan.planner import Plan, Step

from .merging import add, carry_subtasks
from .metrics import Figures, StepMetrics

FiguresT = TypeVar("FiguresT", bound=Figures)

_PARTIALS = "partials of "


class Exchange(NamedTuple):
    sender: Step
    send: Step
    receive: Step
    receiver: Step

    @property
    def combined(self) -> bool:
        """Whether `send` is the first half of the window that receives."""
        halves = self.receiver.node.combined
        return halves is not None and self.send.node.build is halves[0]

    @property
    def name(self) -> str:
        return self.send.name.removeprefix(f"{SEND} {_PARTIALS if self.combined else ''}")


def exchanges_of(plan: Plan) -> list[Exchange]:
    pairs = [(step.inputs[0].sender, step) for step in plan.steps.values() if step.node.kind == RECEIVE]
    return [Exchange(send.inputs[0].sender, send, receive, receive.outputs[0].receiver) for send, receive in pairs]


def users_steps(plan: Plan) -> dict[str, Step]:
    return {name: step for name, step in plan.steps.items() if step.node.kind not in (SEND, RECEIVE)}


def last_steps(plan: Plan) -> list[Step]:
    """Those in which the flow's results end. A step that only dead letters reach is not among them."""
    reached = {step for step in plan.steps.values() if step.is_source}
    last = []
    for step in plan.steps.values():
        if step in reached:
            reached.update(fed := [edge.receiver for edge in step.outputs if edge.tap.port != DEAD_LETTERS])
            last += [] if fed else [step]
    return last


def fold(plan: Plan, steps: dict[str, StepMetrics], worker: int) -> dict[str, StepMetrics]:
    """One worker's figures, with as many subtasks as the plan has, which are numbered among those of all workers."""
    into: defaultdict[str, list[Exchange]] = defaultdict(list)
    for exchange in exchanges_of(plan):
        into[exchange.receiver.name].append(exchange)
    heads = {exchange.receive.name: name for name, exchanges in into.items() for exchange in exchanges}
    folded = {}
    for name, step in users_steps(plan).items():
        figures, width = steps[name], step.parallelism
        subtasks = carry_subtasks(figures.subtasks[:width], figures.subtasks[width:])
        if worker >= step.node.workers:
            figures = replace(figures, idle_seconds=0.0)
            subtasks = tuple(replace(each, idle_seconds=0.0) for each in subtasks)
        elif worker:
            subtasks = tuple(replace(each, index=worker * width + each.index, worker=worker) for each in subtasks)
        if exchanges := into.get(name):
            ends = [steps[end.name] for exchange in exchanges for end in (exchange.send, exchange.receive)]
            halves = [steps[exchange.send.name] for exchange in exchanges if exchange.combined]
            figures = _absorb(figures, ends, halves)
            others = (replace(each, records_in=0) if halves else each for each in subtasks[1:])
            subtasks = (_absorb(subtasks[0], ends, halves), *others)
        folded[name] = replace(figures, subtasks=subtasks, chain=heads.get(figures.chain, figures.chain))
    return folded


def _absorb(figures: FiguresT, ends: list[StepMetrics], halves: list[StepMetrics]) -> FiguresT:
    """The queues of its exchanges are its own. A window counts the records that were combined for it."""
    figures = add([figures, *ends], ("queued", "capacity"), ["fill"])  # type: ignore[assignment]
    if not halves:
        return figures
    taken = sum(half.records_in for half in halves)
    holds = ("longest_hold_seconds", "recent_hold_seconds")
    return add([figures, *halves], ("failed", "loop_seconds", "long_holds"), holds, records_in=taken)  # type: ignore[return-value]
