"""Makes several calls at once."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio

from flowlet.core.errors import JobError


async def together(*calls: Callable[[], Awaitable[Any]]) -> list[Any]:
    """Their results in order. The first failure cancels the rest, and is raised as itself."""
    results: dict[int, Any] = {}

    async def run(index: int) -> None:
        results[index] = await calls[index]()

    try:
        async with anyio.create_task_group() as group:
            for index in range(len(calls)):
                group.start_soon(run, index)
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        if len(results) == len(calls):
            return [results[index] for index in range(len(calls))]
        await anyio.lowlevel.checkpoint()  # It may be the caller who is being cancelled.
        first = JobError("a call to a worker awaited something that was cancelled")
    raise first


async def first_of(*calls: Callable[[], Awaitable[object]]) -> int:
    """The index of the first to return. The others are cancelled."""
    returned: list[int] = []

    async def run(index: int) -> None:
        await calls[index]()
        returned.append(index)
        scope.cancel()

    with anyio.CancelScope() as scope:
        await together(*[partial(run, index) for index in range(len(calls))])
    if not returned:
        await anyio.sleep_forever()  # The caller is being cancelled.
    return returned[0]
