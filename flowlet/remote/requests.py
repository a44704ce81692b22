"""Requests that overlap, since each one mostly waits."""

import asyncio
from collections import deque
from collections.abc import Coroutine
from typing import Any, Generic, Self

import anyio

from flowlet.core.typevars import R

_MOST_REQUESTS = 32
_MOST_BYTES = 32 << 20


class Requests(Generic[R]):
    """Gives their results in the order in which they were started. Leaving it cancels those that are left."""

    def __init__(self) -> None:
        self._started: deque[tuple[asyncio.Task[R], int]] = deque()

    def __bool__(self) -> bool:
        return bool(self._started)

    @property
    def full(self) -> bool:
        return len(self._started) >= _MOST_REQUESTS or sum(size for _, size in self._started) >= _MOST_BYTES

    def start(self, request: Coroutine[Any, Any, R], size: int) -> None:
        self._started.append((asyncio.create_task(request, name="flowlet remote"), size))

    async def oldest(self) -> R:
        result = await self._started[0][0]
        self._started.popleft()
        return result

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for task, _size in self._started:
            task.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*(task for task, _ in self._started), return_exceptions=True)
