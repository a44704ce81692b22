"""Takes a job's checkpoints, one at a time."""

import asyncio

from flowlet.core.clock import Alarm
from flowlet.core.errors import CheckpointError
from flowlet.core.pace import run_paced
from flowlet.core.times import to_ms
from flowlet.delivery.delivery import Delivery
from flowlet.runtime.execution import Execution
from flowlet.runtime.task import Task
from flowlet.store.base import RemoteFailure

from .budget import Budget, retry_pause
from .extension import Extender
from .history import Attempt, CheckpointHistory, CheckpointInfo
from .manifest import Manifest, in_flight
from .pending import PendingCheckpoint
from .writer import CheckpointWriter

Waiter = asyncio.Future[CheckpointInfo]


class Coordinator:
    """Decides when a checkpoint is taken and of which kind, and answers those who wait for it.

    One is under way at a time. Its output is released only after its write is durable, at the remote if there is one,
    and nothing is written once the run has been halted.
    """

    def __init__(
        self, execution: Execution, delivery: Delivery, writer: CheckpointWriter, history: CheckpointHistory
    ) -> None:
        self.budget = Budget(execution, writer, history)
        self.halted = False
        self._execution = execution
        self._delivery = delivery
        self._writer = writer
        self.options = writer.options
        self._extender = Extender(execution, writer)
        self._history = history
        self._clock = execution.environment.clock
        self._log = execution.environment.log
        # Those who wait for the next checkpoint, and for the one being taken.
        self._waiting: list[Waiter] = []
        self._served: list[Waiter] = []
        self._due = False
        self._timed_out = False
        # The tasks that an aligned checkpoint still waits for, upstream first.
        self._uncut: list[Task] = []
        self._failures_in_a_row = 0
        self._next_periodic: Alarm | None = None
        self._next_periodic_ms = 0

    @property
    def needed(self) -> bool:
        """A failed attempt counts: its snapshots have cleared the marks of what had changed."""
        unwritten = self._failures_in_a_row > 0 or bool(self._writer.changes)
        return unwritten or self._execution.changed or self._delivery.changed

    async def checkpoint(self, *, unaligned: bool = False) -> CheckpointInfo:
        return await self.request(unaligned=unaligned)

    def request(self, *, unaligned: bool = False) -> Waiter:
        """For a checkpoint whose cut comes after this call."""
        waiter: Waiter = asyncio.get_running_loop().create_future()
        if self.halted:
            waiter.set_exception(CheckpointError("the job is no longer running"))
            return waiter
        self._waiting.append(waiter)
        if unaligned:
            self._execution.demand.make()
        self._execution.conditions.notify()
        return waiter

    def halt(self) -> None:
        """After a failure the tasks' state may be half changed, so nothing more is written."""
        self.halted, self._history.attempt = True, None
        if self._next_periodic is not None:
            self._next_periodic.cancel()
        self._served += self._waiting
        self._answer(CheckpointError("the job ended before the checkpoint was complete"))

    async def run(self) -> None:
        execution = self._execution
        self._schedule(self._clock.now_ms())
        while not self.halted:
            await execution.conditions.until(lambda: self._due or self._waiting or execution.demand.made)
            started_ms = self._clock.now_ms()
            if (self._waiting or execution.demand.made or self.needed) and not await self._attempt():
                # State and output are still to be stored, even if no sender comes again.
                self._due_at(min(self._next_periodic_ms, self._clock.now_ms() + self._extender.ms_left))
            else:
                self._schedule(started_ms)

    def _schedule(self, last_start_ms: int) -> None:
        self._due = False
        if self.options.interval is not None:
            interval_ms, now_ms = to_ms(self.options.interval, "interval"), self._clock.now_ms()
            # The last start is in the future if the wall clock has been set back.
            by_interval = min(last_start_ms, now_ms) + interval_ms
            self._due_at(max(by_interval, now_ms + to_ms(self.options.min_pause, "min_pause")))

    def _due_at(self, at_ms: int) -> None:
        if self._next_periodic is not None:
            self._next_periodic.cancel()
        if not self.halted:
            self._next_periodic, self._next_periodic_ms = self._clock.call_at(at_ms, self._become_due), at_ms

    def _become_due(self) -> None:
        self._due = True
        self._execution.conditions.notify()

    async def _attempt(self) -> bool:
        """Says whether it has cut the tasks, or tried to."""
        execution = self._execution
        attempt = self._history.attempt = Attempt(self._writer.manifest["checkpoint"] + 1, self._clock)
        # An aligned checkpoint may wait for long, and state must go on leaving memory.
        demanded = execution.demand.made or self.budget.evicting
        self._timed_out = False
        deadline = self._clock.call_at(self._clock.now_ms() + to_ms(self.options.timeout, "timeout"), self._time_out)
        pending = None
        try:
            async with self.budget.turn_at_store:
                # Tasks that have been stopped would pass no barrier on.
                if self.options.mode != "unaligned" and not demanded and not execution.scheduler.stopped:
                    pending = await self._cut_behind_barriers(attempt)
                if pending is None:
                    demanded |= execution.demand.made
                    attempt.enter("encode")
                    pending = None if self._can_extend() else await self._cut_at_once()
                if pending is None:
                    manifest, sizes = await self._extend(attempt)
                else:
                    manifest = await self._write(pending, attempt)
                    sizes = pending.state_bytes, pending.in_flight_bytes
            if manifest is not None:
                attempt.enter("upload")
                await self._writer.store.upload()  # Evictions go on meanwhile.
                self._complete(attempt, manifest, *sizes)
        except CheckpointError as error:
            deadline.cancel()
            self._history.note_failed(attempt, str(error))
            await self._failed(error, demanded)
        finally:
            deadline.cancel()
        return pending is not None or self._failures_in_a_row > 0

    def _can_extend(self) -> bool:
        """Whether only senders wait."""
        others_wait = self._waiting or self._due or self._failures_in_a_row or self.halted
        return not others_wait and self._extender.can_serve(self._execution.demand.makers)

    async def _extend(self, attempt: Attempt) -> tuple[Manifest | None, tuple[int, int]]:
        sources = {name for name in self._execution.demand.makers if name is not None}
        self._execution.demand.meet()
        manifest, size = self._extender.extend(sources), self._writer.changes.bytes_pending
        self._delivery.seal_positions(manifest["checkpoint"], sources)
        attempt.enter("write")
        await self._writer.write(manifest)
        return manifest, (0, size)

    def _begin(self) -> PendingCheckpoint:
        self._served += self._waiting
        self._waiting = []
        return PendingCheckpoint(self._execution, self._delivery, self._writer)

    async def _cut_at_once(self) -> PendingCheckpoint:
        """On one event loop an unaligned barrier reaches every task in the same instant."""
        execution = self._execution
        execution.demand.meet()
        # After a failure here the tasks stay paused, since their state may be half encoded.
        execution.scheduler.pause()
        self._uncut = []
        pending = self._begin()
        self._extender.note_cut()
        await run_paced(pending.cut_all(self.budget.tables_to_spill()), self._clock)
        execution.scheduler.resume()
        return pending

    async def _cut_behind_barriers(self, attempt: Attempt) -> PendingCheckpoint | None:
        """Returns None if a demand, which cannot wait for the barriers, takes their place."""
        execution = self._execution
        pending = self._begin()
        uncut = self._uncut = list(execution.tasks)
        execution.inject_barriers(aligned=self.options.mode == "aligned")
        while uncut:
            attempt.enter("align")
            attempt.barriers, attempt.waits_for = True, uncut[0].head.context.step
            await execution.conditions.until(
                lambda: self._timed_out or execution.demand.made or any(task.at_cut for task in uncut)
            )
            if self._timed_out or execution.demand.made:
                for task in execution.tasks:
                    task.withdraw_barrier()
                if self._timed_out:
                    raise self._timeout_error()
                attempt.barriers = False
                return None
            attempt.enter("encode")
            task = next(task for task in uncut if task.at_cut)
            await run_paced(pending.cut_task(task, with_channels=False), self._clock)
            uncut.remove(task)
            task.pass_barrier()
        return pending

    async def _write(self, pending: PendingCheckpoint, attempt: Attempt) -> Manifest | None:
        self._delivery.seal(pending.id, pending.sources, pending.taken)
        with self.budget.writing_checkpoint():
            await run_paced(pending.encode_output(), self._clock)
            if self.halted:
                return None
            manifest = pending.complete()
            attempt.enter("write")
            await self._writer.write(manifest)
        self.budget.after_checkpoint()
        self._execution.conditions.notify()
        return manifest

    def _complete(self, attempt: Attempt, manifest: Manifest, state_bytes: int, in_flight_bytes: int) -> None:
        history = self._history
        self._delivery.release(up_to=manifest["checkpoint"])
        records = sum(batch["records"] for batch in in_flight(manifest))
        attempt.enter()
        info = CheckpointInfo(manifest["checkpoint"], attempt.duration, state_bytes, records, in_flight_bytes)
        history.note_completed(attempt, info)
        history.problem = self.budget.problem
        self._failures_in_a_row = 0
        self._log.debug("%s", info)
        self._answer(info)
        self._execution.conditions.notify()

    async def _failed(self, error: CheckpointError, demanded: bool) -> None:
        self._failures_in_a_row += 1
        if self._history.note_problem(str(error)):
            self._log.error("a checkpoint failed, and will be tried again: %s", error)
        self._answer(error)
        self._execution.conditions.notify()
        if demanded or self.budget.waits_for_checkpoint or isinstance(error, RemoteFailure):
            await self._clock.sleep(retry_pause(self._failures_in_a_row))
            self._execution.demand.make()

    def _time_out(self) -> None:
        """A write that has begun goes on, and counts if it succeeds. Those who wait are told now."""
        self._timed_out = True
        self._answer(self._timeout_error())
        self._execution.conditions.notify()

    def _timeout_error(self) -> CheckpointError:
        detail = f": no barrier had reached step {self._uncut[0].head.context.step!r}" if self._uncut else ""
        seconds = to_ms(self.options.timeout, "timeout") / 1000
        return CheckpointError(f"the checkpoint timed out after {seconds:g} s{detail}")

    def _answer(self, outcome: CheckpointInfo | CheckpointError) -> None:
        for waiter in self._served:
            if not waiter.done():
                waiter.set_exception(outcome) if isinstance(outcome, Exception) else waiter.set_result(outcome)
        self._served = []
