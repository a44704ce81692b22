"""Takes one inbox's calls to the process that runs its job."""

from dataclasses import dataclass
from typing import Any

from flowlet.embedding.intake import no_such_replies, other_loop
from flowlet.embedding.replies import Replies

from .link import Link
from .service import Steps


@dataclass(eq=False)
class InboxForwarder:
    _link: Link
    _inbox: str
    _steps: Steps

    @property
    def needed(self) -> bool:
        if not self._link.on_own_loop:
            raise other_loop()
        return not self._link.ends_here

    async def send(self, pickled: bytes, timeout: float | None, durable: bool) -> None:
        await self._link.offer("send", self._inbox, pickled, durable, timeout=timeout)

    async def ask(self, pickled: bytes, replies: Replies[Any], timeout: float) -> bytes:
        for name, each in self._steps.replies.items():
            if each is replies:
                return await self._link.offer("ask", self._inbox, pickled, name, timeout=timeout)  # type: ignore[no-any-return]
        raise no_such_replies()

    async def close(self) -> None:
        if self._link.refusal is None:
            await self._link.call("close_inbox", self._inbox)
