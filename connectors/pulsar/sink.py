"""Publishes each checkpoint's output in numbered batches, of which the broker drops any that it has."""

import asyncio
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from uuid import uuid4

from flowlet import FlowError, SinkContext, Transaction, TransactionalSink

from ..arguments import Guarantee, require_guarantee
from ..markers import name_in_worker
from ..typevars import T
from ..waiting import together
from ..workers import worker_of
from .admin import message_limit, require_deduplication, require_topic
from .encoding import BATCH_FRAMING_BYTES, Encoder, Message, Origin
from .lane import Lane, create_producer
from .link import Link
from .numbering import Numbering, Position, Sequence
from .options import Config, topic_names

Field = str | int

_BATCH_BYTES = 256 << 10


class PulsarSink(TransactionalSink[T]):
    """Writes each record as a message, by default as JSON. None is a tombstone, and bytes stay as they are.

    `key`, `properties` and `timestamp_ms` are fields or functions. A `PulsarRecord` keeps its own unless they are
    given, and functions get the whole `PulsarRecord`. A key that is text, a UUID or UTF-8 bytes becomes text, and any
    other JSON. Properties are a dict of text. The timestamp is the event time, as epoch milliseconds or an aware
    datetime. `encode` returns bytes, text, or None for a tombstone.

    The sink sends no chunks, so a record that is too large follows `on_error` before it is stored. Stored output that
    the broker still refuses, because a limit was lowered, waits with the job unhealthy. Each partition has one batch
    under way at a time, so a distant broker needs more partitions.

    Exactly once needs deduplication on the topic, and `admin_url` to check that. The broker forgets the sink's sequence
    ids after brokerDeduplicationProducerInactivityTimeoutMinutes. A batch can repeat if that happens while it is under
    way, or before the first batch in its partition was confirmed. `take_over` accepts ids that do not fit the job's
    state: those that the error names, or with True any. With several workers it takes a list with commas, which each
    error extends. A second copy of a running job fails to start, because the producer's name is taken.

    `config` takes the options for connections that `PulsarSource` lists, and these:

    - batching_max_messages (1000). A batch also ends at 256 KiB.
    - compression_type: None, "lz4", "snappy", "zlib" or "zstd".
    - max_message_size, in bytes. By default it is the broker's and the topic's, or 5 MiB if they cannot be read.
    - producer_name (flowlet/FLOW/STEP), under which the broker keeps the ids. Worker 2 adds #2 to it. After a change
      of the name, unconfirmed output can repeat.
    """

    divisible = True

    def __init__(
        self,
        url: str,
        topic: str,
        *,
        admin_url: str | None = None,
        key: Field | Callable[[T], object] | None = None,
        encode: Callable[[T], bytes | str | None] | None = None,
        properties: Field | Callable[[T], Mapping[str, str] | None] | None = None,
        timestamp_ms: Field | Callable[[T], object] | None = None,
        guarantee: Guarantee = "exactly_once",
        take_over: bool | str = False,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        require_guarantee(guarantee, take_over, "PulsarSink")
        self.eager = guarantee == "at_least_once"
        self._config = Config(url, admin_url, config)
        if admin_url is None and not self.eager:
            raise FlowError(
                "PulsarSink needs admin_url, such as 'http://host:8080', to check that the topic drops duplicates. "
                'Pass it, or guarantee="at_least_once"'
            )
        [self._topic] = topic_names([topic], "PulsarSink")
        self._settings = {"topic": self._topic, "guarantee": guarantee, "take_over": take_over}
        self._take_over = take_over
        self._encoder = Encoder(key, encode, properties, timestamp_ms)
        self._producers: dict[str, Any] = {}
        self._link: Link | None = None

    def describe(self) -> Mapping[str, object]:
        return self._config.describe() | self._settings

    async def open(self, context: SinkContext) -> Position | None:
        tuning = self._config.tuning
        self._exact = context.checkpointing and not self.eager
        name = name_in_worker(tuning.producer_name, context) if tuning.producer_name else f"flowlet/{context.name}"
        # Without a name the broker makes up a new one, under which it has no sequence ids.
        self._name = name if self._exact else None
        self._numbering = Numbering(context.position if self._exact else None, self._take_over, worker_of(context))
        self._link = link = Link(self._config, partial(setattr, self, "problem"), self._producers.clear)
        await link.start(self._begin)
        batch_bytes = min(_BATCH_BYTES, self._encoder.most_bytes)
        self._origin = Origin(uuid4().hex, self._numbering.held, batch_bytes, tuning.batching_max_messages)
        self._encoder.origin, self._encoder.run_length = tuple(self._origin), tuning.batching_max_messages
        return self._numbering.position if self._exact else None

    def encode(self, record: T) -> Message:
        return self._encoder.encode(record)

    async def commit(self, transaction: Transaction) -> Any:
        assert self._link is not None
        self._numbering.confirm(await self._link.persist(partial(self._publish, transaction)))
        return self._numbering.position if self._exact else transaction.position

    async def close(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            await link.close()
        self.problem = None

    async def _begin(self) -> None:
        await require_topic(self._config, self._topic)
        await self._connect()
        framing = BATCH_FRAMING_BYTES + len((self._name or "").encode())
        self._encoder.most_bytes = await message_limit(self._config, self._topic) - framing

    async def _connect(self) -> None:
        """Gives each partition that lacks one a producer."""
        link = self._link
        assert link is not None
        names = [name for name in await link.partitions(self._topic) if name not in self._producers]
        producers = dict(zip(names, await together(create_producer(link, name, self._name) for name in names)))
        if self._exact:
            for name in names:
                await require_deduplication(self._config, name)
            self._numbering.meet({name: producer.last_sequence_id() for name, producer in producers.items()})
        self._producers.update(producers)
        self._encoder.partitions = len(self._producers)
        self._look_at = time.monotonic() + self._config.tuning.metadata_max_age_ms / 1000

    async def _publish(self, transaction: Transaction) -> dict[str, int]:
        """Returns how many batches it has for each partition that has any."""
        link, numbering = self._link, self._numbering
        assert link is not None
        if not self._producers or time.monotonic() >= self._look_at:
            await self._connect()
        lanes = [
            Lane(link, name, self._producers, numbering.sequences.setdefault(name, Sequence()))
            for name in self._producers
        ]
        origin = None
        for messages in filter(None, transaction.batches()):
            if origin is None:  # One run has encoded the whole transaction.
                origin = Origin(*messages[0][0])
                if self._exact:
                    numbering.admit(origin.found, stored=origin.run != self._origin.run)
            for message in messages:
                # Stored output can be for a topic with more partitions, which the sink has since given up.
                lane, size = lanes[message[1] % len(lanes)], message[2]
                if lane.size + size > origin.batch_bytes or len(lane.messages) == origin.batch_messages:
                    await lane.cut()
                lane.messages.append(message)
                lane.size += size
            await asyncio.sleep(0)
        for lane in lanes:
            await lane.cut()
            await asyncio.sleep(0)
        for lane in lanes:
            await lane.settle()
        return {lane.partition: lane.batches for lane in lanes if lane.batches}
