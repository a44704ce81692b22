"""Puts a checkpoint back into a network whose tasks have not started."""

from collections.abc import Iterator, Mapping
from typing import Any

from flowlet.core.batch import Batch
from flowlet.operators.base import Operator
from flowlet.operators.outbox import EncodedBatch, PendingTransaction
from flowlet.plan.planner import ChannelId
from flowlet.runtime.execution import Execution
from flowlet.runtime.reader import Reader
from flowlet.state import codec
from flowlet.state.keyed import recover_step
from flowlet.store import addresses

from .committer import Committer
from .manifest import StoredStep, StoredSubtask
from .writer import CheckpointWriter


def recover(
    execution: Execution, committers: Mapping[str, Committer], writer: CheckpointWriter | None
) -> Iterator[None]:
    stored_steps = writer.manifest["steps"] if writer else {}
    for name, operators in execution.operators.items():
        if writer is None or name not in stored_steps:
            for operator in operators:
                operator.recover(None, [])
            continue
        stored = stored_steps[name]
        yield from _recover_subtasks(execution, writer, name, stored)
        if name in execution.readers:
            yield from _recover_source(execution.readers[name], writer, stored)
        if name in committers:
            yield from _recover_outbox(committers[name], writer, stored)
    if writer is not None:
        yield from _refill_channels(execution, writer)
        # Watermarks that nothing followed are not stored in the channels, so each step sends its own again.
        for operator in execution.task_of:
            operator.outputs.announce()


def _recover_subtasks(execution: Execution, writer: CheckpointWriter, name: str, stored: StoredStep) -> Iterator[None]:
    operators = execution.operators[name]
    rescaled = len(operators) != len(stored["subtasks"])
    yield from recover_step([operator.context.state for operator in operators], rescaled, writer.changes)
    if rescaled:
        writer.changes.clear(addresses.span_of(addresses.step(stored["id"], addresses.MEMO)))
    for index, operator in enumerate(operators):
        subtask = _merged(stored["subtasks"]) if rescaled else stored["subtasks"][index]
        _recover_watermarks(execution, operator, subtask)
        memo: Any = None
        held: list[Batch] = []
        if not rescaled:
            if data := writer.get_small(addresses.memo(stored["id"], index)):
                memo, scans = codec.decode(data, name)
                operator.context.state.resume_scans(scans)
            for batch in subtask["held"]:
                held.append(writer.blobs.get_batch(batch, name))
                yield
        operator.recover(memo, held)


def _merged(subtasks: list[StoredSubtask]) -> StoredSubtask:
    """Starts where the slowest stood and fires up to the furthest, before it takes any input.

    So what any subtask has closed stays closed, and what another had yet to fire is not skipped.
    """
    slowest = min(subtasks, key=lambda subtask: subtask["watermark"])
    return slowest | {
        "input_watermark": max(subtask["input_watermark"] for subtask in subtasks),
        "output_watermark": min(subtask["output_watermark"] for subtask in subtasks),
    }


def _recover_watermarks(execution: Execution, operator: Operator, subtask: StoredSubtask) -> None:
    operator.watermark = subtask["watermark"]
    operator.outputs.watermark = subtask["output_watermark"]
    task = execution.task_of[operator]
    if operator is task.head:
        task.inputs.watermark = subtask["input_watermark"]


def _recover_source(reader: Reader, writer: CheckpointWriter, stored: StoredStep) -> Iterator[None]:
    reader.ended = stored["ended"]
    for _, data in writer.store.scan(addresses.span_of(addresses.step(stored["id"], addresses.POSITION))):
        split, position = codec.decode(data, reader.name)
        reader.positions[split] = position
        yield


def _recover_outbox(committer: Committer, writer: CheckpointWriter, stored: StoredStep) -> Iterator[None]:
    assert stored["outbox"] is not None
    committer.confirmed_marker = stored["outbox"]["confirmed_marker"]
    if data := writer.get_small(addresses.step(stored["id"], addresses.SINK_POSITION)):
        committer.position = codec.decode(data, committer.step)
    for each in stored["outbox"]["shipments"]:
        shipment = PendingTransaction(each["checkpoint"], each["marker"], released=True)
        committer.outbox.shipments.append(shipment)
        for batch in each["batches"]:
            shipment.parcels.append(EncodedBatch(writer.blobs.get(batch["blob"]), batch["records"], batch["blob"]))
            committer.outbox.resize(len(shipment.parcels[-1].data))
            yield


def _refill_channels(execution: Execution, writer: CheckpointWriter) -> Iterator[None]:
    """Whatever their credit: a channel that is over it only holds its sender back for longer."""
    for stored in writer.manifest["channels"]:
        channel = execution.channels[ChannelId(*stored["id"])]
        channel.watermark = stored["watermark"]
        for element in stored["elements"]:
            if isinstance(element, int):
                channel.put_watermark(element)
                continue
            step = channel.id.receiver
            try:
                channel.put(writer.blobs.get_batch(element, step))
            except codec.UnloadableError:
                # A step's queue outlives `drop_state`, except for what can no longer be loaded.
                if step not in writer.manifest["dropped"]:
                    raise
                log = execution.environment.log.for_step(step)
                log.warning("gave up %d records in flight that cannot be loaded", element["records"])
            yield
