"""Which partitions a source reads, where each begins, and what happens when messages are gone."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from flowlet import SourceContext

from ..brokers import report_loss
from .cluster import EARLIEST, LATEST, Cluster, TopicPartition
from .group import Group
from .markers import MARKER_TOPIC
from .partition import Partition, split_of
from .trouble import Trouble

# The position of this split holds the origins of all partitions, so that a checkpoint has either all or none.
# A partition's own position, an offset, exists only once it has moved.
ORIGINS = "origins"

Origin = tuple[int, int | None, int]
"""The first offset, the end of a bounded read, and the topic's id."""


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
        self._origins: dict[str, Origin] = context.positions.get(ORIGINS, {})
        """Replaced and never changed, since the job owns a position once it has it."""
        self._subscription = subscription
        self._cluster = cluster
        self._group = group
        self._context = context
        self._places: dict[str, TopicPartition] = {}

    def offsets(self, positions: Mapping[str, object]) -> dict[TopicPartition, int]:
        """What a checkpoint's positions say about each partition."""
        origins = positions.get(ORIGINS)
        firsts = {split: origin[0] for split, origin in origins.items()} if isinstance(origins, dict) else {}
        offsets = {place: positions.get(split, firsts.get(split)) for split, place in self._places.items()}
        return {place: offset for place, offset in offsets.items() if isinstance(offset, int)}

    async def begin(self) -> None:
        places = self._subscribed()
        if self._subscription.bounded and any(stop is not None for _, stop, _ in self._origins.values()):
            places = [place for place in places if split_of(place) in self._origins]
        # `start` is for topics that the job meets for the first time. What has appeared since is read in full.
        topics, fresh = self._subscription.topics, ORIGINS not in self._context.positions
        known = {split.rpartition("-")[0] for split in self._origins}
        starting = [place for place in places if fresh or (isinstance(topics, list) and place.topic not in known)]
        await self._adopt(places, await self._starts(starting))
        self._store(self._origins)  # Even none, so that a pattern's first topics count as having appeared since.

    async def update(self) -> None:
        """Follows the cluster's metadata, and the ends of the partitions."""
        for partition in list(self.partitions.values()):
            topic = self._cluster.topics.get(partition.place.topic)
            if topic is None and isinstance(self._subscription.topics, re.Pattern) and not partition.all_fetched:
                if partition.has_unfetched:
                    self._lose(partition.place, f"was deleted with offsets from {partition.fetch_offset} unread")
                partition.stop = partition.fetch_offset
                partition.jump(partition.stop)
            elif self.was_recreated(partition) and not partition.buffer:
                await self._adopt([partition.place], {})
        if not self._subscription.bounded:
            await self._adopt([place for place in self._subscribed() if place not in self.partitions], {})
        growing = {place: partition for place, partition in self.partitions.items() if partition.stop is None}
        for place, end in (await self._ends(list(growing))).items():
            if not self.was_recreated(growing[place]):
                growing[place].end = max(growing[place].end, end)

    def was_recreated(self, partition: Partition) -> bool:
        topic = self._cluster.topics.get(partition.place.topic)
        return topic is not None and _differ(topic.id, partition.topic_id)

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
        partition.jump(first if partition.from_earliest else self._within(place, partition.fetch_offset, first, last))
        partition.end = min(partition.end, last)
        if partition.stop is not None:
            partition.stop = min(partition.stop, last)

    def _subscribed(self) -> list[TopicPartition]:
        wanted, topics = self._subscription.topics, self._cluster.topics
        if isinstance(wanted, re.Pattern):
            pattern = wanted
            wanted = [n for n in topics if pattern.fullmatch(n) and not topics[n].internal and n != MARKER_TOPIC]
        found = [name for name in sorted(wanted) if name in topics]
        return [TopicPartition(name, number) for name in found for number in range(len(topics[name].leaders))]

    async def _starts(self, places: list[TopicPartition]) -> dict[TopicPartition, int]:
        """A partition that is left out starts at its beginning."""
        start = self._subscription.start
        if start == "earliest" or not places:
            return {}
        if start == "group":
            assert self._group is not None
            return await self._group.committed(places)
        # The ends come first, so that a message written between the two requests is not passed over.
        ends = await self._ends(places)
        found = {} if start == "latest" else await self._cluster.offsets(places, start)
        return ends | {place: offset for place, offset in found.items() if offset >= 0}

    async def _ends(self, places: list[TopicPartition]) -> dict[TopicPartition, int]:
        return await self._cluster.offsets(places, LATEST, committed=self._cluster.config.read_committed)

    async def _adopt(self, places: list[TopicPartition], starts: Mapping[TopicPartition, int]) -> None:
        if not places:
            return
        ids = {place: self._cluster.topic(place.topic).id for place in places}
        firsts, ends = await self._cluster.offsets(places, EARLIEST), await self._ends(places)
        lasts = await self._cluster.offsets(places, LATEST)
        origins = dict(self._origins)
        for place in places:
            split, first, end = split_of(place), firsts[place], ends[place]
            origin, stop, topic_id = origins.get(split) or (starts.get(place, first), None, ids[place])
            offset = self._context.positions.get(split, origin)
            if _differ(topic_id, ids[place]):
                self._lose(place, f"was deleted and created again after it had been read up to offset {offset}")
                self._context.forget_split(split)
                origin, offset, stop = first, first, None
            stop = None if not self._subscription.bounded else end if stop is None else min(stop, lasts[place])
            if stop is None or offset != stop:
                offset = self._within(place, offset, first, lasts[place])
            if stop is not None:
                stop = max(stop, offset)
            partition = Partition(place, ids[place], offset, end, stop)
            partition.from_earliest = split not in origins and place not in starts
            origins[split] = (origin, stop, ids[place])
            if partition.finished or offset != self._context.positions.get(split, origin):
                partition.jump(offset)  # So that the job hears of it.
            self.partitions[place], self._places[split] = partition, place
            self._context.add_split(split)
        self._store(origins)

    def _store(self, origins: dict[str, Origin]) -> None:
        self._origins = origins
        if origins != self._context.positions.get(ORIGINS):
            self._context.set_position(ORIGINS, origins)
            self._context.request_checkpoint()

    def _within(self, place: TopicPartition, offset: int, first: int, last: int) -> int:
        if offset < first:
            self._lose(place, f"no longer has offsets {offset} to {first - 1}, which this job has not read")
        elif offset > last:
            self._lose(place, f"ends at offset {last}, though this job is at {offset}: its log was cut back")
        return min(max(offset, first), last)

    def _lose(self, place: TopicPartition, what: str) -> None:
        report_loss(place, what, self._subscription.skip_lost)


def _differ(one_id: int, other_id: int) -> bool:
    return bool(one_id and other_id) and one_id != other_id
