"""Divides a flow among workers: which steps run in all of them, and where records cross from one to another.

An exchange is two steps, `send` and `receive`, of one subtask each. So what passes between two workers does not
depend on the parallelism or the chaining in either.
"""

from collections.abc import Collection
from dataclasses import replace

from flowlet.core.errors import FlowError
from flowlet.core.share import Share
from flowlet.operators.outputs import LATE, MAIN

from .graph import PASSING, RECEIVE, SEND, Columnar, Graph, Node, Routing, Tap
from .planner import Edge, Plan, Step, divided_by_key, make_plan

_SPREADING = ("rebalance", "shuffle", "broadcast")


def divide(whole: Graph, share: Share) -> Graph:
    """Every worker gets the same steps. Those that need one instance run in worker 0."""
    if share.workers == 1:
        return whole
    plan, graph = make_plan(whole), Graph(whole.name, log_records=whole.log_records)
    graph.share, graph.resources, graph.instruments = share, whole.resources, whole.instruments
    nodes: dict[Step, Node] = {}
    for step in plan.steps.values():
        node = nodes[step] = replace(step.node, inputs=[], parallelism=step.parallelism)
        if _runs_everywhere(step, nodes):
            node.workers = share.workers
        for edge in step.inputs:
            tap = edge.tap._replace(node=nodes[edge.sender])
            routing = _crossing(edge, tap.node, node)
            node.inputs.append(tap if routing is None else _add_exchange(graph, edge, tap, node, routing))
        graph.add(node)
    return graph


def refuse_embedded(graph: Graph) -> None:
    for node in graph.nodes:
        if node.connector is not None and node.connector.embedded:
            raise FlowError(
                f"step {node.name!r} has a {type(node.connector).__name__}, which only the program around a job can "
                "reach, and workers run in processes of their own. Run this flow as a Job, in one process, or pass "
                "the records through something that every process can reach, such as Kafka, a socket or a file"
            )


def refuse_dropped_exchanges(plan: Plan, drop_state: Collection[str]) -> None:
    for name in drop_state:
        if name in plan.steps and plan.steps[name].node.kind in (SEND, RECEIVE):
            raise FlowError(f"drop_state names {name!r}, but what passes between workers cannot be given up")


def _runs_everywhere(step: Step, nodes: dict[Step, Node]) -> bool:
    connector = step.node.connector
    if connector is not None and (step.is_source or not connector.divisible):
        return connector.divisible
    if step.node.definition.get("keyed") is False and step.parallelism == 1:
        return False  # It may have state without keys.
    # A broadcast to a second input only follows the records of the first.
    leading = [edge for edge in step.inputs if edge.tap.gates_watermark]
    return any(edge.tap.keyed or edge.tap.routing in _SPREADING or nodes[edge.sender].workers > 1 for edge in leading)


def _crossing(edge: Edge, sender: Node, receiver: Node) -> Routing | None:
    """How the edge's records choose a worker, or None if they stay where they are."""
    tap = edge.tap
    if receiver.workers == 1:
        return None if sender.workers == 1 else _passing_on(edge)
    return tap.routing if tap.routing in _SPREADING or (tap.routing == "key" and not divided_by_key(tap)) else None


def _passing_on(edge: Edge) -> Routing:
    """To the one next subtask, with the keys if the edge's own routing needs them."""
    return "keep keys" if edge.tap.keyed or edge.routing in ("key", "partition") else "forward"


def _add_exchange(graph: Graph, edge: Edge, tap: Tap, receiver: Node, routing: Routing) -> Tap:
    """Returns what the receiver reads in place of the tap."""
    port = "" if tap.port == MAIN else f" {tap.port}"
    again = f" {tap.side + 1}.{edge.repeat + 1}" if tap.side or edge.repeat else ""
    # Packets are stored under these names, so they are part of the stored format.
    name = f"{tap.node.name}{port} to {receiver.name}{again}"
    own = Tap(tap.node, tap.port, _passing_on(edge))
    send = Node(SEND, inputs=[own], name=f"send {name}", named=True, parallelism=1, workers=tap.node.workers)
    send.columnar, in_time_order = PASSING, False
    late_is_read = any(each.tap.port == LATE for each in edge.receiver.outputs)
    # A partial result could not be handed on as a late record, nor be given up as one bad record.
    if receiver.combined is not None and receiver.on_error == "fail" and not late_is_read:
        send.build, receiver.build, in_time_order = receiver.combined
        send.columnar, receiver.columnar = receiver.columnar, Columnar(paths=())
        send.sends = [receiver.definition, receiver.migrate and getattr(receiver.migrate, "__name__", "")]
        name = f"partials of {name}"
        send.name = f"send {name}"
    receive = Node(RECEIVE, inputs=[Tap(graph.add(send), MAIN, routing)], name=f"receive {name}", named=True)
    receive.parallelism, receive.workers, receive.heads_chain = 1, receiver.workers, True
    receive.in_time_order, receive.columnar = in_time_order and send.workers > 1, PASSING
    return Tap(graph.add(receive), MAIN, "key" if edge.routing == "key" else tap.routing, tap.side, tap.gates_watermark)
