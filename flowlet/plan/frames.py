"""Decides where a stream stays in frames, where rows are made, and which columns a source must read.

A task still looks at each batch, since a Concat gives both kinds and records in flight may be from an older flow.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from flowlet.core.source import Source

from .graph import Node, Tap

# None stands for all.
Columns = frozenset[str] | None


class Frames(NamedTuple):
    """What becomes of frames at one step."""

    arrive: bool = False
    # Its operator may be given some. Otherwise its task makes rows of them.
    taken: bool = False
    leave: bool = False
    # What a source of frames reads, and the same without what only late records and dead letters show.
    columns: Columns = None
    needed_columns: Columns = None

    @property
    def become_rows(self) -> bool:
        return self.arrive and not self.taken


def plan_frames(inputs: Mapping[Node, list[Tap]]) -> dict[Node, Frames]:
    """`inputs` has every step after those that feed it."""
    needed: set[Node] = set()
    for node in reversed(list(inputs)):
        if node.columnar.frames == "always" or (node.columnar.passes_on and node in needed):
            needed.update(tap.node for tap in inputs[node] if tap.has_frames)
    setting_aside = {tap.node for taps in inputs.values() for tap in taps if not tap.has_frames}
    columns = _columns_read(inputs, setting_aside), _columns_read(inputs, ())
    planned: dict[Node, Frames] = {}
    for node, taps in inputs.items():
        use = node.columnar
        from_source = isinstance(node.connector, Source) and node.connector.uses_frames
        arrive = from_source or any(tap.has_frames and planned[tap.node].leave for tap in taps)
        taken = use.frames in ("always", "gladly") or (use.frames == "if needed" and node in needed)
        leave = use.frames == "always" or (arrive and taken and use.passes_on)
        planned[node] = Frames(arrive, taken, leave, *(each[node] for each in columns if from_source))
    return planned


def _columns_read(inputs: Mapping[Node, list[Tap]], whole: Collection[Node]) -> dict[Node, Columns]:
    """Of each step's input, by it and by the steps that it passes its records to."""
    read: defaultdict[Node, Columns] = defaultdict(frozenset)
    for node in reversed(list(inputs)):
        names = [path[0] for path in node.columnar.paths if path and isinstance(path[0], str)]
        own = None if node in whole or len(names) < len(node.columnar.paths) else frozenset(names)
        read[node] = _both(own, read[node])
        for tap in inputs[node]:
            if tap.has_frames and tap.node.columnar.passes_on:
                read[tap.node] = _both(read[tap.node], read[node])
    return read


def _both(one: Columns, other: Columns) -> Columns:
    return None if one is None or other is None else one | other
