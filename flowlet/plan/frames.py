"""Decides where a stream stays in frames, where rows are made, and which columns a source must read."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from flowlet.core.source import Source

from .graph import Node, Tap


class Frames(NamedTuple):
    """What becomes of frames at one step."""

    arrive: bool = False
    # Its operator may be given some. Otherwise its task makes rows of them.
    taken: bool = False
    leave: bool = False
    # Of a source of frames, those that some step reads. None stands for all.
    columns: frozenset[str] | None = None

    @property
    def become_rows(self) -> bool:
        return self.arrive and not self.taken


def plan_frames(inputs: Mapping[Node, list[Tap]]) -> dict[Node, Frames]:
    """`inputs` has every step after those that feed it."""
    needed: set[Node] = set()
    # The steps that hand on late records, which must be whole, as dead letters must.
    shown_whole: set[Node] = set()
    read_later: defaultdict[Node, frozenset[str] | None] = defaultdict(frozenset)
    reads: dict[Node, frozenset[str] | None] = {}
    for node in reversed(list(inputs)):
        reads[node] = None if node in shown_whole or node.on_error == "dead_letter" else _reads(node, read_later[node])
        for tap in inputs[node]:
            if not tap.has_frames:
                shown_whole.add(tap.node)
                continue
            read_later[tap.node] = _both(read_later[tap.node], reads[node])
            if node.columnar.frames == "always" or (node.columnar.passes_on and node in needed):
                needed.add(tap.node)
    planned: dict[Node, Frames] = {}
    for node, taps in inputs.items():
        use = node.columnar
        from_source = isinstance(node.connector, Source) and node.connector.columnar is True
        arrive = from_source or any(tap.has_frames and planned[tap.node].leave for tap in taps)
        taken = use.frames in ("always", "gladly") or (use.frames == "if needed" and node in needed)
        leave = use.frames == "always" or (arrive and taken and use.passes_on)
        planned[node] = Frames(arrive, taken, leave, reads[node] if from_source else None)
    return planned


def _reads(node: Node, later: frozenset[str] | None) -> frozenset[str] | None:
    paths = node.columnar.paths
    if not all(path and isinstance(path[0], str) for path in paths):
        return None
    return _both(frozenset(str(path[0]) for path in paths), later if node.columnar.passes_on else frozenset())


def _both(one: frozenset[str] | None, other: frozenset[str] | None) -> frozenset[str] | None:
    return None if one is None or other is None else one | other
