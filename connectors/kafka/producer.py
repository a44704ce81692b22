"""Kafka's idempotent and transactional produce protocol."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from aiokafka import errors

from .batches import BATCH_FORMAT, DefaultRecordBatchBuilder
from .cluster import Cluster, TopicPartition, by_partition, by_topic
from .encoding import Message
from .lanes import Lanes
from .options import CODECS, Address
from .protocol import AddPartitionsToTxnRequest, EndTxnRequest, InitProducerIdRequest, ProduceRequest
from .trouble import Refusal, Trouble, check

_ALL_REPLICAS = -1
_SEQUENCES = 2**31
_MOST_REQUEST_BYTES = 4 << 20
_INVALID_RECORD = 87
# The coordinator is busy for some milliseconds after each transaction, while it writes the end to every partition.
_BUSY_PAUSES_SECONDS = (0.002,) * 5 + (0.01,) * 10 + (0.05,) * 60
_IDENTITY_LOST = {
    errors.OutOfOrderSequenceNumber.errno,
    errors.InvalidProducerEpoch.errno,
    errors.UnknownProducerId.errno,
}
_SETTING_THAT_REFUSES = {
    errors.MessageSizeTooLargeError.errno: "max.message.bytes",
    errors.RecordListTooLargeError.errno: "segment.bytes",
    _INVALID_RECORD: "cleanup.policy",
}


class Producer:
    """A batch that is sent again has the same sequence number, so Kafka keeps it once."""

    def __init__(self, cluster: Cluster, transactional_id: str | None, most_bytes: Callable[[str], int]) -> None:
        self.identity: tuple[int, int] | None = None
        """The producer id and epoch. Without them, the next step is `start`."""
        self._cluster = cluster
        self._transactional_id = transactional_id
        self._most_bytes = most_bytes
        self._coordinator: Address | None = None
        self._sequences: Counter[TopicPartition] = Counter()
        self._enlisted: set[TopicPartition] = set()

    @property
    def in_transaction(self) -> bool:
        return self.identity is not None and bool(self._enlisted)

    async def start(self) -> None:
        """With a transactional id, this fences the producer before it and waits for the end of its transaction."""
        self.identity, name = None, self._transactional_id
        request = InitProducerIdRequest(name, self._cluster.config.transaction_timeout_ms)  # type: ignore[arg-type]
        if name is None:
            response = await self._cluster.ask_any(request)
            check(response.error_code, "write as an idempotent producer")
        else:
            self._coordinator = await self._cluster.coordinator(name, of_transaction=True)
            response = await self._coordinate(request, "start transactions", lambda response: [response.error_code])
        self._sequences.clear()
        self._enlisted.clear()
        self.identity = response.producer_id, response.producer_epoch

    async def send(self, lanes: Lanes) -> None:
        """Empties the lanes. After an error, they hold what Kafka has not acknowledged."""
        if self.identity is None:
            await self.start()
        if self._transactional_id is not None:
            await self._enlist(lanes.waiting.keys() - self._enlisted)
        await self._cluster.ask_leaders(list(lanes.waiting), partial(self._send_to, lanes))

    async def end_transaction(self, *, commit: bool) -> None:
        assert self._transactional_id is not None and self.identity is not None
        request = EndTxnRequest(self._transactional_id, *self.identity, commit)
        await self._coordinate(request, "end a transaction", lambda response: [response.error_code])
        self._enlisted.clear()

    async def _enlist(self, places: set[TopicPartition]) -> None:
        assert self._transactional_id is not None and self.identity is not None
        if places:
            topics = by_topic((place,) for place in places)
            await self._coordinate(
                AddPartitionsToTxnRequest(self._transactional_id, *self.identity, topics),
                f"write to {', '.join(sorted(repr(topic) for topic, _ in topics))} in a transaction",
                lambda response: [code for _, code in by_partition(response.errors)],
            )
            self._enlisted |= places

    async def _coordinate(self, request: Any, action: str, codes_of: Callable[[Any], Iterable[int]]) -> Any:
        assert self._coordinator is not None
        for pause in _BUSY_PAUSES_SECONDS:
            response = await self._cluster.request(self._coordinator, request)
            codes = set(codes_of(response))
            if errors.ConcurrentTransactions.errno not in codes:
                break
            await asyncio.sleep(pause)
        for code in sorted(codes, key=lambda code: code == errors.OperationNotAttempted.errno):
            check(code, f"{action} with the transactional id {self._transactional_id!r}")
        return response

    async def _send_to(self, lanes: Lanes, leader: Address, places: list[TopicPartition]) -> None:
        while places := [place for place in places if place in lanes.waiting]:
            counts, batches, size = {}, [], 0
            for place in places:
                counts[place], batch = await self._pack(lanes, place, self._cluster.config.compression_type)
                batches.append((place, batch))
                if (size := size + len(batch)) >= _MOST_REQUEST_BYTES:
                    break
            timeout_ms = self._cluster.config.request_timeout_ms
            request = ProduceRequest(self._transactional_id, _ALL_REPLICAS, timeout_ms, by_topic(batches))
            failed = {}
            for place, code, *_ in by_partition((await self._cluster.request(leader, request)).topics):
                if code in (0, errors.DuplicateSequenceNumber.errno):
                    self._sequences[place] = (self._sequences[place] + counts[place]) % _SEQUENCES
                    lanes.remove(place, counts[place])
                else:
                    failed[place] = code
            for place, code in failed.items():
                self._fail(place, code, lanes.waiting[place][: counts[place]])

    async def _pack(self, lanes: Lanes, place: TopicPartition, codec: str | None) -> tuple[int, bytes]:
        most_bytes = self._most_bytes(place.topic)
        if self.identity is None:  # Another leader's answer has just taken it away.
            raise Trouble("Kafka has forgotten this producer")
        builder = DefaultRecordBatchBuilder(
            BATCH_FORMAT,
            CODECS.index(codec),
            self._transactional_id is not None,
            *self.identity,
            self._sequences[place],
            min(self._cluster.config.max_batch_size, most_bytes),
        )
        count, batch = await lanes.pack(place, builder), bytes(builder.build())
        if codec is not None and len(batch) > most_bytes:  # Compression makes random bytes a little larger.
            return await self._pack(lanes, place, None)
        return count, batch

    def _fail(self, place: TopicPartition, code: int, batch: list[Message]) -> None:
        setting = _SETTING_THAT_REFUSES.get(code)
        if code == errors.InvalidTimestampError.errno:
            setting = " or ".join(f"message.timestamp.{side}.max.ms" for side in _sides_of_now(batch))
        if setting is not None:
            raise Refusal(
                f"Kafka refuses output that the job has already stored for {place}. "
                f"It will be published once the topic's {setting} allows it",
                code,
            )
        if code in _IDENTITY_LOST:
            self.identity = None
        check(code, f"write to {place}")


def _sides_of_now(batch: list[Message]) -> list[str]:
    """Kafka does not say which way a timestamp is out of range."""
    now_ms = time.time() * 1000
    return sorted({"after" if (timestamp or 0) > now_ms else "before" for _, _, _, timestamp, _ in batch})
