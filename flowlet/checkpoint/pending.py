"""Turns the snapshots of a run's parts into changes to the store, and a manifest. recovery.py does the reverse."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from flowlet.core.batch import Batch
from flowlet.delivery.delivery import Delivery
from flowlet.delivery.outbox import OutboxSnapshot
from flowlet.operators.base import Operator, OperatorSnapshot
from flowlet.plan.fills import followed_by
from flowlet.plan.planner import ChannelId, Step
from flowlet.runtime.channel import ChannelSnapshot
from flowlet.runtime.execution import Execution
from flowlet.runtime.reader import SourceSnapshot
from flowlet.runtime.task import Task
from flowlet.state import codec
from flowlet.state.table import StateTable
from flowlet.store import addresses

from .manifest import (
    FORMAT,
    Manifest,
    StoredBatch,
    StoredChannel,
    StoredEnd,
    StoredOutbox,
    StoredStep,
    StoredSubtask,
    has_records_on_their_way,
)
from .writer import CheckpointWriter


def encode_source(writer: CheckpointWriter, step: str, positions: Mapping[str, Any], moved: Collection[str]) -> None:
    for split in moved:
        address = addresses.position(writer.catalogs[step].step_id, split)
        if split in positions:
            writer.changes.put(address, codec.encode((split, positions[split]), step, "position"))
        else:
            writer.changes.delete(address)


class PendingCheckpoint:
    """One attempt at a checkpoint. Making it cuts the sources. Then each task is cut once, and it is completed.

    If it is given up, its changes stay in the writer and the next attempt builds on them.
    """

    def __init__(self, execution: Execution, delivery: Delivery, writer: CheckpointWriter) -> None:
        self.id = writer.manifest["checkpoint"] + 1
        self.state_bytes = self.in_flight_bytes = 0
        self._finished = writer.manifest["finished"]
        self._time_ms = execution.environment.clock.now_ms()
        self._execution = execution
        self._delivery = delivery
        self._writer = writer
        self._subtasks: dict[Operator, StoredSubtask] = {}
        self._channels: list[StoredChannel] = []
        self.sources = {name: reader.snapshot() for name, reader in execution.readers.items()}
        for name, source in self.sources.items():
            encode_source(writer, name, source.positions, source.moved)
        self._fills = [replace(fill) for fill in execution.fills]
        self.taken = {end: incoming.snapshot() for end, incoming in execution.exchanges.incoming.items()}

    def cut_all(self, spill: Collection[StateTable]) -> Iterator[None]:
        """Cuts every task and channel in this instant, and returns the encoding still to be done."""
        self._finished |= self._execution.finished
        encodings = [self.cut_task(task, with_channels=True, spill=spill) for task in self._execution.tasks]
        return (pause for encoding in encodings for pause in encoding)

    def cut_task(self, task: Task, *, with_channels: bool, spill: Collection[StateTable] = ()) -> Iterator[None]:
        """Cuts at once, and returns the encoding still to be done. The task must not run until that is over."""
        operators = task.snapshot()
        channels = {channel.id: channel.snapshot() for channel in task.inputs.channels if with_channels}
        for operator, snapshot in operators.items():
            self._encode_operator(operator, snapshot)
        if (held_at_ms := task.processing_clock.held_at_ms) is not None:
            self._subtasks[task.head]["clock_ms"] = held_at_ms

        def encode() -> Iterator[None]:
            for name, channel in channels.items():
                yield from self._encode_channel(name, channel)
            for operator, snapshot in operators.items():
                for batch in snapshot.unfinished:
                    self._subtasks[operator]["held"].append(self._encode_batch(batch, operator.context.step))
                    yield
                before = self._writer.changes.bytes_put
                yield from operator.context.state.save(self._writer.changes, spill)
                self.state_bytes += self._writer.changes.bytes_put - before

        return encode()

    def encode_output(self) -> Iterator[None]:
        """Adds what has been sealed to the changes, a batch at a time."""
        for step, outbox in self._delivery.outboxes.items():
            yield from outbox.compact(step)
            for batch in [batch for transaction in outbox.transactions for batch in transaction.batches]:
                self._writer.blobs.put_output(batch)
                yield

    def complete(self) -> Manifest:
        """Describes the whole, last of all."""
        writer, execution = self._writer, self._execution
        steps = {name: self._describe(step) for name, step in execution.plan.steps.items()}
        self._encode_exchanges(steps)
        return writer.manifest | {
            "format": FORMAT,
            "flow": execution.plan.graph.name,
            "checkpoint": self.id,
            "time_ms": self._time_ms,
            "finished": self._finished,
            "next_blob": writer.blobs.next_number,
            "steps": steps,
            "channels": self._channels,
        }

    def _encode_operator(self, operator: Operator, snapshot: OperatorSnapshot) -> None:
        context = operator.context
        self._subtasks[operator] = StoredSubtask(
            input_watermark=snapshot.input_watermark,
            watermark=snapshot.watermark,
            output_watermark=snapshot.output_watermark,
            has_state=not context.state.empty,
            held=[],
        )
        memo, scans = snapshot.memo, context.state.scan_positions()
        data = codec.encode((memo, scans), context.step, "state") if memo is not None or scans else None
        self._writer.put_small(addresses.memo(self._writer.catalogs[context.step].step_id, context.subtask), data)

    def _encode_channel(self, name: ChannelId, channel: ChannelSnapshot) -> Iterator[None]:
        if not any(isinstance(element, Batch) for element in channel.elements):
            return
        stored = StoredChannel(id=list(name), watermark=channel.watermark, elements=[])
        self._channels.append(stored)
        maker = name.sender or name.receiver
        for element in channel.elements:
            stored["elements"].append(element if isinstance(element, int) else self._encode_batch(element, maker))
            yield

    def _encode_batch(self, batch: Batch, step: str) -> StoredBatch:
        before = self._writer.changes.bytes_put
        stored = self._writer.blobs.put_batch(batch, step)
        self.in_flight_bytes += self._writer.changes.bytes_put - before
        return stored

    def _describe(self, step: Step) -> StoredStep:
        catalog, outbox = self._writer.catalogs[step.name], self._delivery.outboxes.get(step.name)
        source = self.sources.get(step.name, SourceSnapshot({}, ended=False))
        stored = StoredStep(
            id=catalog.step_id,
            kind=step.node.kind,
            definition=step.node.definition,
            heads_chain=step.heads_chain,
            tables=list(catalog.tables),
            subtasks=[self._subtasks[operator] for operator in self._execution.operators[step.name]],
            has_position=bool(source.positions) if outbox is None else outbox.position is not None,
            ended=source.ended,
            outbox=None if outbox is None else self._encode_outbox(step.name, outbox.snapshot()),
        )
        if follows := followed_by(step):
            stored["follows"] = follows
        if fills := [(fill.side, fill.what, fill.place.hex()) for fill in self._fills if fill.step == step.name]:
            stored["fills"] = fills
        if step.divided:
            stored["divided"] = step.divided
        if (columns := self._columns_in_flight(step)) is not None:
            stored["columns"] = sorted(columns)
        return stored

    def _columns_in_flight(self, step: Step) -> Collection[str] | None:
        """Records that an earlier flow read may still be on their way, with fewer."""
        last, columns = self._writer.manifest, step.frames.columns
        before = last["steps"][step.name].get("columns") if step.name in last["steps"] else None
        if before is None or not has_records_on_their_way(last):
            return columns
        return before if columns is None else columns.intersection(before)

    def _encode_exchanges(self, steps: dict[str, StoredStep]) -> None:
        for (step, peer), outgoing in self._execution.exchanges.outgoing.items():
            first, packets, status = outgoing.snapshot()
            self._writer.put_packets(step, peer, first, packets)
            end = StoredEnd(peer=peer, first=first, next=first + len(packets), **asdict(status))  # type: ignore[typeddict-item]
            steps[step].setdefault("outgoing", []).append(end)
        for (step, peer), (packet, entry, status) in self.taken.items():
            end = StoredEnd(peer=peer, next=packet, entry=entry, **asdict(status))  # type: ignore[typeddict-item]
            steps[step].setdefault("incoming", []).append(end)

    def _encode_outbox(self, step: str, outbox: OutboxSnapshot) -> StoredOutbox:
        writer, stored = self._writer, StoredOutbox(confirmed_marker=outbox.confirmed_marker, shipments=[])
        position = None if outbox.position is None else codec.encode(outbox.position, step, "position")
        writer.put_small(addresses.step(writer.catalogs[step].step_id, addresses.SINK_POSITION), position)
        for each in outbox.transactions:
            batches = [writer.blobs.put_output(batch) for batch in each.batches]
            stored["shipments"].append({"checkpoint": each.checkpoint, "marker": each.marker, "batches": batches})
        return stored
