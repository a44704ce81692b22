"""The compacted topic in which each sink files the marker of its last transaction."""

import asyncio
from itertools import product

from aiokafka import errors

from flowlet import ConnectorError

from .cluster import EARLIEST, LATEST, Cluster, Position, TopicPartition
from .encoding import Message
from .partition_data import fetch
from .protocol import CreateTopicsRequest
from .topic_rules import read_rules
from .trouble import START_PATIENCE_SECONDS, Trouble, check

MARKER_TOPIC = "flowlet-markers"

_REPLICAS = 3
_BROKERS_DEFAULT = -1
# Only closed segments are compacted, and a sink's first start reads the whole topic.
_SEGMENT_BYTES = 4 << 20
_REFUSALS = (errors.PolicyViolationError, errors.InvalidConfigurationError, errors.InvalidReplicationFactorError)
_FIRST_STRETCH = 1000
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
        rules = (await read_rules(cluster, [topic])).get(topic)
        if rules is not None and "delete" in (policy := rules.cleanup_policy):
            raise ConnectorError(
                f"the marker topic {topic!r} has cleanup.policy={policy}, so a marker could expire: set it to compact"
            )

    async def read(self) -> str | None:
        """The last committed marker. Call it after the producer's start, which has ended its earlier transactions.

        It looks ever further back from the end, since a topic with large segments can be long.
        """
        cluster, place = self._cluster, self.place
        first, end = (await cluster.offsets([place], EARLIEST))[place], (await cluster.offsets([place], LATEST))[place]
        start, stretch, marker = end, _FIRST_STRETCH, None
        while marker is None and start > first:
            start, stretch = max(first, end - stretch), 8 * stretch
            marker = await self._last_between(start, end)
        return None if marker is None else marker.decode(errors="replace")

    async def _last_between(self, offset: int, end: int) -> bytes | None:
        """It follows the transactions itself, because a committed read would stop at another sink's open one."""
        cluster, place = self._cluster, self.place
        committed: bytes | None = None
        undecided: dict[int, bytes | None] = {}
        while offset < end:
            leader = cluster.leader(place)
            if leader is None:
                raise Trouble(f"Kafka's {place} has no leader")
            answers = await fetch(cluster, leader, {place: Position(offset)}, _FETCH_BYTES, 0, committed=False)
            if (fetched := answers.get(place)) is None:  # The request has waited out a quota.
                continue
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
        return committed

    async def _create(self) -> None:
        """Small clusters refuse three replicas, and hosted ones may refuse any choice of ours."""
        cluster, topic = self._cluster, self.place.topic
        counts = dict.fromkeys([_REPLICAS, min(_REPLICAS, len(cluster.brokers)), _BROKERS_DEFAULT])
        for replicas, sizes in product(counts, ([("segment.bytes", str(_SEGMENT_BYTES))], [])):
            wish = (topic, 1, replicas, (), [("cleanup.policy", "compact"), *sizes])
            request = CreateTopicsRequest([wish], cluster.config.request_timeout_ms, False)
            [(_, code, reason)] = (await cluster.ask_any(request)).topic_errors
            if errors.for_code(code) not in _REFUSALS:
                break
        if code and code != errors.TopicAlreadyExistsError.errno:
            kind = Trouble if errors.for_code(code).retriable else ConnectorError
            raise kind(
                f"Kafka did not create the marker topic {topic!r} ({reason}): create it with one partition and "
                "cleanup.policy=compact, or name another with marker_topic="
            )


def _is_commit(control_key: bytes) -> bool:
    """The key is a version and a type, of two bytes each."""
    return control_key[2:4] == b"\x00\x01"
