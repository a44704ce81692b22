"""Puts a connector into its step."""

from functools import partial
from typing import Any

from flowlet.core.errors import FlowError, brief
from flowlet.core.sink import Sink, TransactionalSink
from flowlet.core.source import Source
from flowlet.delivery.outbox import Outbox
from flowlet.delivery.stage import StageOutput
from flowlet.operators.assign_time import stamp_operator
from flowlet.operators.sink import WriteToSink
from flowlet.plan.graph import Node


def attach_source(node: Node, source: Source[Any]) -> None:
    if not isinstance(source, Source):
        raise FlowError(f"{brief(source)} is not a flowlet.Source: wrap a list in IterableSource")
    node.build = partial(stamp_operator, time=node.time, source=source)
    node.definition = {"connector": type(source).__name__}
    node.connector = source


def attach_sink(node: Node, sink: Sink[Any] | TransactionalSink[Any]) -> None:
    if isinstance(sink, TransactionalSink):
        node.build, node.share = partial(StageOutput, sink=sink), Outbox
        node.definition = {"connector": type(sink).__name__}
    elif isinstance(sink, Sink):
        node.build = partial(WriteToSink, sink=sink, retry=node.retry)
    else:
        raise FlowError(f"{brief(sink)} is not a flowlet.Sink or TransactionalSink: for a function, use for_each")
    node.connector = sink
