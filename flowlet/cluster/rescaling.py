"""Brings a job's stored layout to the one that it is to run with. A kill at any moment leaves one of them whole."""

from collections.abc import Awaitable, Callable

from flowlet.checkpoint.manifest import Layout, read_manifest
from flowlet.checkpoint.redistribution import settled
from flowlet.core.errors import StateError
from flowlet.core.log import Log
from flowlet.plan.graph import SEND
from flowlet.plan.planner import Plan

from .stores import Stores, deal, steps_of

# Runs a layout without reading until nothing is on its way, and gives each source's unfinished splits.
Empty = Callable[[Layout | None], Awaitable[dict[str, set[str]]]]


async def rescale(
    stores: Stores,
    plan_for: Callable[[int], Plan],
    workers: int | None,
    empty: Empty,
    log: Log,
    *,
    local: bool,
    anew: bool,
) -> None:
    """For `workers` None, the state goes into the job's own store. With `anew`, it is divided again in any case.

    Every job begins there, so that one reader fixes where its sources start, and tells which splits they have.
    """
    await stores.upload_missing()
    await stores.forget_dropped()
    if (layout := stores.layout) is not None:
        await _fit(stores, layout, plan_for(layout["workers"]), log, local=local)
    while ((layout := stores.layout) and layout["workers"]) != workers or anew:
        if not anew and (layout is not None or read_manifest(stores.root)["checkpoint"]):
            log.info("rescales from %d to %d workers", layout["workers"] if layout else 1, workers or 1)
        splits = await empty(layout)
        async with stores.taken() as images:
            if not settled([read_manifest(image) for image in images]):
                continue
            anew = False
            await stores.remove_others()  # An attempt that has failed may have filled the disk.
            if workers is None:
                await stores.merge(images)
            else:
                await stores.divide(images, plan := plan_for(workers), deal(splits, plan), keep_copies=local)


async def _fit(stores: Stores, layout: Layout, plan: Plan, log: Log, *, local: bool) -> None:
    """A new generation has new exchanges, which know nothing of earlier watermarks or of an earlier end of input."""
    change = _change(layout, plan)
    dropped = [name for name in stores.drop_state if name in plan.steps and name not in layout["dropped"]]
    rewound = [name for name in dropped if plan.steps[name].node.makes_watermarks]
    if not (change or rewound):
        return
    async with stores.taken() as images:
        if settled([read_manifest(image) for image in images]):
            log.info("deals its state anew, because %s", change or f"step {rewound[0]!r} starts afresh")
            await stores.remove_others()
            await stores.divide(images, plan, layout["dealt"], keep_copies=local)
        elif change:
            raise StateError(
                f"the workers' checkpoints hold records in flight or unpublished output, and {change}, which "
                "changes what passes between them. Let the old program stop cleanly first"
            )
        else:  # No refusal: the source may be the very reason why the old program cannot stop cleanly.
            log.warning("step %r starts afresh, but the workers keep the watermarks that it has sent", rewound[0])


def _change(layout: Layout, plan: Plan) -> str | None:
    """A change to the flow that no worker can deal with alone."""
    before, now = layout["steps"], steps_of(plan)
    for name, (kind, workers, sends) in (before | now).items():
        if name in before and name in now:
            if before[name][1] != workers:
                return f"step {name!r} now runs in {'every worker' if workers > 1 else 'one worker'}"
            if before[name][2] != sends:
                return f"the window that takes what {name!r} sends has changed"
        elif kind in (SEND, "source"):
            return f"the flow {'has a new' if name in now else 'no longer has the'} step {name!r}"
    return None
