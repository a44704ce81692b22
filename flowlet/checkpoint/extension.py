"""Confirms an inbox's records without storing state: the last checkpoint again, with them in flight."""

from flowlet.delivery.outbox import EncodedBatch
from flowlet.embedding.inbox import Inbox
from flowlet.runtime.execution import Execution
from flowlet.runtime.reader import Reader
from flowlet.runtime.task import Task
from flowlet.runtime.upstream import Upstream

from .manifest import Manifest, StoredChannel
from .pending import encode_source
from .writer import CheckpointWriter

# They bound the work that a recovery repeats, the size of the manifest, and how long output waits for its checkpoint.
_LONGEST_SECONDS = 1.0
_MOST_BATCHES = 128
_MOST_RECORDS = 16_384
_MOST_BYTES = 4 << 20


class Extender:
    """Knows whether the last checkpoint can be extended, and makes the manifest that does so.

    An extension is a state that the job could have been in, had its tasks been slow. Its cost follows the records
    alone. A recovery runs them again at full speed, so it is only for steps to which it cannot matter when they come.

    It releases no output. Its figures show no state bytes, and all the added records as in flight.
    """

    def __init__(self, execution: Execution, writer: CheckpointWriter) -> None:
        self._execution = execution
        self._writer = writer
        self._stopwatch = execution.environment.clock.stopwatch
        allowed = writer.options.mode == "unaligned" and writer.options.interval is not None
        inboxes = [reader for reader in execution.readers.values() if allowed and isinstance(reader.source, Inbox)]
        # Each with the tasks that its records reach.
        self._readers: dict[Reader, list[Task]] = {}
        for reader in inboxes:
            tasks = [task for task in execution.tasks if reader.task in Upstream(task, execution.readers).tasks]
            if all(len(task.inputs.channels) == 1 or self._gathers_dead_letters(task) for task in tasks):
                self._readers[reader] = tasks
        self._cut_at = 0.0
        self._batches = self._records = self._bytes = 0

    @property
    def ms_left(self) -> int:
        """Until the tasks must be cut again, if the last cut has been extended."""
        return round(1000 * (self._cut_at + _LONGEST_SECONDS - self._stopwatch()))

    def note_cut(self) -> None:
        """All tasks are being cut at once."""
        self._cut_at = self._stopwatch()
        self._batches = self._records = self._bytes = 0
        for reader in self._readers:
            reader.input_log.begin(not self._follows_clock(reader))

    def can_serve(self, makers: set[str | None]) -> bool:
        """Those of a demand. The caller knows that the checkpoint of the last cut is durable."""
        within = self._batches < _MOST_BATCHES and self._records < _MOST_RECORDS and self._bytes < _MOST_BYTES
        return (
            within
            and self.ms_left > 0
            and not self._writer.changes
            and bool(makers)
            and all(name is not None and self._has_all_of(self._execution.readers[name]) for name in makers)
        )

    def extend(self, sources: set[str]) -> Manifest:
        writer, last = self._writer, self._writer.manifest
        channels, steps = {tuple(each["id"]): each for each in last["channels"]}, last["steps"].copy()
        for name in sorted(sources):
            reader = self._execution.readers[name]
            place = reader.channel.id
            channel = channels.get(place) or StoredChannel(id=[*place], watermark=reader.channel.watermark, elements=[])
            added = []
            for data, records in reader.input_log.take():
                added.append(writer.blobs.put_output(EncodedBatch(data, records)))
                self._batches, self._records = self._batches + 1, self._records + records
                self._bytes += len(data)
            channels[place] = channel | {"elements": [*channel["elements"], *added]}
            steps[name] = steps[name] | {"has_position": True}
            encode_source(writer, name, reader.progress.positions, reader.progress.positions)
        return last | {
            "checkpoint": last["checkpoint"] + 1,
            "next_blob": writer.blobs.next_number,
            "steps": steps,
            "channels": list(channels.values()),
        }

    def _has_all_of(self, reader: Reader) -> bool:
        return bool(reader.input_log.batches) and not reader.ended and not self._follows_clock(reader)

    def _follows_clock(self, reader: Reader) -> bool:
        return any(task.head.follows_clock() for task in self._readers[reader])

    def _gathers_dead_letters(self, task: Task) -> bool:
        return self._execution.plan.steps[task.head.context.step].node.kind == "dead_letters"
