"""A stretch of one partition's log, which Kafka's answer to a fetch calls PartitionData."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from aiokafka.errors import CorruptRecordException
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.record.memory_records import MemoryRecords

from .cluster import Cluster, TopicPartition, by_partition, by_topic
from .options import Address


@dataclass(slots=True)
class PartitionData:
    error_code: int
    end: int
    """Where the partition ends for this reader."""
    size: int
    batches: list[Any]
    """Whole record batches. The first may begin before the offset that was asked for."""
    aborted: list[tuple[int, int]]
    """The producer and first offset of each aborted transaction."""

    def visible_batches(self, check_crcs: bool) -> Iterator[Any]:
        """Leaves out what was aborted, and the batches that end transactions."""
        upcoming = sorted(self.aborted, key=lambda transaction: -transaction[1])
        aborting = set()
        for batch in self.batches:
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
    offsets: dict[TopicPartition, int],
    each_bytes: int,
    wait_ms: int,
    committed: bool,
) -> dict[TopicPartition, PartitionData]:
    """Only the first partition with data is sure to get a batch that is larger than `each_bytes`."""
    config = cluster.config
    topics = by_topic((place, offset, each_bytes) for place, offset in offsets.items())
    request = FetchRequest(wait_ms, config.fetch_min_bytes, config.fetch_max_bytes, committed, topics)
    response = await cluster.request(leader, request, wait_ms)
    answers = {}
    for place, code, highwater, stable, _, aborted, *_, data in by_partition(response.topics):
        batches: list[Any] = list(iter(MemoryRecords(data).next_batch, None)) if data else []
        end = stable if committed else highwater
        answers[place] = PartitionData(code, end, len(data or b""), batches, aborted or [])
    return answers
