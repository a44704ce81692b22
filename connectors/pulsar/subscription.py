"""The job's subscription, and consumers on it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import _pulsar

from flowlet import ConnectorError, connector_log

from .ids import BEGINNING, Entry, id_of
from .link import Link
from .options import Config


@dataclass(frozen=True)
class Subscription:
    name: str
    topics: list[str]
    from_latest: bool
    bounded: bool
    skip_lost: bool
    expect_chunks: bool = True
    temporary: bool = False

    async def join(self, link: Link, split: str, queue_size: int) -> Any:
        settings = _pulsar.ConsumerConfiguration()
        settings.consumer_type(_pulsar.ConsumerType.Exclusive)
        settings.subscription_initial_position(_pulsar.InitialPosition.Earliest)
        settings.receiver_queue_size(queue_size)
        settings.max_pending_chunked_message(0)  # No limit: past one, the client drops the oldest.
        # Otherwise the client passes over an encrypted message in silence.
        settings.crypto_failure_action(_pulsar.ConsumerCryptoFailureAction.CONSUME)
        action = f"subscribe to {split} as {self.name!r}"
        return await link.call(action, link.client.subscribe_async, split, self.name, settings)

    async def remove(self, config: Config, splits: list[str]) -> None:
        """Left behind, it would make the broker keep every later message."""

        async def unsubscribe() -> None:
            for split in splits:
                await link.call(f"unsubscribe from {split}", (await self.join(link, split, 1)).unsubscribe_async)

        link = Link(config)
        try:
            await link.start(unsubscribe)
        except ConnectorError as error:
            connector_log.warning("%s. Delete the subscription %r of %s by hand", error, self.name, splits)
        finally:
            await link.close()


async def move(link: Link, split: str, scout: Any, to: Any, without: Iterable[Entry] = ()) -> None:
    """Closes `scout`: a seek races with what its consumer has prefetched, so another consumer does the reading."""
    await link.call(f"move the subscription of {split}", scout.seek_async, to)
    for entry in without:
        scout.acknowledge_async(id_of(entry), lambda result: None)
    await leave(link, split, scout)


async def leave(link: Link, split: str, consumer: Any) -> None:
    await link.call(f"leave the subscription of {split}", consumer.close_async)


async def last_id(link: Link, split: str, consumer: Any) -> Any:
    last = await link.call(f"find the end of {split}", consumer.get_last_message_id_async)
    return BEGINNING if last.entry_id() < 0 else last


def arrived(receive: Any, limit: int) -> list[Any]:
    """The client's asynchronous receive costs a callback for each message, and can overtake a queued one."""
    messages = []
    try:
        for _ in range(limit):
            messages.append(receive(0))
    except _pulsar.Timeout:
        pass
    return messages
