"""Decides each step's parallelism, which steps fuse into one task, and which channels join the tasks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from .checks import checked_inputs
from .frames import Frames, plan_frames
from .graph import RECEIVE, Divided, Graph, Node, Routing, Tap

# A worker and a subtask.
Place = tuple[int, int]
Origins = frozenset[tuple[str, Place]]


class ChannelId(NamedTuple):
    """Names a channel across runs. The channel from a source's reader has no sender.

    In an exchange, which has one subtask in each worker, `sender_subtask` is the worker that sends.
    """

    sender: str | None
    port: str
    sender_subtask: int
    receiver: str
    # The receiver's logical input, and which of several equal taps (as in `a.union(a)`) this is.
    side: int
    repeat: int
    receiver_subtask: int


class StepLayout(NamedTuple):
    parallelism: int
    heads_chain: bool


@dataclass(eq=False)
class Step:
    node: Node
    parallelism: int
    # Whether it runs in this worker.
    here: bool
    frames: Frames
    inputs: list["Edge"] = field(default_factory=list, repr=False)
    outputs: list["Edge"] = field(default_factory=list, repr=False)
    # Whether any later step acts on this one's watermarks.
    watermarks_wanted: bool = False
    # For each subtask, the steps and subtasks that make the watermarks it passes on.
    time_origins: dict[Place, Origins] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def subtasks(self) -> range:
        return range(self.parallelism if self.here else 0)

    @property
    def divided(self) -> Divided | None:
        if self.node.workers == 1:
            return None
        return "by key" if any(edge.tap.keyed for edge in self.inputs) else "in place"

    @property
    def is_source(self) -> bool:
        return self.node.kind == "source"

    @property
    def heads_chain(self) -> bool:
        return not (self.inputs and self.inputs[0].chained)

    @property
    def chain(self) -> list["Step"]:
        """This step and those fused to it."""
        chain, unvisited = [], [self]
        while unvisited:
            chain.append(step := unvisited.pop())
            unvisited += [edge.receiver for edge in reversed(step.outputs) if edge.chained]
        return chain


@dataclass(eq=False)
class Edge:
    sender: Step
    receiver: Step
    tap: Tap
    repeat: int
    routing: Routing
    chained: bool

    @property
    def crosses(self) -> bool:
        """Whether it goes from worker to worker."""
        return self.receiver.node.kind == RECEIVE

    @property
    def carries_watermarks(self) -> bool:
        node = self.receiver.node
        passes_them_on = self.receiver.watermarks_wanted and not node.makes_watermarks
        return self.tap.gates_watermark and (node.uses_watermarks or passes_them_on)

    def targets(self, subtask: int) -> range:
        """The receiver's subtasks that one of the sender's can reach."""
        senders, receivers = self.sender.parallelism, self.receiver.parallelism
        # A channel that can carry no record would only make lateness depend on its sender's progress.
        keys_stay = senders == receivers and divided_by_key(self.tap)
        if self.routing not in ("forward", "rescale") and not keys_stay:
            return range(receivers)
        first = subtask * receivers // senders
        return range(first, max(first + 1, (subtask + 1) * receivers // senders))

    def channel_id(self, subtask: int, target: int) -> ChannelId:
        return ChannelId(
            self.sender.name, self.tap.port, subtask, self.receiver.name, self.tap.side, self.repeat, target
        )


def reader_channel_id(source: str) -> ChannelId:
    return ChannelId(None, "", 0, source, 0, 0, 0)


@dataclass
class Plan:
    graph: Graph
    # Every step comes after those that feed it.
    steps: dict[str, Step]
    chaining: bool

    @property
    def heads(self) -> list[Step]:
        return [step for step in self.steps.values() if step.heads_chain]

    def channel_ids(self) -> Iterator[ChannelId]:
        for step in (step for step in self.heads if step.here):
            if step.is_source:
                yield reader_channel_id(step.name)
            for edge in step.inputs:
                if edge.crosses:
                    yield from (edge.channel_id(worker, 0) for worker in range(edge.sender.node.workers))
                else:
                    for subtask in edge.sender.subtasks:
                        yield from (edge.channel_id(subtask, target) for target in edge.targets(subtask))


def make_plan(graph: Graph, *, chaining: bool = True, keep: Mapping[str, StepLayout] | None = None) -> Plan:
    """Checks the graph and plans it. Steps in `keep` get the layout that their stored records need."""
    steps: dict[str, Step] = {}
    inputs = checked_inputs(graph)
    frames = plan_frames(inputs)
    for node, taps in inputs.items():
        kept = keep.get(node.name) if keep and node.kind != "source" else None
        parallelism = kept.parallelism if kept and kept.parallelism else _parallelism(node, taps, steps)
        step = steps[node.name] = Step(node, parallelism, graph.share.worker < node.workers, frames[node])
        may_chain = chaining and len(taps) == 1 and not (kept and kept.heads_chain)
        for index, tap in enumerate(taps):
            sender = steps[tap.node.name]
            routing = _routing(tap, sender, step)
            chained = may_chain and routing == "forward" and _can_fuse(sender, step)
            repeat = sum((t.node, t.port, t.side) == (tap.node, tap.port, tap.side) for t in taps[:index])
            edge = Edge(sender, step, tap, repeat, routing, chained)
            sender.outputs.append(edge)
            step.inputs.append(edge)
        step.time_origins = _time_origins(step)
    for step in reversed(steps.values()):
        step.watermarks_wanted = any(edge.carries_watermarks for edge in step.outputs)
    return Plan(graph, steps, chaining)


def _time_origins(step: Step) -> dict[Place, Origins]:
    places = list(product(range(step.node.workers), range(step.parallelism)))
    if step.node.makes_watermarks:
        return {place: frozenset({(step.name, place)}) for place in places}
    if step.node.kind == RECEIVE:
        return dict.fromkeys(places, frozenset().union(*step.inputs[0].sender.time_origins.values()))
    found: dict[Place, Origins] = dict.fromkeys(places, frozenset())
    for edge in step.inputs:
        if edge.tap.gates_watermark:
            for (worker, subtask), origins in edge.sender.time_origins.items():
                for place in product([worker], edge.targets(subtask)):
                    found[place] = found[place] | origins if found[place] else origins
    return found


def _parallelism(node: Node, taps: list[Tap], steps: Mapping[str, Step]) -> int:
    if node.parallelism is not None:
        return node.parallelism
    if len(taps) != 1 or node.terminal:
        return 1
    sender = steps[taps[0].node.name]
    if sender.node.deals_to is not None:
        return sender.node.deals_to
    return sender.parallelism if taps[0].routing in ("forward", "keep keys") or divided_by_key(taps[0]) else 1


def divided_by_key(tap: Tap) -> bool:
    """Whether a tap that asks for routing by key comes from a step whose subtasks already have their own keys."""
    return tap.routing == "key" and tap.node.kind != "key_by"


def _routing(tap: Tap, sender: Step, receiver: Step) -> Routing:
    if tap.routing not in ("forward", "keep keys"):
        return tap.routing
    if sender.parallelism == receiver.parallelism or receiver.parallelism == 1:
        return "forward"
    dealt_by_split = sender.is_source and sender.node.deals_to is not None
    return "key" if tap.routing == "keep keys" or dealt_by_split else "rescale"


def _can_fuse(sender: Step, receiver: Step) -> bool:
    return (
        sender.parallelism == receiver.parallelism
        and sender.node.chain != "never"
        and receiver.node.chain == "always"
        and not receiver.node.heads_chain
        and not receiver.frames.become_rows  # Its task makes them a quantum at a time.
    )
