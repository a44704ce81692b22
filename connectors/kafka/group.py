"""A consumer group's offsets. They serve lag tools and `start="group"`; recovery goes by the checkpoint."""

import asyncio

from aiokafka.errors import UnknownMemberIdError

from flowlet import ConnectorError, connector_log

from ..outages import Outage, repeat
from ..waiting import wait_for
from .cluster import Cluster, Position, TopicPartition, by_partition, by_topic
from .options import Address
from .protocol import NO_EPOCH, OffsetCommitRequest, OffsetFetchRequest
from .trouble import check

_NOT_A_MEMBER = (-1, "")
_DEFAULT_RETENTION = -1
# The versions of the requests that aiokafka knows have no field for it, so it goes into an offset's free text.
# Mirroring copies that text to other clusters, where the epoch means nothing, hence the topic's id.
_EPOCH_TEXT = "topic {} at leader epoch "
# The job's stop waits for a commit, which is not worth its whole deadline.
_COMMIT_SECONDS = 2.0


class Group:
    def __init__(self, name: str, cluster: Cluster) -> None:
        self._name = name
        self._cluster = cluster
        self._coordinator: Address | None = None
        self._offered: dict[TopicPartition, Position] = {}
        self._has_news = asyncio.Event()
        self._settled = asyncio.Event()
        self._settled.set()

    async def committed(self, places: list[TopicPartition]) -> dict[TopicPartition, Position]:
        coordinator = await self._cluster.coordinator(self._name, of_transaction=False)
        request = OffsetFetchRequest(self._name, by_topic((place,) for place in places))
        response = await self._cluster.request(coordinator, request)
        rows = by_partition(response.topics)
        for code in (response.error_code, *(row[-1] for row in rows)):
            check(code, f"read the offsets of the group {self._name!r}")
        return {place: Position(at, self._epoch_in(text, place)) for place, at, text, _ in rows if at >= 0}

    def offer(self, offsets: dict[TopicPartition, Position]) -> None:
        if offsets and offsets != self._offered:
            self._offered = offsets
            self._settled.clear()
            self._has_news.set()

    async def settle(self) -> None:
        """Waits a little for what was offered to be committed."""
        if not self._cluster.health.troubled:
            await wait_for(self._settled, _COMMIT_SECONDS)

    async def run(self) -> None:
        """Commits the newest offsets. A failure costs only a lag figure, so it never fails the job."""
        warned = False
        while True:
            await self._has_news.wait()
            try:
                await repeat(self._commit_newest, self._forget_coordinator)
            except ConnectorError as error:
                if not warned:
                    connector_log.warning("%s. The job goes on, but lag tools will not see it", error)
                warned = True
            if not self._has_news.is_set():
                self._settled.set()

    def _forget_coordinator(self, outage: Outage) -> None:
        self._coordinator = None

    async def _commit_newest(self) -> None:
        self._has_news.clear()
        offsets = {place: at for place, at in self._offered.items() if self._cluster.has(place)}
        if self._coordinator is None:
            self._coordinator = await self._cluster.coordinator(self._name, of_transaction=False)
        topics = by_topic((place, at.offset, f"{self._epoch_text(place)}{at.epoch}") for place, at in offsets.items())
        request = OffsetCommitRequest(self._name, *_NOT_A_MEMBER, _DEFAULT_RETENTION, topics)
        for _, code in by_partition((await self._cluster.request(self._coordinator, request)).topics):
            if code == UnknownMemberIdError.errno:
                raise ConnectorError(f"Kafka takes no offsets for the group {self._name!r} while it has other members")
            check(code, f"commit offsets to the group {self._name!r}")

    def _epoch_text(self, place: TopicPartition) -> str:
        return _EPOCH_TEXT.format(self._cluster.topic(place.topic).id)

    def _epoch_in(self, text: str | None, place: TopicPartition) -> int:
        _, ours, epoch = (text or "").partition(self._epoch_text(place))
        return int(epoch) if ours and epoch.isdecimal() else NO_EPOCH
