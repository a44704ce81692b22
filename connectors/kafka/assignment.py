"""Which partitions a source reads, and where each begins."""

import asyncio
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from flowlet import SourceContext

from .cluster import EARLIEST, LATEST, Cluster, Position, TopicPartition
from .group import Group
from .losses import Losses
from .markers import MARKER_TOPIC
from .options import Address
from .partition import Partition, place_of, split_of
from .protocol import NO_EPOCH
from .trouble import Trouble

# The position of this split holds the origins of all partitions, so that a checkpoint has either all or none.
# A partition's own position exists only once it has moved.
ORIGINS = "origins"


class Origin(NamedTuple):
    """It is stored as a plain tuple."""

    offset: int
    stop: int | None
    """The end of a bounded read."""
    topic_id: int
    epoch: int = NO_EPOCH
    """Of a leader whose log had the offset and the stop. Format 1 lacks it, and its positions are bare offsets."""


@dataclass(frozen=True)
class Subscription:
    topics: list[str] | re.Pattern[str]
    start: Literal["earliest", "latest", "group"] | int
    bounded: bool
    skip_lost: bool


class Assignment:
    def __init__(
        self, subscription: Subscription, cluster: Cluster, group: Group | None, context: SourceContext
    ) -> None:
        self.partitions: dict[TopicPartition, Partition] = {}
        """The source removes those that have finished."""
        self.losses = Losses(cluster, subscription.skip_lost)
        self.bounded = subscription.bounded
        self._origins = _origins_in(context.positions)
        self._subscription = subscription
        self._cluster = cluster
        self._group = group
        self._context = context
        self._places: dict[str, TopicPartition] = {}
        self._adopting = asyncio.Lock()

    def positions(self, positions: Mapping[str, Any]) -> dict[TopicPartition, Position]:
        """What a checkpoint's positions say about each partition."""
        origins, places = _origins_in(positions), self._places
        return {places[split]: _position(positions.get(split), origins[split]) for split in origins.keys() & places}

    async def begin(self) -> None:
        places = self._subscribed()
        if self.bounded and any(origin.stop is not None for origin in self._origins.values()):
            places = [place for place in places if split_of(place) in self._origins]
            self._miss_deleted()
        # `start` is for topics that the job meets for the first time. What has appeared since is read in full.
        topics, fresh = self._subscription.topics, ORIGINS not in self._context.positions
        known = self._known_topics()
        starting = [place for place in places if fresh or (isinstance(topics, list) and place.topic not in known)]
        await self._adopt(places, await self._starts(starting))
        self._store(self._origins)  # Even none, so that a pattern's first topics count as having appeared since.

    async def update(self) -> None:
        """Follows the cluster's metadata, and the ends of the partitions."""
        for partition in list(self.partitions.values()):
            if self._is_gone(partition):
                if partition.has_unfetched:
                    self._lose_deleted(partition.place, partition.fetch_offset)
                if not partition.all_fetched:
                    partition.stop = partition.fetch_offset
                    partition.jump(partition.stop)
            elif self.losses.was_recreated(partition) and not partition.buffer:
                await self._adopt([partition.place], {})
        if not self.bounded:
            await self._adopt_new()
        growing = {place: partition for place, partition in self.partitions.items() if partition.stop is None}
        for place, end in (await self._ends(list(growing))).items():
            if not self.losses.was_recreated(growing[place]):
                growing[place].end = max(growing[place].end, end)

    async def relist(self, broker: Address | None = None) -> None:
        """When it returns, every partition that the topics had at the call holds the watermark back."""
        sizes = self._sizes()
        if sizes and await self._cluster.has_grown(broker, sizes):
            self._cluster.doubt()
            await self._cluster.refresh()
            await self._adopt_new()
            if sizes == self._sizes():
                raise Trouble("Kafka has a new partition of which not all its brokers know yet")

    def _is_gone(self, partition: Partition) -> bool:
        """A topic that the job has by name is waited for, but it may come back with fewer partitions."""
        if partition.place.topic not in self._cluster.topics:
            return isinstance(self._subscription.topics, re.Pattern)
        return self.losses.was_recreated(partition) and not self._cluster.has(partition.place)

    def _sizes(self) -> Counter[str]:
        return Counter(place.topic for place in self.partitions)

    def _known_topics(self) -> set[str]:
        return {place_of(split).topic for split in self._origins}

    def _matches(self, name: str) -> bool:
        topics = self._subscription.topics
        return name in topics if isinstance(topics, list) else bool(topics.fullmatch(name)) and name != MARKER_TOPIC

    def _subscribed(self) -> list[TopicPartition]:
        wanted, topics = self._subscription.topics, self._cluster.topics
        if isinstance(wanted, re.Pattern):
            wanted = [name for name in topics if self._matches(name) and not topics[name].internal]
        found = [name for name in sorted(wanted) if name in topics]
        return [TopicPartition(name, number) for name in found for number in range(len(topics[name].leaders))]

    async def _starts(self, places: list[TopicPartition]) -> dict[TopicPartition, Position]:
        """A partition that is left out starts at its beginning."""
        start = self._subscription.start
        if start == "earliest" or not places:
            return {}
        if start == "group":
            assert self._group is not None
            return await self._group.committed(places)
        # The ends come first, so that a message written between the two requests is not passed over.
        offsets = await self._ends(places)
        if start != "latest":
            offsets |= {place: at for place, at in (await self._cluster.offsets(places, start)).items() if at >= 0}
        return {place: Position(offset, self._cluster.epoch(place)) for place, offset in offsets.items()}

    async def _ends(self, places: list[TopicPartition]) -> dict[TopicPartition, int]:
        return await self._cluster.offsets(places, LATEST, committed=self._cluster.config.read_committed)

    async def _adopt_new(self) -> None:
        async with self._adopting:  # A partition that is adopted twice would be read twice.
            await self._adopt([place for place in self._subscribed() if place not in self.partitions], {})

    async def _adopt(self, places: list[TopicPartition], starts: Mapping[TopicPartition, Position]) -> None:
        """It changes nothing until Kafka has answered every request."""
        if not places:
            return
        cluster, known = self._cluster, self._known_topics()
        resumed = [self._resume(place, starts.get(place), known) for place in places]
        firsts, ends = await cluster.offsets(places, EARLIEST), await self._ends(places)
        lasts = await cluster.offsets(places, LATEST)
        # After the offsets, so that the epochs which it leaves hold for them too.
        await self.losses.validate(partition for partition, _ in resumed if not partition.finished)
        origins = dict(self._origins)
        for partition, origin in resumed:
            place, split = partition.place, partition.split
            if partition.from_earliest:
                partition.offset = partition.fetch_offset = firsts[place]
            if origin is None and split in self._context.positions:
                self._context.forget_split(split)
            first, partition.end = partition.offset if origin is None else origin.offset, ends[place]
            if not partition.finished:
                self.losses.confine(partition, firsts[place], lasts[place])
            if partition.buffer:  # A loss has moved it, which must be stored together with the new epoch.
                self._context.set_position(split, (partition.fetch_offset, partition.fetch_epoch))
            if self.bounded:
                partition.stop = max(partition.fetch_offset, ends[place] if partition.stop is None else partition.stop)
            if partition.finished and not partition.buffer:
                partition.jump(partition.offset, partition.epoch)  # So that the job hears of it.
            origins[split] = Origin(first, partition.stop, partition.topic_id, partition.leader_epoch)
            self.partitions[place], self._places[split] = partition, place
            self._context.add_split(split)
        self._store(origins)

    def _resume(
        self, place: TopicPartition, start: Position | None, known: set[str]
    ) -> tuple[Partition, Origin | None]:
        """A partition where the job left it, with its origin, or else where it is to begin."""
        topic, split = self._cluster.topic(place.topic), split_of(place)
        origin, stored = self._origins.get(split), self._context.positions.get(split)
        if origin is None or topic.replaces(origin.topic_id):
            if origin is not None:
                offset = _position(stored, origin).offset
                self.losses.report(place, f"was deleted and created again after it had been read up to offset {offset}")
            offset, epoch = start or Position(0)
            partition = Partition(place, topic.id, Position(offset), epoch)
            # A partition that was added to a topic of the job's began at 0, and all of it is to be read.
            partition.from_earliest = start is None and (origin is not None or place.topic not in known)
            return partition, None
        offset, epoch = _position(stored, origin)
        last_batch = epoch if isinstance(stored, tuple) else NO_EPOCH
        partition = Partition(place, topic.id, Position(offset, last_batch), epoch)
        if self.bounded and origin.stop is not None:
            partition.stop, partition.leader_epoch = origin.stop, origin.epoch
        return partition, origin

    def _miss_deleted(self) -> None:
        """A bounded read knows how much of a pattern's topic was left when it was deleted."""
        for split, origin in self._origins.items():
            place, offset = place_of(split), _position(self._context.positions.get(split), origin).offset
            if offset < (origin.stop or 0) and self._matches(place.topic) and place.topic not in self._cluster.topics:
                self._lose_deleted(place, offset)

    def _lose_deleted(self, place: TopicPartition, offset: int) -> None:
        self.losses.report(place, f"was deleted with offsets from {offset} unread")

    def _store(self, origins: dict[str, Origin]) -> None:
        self._origins = origins
        if origins != self._context.positions.get(ORIGINS):
            self._context.set_position(ORIGINS, {split: tuple(origin) for split, origin in origins.items()})
            self._context.request_checkpoint()


def _origins_in(positions: Mapping[str, Any]) -> dict[str, Origin]:
    return {split: Origin(*origin) for split, origin in positions.get(ORIGINS, {}).items()}


def _position(stored: tuple[int, int] | int | None, origin: Origin) -> Position:
    if isinstance(stored, tuple):
        return Position(*stored)
    return Position(origin.offset if stored is None else stored, origin.epoch)
