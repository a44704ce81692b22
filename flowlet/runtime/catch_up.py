"""Puts recovered records before the processing time that passed while the job was down."""

from contextlib import ExitStack

import anyio

from .channel import Channel
from .execution import Execution
from .task import Task

# A stuck sink or call must not stop the clock, and other sources, for good.
_LONGEST_SECONDS = 60


class CatchUp:
    """Holds the clock of the steps that follow it at the checkpoint's time, until their recovered input is through.

    Their sources wait meanwhile, or new records would be taken for old ones. The rest of the flow runs as usual.
    """

    def __init__(self, execution: Execution, checkpoint_ms: int) -> None:
        self._execution = execution
        self._held = ExitStack()
        self._tasks: list[Task] = []
        wanted: set[Channel] = set()
        for task in reversed(execution.tasks):
            if task.head.follows_clock():
                task.hold_clock(checkpoint_ms)
                self._held.callback(task.hold_clock, None)
            elif wanted.isdisjoint(task.outputs):
                continue
            self._tasks.append(task)
            wanted.update(task.inputs.channels)
        for reader in execution.readers.values():
            if reader.channel in wanted:
                reader.pause()
                self._held.callback(reader.resume)

    async def run(self) -> None:
        with anyio.move_on_after(_LONGEST_SECONDS) as waiting:
            await self._execution.conditions.until(lambda: all(task.settled for task in self._tasks))
        if waiting.cancelled_caught:
            self._execution.environment.log.warning(
                "recovered records are still in flight after %d s: processing time goes on without them",
                _LONGEST_SECONDS,
            )
        self._held.close()
