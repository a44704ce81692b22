"""Runs just the steps that one stream needs, for its records."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from flowlet.core.errors import FlowError, JobError
from flowlet.core.sink import Sink
from flowlet.core.source import Source, leaves_of
from flowlet.embedding.inbox import inboxes_in
from flowlet.plan.graph import Graph, Node, Tap

from .job import Job, control_of
from .lifecycle import running_with


class Collector(Sink[Any]):
    def __init__(self, limit: int | None) -> None:
        self.records: list[Any] = []
        self.limit = limit
        self.when_full: Callable[[], None] = lambda: None

    async def write(self, records: list[Any]) -> None:
        self.records += records
        if self.limit is not None and len(self.records) >= self.limit:
            del self.records[self.limit :]
            self.when_full()


@dataclass
class _Preview:
    _graph: Graph


def upstream_of(whole: Graph, tap: Tap) -> tuple[Graph, Tap]:
    """A copy of the steps that the tap depends on, and the tap in that copy."""
    graph = whole.copy()
    graph.preview = True
    tap = tap._replace(node=dict(zip(whole.nodes, graph.nodes)).get(tap.node, tap.node))
    needed: set[Node] = set()
    latest = {tap.node}
    while latest:
        needed |= latest
        feeding = {each.node for node in latest for each in node.inputs}
        if graph.dead_letters in latest:
            feeding |= {node for node in graph.nodes if node.on_error == "dead_letter" and not _is_output(node)}
        latest = feeding - needed
    graph.nodes = [node for node in graph.nodes if node in needed]
    if graph.dead_letters not in needed:
        graph.dead_letters = None
        for node in graph.nodes:
            if node.on_error == "dead_letter":
                node.on_error = "skip"
    return graph, tap


def _is_output(node: Node) -> bool:
    return node.kind in ("sink", "for_each")


async def run_preview(graph: Graph, collector: Collector) -> list[Any]:
    job = control_of(Job(_Preview(graph)))
    sources = {node.name: node.connector for node in graph.nodes if isinstance(node.connector, Source)}
    for step, source in sources.items():
        if inboxes_in(source):
            raise FlowError(
                f"collect cannot read step {step!r}, because it would lose the records that are sent to its Inbox: "
                "use flowlet.testing.Harness, or run the flow as a Job with a Feed or a ListSink"
            )
        if running_with(source):
            raise JobError(
                f"collect cannot read step {step!r}, because a job or another collect is reading its "
                f"{type(source).__name__}: wait for that to end, or build the flow a second time"
            )
    if collector.limit == 0:
        return []
    collector.when_full = job.abort  # A stop would first work off all that has been read.
    with ExitStack() as stack:
        for leaf in (leaf for source in sources.values() for leaf in leaves_of(source)):
            stack.enter_context(leaf.previewing())
        try:
            await job.start()
            await job.wait()
        finally:
            await job.abort_and_join()
    return collector.records
