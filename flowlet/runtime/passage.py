"""Waits for records that are in flight to get through, however many more come behind them."""

from collections.abc import Callable, Iterator, Sequence

from flowlet.core.times import END_OF_TIME

from .execution import Execution
from .task import Task
from .upstream import Upstream


def tasks_from_inboxes(execution: Execution, step: str) -> list[Task]:
    """Those on the way from the program around the job to this step, each after the ones that feed it."""
    ends = [task for task in execution.tasks if any(each.context.step == step for each in task.operators)]
    before = set().union(*(Upstream(task, execution.readers).tasks for task in ends))
    return [
        task
        for task in execution.tasks
        if task in before and any(reader.source.embedded for reader in Upstream(task, execution.readers).readers)
    ]


async def passage(execution: Execution, tasks: Sequence[Task]) -> bool:
    """Waits until what is in these tasks and their inputs now has left the last. False if the run ends first."""
    stages = _stages(tasks)
    stage = next(stages, None)

    def through() -> bool:
        nonlocal stage
        while stage is not None and stage():
            stage = next(stages, None)
        return stage is None or execution.scheduler.stopped

    if not through():
        for task in tasks:
            task.watchers += 1
        try:
            await execution.conditions.until(through)
        finally:
            for task in tasks:
                task.watchers -= 1
    return not execution.scheduler.stopped  # A task that has failed may look as if it were through.


def has_passed(tasks: Sequence[Task]) -> bool:
    """For a run that has ended. That of a job which had finished before leaves its last watermarks unread."""
    unfinished = [task for task in tasks if task.head.watermark < END_OF_TIME or task.head.busy or any(task.waiting())]
    return all(stage() for stage in _stages(unfinished))


def _stages(tasks: Sequence[Task]) -> Iterator[Callable[[], bool]]:
    """Each test is made only when those before it hold. By then the records have come as far as its task."""
    for task in tasks:
        if not task.settled:
            yield from [channel.passing() for channel in task.inputs.channels]
            watermark = task.inputs.watermark
            yield lambda: task.head.watermark >= watermark  # noqa: B023 (it is done with before the next)
            yield task.head.passing()
