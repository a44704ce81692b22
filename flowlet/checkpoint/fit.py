"""Decides what a start does with each step of a stored checkpoint. Nothing stored is given up in silence.

It changes nothing, so it can be asked beside a running job. The CheckpointWriter carries its verdicts out.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

from flowlet.core.event_time import IngestionTime
from flowlet.core.source import Source
from flowlet.core.times import END_OF_TIME, START_OF_TIME, spell_ms
from flowlet.plan.planner import ChannelId, Plan, StepLayout, make_plan
from flowlet.store.base import Store
from flowlet.store.image import StoreImage

from .concat import (
    Misfit,
    Move,
    cannot_go_back,
    concat_positions,
    find_move,
    had_an_inbox,
    has_halves,
    only_inboxes,
)
from .definitions import Comparison, compare
from .going_back import is_reference, redundant_inputs, turn_back
from .manifest import (
    Manifest,
    StoredChannel,
    StoredStep,
    StoredSubtask,
    at_rest,
    batches_in,
    has_records_on_their_way,
    in_flight,
    pending_output,
    unfinished_in,
    was_rewound_to,
)
from .verdicts import Fit, Verdict


def judge(
    manifest: Manifest,
    store: Store | StoreImage,
    plan: Plan,
    drop_state: Collection[str],
    rewind_ms: int | None = None,
    refusals: Collection[Verdict] = (),
) -> Fit:
    """The store is that of one process or one worker. Only the positions of a Concat are read from it.

    `refusals` are those of the job's workers. They hold here too, even if this one has nothing stored for the step.
    """
    return _Judge(manifest, store, plan, drop_state, rewind_ms, refusals).fit


class _Judge:
    def __init__(
        self,
        old: Manifest,
        store: Store | StoreImage,
        plan: Plan,
        drop_state: Collection[str],
        rewind_ms: int | None,
        refusals: Collection[Verdict],
    ) -> None:
        self._old, self._plan, self._drop_state = old, plan, drop_state
        self._positions = {name: concat_positions(store, name, stored) for name, stored in old["steps"].items()}
        self._rewind_ms = None if was_rewound_to(old, rewind_ms) else rewind_ms
        self._with_records = {name for channel in old["channels"] for name in _ends(channel)}
        self._verdicts = {name: Verdict(name, "new", "starts empty") for name in plan.steps}
        self._refusals = list(refusals)
        self._kept: dict[str, StoredStep] = {}
        self._given_up: set[str] = set()
        self.fit = fit = Fit(plan, rewind_ms=self._rewind_ms)
        fit.manifest = old | {"steps": self._kept, "dropped": sorted(drop_state)}

        for name, stored in old["steps"].items():
            self._verdicts[name] = self._judge_step(name, stored)
        self._note_rewinds()
        self._turn_back()
        self._place_records()
        self._require_columns()
        refused = {verdict.step for verdict in self._refusals}
        fit.verdicts = [each for each in self._verdicts.values() if each.action == "refuse" or each.step not in refused]
        fit.verdicts += self._refusals

    def _judge_step(self, name: str, stored: StoredStep) -> Verdict:
        problem, move = self._misfit(name, stored)
        in_channels = name in self._with_records
        source = self._plan.steps[name].node.connector if problem is None and stored["kind"] == "source" else None
        source = source if isinstance(source, Source) else None
        if name in self._drop_state and (problem or name not in self._old["dropped"]):
            self._given_up.add(name)
            self._keep_inboxes(name, source, move)
            return Verdict(name, "drop", "gives up what is stored for it, since drop_state names it", "info")
        if self._rewind_ms is not None and (verdict := self._rewound(name, stored, source, move)):
            self._keep_inboxes(name, source, move)
            return verdict
        if problem is None:
            self._kept[name] = stored
            if move is not None:
                return self._moved(name, move)
            compared = self._compare(name, stored)  # A conversion is logged once it is done.
            return Verdict(name, compared.action, compared.reason or "goes on from what is stored")
        if _has_data(stored) or in_channels:
            return Verdict(name, "refuse", _refusal(name, stored, problem, in_channels))
        unused = Verdict(name, "drop", "has changed or gone, and nothing is stored for it")
        return next((refusal for refusal in self._refusals if refusal.step == name), unused)

    def _keep_inboxes(self, name: str, source: Source[Any] | None, move: Move | None) -> None:
        """Any other source will read its queued records again. An inbox's exist nowhere else."""
        if source is not None and (inboxes := only_inboxes(source, move)):
            self.fit.inboxes[name] = inboxes

    def _misfit(self, name: str, stored: StoredStep) -> tuple[str | None, Move | None]:
        step = self._plan.steps.get(name)
        if step is None:
            return f"the flow has no step of that name. If it is still there, give it name={name!r}", None
        node, move = step.node, None
        if isinstance(node.connector, Source) and has_halves(stored, node.connector):
            try:
                move = find_move(stored, self._positions[name], node.connector)
            except Misfit as problem:
                return str(problem), None
        if move is None and (compared := self._compare(name, stored)).action == "refuse":
            return compared.reason, None
        if not node.named and _ranked(node.kind, self._old["steps"]) != _ranked(node.kind, self._plan.steps):
            return (
                f"unnamed {node.kind} steps have come or gone, so the name may now mean another step. "
                f"Give the step that was called so name={name!r}"
            ), None
        return None, move

    def _compare(self, name: str, stored: StoredStep) -> Comparison:
        return compare(stored, self._plan.steps[name].node, self._old["migrations"].get(name, []))

    def _moved(self, name: str, move: Move) -> Verdict:
        if move.adds and self._old["finished"]:
            return Verdict(
                name,
                "refuse",
                f"step {name!r} has more to read in its new Concat, but the job has finished and its windows have "
                "fired. Read the history again with rewind_to, or give the job an empty directory",
            )
        self.fit.moves[name], stored = move, self._kept[name]
        definition = self._plan.steps[name].node.definition
        self._kept[name] = stored | {"definition": definition, "ended": stored["ended"] and not move.adds}
        return Verdict(name, "convert", f"keeps its position {move.whither}", "info")

    # Rewinding

    def _rewound(self, name: str, stored: StoredStep, source: Source[Any] | None, move: Move | None) -> Verdict | None:
        """None for what a rewind does not give up: what a sink has done or owes, and what an inbox has accepted.

        `source` is the step's, if it fits what is stored.
        """
        positions = self._positions[name]
        if source is not None and stored["subtasks"]:
            unable = cannot_go_back(source, positions if move is None else move.positions(positions))
            if unable is not None and name not in self._drop_state:
                return Verdict(
                    name,
                    "refuse",
                    f"the job cannot be rewound, because step {name!r} has a source, {type(unable).__name__}, that "
                    "cannot give its records again. To rewind the others and go on without this one's earlier records, "
                    f"add drop_state=[{name!r}]. A source of your own that can go back sets rewindable = True",
                )
        is_gone = stored["kind"] == "source" and source is None
        if stored["outbox"] is not None or (is_gone and had_an_inbox(stored["definition"]["connector"], positions)):
            return None
        return Verdict(name, "drop", "forgets what is stored for it, since the job is rewound")

    def _note_rewinds(self) -> None:
        manifest, moves, to_ms = self.fit.manifest, self.fit.moves, self._rewind_ms
        if to_ms is None:
            # A source with a new half, or a new start, is read in full.
            if rewound := manifest.get("rewound"):
                going_on = (name for name in rewound if name in self._kept)
                manifest["rewound"] = {n: rewound[n] for n in going_on if not (n in moves and moves[n].adds)}
            return
        manifest["rewinds"], manifest["finished"] = [*manifest.get("rewinds", ()), to_ms], False
        manifest["rewound"] = rewound = {}
        for name, step in self._plan.steps.items():
            source, verdict = step.node.connector, self._verdicts[name]
            if not isinstance(source, Source) or verdict.action == "refuse":
                continue
            if cannot_go_back(source, {}) is None:
                rewound[name] = START_OF_TIME if is_reference(step) else to_ms
                self._verdicts[name] = self._reads_again(verdict, rewound[name])

    def _reads_again(self, verdict: Verdict, from_ms: int) -> Verdict:
        if from_ms == START_OF_TIME:
            return verdict._replace(
                reason="is read again in full, since other records are looked up in it", level="info"
            )
        reason = f"is read from {spell_ms(from_ms)}"
        reached = _watermark_of(self._old["steps"].get(verdict.step))
        if START_OF_TIME < reached < from_ms:
            skipped = f"but had only come to {spell_ms(reached)}. What lies between gives no results"
            return verdict._replace(reason=f"{reason}, {skipped}", level="warning")
        if records := sum(batch["records"] for batch in in_flight(self._old)):
            lost = f"The job had {records} records in flight, of which any from before that time are given up"
            return verdict._replace(reason=f"{reason}. {lost}", level="warning")
        return verdict._replace(reason=reason, level="info")

    # Watermarks

    def _turn_back(self) -> None:
        plan, kept, moves = self._plan, self._kept, self.fit.moves
        makers = [name for name, step in plan.steps.items() if step.node.makes_watermarks]
        origins = {name for name in makers if name not in kept and self._verdicts[name].action != "refuse"}
        ended = {name for name, stored in self._old["steps"].items() if stored["ended"]}
        origins |= {name for name, move in moves.items() if move.backfills or (move.adds and name in ended)}
        turned_back, holding = turn_back(plan, kept, origins)
        self.fit.turned_back = turned_back = plan.steps.keys() if self._rewind_ms is not None else turned_back
        for name in kept.keys() & turned_back:
            kept[name] = kept[name] | {"subtasks": list(map(_at_the_start, kept[name]["subtasks"]))}
        for name, origin in holding.items():
            if (reached := _watermark_of(kept[name])) == END_OF_TIME and origin in moves:
                reason = (
                    f"step {origin!r} has more to read in its new Concat, but its end has closed step {name!r} for "
                    f"good. Read the history again with rewind_to, or start that step anew with drop_state=[{name!r}]"
                )
                self._refusals.append(Verdict(origin, "refuse", reason))
            elif self.fit.manifest["finished"]:
                continue  # It reads nothing.
            elif reached == END_OF_TIME or (reached > START_OF_TIME and self._may_be_late(name, origin)):
                before = "all records" if reached == END_OF_TIME else f"records from before {spell_ms(reached)}"
                reason = (
                    f"keeps its state and its watermark, while step {origin!r} starts from its beginning. So {before} "
                    "are late here, and any later ones that it has had before count again. To work through them "
                    f"anew, add {name!r} to drop_state, or use rewind_to"
                )
                self._verdicts[name] = self._verdicts[name]._replace(reason=reason, level="warning")

    def _may_be_late(self, name: str, origin: str) -> bool:
        maker = self._plan.steps[origin].node
        is_old = maker.kind == "source" and not isinstance(maker.time, IngestionTime)
        return is_old and self._plan.steps[name].node.uses_watermarks

    # Records in flight

    def _place_records(self) -> None:
        plan, old, manifest = self._plan, self._old, self.fit.manifest
        layout = {name: StepLayout(len(step["subtasks"]), step["heads_chain"]) for name, step in old["steps"].items()}
        as_stored = make_plan(plan.graph, chaining=plan.chaining, keep=layout)
        places = set(as_stored.channel_ids())
        repeating = {name for name in self._given_up if self._repeats(name)}
        coming_again, in_vain = redundant_inputs(plan, repeating, kept := self._kept)
        for name in coming_again & in_vain & kept.keys():
            kept[name] = kept[name] | {"subtasks": [each | {"held": []} for each in kept[name]["subtasks"]]}
        refused = {name for name, verdict in self._verdicts.items() if verdict.action == "refuse"}
        manifest["channels"] = []
        for channel in old["channels"]:
            channel_id = ChannelId(*channel["id"])
            sender, receiver = channel_id.sender, channel_id.receiver
            if self._rewind_ms is not None or (sender is None and receiver in self._given_up):
                if sender is None and receiver in self.fit.inboxes:
                    manifest["channels"].append(channel)
            elif channel_id in places:
                if sender not in coming_again or receiver not in in_vain:
                    manifest["channels"].append(channel)
            elif (self._given_up | refused).isdisjoint(_ends(channel)):
                self._refusals.append(Verdict(receiver, "refuse", _no_place(channel)))
        if not (refused or self._refusals) and _needs_its_layout(manifest, plan, as_stored):
            self.fit.plan = as_stored

    def _repeats(self, name: str) -> bool:
        """Whether a source that starts afresh is the same as before, and will give the same records."""
        node = self._plan.steps[name].node if name in self._plan.steps else None
        is_same = node is not None and node.definition == self._old["steps"][name]["definition"]
        return is_same and isinstance(source := node and node.connector, Source) and source.rewindable

    def _require_columns(self) -> None:
        if not has_records_on_their_way(self.fit.manifest):
            return
        for name, stored in self._kept.items():
            needed = self._plan.steps[name].frames.needed_columns
            if "columns" in stored and (needed is None or not needed <= set(stored["columns"])):
                more = "all columns" if needed is None else sorted(needed.difference(stored["columns"]))
                reason = (
                    f"the checkpoint holds records in flight, for which step {name!r} has read only the columns "
                    f"{stored['columns']}, and the flow now needs {more}. Let the old program stop cleanly first"
                )
                self._refusals.append(Verdict(name, "refuse", reason))


def _at_the_start(subtask: StoredSubtask) -> StoredSubtask:
    return subtask | {"input_watermark": START_OF_TIME, "watermark": START_OF_TIME, "output_watermark": START_OF_TIME}


def _watermark_of(stored: StoredStep | None) -> int:
    subtasks = stored["subtasks"] if stored else []
    return max((max(each["input_watermark"], each["output_watermark"]) for each in subtasks), default=START_OF_TIME)


def _ends(channel: StoredChannel) -> list[str]:
    channel_id = ChannelId(*channel["id"])
    return [name for name in (channel_id.sender, channel_id.receiver) if name is not None]


def _has_data(stored: StoredStep) -> bool:
    has_state = any(subtask["has_state"] for subtask in stored["subtasks"])
    has_marker = stored["outbox"] is not None and stored["outbox"]["confirmed_marker"] is not None
    has_records = bool(unfinished_in(stored) or pending_output(stored))
    return has_state or has_marker or has_records or stored["has_position"] or stored["ended"]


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
