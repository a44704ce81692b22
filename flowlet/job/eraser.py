"""Erases keys from a running job."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

from flowlet.checkpoint.coordinator import Coordinator
from flowlet.core.errors import CheckpointError, JobError
from flowlet.core.pace import run_paced
from flowlet.delivery.delivery import Delivery
from flowlet.operators.erasure import Erasure
from flowlet.plan.erasure import Stages
from flowlet.plan.planner import Step
from flowlet.runtime.execution import Execution
from flowlet.runtime.upstream import Upstream

from .saver import StartChild


class _RunEnded(Exception):
    pass


class Eraser:
    """Brings one run to rest, so that what was in flight is erased too, and nothing is halfway through a key's state.

    A stage is erased between two checkpoints, so each of them has all of it or none.
    """

    def __init__(
        self, execution: Execution, delivery: Delivery, coordinator: Coordinator | None, start: StartChild
    ) -> None:
        self._execution = execution
        self._delivery = delivery
        self._coordinator = coordinator
        self._start = start
        self._turn = nullcontext() if coordinator is None else coordinator.budget.turn_at_store
        # Each erasure ends the rest that the others wait for, so they queue. They still share their checkpoints.
        self._one_at_a_time = asyncio.Lock()

    async def erase(self, key: Any, stages: Stages, held: set[str]) -> bool:
        """Adds the steps that had the key to `held`. Says whether that is durable, or else the run has ended first."""
        try:
            if self._coordinator is not None:
                # Or after a restart, what has been read so far would be read again behind the erasure.
                await self._checkpoint(self._coordinator)
            async with self._one_at_a_time:
                with self._execution.resting():
                    for stage in stages:
                        await self._erase_stage(key, stage, held)
                    await self._until(lambda: self._execution.settled)
            await self._make_durable()
        except _RunEnded:
            return False
        return True

    async def _erase_stage(self, key: Any, steps: list[str], held: set[str]) -> None:
        """A child of the run does the work: a caller's cancellation must not leave half of a key's state."""
        execution, outcomes = self._execution, list[bool | JobError]()

        async def child() -> None:
            async with self._turn:
                outcomes.append(self._at_rest() and await self._erase_at_rest(key, steps, held))
            execution.conditions.notify()

        while not any(outcomes):
            outcomes.clear()
            await self._until(self._at_rest)
            self._start("erase", child)
            await self._until(lambda: bool(outcomes))
        if isinstance(outcomes[0], JobError):
            raise outcomes[0]

    def _at_rest(self) -> bool:
        execution = self._execution
        readable = not any(task.state.unreadable for task in execution.tasks)
        return execution.settled and readable and not execution.scheduler.stopped

    async def _erase_at_rest(self, key: Any, names: list[str], held: set[str]) -> bool | JobError:
        execution = self._execution
        steps, clock = execution.plan.steps, execution.environment.clock
        erasures = [(steps[name], Erasure(operator, key)) for name in names for operator in execution.operators[name]]
        with execution.standing_in():
            await run_paced((pause for _, each in erasures for pause in each.find()), clock)
            erasures = [(step, each) for step, each in erasures if each.found]
            refusal = next(self._refusals(erasures), None)
            if refusal is None:
                await run_paced((pause for step, each in erasures for pause in self._delete(step, each)), clock)
                held.update(step.name for step, _ in erasures)
        return refusal or True

    def _delete(self, step: Step, erasure: Erasure) -> Iterator[None]:
        execution = self._execution
        task, now_ms = execution.task_of(erasure.operator), execution.environment.clock.now_ms()
        time = Upstream(task, execution.readers).latest_watermark(now_ms) if step.node.timed else None
        # A task that takes a deletion is idle no longer, until this one says again that it is.
        task.announce_idleness(active=True)
        yield from erasure.delete(time)
        task.announce_idleness()

    def _refusals(self, erasures: list[tuple[Step, Erasure]]) -> Iterator[JobError]:
        for step, _ in erasures:
            if step.node.keeps_table and self._reaches_an_ended_exchange(step):
                yield JobError(
                    f"the input of the table {step.name!r} has ended, so its deletions cannot reach the other workers "
                    "any more. Start the job with one worker to erase from it, or leave it out of steps"
                )

    def _reaches_an_ended_exchange(self, table: Step) -> bool:
        reached, latest = {table}, {table}
        while latest := {edge.receiver for step in latest for edge in step.outputs} - reached:
            reached |= latest
        names = {step.name for step in reached}
        return any(name in names and end.ended for (name, _), end in self._execution.exchanges.outgoing.items())

    async def _make_durable(self) -> None:
        """Output that waits for its sink is in the store too, and a deletion shows the row's last value."""
        if (coordinator := self._coordinator) is None:
            return
        await self._checkpoint(coordinator)
        waiting = {outbox: outbox.confirmed + len(outbox.transactions) for outbox in self._delivery.outboxes.values()}
        await self._until(lambda: all(outbox.confirmed >= count for outbox, count in waiting.items()))
        if self._delivery.changed:
            await self._checkpoint(coordinator)

    async def _checkpoint(self, coordinator: Coordinator) -> None:
        try:
            await coordinator.checkpoint(unaligned=True)
        except CheckpointError:
            if coordinator.halted:
                raise _RunEnded from None
            raise

    async def _until(self, condition: Callable[[], bool]) -> None:
        scheduler = self._execution.scheduler
        await self._execution.conditions.until(lambda: scheduler.stopped or condition())
        if scheduler.stopped:
            raise _RunEnded
