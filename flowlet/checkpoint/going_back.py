"""What it means for the later steps of a flow that a source is read from an earlier point.

Two cases need a clean stop first. A broker's source that starts at "latest" or "group" does not read again the records
in flight that are given up. And records that are kept set the watermark of an `assign_time` ahead, so that what is read
again is late there.
"""

from collections.abc import Collection, Iterator, Mapping

from flowlet.core.times import START_OF_TIME
from flowlet.plan.graph import RECEIVE
from flowlet.plan.planner import Plan, Step

from .manifest import StoredStep


def turn_back(plan: Plan, kept: Collection[str], origins: Collection[str]) -> tuple[Collection[str], dict[str, str]]:
    """The steps whose watermarks start over with those of `origins`, and those that hold theirs, each with its origin.

    A step that keeps its state and acts on time holds its watermark, or it would fire its windows a second time.
    Any other step only passes watermarks on, and each sender announces its own again at every start.
    """
    turned: dict[str, str] = {}
    holding: dict[str, str] = {}
    for name, step in plan.steps.items():
        behind = [turned[sender.name] for sender in _timing(step) if sender.name in turned]
        # A source explains more than a step after it.
        if origin := behind[0] if behind else name if name in origins else None:
            acts_on_time = step.node.uses_watermarks or (step.node.makes_watermarks and step.node.kind == "window")
            (holding if name in kept and acts_on_time else turned)[name] = origin
    return turned.keys(), holding


def redundant_inputs(
    plan: Plan, repeating: Collection[str], kept: Mapping[str, StoredStep]
) -> tuple[set[str], set[str]]:
    """The steps all of whose output will come again, and those whose input is only bound for steps that start empty.

    Kept, records between the two would count twice there, and would set the time of an `assign_time` ahead.
    """

    def only_passes_on(step: Step) -> bool:
        keeps_nothing = step.name in kept and not kept[step.name]["tables"] and bool(step.outputs)
        return not step.node.heads_chain or step.node.kind == RECEIVE or keeps_nothing

    coming_again: set[str] = set()
    in_vain: set[str] = set()
    for name, step in plan.steps.items():
        fed = step.inputs and all(edge.sender.name in coming_again for edge in step.inputs)
        if name in repeating or (fed and (name not in kept or only_passes_on(step))):
            coming_again.add(name)
    for name, step in reversed(plan.steps.items()):
        feeds = step.outputs and all(edge.receiver.name in in_vain for edge in step.outputs)
        if feeds if only_passes_on(step) else name not in kept:
            in_vain.add(name)
    return coming_again, in_vain


def is_reference(source: Step) -> bool:
    """Whether other records are looked up in its own, or get them by broadcast, so that the oldest still matter."""
    reached, unvisited = {source}, [source]
    side_inputs = set()
    while unvisited:
        for edge in unvisited.pop().outputs:
            if not edge.tap.gates_watermark and edge.receiver.node.kind != "dead_letters":
                side_inputs.add(edge.receiver)
            elif edge.receiver not in reached:
                reached.add(edge.receiver)
                unvisited.append(edge.receiver)
    return source.node.preload or bool(side_inputs - reached)


def earliest_times(plan: Plan, rewound: Mapping[str, int]) -> dict[str, int]:
    """For each step, the time before which none of its sources was to be read."""
    times: dict[str, int] = {}
    for name, step in plan.steps.items():
        times[name] = min((times[each.name] for each in _timing(step)), default=rewound.get(name, START_OF_TIME))
    return times


def _timing(step: Step) -> Iterator[Step]:
    return (edge.sender for edge in step.inputs if edge.tap.gates_watermark)
