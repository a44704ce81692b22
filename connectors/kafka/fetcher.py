"""Keeps the partitions' buffers filled, and says which partition to read next."""

import asyncio
import math
import time
from collections.abc import Coroutine
from functools import partial
from typing import Any

from aiokafka.errors import OffsetOutOfRangeError

from flowlet import SourceContext

from ..waiting import cancel_all, wait_for
from .assignment import Assignment
from .cluster import Cluster, Position
from .options import Address
from .partition import Partition
from .partition_data import PartitionData, fetch
from .trouble import check

# Shared among the partitions. One that has its share is not fetched, so at most twice this is buffered.
_BUFFER_BYTES = 16 << 20
_LEAST_SHARE_BYTES = 16 << 10
_WATCH_SECONDS = 1.0
_PEEK_SECONDS = 0.1


class Fetcher:
    """One task for each leader, and one that watches the cluster. They go on under backpressure, so lag stays true."""

    def __init__(self, cluster: Cluster, assignment: Assignment, context: SourceContext) -> None:
        self._cluster = cluster
        self._assignment = assignment
        self._partitions = assignment.partitions
        self._context = context
        self._leaders: set[Address] = set()
        self._tasks: list[asyncio.Task[None]] = []
        self._failure: BaseException | None = None
        self._news = asyncio.Event()
        self._room = asyncio.Event()
        self._has_given = False

    def start(self) -> None:
        self._report_lag()
        self._serve_new_leaders()
        self.spawn(self._watch())

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs until `stop`. Its failure is raised by `turns`."""
        self._tasks.append(asyncio.create_task(work, name="flowlet kafka"))
        self._tasks[-1].add_done_callback(self._note_failure)

    async def stop(self) -> None:
        await cancel_all(self._tasks)

    def turns(self) -> list[Partition]:
        """The partitions that should now give one chunk each.

        Of those with a backlog, only the ones furthest behind in event time are read, so that a backfill does not
        pile up open windows. An empty or idle partition has no backlog, and so holds up nothing. Nor is a
        partition held that is within one chunk of its end, as a live one is.
        """
        if self._failure is not None:
            raise self._failure
        self._news.clear()
        watermark_ms, limit = self._context.watermark_ms, self._context.limit
        behind = [(each, watermark_ms(each.split)) for each in self._partitions.values() if each.buffer or each.lag]
        least = min((-math.inf if watermark is None else watermark for _, watermark in behind), default=0)
        return [each for each, at in behind if each.buffer and (at is None or at == least or each.lag <= limit)]

    async def wait(self) -> None:
        """Until `turns` may have changed. Watermarks move without notice, hence the timeout while one is held."""
        held = any(each.buffer for each in self._partitions.values())
        await wait_for(self._news, _PEEK_SECONDS if held else None)

    def take(self, partition: Partition, limit: int) -> list[Any]:
        before = partition.buffered_bytes
        messages = partition.take(limit, self._cluster.config.check_crcs)
        self._has_given |= bool(messages)
        if partition.buffered_bytes < self._share() <= before:
            self._room.set()
        return messages

    def _share(self) -> int:
        share = max(_LEAST_SHARE_BYTES, _BUFFER_BYTES // max(1, len(self._partitions)))
        return min(share, self._cluster.config.max_partition_fetch_bytes)

    def _report_lag(self) -> None:
        self._context.report_backlog({each.split: each.lag for each in self._partitions.values()})
        self._news.set()

    def _note_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self._failure = self._failure or task.exception()
            self._news.set()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(min(_WATCH_SECONDS, self._cluster.config.metadata_max_age_ms / 1000))
            await self._cluster.persist(self._look_around)

    async def _look_around(self) -> None:
        try:
            await self._assignment.update()
            # A worker without records may hold no watermark back, so it must find a new partition soon.
            if self._must_find_partitions(self._has_given):
                await self._assignment.relist()
        finally:
            self._serve_new_leaders()
        self._report_lag()

    def _must_find_partitions(self, has_given: bool) -> bool:
        """Whether a job has event time shows only once it has had records."""
        return not self._assignment.bounded and (not has_given or self._has_watermark())

    def _has_watermark(self) -> bool:
        return any(self._context.watermark_ms(each.split) is not None for each in self._partitions.values())

    def _serve_new_leaders(self) -> None:
        for leader in {self._cluster.leader(place) for place in self._partitions} - self._leaders:
            if leader is not None:
                self._leaders.add(leader)
                self.spawn(self._serve(leader))

    async def _serve(self, leader: Address) -> None:
        while True:
            await self._cluster.persist(partial(self._fetch_from, leader))

    async def _fetch_from(self, leader: Address) -> None:
        cluster, losses, share = self._cluster, self._assignment.losses, self._share()
        led = [each for each in self._partitions.values() if cluster.leader(each.place) == leader]
        own = [each for each in led if not each.all_fetched and not losses.was_recreated(each)]
        await losses.validate(own)
        # Only the first with data gets a batch larger than its share. A request goes topic by topic, so a quiet
        # partition in front would give that place to its busy neighbour every time.
        wanted = [each for each in own if each.buffered_bytes < share and not each.all_fetched]
        wanted.sort(key=lambda each: (not each.has_unfetched, each.fetched_at))
        wait_ms = cluster.config.fetch_max_wait_ms
        if not wanted or (len(wanted) < len(own) and not any(each.has_unfetched for each in wanted)):
            # A long poll for the quiet partitions would keep the full ones waiting when they have room again.
            self._room.clear()
            if await wait_for(self._room, _PEEK_SECONDS) or not wanted:
                return
            wait_ms = 0
        asked, had_given = {each.place: each.next_fetch for each in wanted}, self._has_given
        answers = await fetch(cluster, leader, asked, share, wait_ms, cluster.config.read_committed)
        answered = [(each, answers[each.place]) for each in wanted if each.place in answers]
        if self._must_find_partitions(had_given):
            await self._relist_if_newer(leader, answered)
        answered = [(each, fetched) for each, fetched in answered if self._is_still_at(each, asked[each.place])]
        for partition, fetched in answered:
            if not fetched.error_code:
                losses.check_order(partition, fetched)
                partition.add(fetched, cluster.config.check_crcs)
                if fetched.batches:
                    partition.fetched_at = time.monotonic()
        self._report_lag()
        for partition, fetched in answered:
            if fetched.error_code == OffsetOutOfRangeError.errno:
                await losses.relocate(partition)
                self._news.set()
            elif fetched.error_code:
                check(fetched.error_code, f"read {partition.place}")

    def _is_still_at(self, partition: Partition, asked: Position) -> bool:
        """Another task can have moved or replaced it during a fetch."""
        return self._partitions.get(partition.place) is partition and partition.next_fetch == asked

    async def _relist_if_newer(self, leader: Address, answered: list[tuple[Partition, PartitionData]]) -> None:
        """A message that is newer than the list of partitions could move the watermark past a partition not on it."""
        if any(fetched.batches and fetched.batches[-1].next_offset > each.listed_end for each, fetched in answered):
            await self._assignment.relist(leader)
            for partition, fetched in answered:
                partition.listed_end = fetched.end
            self._serve_new_leaders()
