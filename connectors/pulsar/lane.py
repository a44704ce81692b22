"""The producer of one partition."""

import asyncio
from collections.abc import Mapping
from typing import Any

import _pulsar

from .encoding import Message
from .link import Link, Trouble, begin
from .numbering import Sequence
from .options import COMPRESSIONS

_NEVER = 1 << 30


async def create_producer(link: Link, partition: str, name: str | None) -> Any:
    """It sends a batch only when it is flushed, and never gives one up."""
    settings = _pulsar.ProducerConfiguration()
    if name is not None:
        settings.producer_name(name)
    settings.compression_type(COMPRESSIONS[link.config.tuning.compression_type])
    settings.send_timeout_millis(0)
    settings.max_pending_messages(0)
    settings.batching_enabled(True)
    settings.batching_max_messages(_NEVER)
    settings.batching_max_allowed_size_in_bytes(_NEVER)
    settings.batching_max_publish_delay_ms(_NEVER)
    action = f"publish to {partition}" + (f" as {name!r}" if name else "")
    return await link.call(action, link.client.create_producer_async, partition, settings)


class Lane:
    """Sends one transaction's messages for one partition.

    The broker stores or drops a batch whole, by one sequence id, so ids count batches. Only one is under way at a
    time: if a later one overtook a refused one, the broker would take the refused one for a duplicate.
    """

    def __init__(self, link: Link, partition: str, producers: Mapping[str, Any], sequence: Sequence) -> None:
        self.partition = partition
        self.batches = 0
        self.messages: list[Message] = []
        self.size = 0
        self._link = link
        # The client's thread lives as long as a producer does, and a traceback may keep this lane for longer.
        self._producers = producers
        self._sequence = sequence
        self._answer: asyncio.Future[Any] | None = None

    async def cut(self) -> None:
        """Sends `messages` as a batch, unless the broker has it."""
        messages, self.messages, self.size = self.messages, [], 0
        if not messages:
            return
        number = self._sequence.next + self.batches
        self.batches += 1
        if number <= self._sequence.held:
            return
        *others, last = [_build(message, number) for message in messages]
        await self.settle()
        producer = self._producers[self.partition]
        self._sequence.tried, send = number, producer.send_async
        for message in others:
            send(message, None)
        self._answer = begin(send, last)
        producer.flush_async(lambda result: None)

    async def settle(self) -> None:
        answer, self._answer = self._answer, None
        if answer is not None:
            stored_as = await self._link.outcome(f"publish to {self.partition}", answer)
            if stored_as.ledger_id() < 0:  # A new producer learns whether it was this sink's own first try.
                raise Trouble(f"Pulsar dropped a batch for {self.partition} as a duplicate")
            self._sequence.held = self._sequence.tried


def _build(message: Message, number: int) -> Any:
    _, _, _, value, key, timestamp, properties = message
    builder = _pulsar.MessageBuilder()
    builder.sequence_id(number)
    if value is None:
        builder.set_null_value()
    else:
        builder.content(value)
    if key is not None:
        builder.partition_key(key)
    if timestamp is not None:
        builder.event_timestamp(timestamp)
    if properties is not None:
        builder.properties(properties)
    return builder.build()
