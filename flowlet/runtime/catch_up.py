"""Puts recovered records before the processing time that passed while the job was down."""

from collections.abc import Mapping

import anyio

from .execution import Execution
from .reader import Reader
from .task import Task
from .upstream import Upstream

# A stuck sink or call must not stop the clock, and other sources, for good.
LONGEST_SECONDS = 60


class CatchUp:
    """Holds each step's clock where the checkpoint found it, until the step's recovered input is through.

    Their sources wait meanwhile, or new records would be taken for old ones. The rest of the flow runs as usual.
    """

    def __init__(self, execution: Execution, reached_ms: Mapping[Task, int]) -> None:
        self._execution = execution
        self._held: set[Task] = set()
        self._paused: set[Reader] = set()
        self._reached_ms = reached_ms
        # Decided once: a step that has begun to follow the clock since would be set back.
        self._followers = {task for task in execution.tasks if task.head.follows_clock()}
        self._wait_for([Upstream(task, execution.readers) for task in execution.tasks if task in self._followers])

    async def run(self) -> None:
        with anyio.move_on_after(LONGEST_SECONDS):
            while self._behind:
                await self._execution.conditions.until(lambda: any(map(self._is_through, self._behind)))
                self._wait_for(self._behind)
        if self._behind:
            self._execution.environment.log.warning(
                "recovered records are still in flight after %d s: processing time goes on without them",
                LONGEST_SECONDS,
            )
            self._wait_for([])

    def _is_through(self, upstream: Upstream) -> bool:
        return upstream.settled and not self._execution.awaits_peers

    def _wait_for(self, upstreams: list[Upstream]) -> None:
        self._behind = [each for each in upstreams if not self._is_through(each)]
        held = {task for each in self._behind for task in each.tasks & self._followers}
        paused = {reader for each in self._behind for reader in each.readers}
        # In the plan's order, so that the same run wakes them the same way.
        awaited = {task for each in self._behind for task in each.tasks}
        for task in self._execution.tasks:
            task.inputs.hurry("catching up", task in awaited)
            if (task in held) != (task in self._held):
                task.hold_clock(self._reached_ms[task] if task in held else None)
        for reader in self._execution.readers.values():
            if reader in paused and reader not in self._paused:
                reader.pause()
            elif reader in self._paused and reader not in paused:
                reader.resume()
        self._held, self._paused = held, paused
