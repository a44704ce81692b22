"""Whether a partition's log still goes on from where the job is, and where to go on if it does not."""

from collections.abc import Iterable

from ..brokers import report_loss
from .cluster import EARLIEST, LATEST, Cluster, Position
from .partition import Partition
from .partition_data import PartitionData
from .protocol import NO_EPOCH
from .trouble import Trouble


class Losses:
    """A loss fails the job, or with `skip` is logged and moves the partition."""

    def __init__(self, cluster: Cluster, skip: bool) -> None:
        self._cluster = cluster
        self._skip = skip

    def report(self, partition: object, what: str) -> None:
        report_loss(partition, what, self._skip)

    def was_recreated(self, partition: Partition) -> bool:
        topic = self._cluster.topics.get(partition.place.topic)
        return topic is not None and topic.replaces(partition.topic_id)

    async def validate(self, partitions: Iterable[Partition]) -> None:
        """Asks each new leader how much of its forerunner's log it has, as in KIP-320."""
        changed, asked = {}, {}
        for partition in partitions:
            present = self._cluster.epoch(partition.place)
            if NO_EPOCH in (present, partition.leader_epoch):
                partition.leader_epoch = present
            elif present != partition.leader_epoch:
                changed[partition.place], asked[partition.place] = partition, partition.leader_epoch
        for place, (present, end) in (await self._cluster.epoch_ends(asked) if asked else {}).items():
            if present < asked[place]:
                await self._cluster.confirm_epoch(place, present)
            partition = changed[place]
            if partition.leader_epoch == asked[place] and not self.was_recreated(partition):
                if end.offset >= 0:
                    self._cut_back(partition, end)
                elif present < asked[place]:
                    self.report(place, f"is at leader epoch {present}, though this job has read at {asked[place]}")
                    partition.jump(partition.fetch_offset)
                partition.leader_epoch = present

    def check_order(self, partition: Partition, fetched: PartitionData) -> None:
        """`validate` cannot see a second unclean election bring back a log from before the first."""
        if fetched.batches and NO_EPOCH != fetched.epoch < partition.fetch_epoch:
            offset = partition.fetch_offset
            self.report(partition.place, f"has other messages before offset {offset} than this job has read")

    async def relocate(self, partition: Partition) -> None:
        """For a partition whose offset Kafka calls out of range."""
        place, cluster = partition.place, self._cluster
        cluster.doubt()
        await cluster.refresh()
        if self.was_recreated(partition):
            return
        first, last = (await cluster.offsets([place], EARLIEST))[place], (await cluster.offsets([place], LATEST))[place]
        if first <= partition.fetch_offset <= last:
            raise Trouble(f"Kafka could not find offset {partition.fetch_offset} of {place}")
        self.confine(partition, first, last)

    def confine(self, partition: Partition, first: int, last: int) -> None:
        """To the offsets that the log has."""
        offset = partition.fetch_offset
        if offset < first:
            if not partition.from_earliest:
                what = f"no longer has offsets {offset} to {first - 1}, which this job has not read"
                self.report(partition.place, what)
            partition.jump(first)
        self._cut_back(partition, Position(last))

    def _cut_back(self, partition: Partition, end: Position) -> None:
        offset, stop = partition.fetch_offset, partition.stop
        if end.offset < offset:
            self.report(partition.place, f"was cut back to offset {end.offset}, though this job is at {offset}")
            partition.jump(*end)
        elif stop is not None and end.offset < stop:
            self.report(partition.place, f"was cut back to offset {end.offset}, though this read ends at {stop}")
            partition.jump(offset, partition.fetch_epoch)  # So that the job hears of it, if this is the end.
        partition.end = min(partition.end, end.offset)
        partition.stop = None if stop is None else min(stop, end.offset)
