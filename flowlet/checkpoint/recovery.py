"""Turns the stored checkpoint back into snapshots, and restores a run whose tasks have not started."""

from collections.abc import Iterator
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.log import Log
from flowlet.delivery.delivery import Delivery
from flowlet.delivery.outbox import Outbox, OutboxSnapshot, PendingTransaction
from flowlet.operators.base import Operator, OperatorSnapshot
from flowlet.plan.planner import ChannelId
from flowlet.runtime.channel import Channel, ChannelSnapshot
from flowlet.runtime.exchanges import Exchanges
from flowlet.runtime.execution import Execution
from flowlet.runtime.incoming import IncomingSnapshot
from flowlet.runtime.outgoing import OutgoingSnapshot, Status
from flowlet.runtime.reader import Reader, SourceSnapshot
from flowlet.state import codec
from flowlet.state.keyed import recover_step
from flowlet.store import addresses

from .manifest import StoredChannel, StoredEnd, StoredStep, StoredSubtask
from .writer import CheckpointWriter

Snapshots = dict[Operator, OperatorSnapshot]


def recover(execution: Execution, delivery: Delivery, writer: CheckpointWriter | None) -> Iterator[None]:
    """Without a writer, every part starts from nothing."""
    snapshots: Snapshots = {}
    if writer is not None:
        for name, operators in execution.operators.items():
            if operators and (stored := writer.manifest["steps"].get(name)):
                yield from _load_subtasks(operators, writer, stored, snapshots)
                if name in execution.readers:
                    yield from _restore_source(execution.readers[name], writer, stored)
                if name in delivery.outboxes:
                    yield from _restore_outbox(delivery.outboxes[name], name, writer, stored)
        for each in writer.manifest["channels"]:
            channel = execution.channels[ChannelId(*each["id"])]
            yield from _restore_channel(channel, writer, each, execution.environment.log)
        _restore_exchanges(execution.exchanges, writer)
    for task in execution.tasks:
        task.restore(snapshots)
        yield


def _load_subtasks(
    operators: list[Operator], writer: CheckpointWriter, stored: StoredStep, into: Snapshots
) -> Iterator[None]:
    rescaled = len(operators) != len(stored["subtasks"]) or stored.get("rescaled", False)
    yield from recover_step([operator.context.state for operator in operators], rescaled, writer.changes)
    if rescaled:
        writer.changes.clear(addresses.span_of(addresses.step(stored["id"], addresses.MEMO)))
        into |= dict.fromkeys(operators, _merged(stored["subtasks"]))
        return
    for operator, subtask in zip(operators, stored["subtasks"]):
        context, memo, unfinished = operator.context, None, []
        if data := writer.get_small(addresses.memo(stored["id"], context.subtask)):
            memo, scans = codec.decode(data, context.step)
            context.state.resume_scans(scans)
        for batch in subtask["held"]:
            unfinished.append(writer.blobs.get_batch(batch, context.step))
            yield
        watermarks = subtask["input_watermark"], subtask["watermark"], subtask["output_watermark"]
        into[operator] = OperatorSnapshot(*watermarks, memo, unfinished)


def _merged(subtasks: list[StoredSubtask]) -> OperatorSnapshot:
    """Starts where the slowest stood and fires up to the furthest, before it takes any input.

    So what any subtask has closed stays closed, and what another had yet to fire is not skipped.
    """
    return OperatorSnapshot(
        input_watermark=max(subtask["input_watermark"] for subtask in subtasks),
        watermark=min(subtask["watermark"] for subtask in subtasks),
        output_watermark=min(subtask["output_watermark"] for subtask in subtasks),
    )


def _restore_source(reader: Reader, writer: CheckpointWriter, stored: StoredStep) -> Iterator[None]:
    positions: dict[str, Any] = {}
    for _, data in writer.store.scan(addresses.span_of(addresses.step(stored["id"], addresses.POSITION))):
        positions.update([codec.decode(data, reader.name)])
        yield
    reader.restore(SourceSnapshot(positions, stored["ended"]))


def _restore_outbox(outbox: Outbox, step: str, writer: CheckpointWriter, stored: StoredStep) -> Iterator[None]:
    assert stored["outbox"] is not None
    data = writer.get_small(addresses.step(stored["id"], addresses.SINK_POSITION))
    snapshot = OutboxSnapshot(codec.decode(data, step) if data else None, stored["outbox"]["confirmed_marker"], [])
    for each in stored["outbox"]["shipments"]:
        snapshot.transactions.append(transaction := PendingTransaction(each["checkpoint"], each["marker"], []))
        for batch in each["batches"]:
            transaction.batches.append(writer.blobs.get_output(batch))
            yield
    outbox.restore(snapshot)


def _restore_exchanges(exchanges: Exchanges, writer: CheckpointWriter) -> None:
    def status(end: StoredEnd) -> Status:
        return Status(end["watermark"], end["idle"], end["ended"])

    for name, step in writer.manifest["steps"].items():
        for end in step.get("outgoing", ()):
            packets = writer.get_packets(name, end["peer"], range(end["first"], end["next"]))
            exchanges.outgoing[name, end["peer"]].restore(OutgoingSnapshot(end["first"], packets, status(end)))
        for end in step.get("incoming", ()):
            exchanges.incoming[name, end["peer"]].restore(IncomingSnapshot(end["next"], end["entry"], status(end)))


def _restore_channel(channel: Channel, writer: CheckpointWriter, stored: StoredChannel, log: Log) -> Iterator[None]:
    step = channel.id.receiver
    elements: list[Batch | int] = []
    for element in stored["elements"]:
        if isinstance(element, int):
            elements.append(element)
            continue
        try:
            elements.append(writer.blobs.get_batch(element, step))
        except codec.UnloadableError:
            # A step's queue outlives `drop_state`, except for what can no longer be loaded.
            if step not in writer.manifest["dropped"]:
                raise
            log.for_step(step).warning("gave up %d records in flight that cannot be loaded", element["records"])
        yield
    channel.restore(ChannelSnapshot(stored["watermark"], elements))
