"""Decides whether a stored checkpoint fits the flow as it is now. Nothing stored is given up in silence."""

import re
from collections.abc import Collection, Iterable

from flowlet.core.errors import StateError
from flowlet.embedding.inbox import Inbox
from flowlet.plan.planner import ChannelId, Plan, StepLayout, make_plan
from flowlet.store import addresses
from flowlet.store.base import Changes

from .definitions import Done, changed_definition
from .manifest import (
    Manifest,
    StoredChannel,
    StoredStep,
    at_rest,
    batches_in,
    has_records_on_their_way,
    pending_output,
    unfinished_in,
)


def fit_to_plan(manifest: Manifest, plan: Plan, drop_state: Collection[str], changes: Changes) -> Plan:
    """Removes from the manifest what the flow gives up, and returns the plan to start with.

    That is `plan` itself, unless records in flight need the parallelism and chaining they were stored with.
    """
    stored_names = list(manifest["steps"])
    with_records = {name for channel in manifest["channels"] for name in _ends(channel)}
    layout = {name: StepLayout(len(step["subtasks"]), step["heads_chain"]) for name, step in manifest["steps"].items()}
    given_up, read_again = set(), set()
    for name, stored in list(manifest["steps"].items()):
        problem = _misfit(name, stored, plan, stored_names, manifest["migrations"].get(name, []))
        if name in drop_state and (problem or name not in manifest["dropped"]):
            given_up.add(name)
            # A source that starts afresh will read its queued records again. An inbox's exist nowhere else.
            if problem or not isinstance(plan.steps[name].node.connector, Inbox):
                read_again.add(name)
        elif problem is None:
            continue
        elif _has_data(stored) or name in with_records:
            raise StateError(_refusal(name, stored, problem, name in with_records))
        changes.clear(addresses.span_of(addresses.step(stored["id"])))
        del manifest["steps"][name]
    manifest["dropped"] = sorted(drop_state)

    as_stored = make_plan(plan.graph, chaining=plan.chaining, keep=layout)
    places = set(as_stored.channel_ids())
    kept = []
    for channel in manifest["channels"]:
        channel_id = ChannelId(*channel["id"])
        if channel_id in places and not (channel_id.sender is None and channel_id.receiver in read_again):
            kept.append(channel)
        elif given_up.isdisjoint(_ends(channel)):
            raise StateError(_no_place(channel))
    manifest["channels"] = kept
    _require_columns(manifest, plan)
    return as_stored if _needs_its_layout(manifest, plan, as_stored) else plan


def _require_columns(manifest: Manifest, plan: Plan) -> None:
    if not has_records_on_their_way(manifest):
        return
    for name, stored in manifest["steps"].items():
        needed = plan.steps[name].frames.needed_columns
        if "columns" in stored and (needed is None or not needed <= set(stored["columns"])):
            more = "all columns" if needed is None else sorted(needed.difference(stored["columns"]))
            raise StateError(
                f"the checkpoint holds records in flight, for which step {name!r} has read only the columns "
                f"{stored['columns']}, and the flow now needs {more}. Let the old program stop cleanly first"
            )


def _ends(channel: StoredChannel) -> list[str]:
    channel_id = ChannelId(*channel["id"])
    return [name for name in (channel_id.sender, channel_id.receiver) if name is not None]


def _has_data(stored: StoredStep) -> bool:
    has_state = any(subtask["has_state"] for subtask in stored["subtasks"])
    has_marker = stored["outbox"] is not None and stored["outbox"]["confirmed_marker"] is not None
    has_records = bool(unfinished_in(stored) or pending_output(stored))
    return has_state or has_marker or has_records or stored["has_position"] or stored["ended"]


def _misfit(name: str, stored: StoredStep, plan: Plan, stored_names: Iterable[str], done: Done) -> str | None:
    step = plan.steps.get(name)
    if step is None:
        return f"the flow has no step of that name. If it is still there, give it name={name!r}"
    node = step.node
    if problem := changed_definition(stored, node, done):
        return problem
    if not node.named and _ranked(node.kind, stored_names) != _ranked(node.kind, plan.steps):
        return (
            f"unnamed {node.kind} steps have come or gone, so the name may now mean another step. "
            f"Give the step that was called so name={name!r}"
        )
    return None


def _ranked(kind: str, names: Iterable[str]) -> set[str]:
    return {name for name in names if re.fullmatch(rf"{re.escape(kind)}-\d+", name)}


def _refusal(name: str, stored: StoredStep, problem: str, in_channels: bool) -> str:
    if pending_output(stored):
        what = "unpublished output"
    else:
        what = "state" if _has_data(stored) and not unfinished_in(stored) else "records in flight"
    also = ", let the old program stop cleanly first" if in_channels or what != "state" else ""
    return (
        f"the checkpoint holds {what} for step {name!r}, but {problem}{also}, "
        f"or give that up with drop_state=[{name!r}]"
    )


def _no_place(channel: StoredChannel) -> str:
    channel_id = ChannelId(*channel["id"])
    records = sum(batch["records"] for batch in batches_in(channel))
    return (
        f"the checkpoint holds {records} records on their way from step {channel_id.sender!r} to step "
        f"{channel_id.receiver!r}, and the flow no longer joins the two in that way. Let the old program stop "
        f"cleanly first, or give up these records and that step's state with drop_state=[{channel_id.receiver!r}]"
    )


def _needs_its_layout(manifest: Manifest, plan: Plan, as_stored: Plan) -> bool:
    if at_rest(manifest):
        return False
    rescaled = any(step.parallelism != plan.steps[name].parallelism for name, step in as_stored.steps.items())
    return rescaled or not {ChannelId(*channel["id"]) for channel in manifest["channels"]} <= set(plan.channel_ids())
