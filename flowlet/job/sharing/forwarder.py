"""Takes one inbox's calls to the process that runs its job."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from flowlet.core.errors import ConnectorError
from flowlet.embedding.errors import Unloadable
from flowlet.embedding.intake import no_such_replies, other_loop
from flowlet.embedding.replies import Replies

from .link import Link

# A group is admitted whole, so it must be small beside a channel's credit.
_GROUP_BYTES = 32 << 10


@dataclass(eq=False)
class _Group:
    """Sends of one round of the event loop, with the same options. They make one call, which costs far less."""

    pickles: list[bytes] = field(default_factory=list)
    # Each is told whether it must go alone.
    senders: list[asyncio.Future[bool]] = field(default_factory=list)
    size: int = 0
    waiting: int = 0
    call: asyncio.Task[None] | None = None


class InboxForwarder:
    def __init__(self, link: Link, inbox: str, replies: Mapping[str, Replies[Any]]) -> None:
        self._link = link
        self._inbox = inbox
        self._replies = replies
        self._gathering: dict[tuple[float | None, bool], _Group] = {}

    @property
    def needed(self) -> bool:
        return not self._link.ends_here

    async def send(self, pickled: bytes, timeout: float | None, durable: bool) -> None:
        self._require_own_loop()
        loop, group = asyncio.get_running_loop(), self._gathering.get((timeout, durable))
        if group is None or group.size + len(pickled) > _GROUP_BYTES:
            group = self._gathering[timeout, durable] = _Group()
            group.call = loop.create_task(self._send_group(group, timeout, durable))
        group.pickles.append(pickled)
        group.senders.append(outcome := loop.create_future())
        group.size, group.waiting = group.size + len(pickled), group.waiting + 1
        try:
            alone = await outcome
        finally:
            group.waiting -= 1
            if not group.waiting and group.call is not None:
                self._stop_gathering(group, timeout, durable)
                group.call.cancel()
        if alone:
            await self._link.offer("send", self._inbox, [pickled], durable, timeout=timeout)

    async def ask(self, pickled: bytes, replies: Replies[Any], timeout: float) -> bytes:
        self._require_own_loop()
        for name, each in self._replies.items():
            if each is replies:
                answer: bytes = await self._link.offer("ask", self._inbox, pickled, name, timeout=timeout)
                return answer
        raise no_such_replies()

    async def close(self) -> None:
        self._require_own_loop()
        await asyncio.sleep(0)  # The sends that have begun go first.
        if self._link.refusal is None:
            await self._link.call("close_inbox", self._inbox)

    def _require_own_loop(self) -> None:
        if not self._link.on_own_loop:
            raise other_loop()

    def _stop_gathering(self, group: _Group, timeout: float | None, durable: bool) -> None:
        if self._gathering.get((timeout, durable)) is group:
            del self._gathering[timeout, durable]

    async def _send_group(self, group: _Group, timeout: float | None, durable: bool) -> None:
        self._stop_gathering(group, timeout, durable)
        failure: Exception | None = None
        try:
            await self._link.offer("send", self._inbox, group.pickles, durable, timeout=timeout)
        except Exception as error:
            failure = error
        # These blame one record, and none has been accepted.
        alone = type(failure) in (ConnectorError, Unloadable) and len(group.senders) > 1
        for sender in group.senders:
            if not sender.done():
                sender.set_result(alone) if failure is None or alone else sender.set_exception(failure)
