"""Turns the cuts of a network's sources and tasks into changes to the store, and a manifest."""

from collections.abc import Collection, Iterator, Mapping

from flowlet.core.batch import Batch
from flowlet.operators.base import Operator
from flowlet.operators.outbox import EncodedBatch, StageOutput
from flowlet.plan.planner import Step
from flowlet.runtime.channel import Channel, Signal
from flowlet.runtime.execution import Execution
from flowlet.runtime.reader import Reader
from flowlet.runtime.task import Task
from flowlet.state import codec
from flowlet.state.table import StateTable
from flowlet.store import addresses

from .committer import Committer
from .manifest import (
    FORMAT,
    Manifest,
    StoredBatch,
    StoredChannel,
    StoredOutbox,
    StoredShipment,
    StoredStep,
    StoredSubtask,
    blobs_of,
    encode_manifest,
)
from .writer import CheckpointWriter

# A manifest lists every batch of pending output, so those of a trickle are joined into fewer.
_MOST_SMALL_PARCELS = 64
_SMALL_PARCEL_BYTES = 16 << 10


class Snapshot:
    """One attempt at a checkpoint. If it is given up, its changes stay in the ledger and the next builds on them."""

    def __init__(self, execution: Execution, committers: Mapping[str, Committer], writer: CheckpointWriter) -> None:
        self.id = writer.manifest["checkpoint"] + 1
        self.finished = writer.manifest["finished"]
        self.state_bytes = 0
        self.in_flight_bytes = 0
        self._execution = execution
        self._committers = committers
        self._writer = writer
        self._subtasks: dict[Operator, StoredSubtask] = {}
        self._channels: list[StoredChannel] = []
        # By source: whether it has positions, and whether it has ended.
        self._sources: dict[str, tuple[bool, bool]] = {}

    def cut_source(self, reader: Reader) -> None:
        changes, step_id = self._writer.changes, self._writer.catalogs[reader.name].step_id
        for split in reader.moved_splits:
            if split in reader.positions:
                data = codec.encode((split, reader.positions[split]), reader.name, "position")
                changes.put(addresses.position(step_id, split), data)
            else:
                changes.delete(addresses.position(step_id, split))
        reader.moved_splits.clear()
        self._sources[reader.name] = bool(reader.positions), reader.ended

    def cut_task(self, task: Task, *, with_channels: bool, spill: Collection[StateTable] = ()) -> Iterator[None]:
        """Cuts at once, and returns the encoding still to be done. The task must not run until that is over."""
        task.moved = False
        held = {operator: self._cut_operator(operator, task) for operator in task.operators}
        queued = [
            (
                channel,
                channel.watermark,
                [element for element in channel.elements if not isinstance(element, Signal)],
            )
            for channel in (task.inputs.channels if with_channels else ())
        ]

        def encode() -> Iterator[None]:
            for channel, watermark, elements in queued:
                yield from self._encode_channel(channel, watermark, elements)
            for operator, batches in held.items():
                for batch in batches:
                    self._subtasks[operator]["held"].append(self._encode_batch(batch, operator.context.step))
                    yield
                before = self._writer.changes.bytes_put
                yield from operator.context.state.save(self._writer.changes, spill)
                self.state_bytes += self._writer.changes.bytes_put - before

        return encode()

    def store_output(self) -> Iterator[None]:
        """Adds the output that the cuts have sealed to the changes, once every task has been cut and encoded."""
        for committer in self._committers.values():
            for shipment in list(committer.outbox.shipments):
                # The committer may be reading one that is released.
                if not shipment.released and len(shipment.parcels) > _MOST_SMALL_PARCELS:
                    parcels, shipment.parcels = shipment.parcels, []
                    yield from _join_small(parcels, shipment.parcels, committer)
                for parcel in shipment.parcels:
                    self._store_parcel(parcel)
                    yield

    def complete(self) -> Manifest:
        """Adds the manifest to the changes, last of all."""
        writer = self._writer
        steps = {name: self._describe(step) for name, step in self._execution.plan.steps.items()}
        manifest = writer.manifest | {
            "format": FORMAT,
            "flow": self._execution.plan.graph.name,
            "checkpoint": self.id,
            "time_ms": self._execution.environment.clock.now_ms(),
            "finished": self.finished,
            "next_blob": writer.blobs.next_number,
            "steps": steps,
            "channels": self._channels,
        }
        writer.blobs.keep_only(blobs_of(manifest))
        writer.changes.put(addresses.MANIFEST, encode_manifest(manifest))
        return manifest

    def _cut_operator(self, operator: Operator, task: Task) -> list[Batch]:
        context = operator.context
        self._subtasks[operator] = StoredSubtask(
            input_watermark=task.inputs.watermark if operator is task.head else operator.watermark,
            watermark=operator.watermark,
            output_watermark=operator.outputs.watermark,
            has_state=not context.state.empty,
            held=[],
        )
        memo, scans = operator.memo(), context.state.scan_positions()
        data = codec.encode((memo, scans), context.step, "state") if memo is not None or scans else None
        self._writer.put_small(addresses.memo(context.state.scope.catalog.step_id, context.subtask), data)
        if isinstance(operator, StageOutput):
            self._committers[context.step].seal(operator.take_staged(), self.id)
        return operator.unfinished()

    def _encode_channel(self, channel: Channel, watermark: int, elements: list[Batch | int]) -> Iterator[None]:
        if not any(isinstance(element, Batch) for element in elements):
            return
        stored = StoredChannel(id=list(channel.id), watermark=watermark, elements=[])
        self._channels.append(stored)
        maker = channel.id.sender or channel.id.receiver
        for element in elements:
            stored["elements"].append(element if isinstance(element, int) else self._encode_batch(element, maker))
            yield

    def _encode_batch(self, batch: Batch, step: str) -> StoredBatch:
        before = self._writer.changes.bytes_put
        stored = self._writer.blobs.put_batch(batch, step)
        self.in_flight_bytes += self._writer.changes.bytes_put - before
        return stored

    def _describe(self, step: Step) -> StoredStep:
        catalog, committer = self._writer.catalogs[step.name], self._committers.get(step.name)
        has_position, ended = self._sources.get(step.name, (False, False))
        return StoredStep(
            id=catalog.step_id,
            kind=step.node.kind,
            definition=step.node.definition,
            heads_chain=step.heads_chain,
            tables=list(catalog.tables),
            subtasks=[self._subtasks[operator] for operator in self._execution.operators[step.name]],
            has_position=has_position if committer is None else committer.position is not None,
            ended=ended,
            outbox=None if committer is None else self._store_outbox(committer, catalog.step_id),
        )

    def _store_outbox(self, committer: Committer, step_id: int) -> StoredOutbox:
        committer.moved = False
        position = None if committer.position is None else codec.encode(committer.position, committer.step, "position")
        self._writer.put_small(addresses.step(step_id, addresses.SINK_POSITION), position)
        shipments = []
        for shipment in committer.outbox.shipments:
            batches = [self._store_parcel(parcel) for parcel in shipment.parcels]
            shipments.append(StoredShipment(checkpoint=shipment.checkpoint, marker=shipment.marker, batches=batches))
        return StoredOutbox(confirmed_marker=committer.confirmed_marker, shipments=shipments)

    def _store_parcel(self, parcel: EncodedBatch) -> StoredBatch:
        if parcel.blob is None:
            parcel.blob = self._writer.blobs.put(parcel.data)
        return StoredBatch(blob=parcel.blob, records=parcel.records)


def _join_small(parcels: list[EncodedBatch], joined: list[EncodedBatch], committer: Committer) -> Iterator[None]:
    records: list[object] = []
    size = 0

    def close() -> None:
        nonlocal records, size
        if records:
            joined.append(EncodedBatch(codec.encode(records, committer.step, "output"), len(records)))
            committer.outbox.resize(len(joined[-1].data) - size)
            records, size = [], 0

    for parcel in parcels:
        if len(parcel.data) < _SMALL_PARCEL_BYTES:
            records += codec.decode(parcel.data, committer.step)
            size += len(parcel.data)
        else:
            close()
            joined.append(parcel)
        if size >= _SMALL_PARCEL_BYTES:
            close()
        yield
    close()
