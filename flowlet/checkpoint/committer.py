"""Publishes a transactional sink's output, in order, once a checkpoint has made it durable."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import uuid4

import anyio

from flowlet.core.errors import MarkerError, brief
from flowlet.core.retry import call_with_retry
from flowlet.core.sink import TransactionalSink
from flowlet.operators.outbox import FORCES_CHECKPOINT_BYTES, LIMIT_BYTES, EncodedBatch, Outbox, PendingTransaction
from flowlet.plan.planner import Step
from flowlet.runtime.execution import Execution
from flowlet.state import codec

# Beyond this many the last one grows, so a target that is slow or was down catches up in a few transactions.
_MOST_SHIPMENTS = 3


class Committer:
    """It is also the sink's context. It never holds up a checkpoint: each one carries what is unconfirmed."""

    def __init__(self, step: Step, execution: Execution, store_id: str) -> None:
        assert isinstance(step.node.connector, TransactionalSink)
        self.step = step.name
        self.name = f"{execution.plan.graph.name}/{step.name}"
        self.sink: TransactionalSink[Any] = step.node.connector
        self.outbox: Outbox = execution.shared[step.name]
        self.checkpointing = execution.store is not None
        self.position: Any = None
        self.confirmed_marker: str | None = None
        # Whether the position or the confirmation is newer than the last checkpoint.
        self.moved = False
        self._retry = step.node.retry
        self._execution = execution
        self._store_id = store_id
        self._eager = self.sink.eager or not self.checkpointing
        self.outbox.on_staged = execution.conditions.notify if self._eager else self._demand_checkpoint_if_large

    @property
    def done(self) -> bool:
        return not self.outbox.bytes

    async def open(self) -> None:
        first = await self.sink.open(self)
        if self.position is None and first is not None:
            self.position, self.moved = first, True

    def seal(self, parcels: list[EncodedBatch], checkpoint: int) -> None:
        """Adds what one subtask staged before its cut to that checkpoint's shipment."""
        if not parcels:
            return
        shipments = self.outbox.shipments
        if not shipments or shipments[-1].released:
            # The last part tells apart two copies of one store that have each gone on alone.
            marker = f"{self._store_id}:{checkpoint}:{uuid4().hex[:12]}"
            # With the new marker, a copy of the store that holds the smaller shipment cannot mistake it for this one.
            waiting = shipments.pop().parcels if len(shipments) >= _MOST_SHIPMENTS and shipments[-1].may_grow else []
            shipments.append(PendingTransaction(checkpoint, marker, waiting, released=self._eager, may_grow=True))
        shipments[-1].parcels += parcels

    def release(self) -> None:
        for shipment in self.outbox.shipments:
            shipment.released = True

    async def run(self) -> None:
        outbox, conditions, clock = self.outbox, self._execution.conditions, self._execution.environment.clock
        counters = outbox.stagers[0].context.counters
        while True:
            await conditions.until(self._has_output)
            if not outbox.shipments:
                self.seal([parcel for stager in outbox.stagers for parcel in stager.take_staged()], 0)
            shipment = outbox.shipments[0]
            commit = partial(self.sink.commit, _Transaction(shipment, self, self.position))
            counters.begin_call(clock.stopwatch)
            try:
                self.position = await call_with_retry(commit, self._retry, clock)
            finally:
                counters.end_call(clock.stopwatch)
            self.confirmed_marker, self.moved = shipment.marker, True
            outbox.shipments.popleft()
            outbox.resize(-sum(len(parcel.data) for parcel in shipment.parcels))
            counters.records_out += sum(parcel.records for parcel in shipment.parcels)
            conditions.notify()
            await anyio.lowlevel.checkpoint()

    def check_marker(self, marker: str | None) -> None:
        if marker == self.confirmed_marker or any(marker == each.marker for each in self.outbox.shipments):
            return
        if marker is None:
            problem = "the target has no marker, though this job has published to it: was the target wiped?"
        elif not marker.startswith(f"{self._store_id}:"):
            problem = (
                f"the target's marker {brief(marker)} is from another state directory: "
                "was the state wiped, or does another job have the same flow and step names?"
            )
        elif _checkpoint_of(marker) < _checkpoint_of(self.confirmed_marker):
            problem = f"the target's marker {brief(marker)} is behind the job's state: was the target restored?"
        else:
            problem = (
                f"the target's marker {brief(marker)} is ahead of the job's state: "
                "was an older copy of the state restored, or has a copy of the job been running?"
            )
        raise MarkerError(problem)

    def _has_output(self) -> bool:
        shipments = self.outbox.shipments
        return shipments[0].released if shipments else self._eager and self.outbox.bytes > 0

    def _demand_checkpoint_if_large(self) -> None:
        if self.outbox.staged_bytes >= FORCES_CHECKPOINT_BYTES or self.outbox.bytes >= LIMIT_BYTES:
            self._execution.demand.make()


def _checkpoint_of(marker: str | None) -> int:
    number = "" if marker is None else marker.split(":")[1]
    return int(number) if number.isdecimal() else 0


@dataclass
class _Transaction:
    _shipment: PendingTransaction
    _committer: Committer
    position: Any

    @property
    def marker(self) -> str:
        return self._shipment.marker

    def batches(self) -> Iterator[list[Any]]:
        return (codec.decode(parcel.data, self._committer.step) for parcel in self._shipment.parcels)

    def is_published(self, marker: str | None) -> bool:
        self._committer.check_marker(marker)
        # This is the oldest unconfirmed shipment, so every other marker that fits is its own or a later one.
        return marker != self._committer.confirmed_marker
