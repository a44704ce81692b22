"""The compacted topic in which each sink files the marker of its last transaction."""

import asyncio

from aiokafka import errors
from aiokafka.protocol.admin import CreateTopicsRequest

from flowlet import ConnectorError

from .cluster import EARLIEST, LATEST, Cluster, TopicPartition
from .encoding import Message
from .partition_data import fetch
from .topic_rules import read_rules
from .trouble import START_PATIENCE_SECONDS, Trouble, check

MARKER_TOPIC = "flowlet-markers"

_MOST_REPLICAS = 3
# Only closed segments are compacted, and a start reads the whole topic.
_SETTINGS = [("cleanup.policy", "compact"), ("segment.bytes", str(4 << 20))]
# Small enough to be scanned in about a millisecond.
_FETCH_BYTES = 64 << 10


class Markers:
    def __init__(self, cluster: Cluster, topic: str, key: str) -> None:
        self.place = TopicPartition(topic, 0)
        self._cluster = cluster
        self._key = key.encode()

    def message(self, marker: str) -> Message:
        return self.place.topic, self._key, marker.encode(), None, None

    async def prepare(self) -> None:
        cluster, topic = self._cluster, self.place.topic
        if topic not in cluster.topics:
            await self._create()
            await cluster.await_topics([topic], START_PATIENCE_SECONDS)
        policy = (await read_rules(cluster, [topic]))[topic].cleanup_policy
        if "delete" in policy:
            raise ConnectorError(
                f"the marker topic {topic!r} has cleanup.policy={policy}, so a marker could expire: set it to compact"
            )

    async def read(self) -> str | None:
        """The last committed marker. Call it after the producer's start, which has ended its earlier transactions.

        It reads uncommitted and follows the transactions itself, because a committed read would stop at any
        other job's open transaction.
        """
        cluster, place = self._cluster, self.place
        offset, end = (await cluster.offsets([place], EARLIEST))[place], (await cluster.offsets([place], LATEST))[place]
        committed: bytes | None = None
        undecided: dict[int, bytes | None] = {}
        while offset < end:
            leader = cluster.leader(place)
            if leader is None:
                raise Trouble(f"Kafka's {place} has no leader")
            fetched = (await fetch(cluster, leader, {place: offset}, _FETCH_BYTES, 0, committed=False))[place]
            check(fetched.error_code, f"read the marker topic {place.topic!r}")
            if not fetched.batches:
                raise Trouble(f"Kafka returned nothing at offset {offset} of {place}")
            for batch in fetched.batches:
                for message in batch:
                    if not batch.is_control_batch and message.key == self._key:
                        undecided[batch.producer_id] = message.value
                    if batch.producer_id in undecided and (batch.is_control_batch or not batch.is_transactional):
                        value = undecided.pop(batch.producer_id)
                        if not batch.is_control_batch or _is_commit(message.key):
                            committed = value
            offset = fetched.batches[-1].next_offset
            await asyncio.sleep(0)
        if undecided:
            raise Trouble(f"another producer is writing this sink's marker to {place.topic!r}")
        return None if committed is None else committed.decode(errors="replace")

    async def _create(self) -> None:
        topic, replicas = self.place.topic, min(_MOST_REPLICAS, len(self._cluster.brokers))
        timeout_ms = self._cluster.config.request_timeout_ms
        request = CreateTopicsRequest([(topic, 1, replicas, [], _SETTINGS)], timeout_ms, False)
        [(_, code, reason)] = (await self._cluster.ask_any(request)).topic_errors
        if code and code != errors.TopicAlreadyExistsError.errno:
            kind = Trouble if errors.for_code(code).retriable else ConnectorError
            raise kind(
                f"Kafka did not create the marker topic {topic!r} ({reason}): create it with one partition and "
                "cleanup.policy=compact, or name another with marker_topic="
            )


def _is_commit(control_key: bytes) -> bool:
    """The key is a version and a type, of two bytes each."""
    return control_key[2:4] == b"\x00\x01"
