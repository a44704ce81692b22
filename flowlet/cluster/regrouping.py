"""Sees that groups are made anew in every worker or in none, since each worker's rows count in the others' groups."""

from collections.abc import Callable, Collection, Iterator

from flowlet.checkpoint.manifest import Layout, Manifest, read_manifest
from flowlet.core.errors import StateError
from flowlet.plan.planner import Plan

from .stores import Stores


async def note_drop_state(stores: Stores, plan_for: Callable[[int], Plan]) -> None:
    """Before any worker acts on it, so the layout tells what a start that was cut short had been given."""
    if (layout := stores.layout) is None:
        return
    plan = plan_for(layout["workers"])
    if changed := _changed(layout, plan, stores.drop_state):
        async with stores.taken() as images:
            manifests = [read_manifest(image) for image in images]
        if reasons := list(partly_regrouped(layout, plan, stores.drop_state, manifests)):
            raise StateError("\n".join(reasons))
    # A group_by is noted with its new generation.
    aggregates = [name for name in changed if plan.steps[name].node.kind == "group_aggregate"]
    await stores.note_dropped(adding=aggregates)


def partly_regrouped(
    layout: Layout, plan: Plan, drop_state: Collection[str], manifests: list[Manifest]
) -> Iterator[str]:
    for name in _changed(layout, plan, drop_state):
        if len({name in manifest["dropped"] for manifest in manifests}) > 1:
            how = "without" if name in drop_state else "with"
            yield (
                f"a start {how} drop_state=[{name!r}] was cut short, and only some workers have stored it. "
                f"The groups would be wrong: start {how} that once more, and stop cleanly"
            )


def _changed(layout: Layout, plan: Plan, drop_state: Collection[str]) -> list[str]:
    groups = (name for name, step in plan.steps.items() if step.node.kind in ("group_by", "group_aggregate"))
    return [name for name in groups if (name in drop_state) != (name in layout["dropped"])]
