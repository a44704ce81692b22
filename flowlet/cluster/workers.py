"""The workers of one layout while they run, as their supervisor steers them."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import anyio

from flowlet.core.clock import Clock
from flowlet.core.conditions import Conditions
from flowlet.core.errors import JobError, StateError
from flowlet.core.log import Log
from flowlet.core.peer import Unreachable
from flowlet.core.status import JobStatus
from flowlet.job.restart import Restart, Restarts
from flowlet.plan.erasure import Stages
from flowlet.runtime.exchanges import all_empty
from flowlet.store.base import RemoteFailure

from .alignment import Standing, all_together
from .launcher import Handle
from .member import Orders, Prepared, Reading, Rest
from .together import first_of, together
from .worker import Assignment

_PAUSE_SECONDS = 0.02
_ALIGNING_SECONDS = 0.1
# A wide job aligns less often, so that its supervisor keeps up.
_MOST_ALIGNMENTS_A_SECOND = 200


class PartlyEnded(Exception):
    """A source has ended in only some workers. One reader would open it again, and might find more for those."""


def partly_migrated(step: str) -> str:
    return (
        f"a migrate has converted the state of step {step!r} in only some workers, because a start was cut short. "
        "Start the program that has this migrate again, or go back to a savepoint"
    )


@dataclass
class Supervision:
    """What the supervisor lends to its workers."""

    log: Log
    clock: Clock
    restart: Restart | None
    # Raises FencedError if a newer supervisor has taken over, and RemoteFailure if that is not known.
    require_owner: Callable[[], Awaitable[None]]
    on_restart: Callable[[int, Exception], None]
    # Each worker awaits it once all have been prepared, before it stores or publishes anything.
    before_start: Callable[[], Awaitable[None]] = anyio.lowlevel.checkpoint


class Workers:
    """Keeps each worker running, and holds all to the same orders. A call waits for a worker that is restarting.

    A failure within a worker is that worker's to restart from. Here a process that has died is replaced.
    """

    def __init__(
        self, handles: Sequence[Handle], assignments: Sequence[Assignment], reading: Reading, supervision: Supervision
    ) -> None:
        self.handles = handles
        self.up = [False] * len(handles)
        self.outcomes: list[JobStatus | None] = [None] * len(handles)
        self.prepared: dict[int, Prepared] = {}
        self.changes = Conditions()
        self._assignments = assignments
        self._supervision = supervision
        self._reading = reading
        self._orders = Orders(0, reading)
        self._pauses = 0
        self._stopping = self._dismissed = self._needs_all_readers = False
        self._standings: list[Standing | None] = [None] * len(handles)

    async def run(self, direct: Callable[[], Awaitable[None]], *, to_read: bool = False) -> bool:
        """Runs them until `direct` returns, which is to see that they end. Says whether all have finished.

        If they are `to_read`, it may raise PartlyEnded before any has begun.
        """
        self._needs_all_readers = to_read and self._reading != "drained"
        failure: Exception | None = None

        async def watched(child: Callable[..., Awaitable[None]], *arguments: Any) -> None:
            nonlocal failure
            try:
                await child(*arguments)
            except Exception as error:
                failure = failure or error
            if failure is not None or child is direct:
                group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            for index in range(len(self.handles)):
                group.start_soon(watched, self._keep, index)
            group.start_soon(watched, direct)
        if failure is not None:
            raise failure
        return all(outcome is JobStatus.FINISHED for outcome in self.outcomes)

    async def ask(self, index: int, method: str, *arguments: Any) -> Any:
        while True:
            await self.changes.until(lambda: self.up[index])
            try:
                return await self.handles[index].call(method, *arguments)
            except Unreachable:
                await self._supervision.clock.sleep(_PAUSE_SECONDS)

    async def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        return await together(*[partial(self.ask, index, method, *arguments) for index in range(len(self.handles))])

    async def read(self, reading: Reading) -> None:
        """Nothing follows a stop or a drain."""
        if self._reading not in ("stopped", "drained"):
            self._reading = reading
        await self.ask_all("follow", self._new_orders())

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """The orders to go on are left to `remind`, since the caller may have been cancelled."""
        self._pauses += 1
        try:
            await self.ask_all("follow", self._new_orders())
            yield
        finally:
            self._pauses -= 1
            self._new_orders()

    async def remind(self, index: int) -> None:
        while True:
            await self.ask(index, "follow", given := self._orders)
            await self.changes.until(lambda: self._orders is not given)

    async def settle(self, *, published: bool = False) -> list[Rest]:
        """While they read nothing. Waits until every exchange is empty."""
        while True:
            rests: list[Rest] = await self.ask_all("settle", published)
            if all_empty([rest.tally for rest in rests]):
                return rests

    async def preload(self) -> None:
        """A worker that has read all of it may crash before that is durable, and then has some to read again."""
        while True:
            await self.ask_all("preloaded")
            async with self.paused():
                if not any(rest.preloading for rest in await self.settle()):
                    return

    async def erase(self, key: Any, stages: Stages) -> set[str]:
        """A worker answers once its part is durable, so one that dies afterwards brings nothing back."""
        held: set[str] = set()
        async with self.paused():
            for stage in stages:
                await self.settle()
                held.update(*await self.ask_all("erase", key, stage))
            await self.settle(published=True)
        return held

    async def align(self, index: int) -> None:
        """A worker that is down or frozen stays where it last was, so the others do not run away from it."""
        while True:
            self._standings[index] = await self.ask(index, "align", all_together(self._standings))
            await self._supervision.clock.sleep(max(_ALIGNING_SECONDS, len(self.up) / _MOST_ALIGNMENTS_A_SECOND))

    async def finish(self) -> None:
        """Waits until all have come to the end of their input, and then lets them publish and end."""
        if not self.finishing:
            await self.ask_all("ended")
        await self._dismiss("follow", self._new_orders(finish=True))

    @property
    def finishing(self) -> bool:
        return self._orders.finish

    def give_up_restarting(self) -> None:
        self._stopping = True

    async def stop(self, timeout: float) -> None:
        self.give_up_restarting()
        await self._dismiss("stop", timeout)

    async def _dismiss(self, method: str, *arguments: Any) -> None:
        """Until all have ended. One that has may die before it answers, and is no longer needed."""
        self._dismissed = True
        all_ended = partial(self.changes.until, lambda: all(self.outcomes))
        await first_of(all_ended, partial(self.ask_all, method, *arguments))
        await all_ended()

    def _new_orders(self, *, finish: bool = False) -> Orders:
        reading = "paused" if self._pauses and self._reading in ("preload", "all") else self._reading
        self._orders = Orders(self._orders.number + 1, reading, finish or self._orders.finish)
        self.changes.notify()
        return self._orders

    async def _all_prepared(self) -> None:
        """A start that one worker refuses must leave the state of the others as it was."""
        self.changes.notify()
        await self.changes.until(lambda: len(self.prepared) == len(self.handles))
        migrations = [each.migrations for each in self.prepared.values()]
        for step in {step for each in migrations for step in each}:
            if any(each.get(step) != migrations[0].get(step) for each in migrations):
                raise StateError(partly_migrated(step))
        if self._needs_all_readers:
            ends = {end for each in self.prepared.values() for end in each.ended.items()}
            for step, ended in sorted(ends):
                if ended and (step, False) in ends:
                    raise PartlyEnded(f"the source {step!r} had ended in only some workers")
            self._needs_all_readers = False

    async def _keep(self, index: int) -> None:
        handle, supervision, has_run = self.handles[index], self._supervision, False
        restarts, again, assignment = Restarts(supervision.restart), False, self._assignments[index]
        while True:
            began = supervision.clock.stopwatch()
            try:
                if again:
                    await supervision.require_owner()
                    await handle.replace()
                await handle.call("open", replace(assignment, continues=False) if again else assignment)
                # Now that it has its store: a newer supervisor could otherwise have copied that already.
                await supervision.require_owner()
                self.prepared[index] = await handle.call("prepare")
                await self._all_prepared()
                await supervision.before_start()
                await handle.call("start", self._orders)
                self.up[index] = has_run = True
                self.changes.notify()
                self.outcomes[index] = await handle.call("wait")
                self.changes.notify()
                # One that had finished in an earlier life ends at once, and is still asked for its tally.
                await handle.call("watch")
                return
            except Exception as error:
                if self._dismissed and self.outcomes[index] is not None:
                    return
                died = isinstance(error, Unreachable)
                curable = (died or (has_run and not self.up[index])) and not self._stopping
                self.up[index], self.outcomes[index], again = False, None, True
                failure = JobError(f"a worker is lost: {error}") if died else error
                pause = restarts.pause_after(error, supervision.clock.stopwatch() - began) if curable else None
                if pause is None:
                    with suppress(RemoteFailure):  # A newer supervisor may have removed this worker's store.
                        await supervision.require_owner()
                    raise failure from failure.__cause__
            supervision.log.error("worker %d restarts in %g s, because %s", index, pause, failure)
            supervision.on_restart(index, failure)
            await supervision.clock.sleep(pause)
