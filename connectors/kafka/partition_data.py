"""A stretch of one partition's log, which Kafka's answer to a fetch calls PartitionData."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from aiokafka.errors import CorruptRecordException

from .batches import bodies, first_epoch, read_batches, read_slowly
from .cluster import Cluster, Position, TopicPartition, by_partition, by_topic
from .options import Address
from .protocol import FetchRequest

_NOT_A_FOLLOWER = -1


@dataclass(slots=True)
class PartitionData:
    error_code: int
    end: int
    """Where the partition ends for this reader."""
    epoch: int
    """Of the leader that wrote these batches. Those of a later one are left for the next fetch."""
    data: bytes
    batches: list[Any]
    """Whole record batches. The first may begin before the offset that was asked for."""
    aborted: list[tuple[int, int]]
    """The producer and first offset of each aborted transaction."""

    def messages(self, check_crcs: bool, *, slowly: bool = False) -> Iterator[Any]:
        """`slowly` begins anew, and also reads what the quick way fails on."""
        if not slowly:
            return chain.from_iterable(self._visible(self.batches, check_crcs))
        body_of = dict(zip(read_batches(self.data), bodies(self.data)))
        visible = self._visible(list(body_of), check_crcs)
        return chain.from_iterable(read_slowly(batch, body_of[batch]) for batch in visible)

    def _visible(self, batches: list[Any], check_crcs: bool) -> Iterator[Any]:
        """Leaves out what was aborted, and the batches that end transactions."""
        upcoming = sorted(self.aborted, key=lambda transaction: -transaction[1])
        aborting = set()
        for batch in batches:
            if check_crcs and not batch.validate_crc():
                raise CorruptRecordException("a batch does not match its checksum")
            while upcoming and upcoming[-1][1] < batch.next_offset:
                aborting.add(upcoming.pop()[0])
            if batch.is_control_batch:
                # Not opened, since compaction can have emptied it. It ends its producer's transaction either way.
                aborting.discard(batch.producer_id)
            elif not (batch.is_transactional and batch.producer_id in aborting):
                yield batch


async def fetch(
    cluster: Cluster,
    leader: Address,
    positions: Mapping[TopicPartition, Position],
    each_bytes: int,
    wait_ms: int,
    committed: bool,
) -> dict[TopicPartition, PartitionData]:
    """Only the first partition with data is sure to get a batch that is larger than `each_bytes`.

    A leader refuses a position of another epoch than its own. Past a quota, it answers for no partition.
    """
    config = cluster.config
    topics = by_topic((place, at.epoch, at.offset, _NOT_A_FOLLOWER, each_bytes) for place, at in positions.items())
    request = FetchRequest(wait_ms, config.fetch_min_bytes, config.fetch_max_bytes, committed, topics)
    response = await cluster.request(leader, request, wait_ms)
    answers = {}
    for place, code, highwater, stable, _, aborted, data in by_partition(response.topics):
        epoch, data = first_epoch(data or b"")
        batches = read_batches(data) if data else []
        answers[place] = PartitionData(code, stable if committed else highwater, epoch, data, batches, aborted or [])
    return answers
