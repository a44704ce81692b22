"""Decides which steps a start fills from a table's rows, because the flow has changed or a fill was cut short."""

from flowlet.core.errors import StateError
from flowlet.plan.fills import PASSED, Fill, edges_behind, followed_by, from_group_by, table_inputs
from flowlet.plan.planner import ChannelId, Edge, Plan
from flowlet.store import addresses
from flowlet.store.base import Changes

from .manifest import Manifest


class EndedExchange(StateError):
    """The rows of a fill could not cross between the workers, until these have a new generation."""


def send_rows_again(manifest: Manifest, step: str) -> None:
    """For a start that has converted a step's state. If it is a table, the steps that follow it get its new rows."""
    manifest["steps"][step]["converted"] = True


def plan_fills(manifest: Manifest, plan: Plan, changes: Changes) -> list[Fill]:
    """In the plan's order. The manifest has been fitted to the plan, and loses the groups that are made anew."""
    steps, regrouped = manifest["steps"], set()
    for step in plan.steps.values():
        if not (way := [each.name for each in from_group_by(step)]):
            continue
        # Only the group_by that put a row in a group knows to take it out again.
        if step.name in steps and (way[0] not in steps or steps[step.name].get("follows", way[:1]) != way[:1]):
            changes.clear(addresses.span_of(addresses.step(steps.pop(step.name)["id"])))
            if way[0] not in steps:
                channels = manifest["channels"]
                manifest["channels"] = [each for each in channels if ChannelId(*each["id"]).receiver not in way[1:]]
        if step.name not in steps:
            regrouped.add(way[0])
    edges = [edge for step in plan.steps.values() for edge in table_inputs(step)]
    fills = [fill for edge in edges for fill in _fills(manifest, edge, edge.receiver.name in regrouped)]
    for fill in (fill for fill in fills if fill.place != PASSED and not manifest["finished"]):
        behind = [
            steps[edge.sender.name]
            for edge in edges_behind([fill.edge(plan)])
            if edge.sender.name in steps and edge.crosses
        ]
        if any(end["ended"] for step in behind for end in step.get("outgoing", ())):
            raise EndedExchange(f"step {fill.step!r} is filled from a table whose input has ended")
    return fills


def _fills(manifest: Manifest, edge: Edge, has_new_aggregate: bool) -> list[Fill]:
    name, side = edge.receiver.name, edge.tap.side
    table, stored = manifest["steps"].get(edge.sender.name), manifest["steps"].get(name)
    rows = Fill(name, side, "rows")
    if stored is None:
        return [] if table is None else [rows]
    now, index = followed_by(edge.receiver), table_inputs(edge.receiver).index(edge)
    if table is None or stored.get("follows", now)[index] != now[index]:
        return [Fill(name, side, "stale"), rows]
    begun = [
        Fill(name, side, what, bytes.fromhex(place)) for own, what, place in stored.get("fills", ()) if own == side
    ]
    if table.get("converted") or has_new_aggregate:
        return [*(fill for fill in begun if fill.what == "stale"), rows]
    return begun
