"""Reads a stretch of a partition once more, at full speed and apart from the job's consumer."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import _pulsar

from ..outages import backoff_seconds
from .client_log import Drop, Listener, client_log
from .ids import BEGINNING, Entry, id_of
from .link import Link, Trouble, begin
from .options import Config
from .subscription import Subscription, arrived, move

_AT_ONCE = 200
_SHORTEST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.02


class SideLink(Link):
    """The client's log names no topic, only a thread. This client has one, whose drops only its scans hear of."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._thread: int | None = None

    async def listener(self, split: str) -> Listener:
        while self._thread is None:
            if (thread := await self._answering_thread(split)) != threading.get_ident():
                self._thread = thread
                client_log().threads_apart.add(thread)
        return Listener(self._thread)

    async def close(self) -> None:
        log, thread, self._thread = client_log(), self._thread, None
        with log.lock:  # Another client's thread can get the same id.
            log.read()
            log.threads_apart -= {thread}
        await super().close()

    def _create_client(self, logger: Any, **options: object) -> Any:
        return super()._create_client(logger, **options, io_threads=1)

    async def _answering_thread(self, split: str) -> int:
        """It is the caller's own if the answer is there at once."""

        def ask(answer: Callable[..., None]) -> None:
            self.client.get_topic_partitions_async(split, lambda result, _: answer(result, threading.get_ident()))

        return int(await self.call(f"find {split}", ask))


@dataclass
class Scan:
    """It ends at the first message that `last_message` accepts, at such a drop, or after a silence."""

    link: SideLink
    split: str
    subscription: Subscription
    last_message: Callable[[Any], bool]
    last_drop: Callable[[Drop], bool]
    patience: float = math.inf

    def __post_init__(self) -> None:
        self.drops: list[Drop] = []
        self.message: Any = None
        self.silent = False

    async def read_from(self, start: Entry, queue_size: int | None = None, *, seek_ms: int | None = None) -> None:
        link, settings = self.link, _pulsar.ReaderConfiguration()
        settings.start_message_id_inclusive(True)
        settings.receiver_queue_size(queue_size or link.config.tuning.receiver_queue_size)
        settings.crypto_failure_action(_pulsar.ConsumerCryptoFailureAction.CONSUME)
        settings.subscription_role_prefix(self.subscription.name)  # A broker can demand it.
        # With a batch index, every broker begins at the entry and not after it.
        first = BEGINNING if start[0] < 0 else id_of(start, batch_index=0)
        listener = await link.listener(self.split)
        reader = await link.call(f"read {self.split}", link.client.create_reader_async, self.split, first, settings)
        await self._follow(reader, reader.read_next, listener, seek_ms)

    async def consume_from(self, start: Entry, without: Iterable[Entry] = ()) -> None:
        """On the job's subscription, which must be free. It leaves out the entries of `without`."""
        link, split = self.link, self.split
        await move(link, split, await self.subscription.join(link, split, 1), id_of(start), without)
        listener = await link.listener(split)
        consumer = await self.subscription.join(link, split, link.config.tuning.receiver_queue_size)
        await self._follow(consumer, consumer.receive, listener)

    async def _follow(self, source: Any, receive: Any, listener: Listener, seek_ms: int | None = None) -> None:
        """Closes `source`, a reader or a consumer."""
        try:
            if seek_ms is not None:
                await self.link.call(f"find a time in {self.split}", source.seek_async, seek_ms)
            await self._walk(source, receive, listener)
        finally:
            closed = begin(source.close_async)
        await self.link.outcome(f"stop reading {self.split}", closed)

    async def _walk(self, source: Any, receive: Any, listener: Listener) -> None:
        heard_at, empty_polls, reached = time.monotonic(), 0, False
        while source.is_connected():
            drops = listener.take()
            self.drops += drops
            reached = reached or any(map(self.last_drop, drops))
            messages = arrived(receive, _AT_ONCE)
            self.message = next(filter(self.last_message, messages), None)
            if self.message is not None or (reached and len(messages) < _AT_ONCE):
                self.drops += listener.take()
                return
            if messages:
                heard_at, empty_polls = time.monotonic(), 0
                await asyncio.sleep(0)
            elif time.monotonic() - heard_at > self.patience:
                self.silent = True
                return
            else:
                empty_polls += 1
                await asyncio.sleep(backoff_seconds(_SHORTEST_PAUSE_SECONDS, empty_polls, _LONGEST_PAUSE_SECONDS))
        raise Trouble(f"Pulsar at {self.link.config.url} has closed the connection for {self.split}")
