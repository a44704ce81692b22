"""Publishes a transactional sink's output, in order, once a checkpoint has made it durable."""

import math
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import uuid4

import anyio

from flowlet.core.errors import MarkerError, brief
from flowlet.core.retry import call_with_retry
from flowlet.core.sink import TransactionalSink
from flowlet.plan.planner import Step
from flowlet.runtime.execution import Execution
from flowlet.state import codec
from flowlet.store import addresses
from flowlet.store.base import Store

from .outbox import Outbox, PendingTransaction

# While a sink has something to flush. Nothing announces that its time has come, or that the run is ending.
_BETWEEN_LOOKS_SECONDS = 0.05


class Committer:
    """Hands its outbox's released transactions to the sink, one at a time, and is the sink's context.

    It makes the markers and judges the target's. It never delays a checkpoint: each one carries what is unconfirmed.
    A run does not end well until a sink with `staging_seconds` has been flushed.
    """

    def __init__(self, step: Step, execution: Execution, store_id: str) -> None:
        assert isinstance(step.node.connector, TransactionalSink)
        self.step = step.name
        self.worker = execution.share.worker
        self.name = f"{execution.plan.graph.name}/{step.name}" + (f"#{self.worker}" if self.worker else "")
        self.sink: TransactionalSink[Any] = step.node.connector
        self.outbox: Outbox = execution.shared[step.name]
        self.checkpointing = execution.store is not None
        self._retry = step.node.retry
        self._execution = execution
        self._store_id = store_id
        self._eager = self.sink.eager or not self.checkpointing
        # By the stopwatch. An earlier run may have left something to flush, also one that had finished.
        self._flush_at = None if self.sink.staging_seconds is None else -math.inf
        self.outbox.on_staged = execution.conditions.notify if self._eager else self._demand_checkpoint_if_needed

    @property
    def position(self) -> Any:
        return self.outbox.position

    @property
    def done(self) -> bool:
        return not self.outbox.bytes and not self._must_flush

    @property
    def _must_flush(self) -> bool:
        if self._flush_at is None:
            return False
        is_last = self._execution.scheduler.stopped and not self.outbox.bytes
        return is_last or self._flush_at <= self._execution.environment.clock.stopwatch()

    async def open(self) -> None:
        self.outbox.start_at(await self.sink.open(self))
        if self._execution.store is not None and not self.worker:
            await self._check_absent_workers(self._execution.store)

    def seal(self, checkpoint: int) -> None:
        # The last part tells apart two copies of one store that have each gone on alone.
        self.outbox.seal(checkpoint, f"{self._store_id}:{checkpoint}:{uuid4().hex[:12]}")
        if self._eager:
            self.outbox.release(checkpoint)

    async def run(self) -> None:
        outbox, conditions = self.outbox, self._execution.conditions

        def has_output() -> object:
            return outbox.due or (self._eager and outbox.bytes)

        while True:
            if self._must_flush:
                await self._call(self.sink.publish_staged)
                self._flush_at = None
            elif has_output():
                await self._commit()
            else:
                with anyio.move_on_after(None if self._flush_at is None else _BETWEEN_LOOKS_SECONDS):
                    await conditions.until(lambda: has_output() or self._must_flush)
                continue
            conditions.notify()
            await anyio.lowlevel.checkpoint()

    async def _commit(self) -> None:
        outbox, environment = self.outbox, self._execution.environment
        if not outbox.due:
            outbox.cut()
            self.seal(0)
        pending = outbox.transactions[0]
        outbox.confirm(await self._call(partial(self.sink.commit, _Transaction(pending, self, outbox.position))))
        environment.counters[self.step, 0].records_out += sum(batch.records for batch in pending.batches)
        if self.sink.staging_seconds is not None and self._flush_at is None:
            self._flush_at = environment.clock.stopwatch() + self.sink.staging_seconds

    async def _call(self, method: Callable[[], Awaitable[Any]]) -> Any:
        environment = self._execution.environment
        counters, clock = environment.counters[self.step, 0], environment.clock
        counters.begin_call(clock.stopwatch)
        try:
            return await call_with_retry(method, self._retry, clock)
        finally:
            counters.end_call(clock.stopwatch)

    def unconfirmed(self) -> Iterator[list[Any]]:
        batches = [batch for transaction in self.outbox.transactions for batch in transaction.batches]
        return (codec.decode(batch.data, self.step) for batch in batches)

    def check_marker(self, marker: str | None) -> None:
        if not any(marker == each.marker for each in self.outbox.transactions):
            self._require_marker(marker, self.outbox.confirmed_marker)

    async def _check_absent_workers(self, store: Store) -> None:
        retired = addresses.step(self._execution.catalogs[self.step].step_id, addresses.RETIRED_SINK)
        for worker, marker in (await self.sink.markers_of_other_workers()).items():
            if worker >= self._execution.share.workers:
                data = store.get(retired + bytes([worker]))
                self._require_marker(marker, codec.decode(data, self.step)[0] if data else None)

    def _require_marker(self, marker: str | None, confirmed: str | None) -> None:
        if marker == confirmed:
            return
        if marker is None:
            problem = "the target has no marker, though this job has published to it: was the target wiped?"
        elif not marker.startswith(f"{self._store_id}:"):
            problem = (
                f"the target's marker {brief(marker)} is from another state directory: "
                "was the state wiped, or does another job have the same flow and step names?"
            )
        elif _checkpoint_of(marker) < _checkpoint_of(confirmed):
            problem = f"the target's marker {brief(marker)} is behind the job's state: was the target restored?"
        else:
            problem = (
                f"the target's marker {brief(marker)} is ahead of the job's state: "
                "was an older copy of the state restored, or has a copy of the job been running?"
            )
        raise MarkerError(problem)

    def _demand_checkpoint_if_needed(self) -> None:
        if self.outbox.needs_checkpoint:
            self._execution.demand.make()


def _checkpoint_of(marker: str | None) -> int:
    number = "" if marker is None else marker.split(":")[1]
    return int(number) if number.isdecimal() else 0


@dataclass
class _Transaction:
    _pending: PendingTransaction
    _committer: Committer
    position: Any

    @property
    def marker(self) -> str:
        return self._pending.marker

    def batches(self) -> Iterator[list[Any]]:
        return (codec.decode(batch.data, self._committer.step) for batch in self._pending.batches)

    def is_published(self, marker: str | None) -> bool:
        self._committer.check_marker(marker)
        # This is the oldest unconfirmed transaction, so every other marker that fits is its own or a later one.
        return marker != self._committer.outbox.confirmed_marker
