"""Which partitions a source reads, and keeping them connected."""

import asyncio
import time

from flowlet import SourceContext

from ..waiting import together
from .admin import require_topic
from .link import Link, Trouble
from .partition import Partition, Subscription

_LOOK_SECONDS = 0.1
_ENDS_SECONDS = 1.0


class Assignment:
    def __init__(self, subscription: Subscription, context: SourceContext) -> None:
        self.partitions: dict[str, Partition] = {}
        self._subscription = subscription
        self._context = context
        self._met: set[str] = set()
        self._discover_at = self._measure_at = 0.0

    def forget_consumers(self) -> None:
        self._discover_at = 0.0
        for partition in self.partitions.values():
            partition.consumer = None

    async def begin(self, link: Link) -> None:
        for topic in self._subscription.topics:
            await require_topic(link.config, topic)
        await self._update(link)

    async def watch(self, link: Link) -> None:
        """It runs beside `read`, so backlog and outages show under backpressure too."""
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            await link.persist(lambda: self._update(link))

    def release_all_read(self) -> None:
        if not self._context.checkpointing:
            for partition in self.partitions.values():
                partition.release(partition.position)

    async def _update(self, link: Link) -> None:
        context, max_age = self._context, link.config.tuning.metadata_max_age_ms / 1000
        attached = [each for each in self.partitions.values() if each.consumer is not None]
        for partition in attached:
            if not partition.consumer.is_connected():
                partition.suspect = True
                raise Trouble(f"Pulsar at {link.config.url} has closed the connection for {partition.split}")
        if time.monotonic() >= self._discover_at or any(each.suspect for each in attached):
            for topic in self._subscription.topics:
                self._adopt(topic, await link.partitions(topic))
            await together(self._attach(link, each) for each in self.partitions.values() if not each.readable)
            self._discover_at = time.monotonic() + max_age
        for partition in attached:
            await partition.look_ahead()
        if time.monotonic() >= self._measure_at:
            await together(partition.find_end(link) for partition in attached)
            self.release_all_read()
            self._measure_at = time.monotonic() + min(_ENDS_SECONDS, max_age)
            context.report_backlog({s: each.backlog for s, each in self.partitions.items() if not each.finished})

    async def _attach(self, link: Link, partition: Partition) -> None:
        await partition.attach(link)
        if partition.position != self._context.positions.get(partition.split):
            self._context.set_position(partition.split, partition.position)
            self._context.request_checkpoint()

    def _adopt(self, topic: str, splits: list[str]) -> None:
        """`start` is for a topic that the job meets for the first time. What has appeared since is read in full."""
        subscription, positions = self._subscription, self._context.positions
        stored = [positions[split] for split in splits if split in positions]
        if subscription.bounded and (topic in self._met or any(stop for _, _, stop, _ in stored)):
            splits = [split for split in splits if split in positions]
        for split in splits:
            if split not in self.partitions:
                self.partitions[split] = partition = Partition(topic, split, subscription, positions.get(split))
                partition.from_latest = subscription.from_latest and not stored and topic not in self._met
                self._context.add_split(split)
        self._met.add(topic)
