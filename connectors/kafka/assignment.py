"""Which partitions a source reads, and where each begins."""

import asyncio
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from flowlet import SourceContext

from ..brokers import KnownTopic, KnownTopics, report_lost_history
from ..workers import owns, rewind_ms_of
from .cluster import EARLIEST, LATEST, Cluster, Position, TopicPartition
from .group import Group
from .losses import Losses
from .markers import MARKER_TOPIC
from .options import Address
from .partition import Partition
from .positions import Stored, convert_format_1, place_of, split_of, splits_in, stored_in
from .protocol import NO_EPOCH
from .trouble import Trouble

Start = Literal["earliest", "latest", "group"] | int


@dataclass(frozen=True)
class Subscription:
    topics: list[str] | re.Pattern[str]
    start: Start
    bounded: bool
    skip_lost: bool


class Assignment:
    def __init__(
        self, subscription: Subscription, cluster: Cluster, group: Group | None, context: SourceContext
    ) -> None:
        self.partitions: dict[TopicPartition, Partition] = {}
        """Those that this worker owns. The source removes those that have finished."""
        self.sizes: dict[str, int] = {}
        """How many partitions each topic had, in all workers, when they were last adopted."""
        self.losses = Losses(cluster, subscription.skip_lost)
        self.bounded = subscription.bounded
        self._known = KnownTopics(context)
        convert_format_1(context, self._known)
        self._subscription = subscription
        self._cluster = cluster
        self._group = group
        self._context = context
        self._places: dict[str, TopicPartition] = {}
        self._adopting = asyncio.Lock()

    def positions(self, positions: Mapping[str, Any]) -> dict[TopicPartition, Position]:
        """What a checkpoint's positions say about each of this worker's partitions."""
        places = self._places
        return {places[split]: Stored(*positions[split]).position for split in positions.keys() & places}

    async def begin(self) -> None:
        places, known = self._subscribed(), self._known.topics
        if self.bounded and any(topic.bounded for topic in known.values()):
            places = [place for place in places if self._is_in_bounds(place)]
            self._miss_deleted()
        # `start` is for topics that the job meets for the first time. What has appeared since is read in full.
        topics = self._meet(places, at_start=self._known.fresh or isinstance(self._subscription.topics, list))
        own, positions = self._own(places), self._context.positions
        new = [place for place in own if split_of(place) not in positions]
        starting = [place for place in new if topics[place.topic].starts(place.partition)]
        rewind_ms = rewind_ms_of(self._context) if self._known.fresh else None
        starts = await (
            self._starts(starting, self._subscription.start)
            if rewind_ms is None
            else self._rewound(starting, rewind_ms)
        )
        await self._adopt(own, starts, topics)
        self._note(places, topics)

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
                await self._adopt([partition.place], {}, self._known.topics)
        if not self.bounded:
            await self._adopt_new()
        growing = {place: partition for place, partition in self.partitions.items() if partition.stop is None}
        for place, end in (await self._ends(list(growing))).items():
            if not self.losses.was_recreated(growing[place]):
                growing[place].end = max(growing[place].end, end)

    async def relist(self, broker: Address | None = None) -> None:
        """When it returns, every partition that the topics had at the call holds the watermark back."""
        sizes = self.sizes
        if sizes and await self._cluster.has_grown(broker, sizes):
            self._cluster.doubt()
            await self._cluster.refresh()
            await self._adopt_new()
            if sizes == self.sizes:
                raise Trouble("Kafka has a new partition of which not all its brokers know yet")

    def _is_gone(self, partition: Partition) -> bool:
        """A topic that the job has by name is waited for, but it may come back with fewer partitions."""
        if partition.place.topic not in self._cluster.topics:
            return isinstance(self._subscription.topics, re.Pattern)
        return self.losses.was_recreated(partition) and not self._cluster.has(partition.place)

    def _is_in_bounds(self, place: TopicPartition) -> bool:
        """Its owner may have begun the bounded read later than the note's writer, and seen more partitions."""
        in_note = place.partition < self._known.topics.get(place.topic, KnownTopic()).bounded
        return in_note or split_of(place) in self._context.positions

    def _own(self, places: list[TopicPartition]) -> list[TopicPartition]:
        return [place for place in places if owns(self._context, split_of(place))]

    def _meet(self, places: list[TopicPartition], at_start: bool) -> dict[str, KnownTopic]:
        """What will be known of their topics once they are adopted."""
        topics = {}
        for name, size in Counter(place.topic for place in places).items():
            topic = self._known.topics.get(name, KnownTopic(size, at_start))
            topics[name] = topic._replace(bounded=(topic.bounded or size) if self.bounded else 0)
        return topics

    def _note(self, places: list[TopicPartition], topics: Mapping[str, KnownTopic]) -> None:
        named = self._subscription.topics if isinstance(self._subscription.topics, list) else []
        self.sizes = dict.fromkeys(named, 0) | Counter(place.topic for place in places)
        self._known.note(topics)

    def _matches(self, name: str) -> bool:
        topics = self._subscription.topics
        return name in topics if isinstance(topics, list) else bool(topics.fullmatch(name)) and name != MARKER_TOPIC

    def _subscribed(self) -> list[TopicPartition]:
        wanted, topics = self._subscription.topics, self._cluster.topics
        if isinstance(wanted, re.Pattern):
            wanted = [name for name in topics if self._matches(name) and not topics[name].internal]
        found = [name for name in sorted(wanted) if name in topics]
        return [TopicPartition(name, number) for name in found for number in range(len(topics[name].leaders))]

    async def _rewound(self, places: list[TopicPartition], to_ms: int) -> dict[TopicPartition, Position]:
        """What lies before a `start` that is a time was never the job's to read, and may be another source's."""
        start = self._subscription.start
        from_ms = max(to_ms, start) if isinstance(start, int) else to_ms
        starts = await self._starts(places, from_ms or "earliest")
        for place, first in (await self._cluster.offsets(starts, EARLIEST)).items() if to_ms else ():
            # Only a message from before that time proves that none after it has been deleted.
            if first > 0 and starts[place].offset <= first:
                report_lost_history(
                    place, from_ms, f"its offsets before {first} are deleted", self._subscription.skip_lost
                )
        return starts

    async def _starts(self, places: list[TopicPartition], start: Start) -> dict[TopicPartition, Position]:
        """A partition that is left out starts at its beginning."""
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
            places = self._subscribed()
            topics = self._meet(places, at_start=False)
            await self._adopt(self._own([place for place in places if place not in self.partitions]), {}, topics)
            self._note(places, topics)

    async def _adopt(
        self, places: list[TopicPartition], starts: Mapping[TopicPartition, Position], topics: Mapping[str, KnownTopic]
    ) -> None:
        """It changes nothing until Kafka has answered every request."""
        if not places:
            return
        cluster = self._cluster
        resumed = [self._resume(place, starts.get(place), topics[place.topic]) for place in places]
        firsts, ends = await cluster.offsets(places, EARLIEST), await self._ends(places)
        lasts = await cluster.offsets(places, LATEST)
        # After the offsets, so that the epochs which it leaves hold for them too.
        await self.losses.validate(partition for partition, _ in resumed if not partition.finished)
        for partition, stored in resumed:
            place, split = partition.place, partition.split
            if partition.from_earliest:
                partition.offset = partition.fetch_offset = firsts[place]
            partition.end = ends[place]
            if not partition.finished:
                self.losses.confine(partition, firsts[place], lasts[place])
            at = partition.offset, None if stored is None else stored.epoch
            if partition.buffer:  # A loss has moved it, which must be stored together with the new epoch.
                at = partition.fetch_offset, partition.fetch_epoch
            if self.bounded:
                partition.stop = max(partition.fetch_offset, ends[place] if partition.stop is None else partition.stop)
            if partition.finished and not partition.buffer:
                partition.jump(partition.offset, partition.epoch)  # So that the job hears of it.
            partition.origin = partition.stop, partition.topic_id, partition.leader_epoch
            self.partitions[place], self._places[split] = partition, place
            self._context.add_split(split)
            if (position := (*at, *partition.origin)) != stored:
                self._context.set_position(split, position)
                self._context.request_checkpoint()

    def _resume(
        self, place: TopicPartition, start: Position | None, known: KnownTopic
    ) -> tuple[Partition, Stored | None]:
        """A partition where the job left it, with that position, or else where it is to begin."""
        topic, stored = self._cluster.topic(place.topic), stored_in(self._context.positions, split_of(place))
        if stored is None or topic.replaces(stored.topic_id):
            if stored is not None:
                what = f"was deleted and created again after it had been read up to offset {stored.offset}"
                self.losses.report(place, what)
            offset, epoch = start or Position(0)
            partition = Partition(place, topic.id, Position(offset), epoch)
            # A partition that was added to a topic of the job's began at 0, and all of it is to be read.
            partition.from_earliest = start is None and (stored is not None or place.partition < known.partitions)
            return partition, None
        last_batch = NO_EPOCH if stored.epoch is None else stored.epoch
        partition = Partition(place, topic.id, Position(stored.offset, last_batch), stored.position.epoch)
        if self.bounded and stored.stop is not None:
            partition.stop, partition.leader_epoch = stored.stop, stored.leader_epoch
        return partition, stored

    def _miss_deleted(self) -> None:
        """A bounded read knows how much of a pattern's topic was left when it was deleted."""
        positions = self._context.positions
        for place in self._own([place_of(split) for split in splits_in(positions)]):
            offset, _, stop, *_ = positions[split_of(place)]
            if offset < (stop or 0) and self._matches(place.topic) and place.topic not in self._cluster.topics:
                self._lose_deleted(place, offset)

    def _lose_deleted(self, place: TopicPartition, offset: int) -> None:
        self.losses.report(place, f"was deleted with offsets from {offset} unread")
