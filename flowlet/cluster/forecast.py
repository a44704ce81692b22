"""Says what a start would do with a job's stores, for any number of workers before and after."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from flowlet.checkpoint.definitions import done_after
from flowlet.checkpoint.fills import EndedExchange
from flowlet.checkpoint.fit import judge
from flowlet.checkpoint.forecast import Outcome, after_a_clean_stop, forecast
from flowlet.checkpoint.inspection import StoredJob
from flowlet.checkpoint.manifest import Layout, Manifest, last_rewind, needs_its_workers, read_manifest, was_rewound_to
from flowlet.core.share import Share
from flowlet.plan.division import divide
from flowlet.plan.graph import RECEIVE, SEND, Graph
from flowlet.plan.planner import Plan, make_plan
from flowlet.store.image import StoreImage

from .regrouping import partly_regrouped
from .rescaling import can_deal_anew, not_at_rest, reasons_to_deal_anew
from .stores import share_in
from .workers import partly_migrated


@dataclass
class Start:
    """The options that decide what it does."""

    graph: Graph
    chaining: bool
    # None for a Job.
    workers: int | None
    drop_state: tuple[str, ...]
    rewind_ms: int | None

    def plan(self, share: Share) -> Plan:
        return make_plan(divide(self.graph, share), chaining=self.chaining)


def forecast_job(job: StoredJob, start: Start, *, clean_stop: bool) -> list[Outcome]:
    try:
        return _forecast(job, start, clean_stop, None)
    except EndedExchange as reason:
        return _forecast(job, start, clean_stop, str(reason))


def _forecast(job: StoredJob, start: Start, clean_stop: bool, because: str | None) -> list[Outcome]:
    """State is fitted to the flow by as many workers as have stored it, and only then rescaled."""
    root, before = read_manifest(job.root), len(job.parts)
    manifests = [after_a_clean_stop(each) if clean_stop else each for _, each in job.parts]
    outcomes: list[Outcome] = []
    rewind_ms = start.rewind_ms
    if job.layout is not None:
        if start.workers is None:
            outcomes.append(Outcome("", "refuse", needs_its_workers(job.layout)))
        outcomes += _refusals_of_all(job.layout, root, manifests, start, because)
        # A rewind that the job's own store has noted is owed by any worker that has yet to do it.
        if rewind_ms is None or was_rewound_to(root, rewind_ms):
            rewind_ms = last_rewind(root)
    if start.workers not in (None, before):
        outcomes.append(Outcome("", "note", f"the state is rescaled from {before} to {start.workers} workers"))
    if was_rewound_to(root, start.rewind_ms):
        outcomes.append(Outcome("", "note", "the job has been rewound to that time before, and goes on"))
    exchanges = {name for name, kind in job.kinds.items() if kind in (SEND, RECEIVE)}
    plans = [start.plan(share_in(job.layout, worker)) for worker in range(before)]
    exchanges.update(name for plan in plans for name, step in plan.steps.items() if step.node.kind in (SEND, RECEIVE))
    outcomes += _of_workers(list(zip(manifests, (image for image, _ in job.parts), plans)), start.drop_state, rewind_ms)
    for name in start.drop_state:
        if name not in job.kinds and all(node.name != name for node in start.graph.nodes):
            outcomes.append(Outcome("", "note", f"drop_state names {name!r}, but there is no such step", True))
        elif all(each.action in ("keep", "convert", "fill") for each in outcomes if each.step == name):
            outcomes.append(Outcome(name, "note", "drop_state has acted on it before, and does not again", True))
    return [each for each in dict.fromkeys(outcomes) if each.step not in exchanges or each.action == "refuse"]


def _of_workers(
    parts: list[tuple[Manifest, StoreImage, Plan]], drop_state: Collection[str], rewind_ms: int | None
) -> Iterator[Outcome]:
    """A worker that holds nothing for a step must not speak for the job.

    So each is told what the others refuse, and none has a say on a step that only others have run.
    """
    refusals = [each for part in parts for each in judge(*part, drop_state, rewind_ms).refusals]
    ran = [{name for name, step in manifest["steps"].items() if step["subtasks"]} for manifest, _, _ in parts]
    for part, own in zip(parts, ran):
        elsewhere = set().union(*ran) - own
        for each in forecast(*part, drop_state, rewind_ms, refusals):
            if each.action == "refuse" or each.step not in elsewhere:
                yield each


def _refusals_of_all(
    layout: Layout, root: Manifest, manifests: list[Manifest], start: Start, because: str | None
) -> list[Outcome]:
    """Those that no worker makes alone. It takes out of `manifests` the exchanges that a new generation would lack."""
    plan = start.plan(share_in(layout))
    reasons = list(partly_regrouped(layout, plan, start.drop_state, manifests))
    change, afresh = reasons_to_deal_anew(layout, root, plan, start.drop_state, start.rewind_ms)
    if (change := change or because) and not can_deal_anew(manifests, root):
        reasons.append(not_at_rest(change))
    if change or (afresh and can_deal_anew(manifests, root)):
        for index, manifest in enumerate(map(after_a_clean_stop, manifests)):
            steps = {name: step for name, step in manifest["steps"].items() if step["kind"] not in (SEND, RECEIVE)}
            manifests[index] = manifest | {"steps": steps}
    for name, step in plan.steps.items():
        done = [each["migrations"].get(name, []) if name in each["steps"] else [] for each in manifests]
        after = [done_after(step.node, own) for own in done]
        if name not in start.drop_state and any(each != after[0] for each in after):
            reasons.append(partly_migrated(name))
    return [Outcome("", "refuse", reason) for reason in reasons]
