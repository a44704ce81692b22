"""Which broker leads what, and requests that go by that."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiokafka.errors import UnknownTopicOrPartitionError

from flowlet import ConnectorError

from ..outages import Health
from ..typevars import R
from ..waiting import together
from .connections import Connections
from .options import Address, Config
from .protocol import (
    NO_EPOCH,
    FindCoordinatorRequest,
    ListOffsetsRequest,
    MetadataRequest,
    OffsetForLeaderEpochRequest,
    Request,
)
from .trouble import START_PATIENCE_SECONDS, TokenTrouble, Trouble, check, combined, first

EARLIEST = -2
LATEST = -1

# A topic that has just been created takes a moment to reach every broker.
_NEW_TOPIC_SECONDS = 1.5


class TopicPartition(NamedTuple):
    topic: str
    partition: int

    def __str__(self) -> str:
        return f"topic {self.topic!r}, partition {self.partition}"


class Position(NamedTuple):
    """An offset means something only in the log of one leader, since the next can have other messages there."""

    offset: int
    epoch: int = NO_EPOCH


@dataclass(frozen=True)
class Topic:
    id: int
    """It changes when the topic is deleted and created again. 0 before Kafka 2.8."""
    internal: bool
    leaders: list[int]
    epochs: list[int]
    """Each rises when its partition gets another leader. NO_EPOCH before Kafka 2.8."""

    def replaces(self, former_id: int) -> bool:
        return bool(self.id and former_id) and self.id != former_id


def by_topic(rows: Iterable[tuple[TopicPartition, *tuple[Any, ...]]]) -> list[tuple[str, list[Any]]]:
    """The shape that requests take: for each topic, rows that begin with the partition's number."""
    topics = defaultdict(list)
    for (topic, number), *rest in rows:
        topics[topic].append((number, *rest) if rest else number)
    return list(topics.items())


def by_partition(topics: Iterable[tuple[str, list[Any]]]) -> list[tuple[Any, ...]]:
    """The reverse, for responses."""
    return [(TopicPartition(topic, number), *rest) for topic, rows in topics for number, *rest in rows]


class Cluster:
    """One connector's view of Kafka. It follows the topics in `wanted`, or all if that is None."""

    def __init__(self, config: Config, wanted: list[str] | None, report: Callable[[str | None], None]) -> None:
        self.config = config
        self.wanted = wanted
        self.health = Health(report)
        self.topics: dict[str, Topic] = {}
        self.brokers: dict[int, Address] = {}
        self._controller = -1
        self._connections = Connections(config, self.health)
        self._refreshing = asyncio.Lock()
        self._fresh_until = 0.0
        self.request = self._connections.request
        self.close = self._connections.close

    async def connect(self, required: Iterable[str]) -> None:
        await self.health.persist("Kafka", self._bootstrap, START_PATIENCE_SECONDS)
        await self.await_topics(required, _NEW_TOPIC_SECONDS)

    async def await_topics(self, names: Iterable[str], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while missing := [name for name in names if name not in self.topics]:
            if time.monotonic() > deadline:
                raise ConnectorError(self._lacks(missing))
            await asyncio.sleep(0.05)
            self.doubt()
            await self.refresh()

    async def persist(self, attempt: Callable[[], Awaitable[R]], patience: float = math.inf) -> R:
        """Repeats a call through trouble, each time with fresh metadata."""

        async def informed_attempt() -> R:
            try:
                await self.refresh()
                return await attempt()
            except Trouble:
                self.doubt()
                raise

        return await self.health.persist("Kafka", informed_attempt, patience)

    def doubt(self) -> None:
        self._fresh_until = 0.0

    async def refresh(self) -> None:
        """Fetches the metadata if it is old or in doubt."""
        async with self._refreshing:
            if time.monotonic() >= self._fresh_until:
                self._learn((await self.ask_any(MetadataRequest(self.wanted))).to_object())

    def topic(self, name: str) -> Topic:
        if name not in self.topics:
            raise Trouble(self._lacks([name]))
        return self.topics[name]

    def has(self, place: TopicPartition) -> bool:
        return place.topic in self.topics and place.partition < len(self.topics[place.topic].leaders)

    def leader(self, place: TopicPartition) -> Address | None:
        return self.brokers.get(self.topics[place.topic].leaders[place.partition]) if self.has(place) else None

    def epoch(self, place: TopicPartition) -> int:
        return self.topics[place.topic].epochs[place.partition] if self.has(place) else NO_EPOCH

    async def has_grown(self, broker: Address | None, sizes: Mapping[str, int]) -> bool:
        """Whether one of these topics has more partitions by now. It asks about no others, whatever is `wanted`."""
        request = MetadataRequest(list(sizes))
        response = await (self.ask_any(request) if broker is None else self.request(broker, request))
        return any(len(topic["partitions"]) > sizes[topic["topic"]] for topic in response.to_object()["topics"])

    async def confirm_epoch(self, place: TopicPartition, believed: int) -> None:
        """Raises unless every broker agrees. A leader that is cut off from its controller goes on as if it led."""
        for address in list(self.brokers.values()):
            self._learn((await self.request(address, MetadataRequest(self.wanted))).to_object())
            if self.epoch(place) != believed:
                raise Trouble(f"Kafka's brokers disagree on the leader of {place}")

    async def ask_any(self, request: Request[Any]) -> Any:
        """The controller is asked first, since older clusters let only it create topics."""
        troubles = []
        known = [self.brokers[node] for node in sorted(self.brokers, key=lambda node: node != self._controller)]
        for address in dict.fromkeys([*known, *self.config.addresses]):
            try:
                return await self.request(address, request)
            except Trouble as trouble:
                troubles.append(trouble)
        raise combined(troubles) from troubles[0]

    async def ask_leaders(
        self, places: Iterable[TopicPartition], ask: Callable[[Address, list[TopicPartition]], Awaitable[object]]
    ) -> None:
        led: defaultdict[Address | None, list[TopicPartition]] = defaultdict(list)
        for place in places:
            led[self.leader(place)].append(place)
        await together(ask(leader, own) for leader, own in led.items() if leader is not None)
        for place in led[None]:
            self.topic(place.topic)
            raise Trouble(f"Kafka's {place} has no leader")

    async def offsets(
        self, places: Iterable[TopicPartition], at_ms: int, *, committed: bool = False
    ) -> dict[TopicPartition, int]:
        """The first offset at or after a time, or -1. With `committed`, LATEST is before any open transaction."""
        found = {}

        async def ask(leader: Address, own: list[TopicPartition]) -> None:
            request = ListOffsetsRequest(committed, by_topic((place, self.epoch(place), at_ms) for place in own))
            for place, code, _, offset, *_ in by_partition((await self.request(leader, request)).topics):
                check(code, f"find the offsets of {place}")
                found[place] = offset

        await self.ask_leaders(places, ask)
        return found

    async def epoch_ends(self, asked: Mapping[TopicPartition, int]) -> dict[TopicPartition, tuple[int, Position]]:
        """The present leader's epoch, and where its log ends what was written up to the asked epoch, or -1."""
        found = {}

        async def ask(leader: Address, own: list[TopicPartition]) -> None:
            present = {place: self.epoch(place) for place in own}
            request = OffsetForLeaderEpochRequest(by_topic((place, present[place], asked[place]) for place in own))
            for topic, rows in (await self.request(leader, request)).topics:
                for code, number, epoch, end in rows:
                    place = TopicPartition(topic, number)
                    check(code, f"compare the log of {place} with what was read")
                    found[place] = present[place], Position(end, epoch)

        await self.ask_leaders(asked, ask)
        return found

    async def coordinator(self, key: str, *, of_transaction: bool) -> Address:
        response = await self.ask_any(FindCoordinatorRequest(key, of_transaction))
        check(response.error_code, f"use the {'transactional id' if of_transaction else 'group'} {key!r}")
        return response.host, response.port

    async def _bootstrap(self) -> None:
        """All addresses are asked at once, so that silent ones neither add up nor delay a good one."""
        try:
            request = MetadataRequest(self.wanted)
            self._learn((await first(self.request(each, request) for each in self.config.addresses)).to_object())
        except TokenTrouble:
            raise
        except Trouble as trouble:
            raise ConnectorError(f"{trouble}. Check the brokers' addresses, and security_protocol in config") from None

    def _learn(self, metadata: Mapping[str, Any]) -> None:
        topics = {}
        for topic in metadata["topics"]:
            if topic["error_code"] != UnknownTopicOrPartitionError.errno:
                check(topic["error_code"], f"describe the topic {topic['topic']!r}")
                partitions = sorted(topic["partitions"], key=lambda each: each["partition"])
                leaders = [each["leader"] for each in partitions]
                epochs = [each.get("leader_epoch", NO_EPOCH) for each in partitions]
                identity = (topic.get("id_high", 0) << 64) + topic.get("id_low", 0)
                topics[topic["topic"]] = Topic(identity, topic["is_internal"], leaders, epochs)
        if not metadata["brokers"]:
            raise Trouble(f"Kafka at {self.config.brokers} has no broker that is ready")
        self.brokers = {broker["node_id"]: (broker["host"], broker["port"]) for broker in metadata["brokers"]}
        self.topics, self._controller = topics, metadata["controller_id"]
        self._fresh_until = time.monotonic() + self.config.metadata_max_age_ms / 1000

    def _lacks(self, names: list[str]) -> str:
        return f"Kafka at {self.config.brokers} has no topic {' and no '.join(map(repr, names))}: create it first"
