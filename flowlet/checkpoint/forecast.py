"""Says what a start would do with one store, by asking what a start asks. It changes nothing."""

from collections.abc import Collection, Iterator
from contextlib import nullcontext
from itertools import chain, islice
from typing import Literal, NamedTuple

from flowlet.core.errors import StateError
from flowlet.plan.fills import PASSED, Fill, edges_behind, followed_by
from flowlet.plan.planner import ChannelId, Plan
from flowlet.state import codec
from flowlet.state.classes import for_migration
from flowlet.store import addresses
from flowlet.store.base import Changes
from flowlet.store.image import StoreImage

from .definitions import compare, new_functions
from .fills import plan_fills, send_rows_again
from .fit import judge
from .manifest import Manifest, StoredBatch, StoredStep, batches_in, unfinished_in
from .verdicts import Action, Verdict

# Of each table on disk. All that a start itself would load is tried.
_SAMPLE = 1000
_LOADED_AT_A_START = (addresses.JOURNAL, addresses.MEMO, addresses.POSITION, addresses.SINK_POSITION)


class Outcome(NamedTuple):
    # Empty for what concerns the whole job.
    step: str
    action: Action | Literal["fill", "note"]
    reason: str = ""
    warns: bool = False


def forecast(
    manifest: Manifest,
    image: StoreImage,
    plan: Plan,
    drop_state: Collection[str],
    rewind_ms: int | None,
    refusals: Collection[Verdict],
) -> list[Outcome]:
    """At least one for each step of the flow or the checkpoint. It raises EndedExchange as a start does."""
    fit = judge(manifest, image, plan, drop_state, rewind_ms, refusals)
    # With copies of the steps, which are marked here.
    fitted = fit.manifest | {"steps": {name: step.copy() for name, step in fit.manifest["steps"].items()}}
    outcomes = []
    for name, action, reason, level in fit.verdicts:
        warns = level == "warning"
        if action == "convert" and name not in fit.moves:
            done = fitted["migrations"].get(name, [])
            warns |= compare(fitted["steps"][name], plan.steps[name].node, done).loses
            send_rows_again(fitted, name)
        outcomes.append(Outcome(name, action, reason, warns))
    kept = dict(fitted["steps"])
    # What follows a step that is refused is judged as if that were put right.
    for name in {each.step for each in fit.refusals} & plan.steps.keys() & manifest["steps"].keys() - kept.keys():
        fitted["steps"][name] = manifest["steps"][name] | {"follows": followed_by(plan.steps[name]), "fills": []}
    fills = [fill for fill in plan_fills(fitted, fit.plan, Changes()) if fill.place != PASSED]
    for name in (name for name in kept if name not in fitted["steps"]):
        outcomes.append(Outcome(name, "drop", "gives up its groups, since its group_by starts afresh or is another"))
    outcomes += _filled(fit.plan, fills, fitted["steps"])
    outcomes += _unloadable(fitted, image, plan, [name for name in kept if name in fitted["steps"]])
    if fitted["finished"]:
        outcomes.append(Outcome("", "note", "the job has finished, so a start reads, converts and fills nothing", True))
    return outcomes


def _filled(plan: Plan, fills: list[Fill], stored: Collection[str]) -> Iterator[Outcome]:
    reached = {edge.receiver for edge in edges_behind(fill.edge(plan) for fill in fills)}
    # The tables that will have no row, and the steps that are made from nothing else.
    empty: set[str] = set()
    for name, step in plan.steps.items():
        own = [(fill.what, fill.edge(plan).sender.name) for fill in fills if fill.step == name]
        tables, stale = [table for _, table in own], [table for what, table in own if what == "stale"]
        if empty.issuperset(followed_by(step)) and (followed_by(step) or name not in stored):
            empty.add(name)
        if not tables and step in reached and name not in stored:
            tables = followed_by(step)
        if emptied := [table for table in stale if table in empty]:
            yield Outcome(name, "fill", f"loses all the rows of {_names(emptied)}, which starts empty", True)
        elif tables:
            yield Outcome(name, "fill", f"from {_names(tables)}{', and loses any other rows' * bool(stale)}")


def _names(steps: list[str]) -> str:
    return " and ".join(map(repr, dict.fromkeys(steps)))


def after_a_clean_stop(manifest: Manifest) -> Manifest:
    """As it would be if all that is on its way had arrived, and all output had been published."""

    def emptied(step: StoredStep) -> StoredStep:
        step = step | {"subtasks": [s | {"held": [], "watermark": s["input_watermark"]} for s in step["subtasks"]]}
        if (outbox := step["outbox"]) and outbox["shipments"]:
            step["outbox"] = {"confirmed_marker": outbox["shipments"][-1]["marker"], "shipments": []}
        step.pop("fills", None)
        step.pop("outgoing", None)
        step.pop("incoming", None)
        return step

    return manifest | {"channels": [], "steps": {name: emptied(step) for name, step in manifest["steps"].items()}}


def _unloadable(manifest: Manifest, image: StoreImage, plan: Plan, kept: list[str]) -> Iterator[Outcome]:
    def blobs(batches: list[StoredBatch]) -> Iterator[bytes]:
        return (image.require(addresses.blob(batch["blob"])) for batch in batches)

    def under(prefix: bytes, most: int | None = None) -> Iterator[bytes]:
        return (data for _, data in islice(image.scan(addresses.span_of(prefix)), most))

    for name, step in plan.steps.items():
        own = [each for each in manifest["channels"] if ChannelId(*each["id"]).receiver == name]
        queued = [] if name in manifest["dropped"] else [batch for each in own for batch in batches_in(each)]
        problem = _first_problem(name, blobs(queued))
        if problem is None and name in kept:
            stored = manifest["steps"][name]
            sections = (under(addresses.step(stored["id"], section)) for section in _LOADED_AT_A_START)
            tables = range(len(stored["tables"]))
            on_disk = (under(addresses.table(stored["id"], addresses.COLD, table), _SAMPLE) for table in tables)
            migrates = new_functions(step.node, manifest["migrations"].get(name, []))
            with for_migration() if migrates else nullcontext():
                problem = _first_problem(name, chain(*sections, *on_disk))
            problem = problem or _first_problem(name, blobs(unfinished_in(stored)))
        if problem is not None:
            yield Outcome(name, "refuse", problem)


def _first_problem(step: str, values: Iterator[bytes]) -> str | None:
    try:
        for data in values:
            codec.decode(data, step)
    except StateError as error:
        return str(error)
    return None
