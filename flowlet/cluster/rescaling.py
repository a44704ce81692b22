"""Brings a job's stored layout to the one that it is to run with. A kill at any moment leaves one of them whole."""

from collections.abc import Awaitable, Callable, Collection

from flowlet.checkpoint.fit import judge
from flowlet.checkpoint.manifest import Layout, Manifest, last_rewind, read_manifest, was_rewound_to
from flowlet.checkpoint.redistribution import settled
from flowlet.checkpoint.verdicts import refuse
from flowlet.core.errors import FencedError, StateError, StepError
from flowlet.core.log import Log
from flowlet.core.sink import TransactionalSink
from flowlet.core.times import spell_ms
from flowlet.plan.graph import SEND
from flowlet.plan.planner import Plan

from .regrouping import note_drop_state
from .stores import Stores, deal, steps_of

# Runs a layout without reading until nothing is on its way, and gives each source's unfinished splits.
# With names, it drops only those steps, and opens no source.
Empty = Callable[[Layout | None, Collection[str] | None], Awaitable[dict[str, set[str]]]]


async def rescale(
    stores: Stores,
    plan_for: Callable[[int], Plan],
    workers: int | None,
    empty: Empty,
    rewind_ms: int | None,
    log: Log,
    *,
    local: bool,
    anew: bool,
    because: str | None = None,
) -> None:
    """For `workers` None, the state goes into the job's own store. With `anew`, it is divided again in any case.

    Every job begins there, so that one reader fixes where its sources start, and tells which splits they have.
    `because` is a change that only the workers' own stores have shown.
    """
    await stores.upload_missing()
    await note_drop_state(stores, plan_for)
    if (layout := stores.layout) is not None:
        await _fit(stores, layout, plan_for(layout["workers"]), empty, rewind_ms, because, log, local=local)
    while ((layout := stores.layout) and layout["workers"]) != workers or anew:
        if not anew and (layout is not None or read_manifest(stores.root)["checkpoint"]):
            log.info("rescales from %d to %d workers", layout["workers"] if layout else 1, workers or 1)
        splits = await empty(layout, None)
        async with stores.taken() as images:
            if not settled([read_manifest(image) for image in images]):
                continue
            anew = False
            await stores.remove_others()  # An attempt that has failed may have filled the disk.
            if workers is None:
                await stores.merge(images)
            else:
                await stores.divide(images, plan := plan_for(workers), deal(splits, plan), keep_copies=local)


async def _fit(
    stores: Stores,
    layout: Layout,
    plan: Plan,
    empty: Empty,
    rewind_ms: int | None,
    because: str | None,
    log: Log,
    *,
    local: bool,
) -> None:
    root = read_manifest(stores.root)
    if rewind_ms is not None and was_rewound_to(root, rewind_ms) and layout["workers"] > 1:
        log.info("has been rewound to %s before, and goes on", spell_ms(rewind_ms))
    change, afresh = reasons_to_deal_anew(layout, root, plan, stores.drop_state, rewind_ms)
    if not ((change := change or because) or afresh):
        return
    for may_empty in (True, False):
        async with stores.taken() as images:
            manifests = [read_manifest(image) for image in images]
            # Only the sources' verdicts hold for the old exchanges too.
            fit = judge(manifests[0], images[0], plan, stores.drop_state, rewind_ms)
            refuse(each for each in fit.refusals if each.step in plan.steps and plan.steps[each.step].is_source)
            if can_deal_anew(manifests, root):
                log.info("deals its state anew, because %s", change or f"step {afresh[0]!r} starts afresh")
                await stores.remove_others()
                await stores.divide(images, plan, layout["dealt"], keep_copies=local)
                return
        if change:
            raise StateError(not_at_rest(change))
        if all(name in manifest["dropped"] for manifest in manifests for name in afresh):
            return  # An earlier start has dropped them, and has warned.
        acted = {name for manifest in manifests for name in manifest["dropped"]}
        if not may_empty or not acted.isdisjoint(afresh):
            break
        try:
            await empty(layout, [name for name in stores.drop_state if name in acted])
        except (StateError, StepError) as error:
            if isinstance(error, FencedError):
                raise
            log.warning("could not finish the records in flight before it gives up state: %s", error)
            break
    # No refusal: the source may be the very reason why the old program cannot stop cleanly.
    log.warning(
        "step %r starts afresh, but the workers keep the watermarks that it has sent, so its records may be late. "
        "rewind_to forgets those too",
        afresh[0],
    )


def reasons_to_deal_anew(
    layout: Layout, root: Manifest, plan: Plan, drop_state: Collection[str], rewind_ms: int | None
) -> tuple[str | None, list[str]]:
    """A change that needs a new generation, and the steps that start afresh and would be better off in one.

    It has new exchanges, which know nothing of earlier watermarks or of an earlier end of input.
    """
    if rewind_ms is not None and not was_rewound_to(root, rewind_ms) and not _moves_a_sink(layout, plan):
        return None, []  # In a rewind each worker gives up its exchanges.
    dropped = [name for name in drop_state if name in plan.steps and name not in layout["dropped"]]
    # Rows on their way to their old groups would stay in them.
    regrouped = (
        f"the groups of step {name!r} are made anew" for name in dropped if plan.steps[name].node.kind == "group_by"
    )
    afresh = [name for name in dropped if plan.steps[name].node.makes_watermarks]
    return _change(layout, plan) or next(regrouped, None), afresh


def can_deal_anew(manifests: list[Manifest], root: Manifest) -> bool:
    return settled(manifests) and last_rewind(manifests[0]) == last_rewind(root)


def not_at_rest(change: str) -> str:
    return (
        f"the workers' checkpoints hold records in flight or unpublished output, and {change}, which "
        "changes what passes between them. Let the old program stop cleanly first"
    )


def _moves_a_sink(layout: Layout, plan: Plan) -> bool:
    sinks = (step for step in plan.steps.values() if isinstance(step.node.connector, TransactionalSink))
    return any(step.name in layout["steps"] and layout["steps"][step.name][1] != step.node.workers for step in sinks)


def _change(layout: Layout, plan: Plan) -> str | None:
    """A change to the flow that no worker can deal with alone."""
    before, now = layout["steps"], steps_of(plan)
    for name, (kind, workers, sends) in (before | now).items():
        if name in before and name in now:
            if before[name][1] != workers:
                return f"step {name!r} now runs in {'every worker' if workers > 1 else 'one worker'}"
            if before[name][2] != sends and kind == "source":
                return f"step {name!r} has gone into a Concat, has come out of one or has other halves"
            if before[name][2] != sends:
                return f"the window that takes what {name!r} sends has changed"
        elif kind in (SEND, "source"):
            return f"the flow {'has a new' if name in now else 'no longer has the'} step {name!r}"
    return None
