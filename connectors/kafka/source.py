"""Reads topics, with one split for each partition and the offsets in the checkpoint."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal, TypedDict, Unpack, overload

from flowlet import Chunk, FlowError, Source, SourceContext, connector_log

from ..arguments import epoch_ms, name_of, require_choice, require_text
from ..brokers import note_start
from ..decoding import decoder_of, loads
from ..typed import message_decoder, type_setting
from ..typevars import T, V
from .assignment import Assignment, Subscription
from .cluster import Cluster
from .decoding import Decoder
from .fetcher import Fetcher
from .group import Group
from .options import make_config, topic_names
from .record import KafkaRecord
from .remote import RemoteDecoder
from .trouble import START_PATIENCE_SECONDS

Brokers = str | Iterable[str]
Topics = str | Iterable[str] | re.Pattern[str]
Start = Literal["earliest", "latest", "group"] | datetime

_COMMIT_INTERVAL_SECONDS = 1.0


class _Options(TypedDict, total=False):
    group: str | None
    start: Start
    bounded: bool
    on_data_loss: Literal["fail", "skip"]
    config: Mapping[str, Any] | None


class KafkaSource(Source[T]):
    """The values of some topics, or of all whose whole name matches a compiled pattern. A tombstone is None.

    With `type` each value is a record of that class, made of its JSON or of what `decode` gives. `records=True` yields
    `KafkaRecord`s. A message that cannot be decoded, does not fit `type` or has a header whose name is not UTF-8
    follows the source's `on_error`. `bounded` ends where the topics ended at the first start.

    With `records=True` the typed record is the wrapper's `value`.

    `start` applies when no checkpoint says otherwise, and "group" means the earliest where the group has no offset.
    A partition or a matching topic that appears later is read from its beginning, whatever `start` is. `group` gets
    the offsets of each checkpoint, for lag tools, or without checkpoints what has been read, every second. Kafka takes
    no offsets while the group has other members.

    With `time=` on the source, the job lists the partitions again before it takes new messages, so that a partition
    which was just added holds the watermark back. That costs a request for each live fetch, and one each second. It
    does not cover a pattern's new topics, a later `assign_time`, or a watermark that `idle_after` moves. There `delay`
    has to cover `metadata_max_age_ms` and one more second. If a worker has no partition, it has to cover one second.

    `on_data_loss="skip"` logs a loss and goes on: after retention from the first message that is left, after a log was
    cut back from the cut, and in a recreated topic from its beginning. Some losses cannot be noticed:

    - Those of messages that the job never knew of, as in a pattern's topic that was deleted while the job was down.
    - A cut that has grown over, unless the leader's epoch has risen. On Kafka 3.9, a lone broker that crashes and loses
      the end of its log keeps its epoch.
    - Before Kafka 2.8, a cut or a recreated topic, unless the job's offset is out of range. With any version, a running
      job can read some messages of a recreated topic before it notices.

    `config` takes aiokafka's option names. Options that an argument replaces or that weaken a guarantee are refused,
    and those that neither this list nor that of `KafkaSink` names, such as linger_ms, have no effect.

    - For a source and a sink: security_protocol, ssl_context, sasl_*, client_id, request_timeout_ms (30 s),
      connections_max_idle_ms (9 min) and metadata_max_age_ms (5 s), which is how soon new topics and partitions are
      found. Raise that for a pattern on a large cluster, because a pattern fetches the metadata of all topics.
    - For a source: isolation_level ("read_committed"), check_crcs (on), fetch_min_bytes (1), fetch_max_wait_ms (500),
      fetch_max_bytes (4 MiB) and max_partition_fetch_bytes (1 MiB). It buffers up to 32 MiB, or 32 KiB for each
      partition if that is more, and still reads a larger batch.

    An OAuth token provider is asked for each new connection, so it should keep its token until that expires. It has
    request_timeout_ms to answer. Its failure or a refused token counts as an outage, which a start bears for ten
    seconds. A job that is over a quota waits as the broker says, and is unhealthy if a wait exceeds three seconds.
    """

    divisible = rewindable = True

    @overload
    def __init__(
        self: "KafkaSource[V]",
        brokers: Brokers,
        topics: Topics,
        *,
        type: type[V],
        decode: Callable[[bytes], Any] | RemoteDecoder[Any] = ...,
        records: Literal[False] = False,
        **options: Unpack[_Options],
    ) -> None: ...

    @overload
    def __init__(
        self: "KafkaSource[KafkaRecord[V]]",
        brokers: Brokers,
        topics: Topics,
        *,
        type: type[V],
        decode: Callable[[bytes], Any] | RemoteDecoder[Any] = ...,
        records: Literal[True],
        **options: Unpack[_Options],
    ) -> None: ...

    @overload
    def __init__(
        self: "KafkaSource[V]",
        brokers: Brokers,
        topics: Topics,
        *,
        type: None = None,
        decode: Callable[[bytes], V] | RemoteDecoder[V] = ...,
        records: Literal[False] = False,
        **options: Unpack[_Options],
    ) -> None: ...

    @overload
    def __init__(
        self: "KafkaSource[KafkaRecord[V]]",
        brokers: Brokers,
        topics: Topics,
        *,
        type: None = None,
        decode: Callable[[bytes], V] | RemoteDecoder[V] = ...,
        records: Literal[True],
        **options: Unpack[_Options],
    ) -> None: ...

    def __init__(
        self,
        brokers: Brokers,
        topics: Topics,
        *,
        group: str | None = None,
        start: Start = "earliest",
        bounded: bool = False,
        decode: Callable[[bytes], Any] | RemoteDecoder[Any] = loads,
        type: type[Any] | None = None,
        records: bool = False,
        on_data_loss: Literal["fail", "skip"] = "fail",
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self._remote = decode if isinstance(decode, RemoteDecoder) else None
        decode = decoder_of(decode._decode if isinstance(decode, RemoteDecoder) else decode, "KafkaSource's decode")
        require_choice(on_data_loss, "KafkaSource's on_data_loss", ("fail", "skip"))
        if group is not None or start == "group":
            require_text(group, "KafkaSource's group", "the name of a consumer group")
        if not isinstance(topics, re.Pattern):
            topics = topic_names(topics, "KafkaSource", ". For a pattern, pass re.compile(...)")
        self._config = make_config(brokers, config)
        self._subscription = Subscription(topics, _start(start), bounded, on_data_loss == "skip")
        self._settings: dict[str, object] = {
            "brokers": self._config.brokers,
            "topics": topics if isinstance(topics, list) else f"those that match {topics.pattern}",
            "group": group,
            "start": start.isoformat() if isinstance(start, datetime) else start,
            "bounded": bounded,
            "decode": name_of(decode) if self._remote is None else self._remote._describe(),
            "records": records,
            "on_data_loss": on_data_loss,
            "config": dict(config or {}),
        }
        self._start = start.astimezone(UTC).isoformat() if isinstance(start, datetime) else start
        self._group_name = group
        self._settings |= type_setting(type)
        self._decoder = Decoder(message_decoder(decode, type, "KafkaSource's type"), records)
        self.chunk_record_type = None if records else type
        self._assignment: Assignment | None = None
        self._group: Group | None = None
        self._cleanup = AsyncExitStack()

    @property
    def lag(self) -> dict[tuple[str, int], int]:
        """By topic and partition, how many offsets this worker has still to read. It is at most about a second old."""
        partitions = self._assignment.partitions.values() if self._assignment else ()
        return {(each.place.topic, each.place.partition): each.lag for each in partitions}

    def describe(self) -> Mapping[str, object]:
        return self._settings

    async def open(self, context: SourceContext) -> None:
        topics = self._subscription.topics
        names = topics if isinstance(topics, list) else None
        cluster = Cluster(self._config, names, partial(setattr, self, "problem"))
        self._cleanup.callback(cluster.close)
        await cluster.connect(names or ())
        self._health = cluster.health
        if self._remote is not None:
            await self._remote._open()
        self._group = group = None if self._group_name is None else Group(self._group_name, cluster)
        if group is not None:  # A missing permission should fail the start.
            await cluster.persist(partial(group.committed, []), START_PATIENCE_SECONDS)
        self._assignment = assignment = Assignment(self._subscription, cluster, group, context)
        await cluster.persist(assignment.begin, START_PATIENCE_SECONDS)
        note_start(context, self._start, "KafkaSource")
        if isinstance(topics, re.Pattern) and not assignment.sizes:
            connector_log.warning("no topic at %s matches the pattern %r yet", self._config.brokers, topics.pattern)

        self._fetcher = Fetcher(cluster, assignment, context)
        self._cleanup.push_async_callback(self._fetcher.stop)
        self._fetcher.start()
        if group is not None:
            self._fetcher.spawn(group.run())
            if not context.checkpointing:
                self._fetcher.spawn(self._commit_as_it_goes(context))
                self._cleanup.push_async_callback(lambda: self.commit(context.positions))

    async def read(self, context: SourceContext) -> AsyncIterator[Chunk[T]]:
        assignment, fetcher = self._assignment, self._fetcher
        assert assignment is not None
        while assignment.partitions or not self._subscription.bounded:
            turns = fetcher.turns()
            for partition in turns:
                if assignment.partitions.get(partition.place) is not partition:
                    continue
                offset, messages = partition.offset, fetcher.take(partition, context.limit)
                if self._remote is not None and (missing := self._remote._missing(each.value for each in messages)):
                    # They count as lag meanwhile, so the partition is neither idle nor caught up.
                    partition.put_back(messages, offset)
                    await self._remote._fetch(missing, self._health)
                    if assignment.partitions.get(partition.place) is not partition:
                        continue
                    messages = fetcher.take(partition, len(messages))
                chunk = self._decoder.chunk(partition, messages)
                if chunk.finished:
                    del assignment.partitions[partition.place]
                yield chunk
                context.report_backlog({partition.split: partition.lag})
            if not turns:
                await fetcher.wait()

    async def commit(self, positions: Mapping[str, Any]) -> None:
        if self._group is not None and self._assignment is not None:
            self._group.offer(self._assignment.positions(positions))
            await self._group.settle()

    async def close(self) -> None:
        await self._cleanup.aclose()
        self.problem = None

    async def _commit_as_it_goes(self, context: SourceContext) -> None:
        while True:
            await asyncio.sleep(_COMMIT_INTERVAL_SECONDS)
            await self.commit(context.positions)


def _start(start: Start) -> Literal["earliest", "latest", "group"] | int:
    if not isinstance(start, datetime):
        require_choice(start, "KafkaSource's start, if it is no datetime,", ("earliest", "latest", "group"))
        return start
    if start.utcoffset() is None:
        raise FlowError(f"KafkaSource's start {start} has no time zone: give it one, such as tzinfo=UTC")
    return max(0, epoch_ms(start))
