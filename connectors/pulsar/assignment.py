"""Which partitions a source reads, and keeping them connected."""

import asyncio
import time
from typing import Any

from flowlet import SourceContext

from ..brokers import KnownTopic, KnownTopics
from ..waiting import together, wait_for
from ..workers import owns, rewind_ms_of
from .admin import require_topic
from .link import Link, Trouble
from .options import Config
from .partition import Partition
from .scan import SideLink
from .subscription import Subscription

_LOOK_SECONDS = 0.1
_ENDS_SECONDS = 1.0


class Assignment:
    def __init__(self, subscription: Subscription, config: Config, context: SourceContext) -> None:
        self.partitions: dict[str, Partition] = {}
        """Those that this worker owns."""
        self._subscription = subscription
        self._context = context
        self._side = SideLink(config)
        self._forgotten = False
        self._known = KnownTopics(context)
        self._rewind_ms = rewind_ms_of(context) if self._known.fresh else None
        self._met: set[str] = set()
        """In this run."""
        self._partitioned: set[str] = set()
        """Only these topics can get more partitions."""
        self._discover_at = self._measure_at = 0.0
        self._list_wanted = asyncio.Event()

    def forget_consumers(self) -> None:
        self._discover_at, self._forgotten = 0.0, True
        for partition in self.partitions.values():
            partition.forget_consumer()

    async def end_second_looks(self) -> None:
        await together(partition.stop_looking() for partition in self.partitions.values())
        await self._side.close()
        self._forgotten = False

    async def begin(self, link: Link) -> None:
        for topic in self._subscription.topics:
            await require_topic(link.config, topic)
        await self._update(link)

    async def watch(self, link: Link) -> None:
        """It runs beside `read`, so backlog and outages show under backpressure too."""
        while True:
            await wait_for(self._list_wanted, _LOOK_SECONDS)
            await link.persist(lambda: self._update(link))

    def take(self, partition: Partition, limit: int) -> list[Any] | None:
        """A message that is newer than the list of partitions could move the watermark past a partition not on it."""
        # Whether a job has event time shows only once it has had records.
        timed = not partition.has_given or self._context.watermark_ms(partition.split) is not None
        if timed and self._partitioned and not self._subscription.bounded:
            if unlisted := partition.holds_unlisted(limit):
                self._list_wanted.set()
            if unlisted is not False:
                return None
        return partition.take(limit)

    def release_all_read(self) -> None:
        if not self._context.checkpointing:
            for partition in self.partitions.values():
                partition.release(partition.position)

    async def _update(self, link: Link) -> None:
        context, max_age = self._context, link.config.tuning.metadata_max_age_ms / 1000
        if self._forgotten:
            await self.end_second_looks()
        for partition in self.partitions.values():
            partition.raise_failure()
            if partition.consumer is not None and not partition.consumer.is_connected():
                raise Trouble(f"Pulsar at {link.config.url} has closed the connection for {partition.split}")
        attached = [each for each in self.partitions.values() if each.consumer is not None]
        if time.monotonic() >= self._discover_at or any(each.needs_consumer for each in self.partitions.values()):
            await self._discover(link, self._subscription.topics)
            self._discover_at = time.monotonic() + max_age
        elif self._list_wanted.is_set():
            await self._discover(link, sorted(self._partitioned))
        for partition in attached:
            if partition.pin():
                self._store(partition)
        if time.monotonic() >= self._measure_at:
            await together(partition.find_end(link) for partition in attached)
            self.release_all_read()
            self._measure_at = time.monotonic() + min(_ENDS_SECONDS, max_age)
            context.report_backlog({s: each.backlog for s, each in self.partitions.items() if not each.finished})

    async def _discover(self, link: Link, topics: list[str]) -> None:
        newest = {partition: partition.newest() for partition in self.partitions.values()}
        for topic in topics:
            self._adopt(topic, await link.partitions(topic))
        for partition, identity in newest.items():
            partition.listed_to = identity
        self._list_wanted.clear()
        await together(self._attach(link, each) for each in self.partitions.values() if each.needs_consumer)

    async def _attach(self, link: Link, partition: Partition) -> None:
        await partition.attach(link)
        self._store(partition)

    def _store(self, partition: Partition) -> None:
        if partition.position != self._context.positions.get(partition.split):
            self._context.set_position(partition.split, partition.position)
            self._context.request_checkpoint()

    def _adopt(self, topic: str, splits: list[str]) -> None:
        """`start` is for a topic that the job meets for the first time. What has appeared since is read in full."""
        subscription, positions = self._subscription, self._context.positions
        if splits != [topic]:
            self._partitioned.add(topic)
        first = topic not in self._met
        if subscription.bounded and not first:
            return
        known = self._known.topics.get(topic)
        if known is None:  # Format 1 has positions and no note.
            known = KnownTopic() if any(split in positions for split in splits) else KnownTopic(len(splits), True)
        known = known._replace(bounded=(known.bounded or len(splits)) if subscription.bounded else 0)
        self._known.note({topic: known})
        for number, split in enumerate(splits):
            stored = positions.get(split)
            in_bounds = not subscription.bounded or number < known.bounded or stored is not None
            if split not in self.partitions and in_bounds and owns(self._context, split):
                self.partitions[split] = partition = Partition(topic, split, subscription, stored, self._side)
                if first and stored is None and known.starts(number):
                    partition.from_latest = subscription.from_latest and self._rewind_ms is None
                    partition.from_ms = self._rewind_ms
                self._context.add_split(split)
        self._met.add(topic)
