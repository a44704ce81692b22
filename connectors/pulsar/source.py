"""Reads topics, with one split for each partition and the message ids in the checkpoint."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from secrets import token_hex
from typing import Any, Literal, NotRequired, TypedDict, Unpack, overload

from flowlet import Chunk, Source, SourceContext

from ..arguments import name_of, require_choice, require_text
from ..brokers import note_start
from ..decoding import decoder_of, loads
from ..outages import backoff_seconds
from ..typed import message_decoder, type_setting
from ..typevars import T, V
from ..waiting import cancel_all
from .assignment import Assignment
from .decoding import Decoder
from .link import Link
from .options import Config, topic_names
from .partition import Partition
from .record import PulsarRecord
from .subscription import Subscription

# Looking into an empty queue takes about a tenth of the shortest pause, so many partitions are looked at less often.
_SHORTEST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.02
_UNASSIGNED_PAUSE_SECONDS = 0.1


class _Options(TypedDict):
    subscription: str
    start: NotRequired[Literal["earliest", "latest"]]
    bounded: NotRequired[bool]
    on_data_loss: NotRequired[Literal["fail", "skip"]]
    admin_url: NotRequired[str | None]
    config: NotRequired[Mapping[str, Any] | None]


class PulsarSource(Source[T]):
    """The values of some topics. A tombstone is None.

    With `type` each value is a record of that class, made of its JSON or of what `decode` gives. `records=True` yields
    `PulsarRecord`s. `bounded` ends where the topics ended at the first start. With `admin_url`, a missing topic is an
    error even where the broker would create it. `start` applies when no checkpoint says otherwise, and a partition that
    appears later is read from its beginning.

    With `records=True` the typed record is the wrapper's `value`.

    The job owns `subscription`, which is exclusive and makes the broker keep what no checkpoint covers yet. Without
    checkpoints the source acknowledges what it has read, every second. With several workers, each partition is read by
    one of them, as is a topic without partitions.

    With `time=` on the source, the job lists the partitions again before it takes new messages, so that a partition
    which was just added holds the watermark back. That costs a request for each partitioned topic. It does not cover a
    later `assign_time`, a watermark that `idle_after` moves, or a worker without partitions. There `delay` has to cover
    `metadata_max_age_ms`.

    The source takes a second look at each gap between message ids, with a short-lived reader named
    SUBSCRIPTION-reader-..., and reads what it has missed if the broker still has it. A look reads up to
    `receiver_queue_size` messages again, which counts against a dispatch rate. Where gaps are dense, as with small
    transactions, the topic is read twice and a message can wait 100 ms. If the topic has no room for the reader, looks
    are slower, and dropped chunks wait for room. `on_data_loss` is for what cannot be read. Pulsar does not tell what
    it has deleted, so a TTL that removed only what the job had read counts too, unless the job was connected and at
    the partition's end.

    A message in chunks is joined, and stands where its last chunk does. So that the broker keeps first chunks, the
    subscription stays before a gap until the job has read a message published 70 seconds later. The message counts as
    lost if its first chunks are deleted, if they lie more than a minute of reading back, and sometimes if its producer
    began it again in a later ledger. One that was never finished is passed over, though a bounded read that ends with
    it first waits a few minutes, or less with a shorter `operation_timeout_seconds`. With deduplication, a Pulsar 4.0
    broker that loads a topic between two chunks never stores the last, which leaves the message unfinished.

    `config` takes the options of `pulsar.Client`, whose tls_*_file_path options serve `admin_url` too. Note these:

    - operation_timeout_seconds (10): how long a request or a batch may take before the connector connects anew.
    - tls_validate_hostname (True), which the client itself leaves off.
    - admin_headers: HTTP headers for `admin_url`.
    - metadata_max_age_ms (5000): how soon new partitions are found.
    - receiver_queue_size (1000): how many messages are asked for ahead, for each partition. A second look can hold
      three times that, so lower it for large messages. A larger one makes the looks fewer.
    - logger: a `pulsar.FileLogger` or `ConsoleLogger` that gets a copy of the client's log until the process ends. The
      source needs that log to see what the client drops. It is one for the process, so the source takes it over from
      any other `pulsar.Client`, with a warning. A level below Warn makes it likelier that a drop goes unnoticed.
    - expect_chunks (True): if no producer sends chunks, False lets the subscription follow the job closely, and leaves
      the log to another client that has it. Without the log, the source cannot see what the client drops.

    The source polls, so after a silence a message can wait 20 ms, or 1 ms for each partition if that is more.
    """

    divisible = rewindable = True

    @overload
    def __init__(
        self: "PulsarSource[V]",
        url: str,
        topics: str | Iterable[str],
        *,
        type: type[V],
        decode: Callable[[bytes], Any] = ...,
        records: Literal[False] = False,
        **options: Unpack[_Options],
    ) -> None: ...

    @overload
    def __init__(
        self: "PulsarSource[PulsarRecord[V]]",
        url: str,
        topics: str | Iterable[str],
        *,
        type: type[V],
        decode: Callable[[bytes], Any] = ...,
        records: Literal[True],
        **options: Unpack[_Options],
    ) -> None: ...

    @overload
    def __init__(
        self: "PulsarSource[V]",
        url: str,
        topics: str | Iterable[str],
        *,
        type: None = None,
        decode: Callable[[bytes], V] = ...,
        records: Literal[False] = False,
        **options: Unpack[_Options],
    ) -> None: ...

    @overload
    def __init__(
        self: "PulsarSource[PulsarRecord[V]]",
        url: str,
        topics: str | Iterable[str],
        *,
        type: None = None,
        decode: Callable[[bytes], V] = ...,
        records: Literal[True],
        **options: Unpack[_Options],
    ) -> None: ...

    def __init__(
        self,
        url: str,
        topics: str | Iterable[str],
        *,
        subscription: str,
        start: Literal["earliest", "latest"] = "earliest",
        bounded: bool = False,
        decode: Callable[[bytes], Any] = loads,
        type: type[Any] | None = None,
        records: bool = False,
        on_data_loss: Literal["fail", "skip"] = "fail",
        admin_url: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        decode = decoder_of(decode, "PulsarSource's decode")
        require_choice(start, "PulsarSource's start", ("earliest", "latest"))
        require_choice(on_data_loss, "PulsarSource's on_data_loss", ("fail", "skip"))
        require_text(subscription, "PulsarSource's subscription", "a name of this job's own")
        names = topic_names(topics, "PulsarSource")
        self._config = Config(url, admin_url, config)
        self._subscription = Subscription(
            subscription, names, start == "latest", bounded, on_data_loss == "skip", self._config.tuning.expect_chunks
        )
        self._settings = {"topics": names, "subscription": subscription, "start": start, "bounded": bounded}
        self._settings |= {"decode": name_of(decode), "records": records, "on_data_loss": on_data_loss}
        self._settings |= type_setting(type)
        self._decoder = Decoder(message_decoder(decode, type, "PulsarSource's type"), records)
        self.chunk_record_type = None if records else type
        self._link: Link | None = None
        self._watcher: asyncio.Task[None] | None = None

    def describe(self) -> Mapping[str, object]:
        return self._config.describe() | self._settings

    async def open(self, context: SourceContext) -> None:
        self._assignment = assignment = Assignment(self._subscription, self._config, context)
        report, needs_log = partial(setattr, self, "problem"), self._subscription.expect_chunks
        self._link = link = Link(self._config, report, assignment.forget_consumers, needs_log=needs_log)
        await link.start(partial(assignment.begin, link))
        note_start(context, "latest" if self._subscription.from_latest else "earliest", "PulsarSource")
        self._watcher = asyncio.create_task(assignment.watch(link))

    async def read(self, context: SourceContext) -> AsyncIterator[Chunk[T]]:
        partitions, watcher = self._assignment.partitions, self._watcher
        assert watcher is not None
        while not (partitions or self._subscription.bounded):  # This worker may own one that is added later.
            if (await asyncio.wait([watcher], timeout=_UNASSIGNED_PAUSE_SECONDS))[0]:
                watcher.result()
        while unfinished := [each for each in partitions.values() if not each.reported_finished]:
            if watcher.done():
                watcher.result()
            now = time.monotonic()
            due = [each for each in unfinished if each.poll_at <= now]
            if not due:
                await asyncio.sleep(min(each.poll_at for each in unfinished) - now)
            for partition in sorted(due, key=partial(_turn, context)):
                messages = _poll(partition, self._assignment, context.limit, len(unfinished))
                if not messages and not partition.finished:
                    await asyncio.sleep(0)
                    continue
                chunk = self._decoder.chunk(partition, messages)
                partition.reported_finished = chunk.finished
                yield chunk
                context.report_backlog({partition.split: partition.backlog})
                if partition.backlog and context.watermark_ms(partition.split) is not None:
                    break  # It may still be the furthest behind.

    async def commit(self, positions: Mapping[str, Any]) -> None:
        for split, partition in self._assignment.partitions.items():
            if split in positions:
                partition.release(positions[split])

    async def close(self) -> None:
        link, watcher, self._link, self._watcher = self._link, self._watcher, None, None
        try:
            if watcher is not None:
                await cancel_all([watcher])
                self._assignment.release_all_read()
        finally:
            if link is not None:
                try:
                    await link.close()
                finally:
                    await self._assignment.end_second_looks()
            self.problem = None
            if link is not None and self._subscription.temporary and self._assignment.partitions:
                await self._subscription.remove(self._config, list(self._assignment.partitions))

    @contextmanager
    def previewing(self) -> Iterator[None]:
        """Reading moves a subscription, so a `collect` has one of its own."""
        own = self._subscription
        self._subscription = replace(own, name=f"{own.name}-collect-{token_hex(4)}", temporary=True)
        try:
            yield
        finally:
            self._subscription = own


def _turn(context: SourceContext, partition: Partition) -> tuple[float, float]:
    watermark = context.watermark_ms(partition.split)
    return -math.inf if watermark is None else watermark, partition.poll_at


def _poll(partition: Partition, assignment: Assignment, limit: int, partitions: int) -> list[Any]:
    messages = assignment.take(partition, limit) if not partition.finished else None
    longest = max(_LONGEST_PAUSE_SECONDS, partitions * _SHORTEST_PAUSE_SECONDS)
    partition.empty_polls = partition.empty_polls + 1 if messages is None else 0
    pause = backoff_seconds(_SHORTEST_PAUSE_SECONDS, partition.empty_polls, longest) if messages is None else 0
    partition.poll_at = time.monotonic() + pause
    return messages or []
