"""Turns the stored checkpoint back into snapshots, and restores a run whose tasks have not started."""

from collections.abc import Iterator
from typing import Any

from flowlet.core.batch import Batch
from flowlet.core.log import Log
from flowlet.core.times import START_OF_TIME
from flowlet.delivery.delivery import Delivery
from flowlet.delivery.outbox import Outbox, OutboxSnapshot, PendingTransaction
from flowlet.operators.assign_time import StampEventTime, renamed_memo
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

from .going_back import earliest_times
from .manifest import StoredChannel, StoredEnd, StoredStep, StoredSubtask, positions_in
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
        _restore_rewinds(execution, writer.manifest.get("rewound", {}))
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
        if memo is not None and (move := writer.fit.moves.get(context.step)):
            memo = renamed_memo(memo, move.split)
        elif context.step in writer.fit.turned_back and isinstance(operator, StampEventTime):
            memo = None
        for batch in subtask["held"]:
            held = writer.blobs.get_batch(batch, context.step)
            unfinished.append(_before_all_time(held) if context.step in writer.fit.turned_back else held)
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
    for split, position in positions_in(writer.store, reader.name, stored):
        positions[split] = position
        yield
    if move := writer.fit.moves.get(reader.name):
        moved = move.positions(positions)
        reader.restore(SourceSnapshot(moved, stored["ended"], positions.keys() | moved.keys()))
    else:
        reader.restore(SourceSnapshot(positions, stored["ended"]))


def _restore_rewinds(execution: Execution, rewound: dict[str, int]) -> None:
    for name in rewound.keys() & execution.readers.keys():
        execution.readers[name].progress.note_rewind(rewound[name])
    for name, earliest_ms in earliest_times(execution.plan, rewound).items() if rewound else ():
        for operator in execution.operators[name]:
            if isinstance(operator, StampEventTime):
                operator.skip_before(earliest_ms)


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
    starts_over = step in writer.fit.turned_back and (channel.id.sender or step) in writer.fit.turned_back
    inboxes = None if channel.id.sender else writer.fit.inboxes.get(step)
    move = None if channel.id.sender else writer.fit.moves.get(step, inboxes)
    elements: list[Batch | int] = []
    for element in stored["elements"]:
        if isinstance(element, int):
            elements += [] if starts_over else [element]
            continue
        try:
            batch = writer.blobs.get_batch(element, step)
        except codec.UnloadableError:
            # A step's queue outlives `drop_state`, except for what can no longer be loaded.
            if step not in writer.manifest["dropped"] and inboxes is None:
                raise
            log.for_step(step).warning("gave up %d records in flight that cannot be loaded", element["records"])
        else:
            if inboxes is None or batch.origin is None or inboxes.goes_on(batch.origin.split):
                if move is not None and batch.origin is not None:
                    batch = batch.with_origin(batch.origin._replace(split=move.split(batch.origin.split)))
                elements.append(_before_all_time(batch) if starts_over else batch)
        yield
    channel.restore(ChannelSnapshot(START_OF_TIME if starts_over else stored["watermark"], elements))


def _before_all_time(batch: Batch) -> Batch:
    """Its watermarks would bring the old time back."""
    return batch.clamped(START_OF_TIME, START_OF_TIME)
