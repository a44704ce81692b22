"""Publishes each checkpoint's output in one Kafka transaction, together with its marker."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from flowlet import ConnectorError, FlowError, MarkerError, SinkContext, Transaction, TransactionalSink

from ..arguments import Guarantee, name_of, require_function, require_guarantee
from ..markers import NO_MARKER, check_marker, name_in_worker
from ..typevars import T
from .cluster import Cluster
from .encoding import Encoder, Message
from .lanes import Lanes, Partitioner
from .markers import MARKER_TOPIC, Markers
from .options import make_config, topic_names
from .producer import Producer
from .remote import RemoteEncoder
from .topic_rules import TopicRules, default_rules, read_rules
from .trouble import START_PATIENCE_SECONDS, Trouble

Field = str | int
Persist = Callable[[Callable[[], Awaitable[None]]], Awaitable[None]]

_MESSAGES_AT_ONCE = 20_000
_ABORT_SECONDS = 0.5


class KafkaSink(TransactionalSink[T]):
    """Writes each record as a message, by default as JSON. None is a tombstone, and bytes stay as they are.

    `topic` is a name or a function of the record. `topics` lists what the function may return: these are checked at the
    start, and any other name follows `on_error`. Without it, the sink fetches the metadata of all topics.

    `key`, `headers` and `timestamp_ms` are fields or functions. A `KafkaRecord` keeps its own unless they are given,
    and functions get the whole `KafkaRecord`. A key that is text or a UUID becomes UTF-8, bytes stay, and any other
    becomes JSON. Headers are a dict or pairs, with bytes, text or None as values. A timestamp is epoch milliseconds or
    an aware datetime, by default the time of publishing. `encode` returns bytes, text, or None for a tombstone.

    A record follows `on_error` before it is stored if it is too large for its topic, has no key for a compacted one, or
    has a timestamp out of range. Without DescribeConfigs, and until its first write to a topic that is newer than the
    job's start, the sink assumes Kafka's defaults: 1 MB and, since Kafka 4, timestamps up to an hour ahead. Stored
    output that Kafka still refuses, because a limit was lowered or a topic is missing, waits with the job unhealthy.

    Without checkpoints the sink publishes at once and in no transaction, whatever `guarantee` is.

    Jobs can share `marker_topic`, which must be compacted. `take_over` accepts a marker that does not fit the job's
    state: the one that the error names, or with True any. With several workers it takes a list with commas, which each
    error extends. A marker outlives its worker, so after a wipe a worker that is added later can find an old one.

    `config` takes the options for connections that `KafkaSource` lists, and these:

    - compression_type: None, "gzip", "snappy", "lz4" or "zstd".
    - max_batch_size (256 KiB), and max_request_size, which caps a message below its topic's limit.
    - transaction_timeout_ms (60 s). A transaction holds up to about 32 MiB, which must reach Kafka in this time. A job
      that is killed in a transaction holds up read_committed consumers until it restarts or this time has passed.
    - transactional_id, by default flowlet/FLOW/STEP/TOPIC, without the topic if a function picks it. Worker 0 uses it
      as it is. Worker 2 has flowlet/FLOW/STEP#2/TOPIC, or ID#2 if you give one.
    """

    divisible = True

    def __init__(
        self,
        brokers: str | Iterable[str],
        topic: str | Callable[[T], str],
        *,
        key: Field | Callable[[T], object] | RemoteEncoder | None = None,
        encode: Callable[[T], bytes | str | None] | RemoteEncoder | None = None,
        headers: Field | Callable[[T], Mapping[str, Any] | Iterable[tuple[str, Any]] | None] | None = None,
        timestamp_ms: Field | Callable[[T], object] | None = None,
        topics: Iterable[str] | None = None,
        guarantee: Guarantee = "exactly_once",
        marker_topic: str = MARKER_TOPIC,
        take_over: bool | str = False,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        require_guarantee(guarantee, take_over, "KafkaSink")
        if isinstance(topic, str):
            if topics is not None:
                raise FlowError("KafkaSink's topics lists what a function in place of the topic may return")
            topics = [topic]
        else:
            require_function(topic, "KafkaSink's topic, if it is no name,")
        self.eager = guarantee == "at_least_once"
        self._config = make_config(brokers, config)
        self._topics = None if topics is None else topic_names(topics, "KafkaSink")
        # The topic is part of the sink's name, so that jobs from one program can share a cluster.
        self._name_suffix = f"/{topic}" if isinstance(topic, str) else ""
        [self._marker_topic] = topic_names([marker_topic], "KafkaSink's marker_topic")
        self._take_over = take_over
        self._encoder = Encoder(topic, key, encode, headers, timestamp_ms)
        choices = {"topic": topic, "key": key, "encode": encode, "headers": headers, "timestamp_ms": timestamp_ms}
        self._settings = {
            "brokers": self._config.brokers,
            **{name: name_of(each) if callable(each) else each for name, each in choices.items() if each is not None},
            **{name: each._describe() for name, each in choices.items() if isinstance(each, RemoteEncoder)},
            "guarantee": guarantee,
            "marker_topic": marker_topic,
            "take_over": take_over,
            "config": dict(config or {}),
        }
        self._cluster: Cluster | None = None
        self._producer: Producer | None = None
        self._markers: Markers | None = None
        if type(self).encode is KafkaSink.encode:  # It saves a call for each record.
            self.encode = self._encoder.encode  # type: ignore[method-assign]

    def describe(self) -> Mapping[str, object]:
        return self._settings

    def encode(self, record: T) -> Message:
        return self._encoder.encode(record)

    async def open(self, context: SinkContext) -> None:
        marked = context.checkpointing and not self.eager
        wanted = None if self._topics is None else [*self._topics, *([self._marker_topic] if marked else [])]
        self._cluster = cluster = Cluster(self._config, wanted, partial(setattr, self, "problem"))
        chosen = self._config.transactional_id
        name = name_in_worker(chosen, context) if chosen else f"flowlet/{context.name}{self._name_suffix}"
        self._markers = Markers(cluster, self._marker_topic, name) if marked else None
        self._producer = Producer(cluster, name if marked else None, lambda topic: self._rules(topic).most_bytes)
        self._partitioner = Partitioner(cluster)
        self._marker: str | None = None
        self._taken_over: set[str | None] = set()

        await cluster.connect(self._topics or ())
        self._default_rules = await cluster.persist(partial(default_rules, cluster), START_PATIENCE_SECONDS)
        self._encoder.other_topics = self._default_rules if self._topics is None else None
        await self._encoder.open()
        if self._markers is not None:
            await cluster.persist(self._markers.prepare, START_PATIENCE_SECONDS)
        await cluster.persist(self._start, START_PATIENCE_SECONDS)
        if self._markers is not None:
            words = {"name": context.name, "sink": "KafkaSink", "action": "publish", "output": "results"}
            self._taken_over = check_marker(context, self._marker, self._take_over, **words)

    async def commit(self, transaction: Transaction) -> str:
        """The position is the last marker that this state has written to Kafka."""
        assert self._producer is not None
        if self._markers is not None:
            await self._persist(partial(self._publish, transaction, self._markers))
            return transaction.marker
        try:
            await self._send(transaction, self._persist)
        except Exception:
            # If the step has a `retry`, other messages must not go out under sequence numbers that are in doubt.
            self._producer.identity = None
            raise
        return transaction.position or NO_MARKER

    async def close(self) -> None:
        try:
            await self._abort()
        finally:
            if self._cluster is not None:
                self._cluster.close()
            self._cluster = self._producer = self.problem = None

    async def _abort(self) -> None:
        """An open transaction would hold up committed readers until the producer's next start or its timeout."""
        if self._producer is not None and self._producer.in_transaction:
            with suppress(ConnectorError, TimeoutError):
                async with asyncio.timeout(_ABORT_SECONDS):
                    await self._producer.end_transaction(commit=False)

    def _rules(self, topic: str) -> TopicRules:
        return self._encoder.rules.get(topic, self._default_rules)

    async def _read_rules(self) -> None:
        assert self._cluster is not None
        topics = list(self._topics or self._cluster.topics)
        self._encoder.rules = dict.fromkeys(topics, self._default_rules) | await read_rules(self._cluster, topics)

    async def _start(self) -> None:
        """The marker that is read after the start stays true for as long as this producer is not fenced."""
        assert self._producer is not None
        await self._read_rules()
        await self._producer.start()
        if self._markers is not None:
            self._marker = await self._markers.read()

    async def _persist(self, attempt: Callable[[], Awaitable[None]]) -> None:
        assert self._cluster is not None

        async def learning_attempt() -> None:
            try:
                await attempt()
            except Trouble as trouble:
                if trouble.code is not None:  # A topic's limits may have changed.
                    await self._read_rules()
                raise

        await self._cluster.persist(learning_attempt)

    async def _publish(self, transaction: Transaction, markers: Markers) -> None:
        """After any error the outcome is unknown: start anew, read the marker, and only then decide."""
        producer = self._producer
        assert producer is not None
        try:
            if producer.identity is None:
                await self._start()
            if not self._is_published(transaction):
                await self._send(transaction, lambda attempt: attempt(), markers)
                await producer.end_transaction(commit=True)
                self._marker, self._taken_over = transaction.marker, set()
        except Exception:
            await self._abort()
            producer.identity = None
            raise

    def _is_published(self, transaction: Transaction) -> bool:
        try:
            return self._marker not in self._taken_over and transaction.is_published(self._marker)
        except MarkerError as error:
            raise MarkerError(f"this job is fenced, and stops so that nothing is published twice: {error}") from None

    async def _send(self, transaction: Transaction, run: Persist, markers: Markers | None = None) -> None:
        """`run` makes each step, and decides whether a step that fails is tried again."""
        assert self._producer is not None and self._cluster is not None
        lanes, wanted = Lanes(), self._cluster.wanted
        if markers is not None:
            lanes.add(markers.place, [markers.message(transaction.marker)])
        for messages in transaction.batches():
            topics = {message[0] for message in messages}
            if wanted is not None:  # Stored output can be for a topic that the sink has since given up.
                wanted += topics.difference(wanted)
            await run(partial(self._partitioner.sort, topics, messages, lanes))
            if wanted is None and not topics <= self._encoder.rules.keys():  # A topic is newer than the job.
                await run(self._read_rules)
            if lanes.size >= _MESSAGES_AT_ONCE:
                await run(partial(self._producer.send, lanes))
        if lanes.size:
            await run(partial(self._producer.send, lanes))
