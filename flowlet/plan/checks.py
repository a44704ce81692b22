"""Mistakes that only show in the whole graph."""

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

from flowlet.core.errors import FlowError
from flowlet.operators.outputs import DEAD_LETTERS

from .graph import Graph, Node, Tap


def checked_inputs(graph: Graph) -> dict[Node, list[Tap]]:
    """Each step's inputs, with every step after those that feed it."""
    if not any(node.terminal for node in graph.nodes):
        raise FlowError(f"the flow {graph.name!r} has no sink or table, so nothing would come of it: add .sink(...)")
    _check_connectors(graph)
    inputs = {node: list(node.inputs) for node in graph.nodes}
    for node, taps in inputs.items():
        if any(tap.node not in inputs for tap in taps):
            raise FlowError(f"step {node.name!r} reads the late records of a window that has no aggregate: add one")
    # A graph that has been divided among workers has its dead letters wired already.
    failing = [node for node in graph.nodes if node.on_error == "dead_letter" and graph.share.workers == 1]
    if graph.dead_letters is not None:
        inputs[graph.dead_letters] = [Tap(node, DEAD_LETTERS) for node in failing]
    if failing and not _reaches_a_terminal(graph.dead_letters, inputs):
        raise FlowError(
            f"step {failing[0].name!r} sends failures to the dead letters, but nothing consumes them: "
            "add flow.dead_letters.sink(...), or use on_error='skip'"
        )
    _check_for_cycles(inputs)
    ordered: dict[Node, list[Tap]] = {}
    # As close to the order of declaration as can be, which a topological sort does not promise.
    while len(ordered) < len(inputs):
        for node, taps in inputs.items():
            if node not in ordered and all(tap.node in ordered for tap in taps):
                ordered[node] = taps
    return ordered


def _check_connectors(graph: Graph) -> None:
    users: dict[int, Node] = {}
    for node in graph.nodes:
        if node.connector is not None and (other := users.setdefault(id(node.connector), node)) is not node:
            raise FlowError(
                f"steps {other.name!r} and {node.name!r} use the same {type(node.connector).__name__} object: "
                "make one for each, or share one stream (with union, for a sink)"
            )


def _reaches_a_terminal(start: Node | None, inputs: dict[Node, list[Tap]]) -> bool:
    fed: defaultdict[Node | None, list[Node]] = defaultdict(list)
    for node, taps in inputs.items():
        for tap in taps:
            fed[tap.node].append(node)
    reached = [start]
    for each in reached:
        reached += fed.pop(each, ())
    return any(node is not None and node.terminal for node in reached)


def _check_for_cycles(inputs: dict[Node, list[Tap]]) -> None:
    try:
        TopologicalSorter({node: [tap.node for tap in taps] for node, taps in inputs.items()}).prepare()
    except CycleError as error:
        cycle: list[Node] = error.args[1]
        culprit = next(node for node in cycle if node.on_error == "dead_letter")
        raise FlowError(
            f"the flow has a cycle ({' -> '.join(node.name for node in cycle)}): step {culprit.name!r} reads "
            "the dead letters and also writes to them. Give it on_error='fail' or 'skip'"
        ) from None
