"""Lists the keys of tables that are in use, a little at a time."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from heapq import heappop, heappush
from itertools import islice
from typing import Any

from flowlet.core.keys import KEY_GROUPS, key_group, plain_key_groups
from flowlet.state.table import StateTable
from flowlet.store.addresses import group_and_key

from .scheduler import Scheduler

_KEYS_AT_ONCE = 4096
_PLACES_AT_ONCE = 512
_PAGE = 64

# The place of the last key, and the keys.
KeyPage = tuple[bytes, list[Any]]


async def keys_in_memory(scheduler: Scheduler, tables: Sequence[StateTable]) -> list[list[Any]] | None:
    """A dict cannot be walked while it changes, so the job's tasks pause, as they do for a checkpoint.

    None if a checkpoint, which a pause does not stop, has moved entries meanwhile.
    """

    def shape() -> list[tuple[Any, ...]]:
        return [(id(table.changed), len(table.changed), len(table.saved), table.on_disk) for table in tables]

    before, pieces = shape(), []
    scheduler.pause()
    try:
        for table in tables:
            # They are one dict while a table's first entries are encoded.
            for source in [table.saved] if table.changed is table.saved else [table.saved, table.changed]:
                keys = iter(source)
                while piece := list(islice(keys, _KEYS_AT_ONCE)):
                    pieces.append(piece if source is table.saved else [key for key in piece if key not in table.saved])
                    if len(piece) == _KEYS_AT_ONCE:
                        await asyncio.sleep(0)
                        if shape() != before:
                            return None
    finally:
        scheduler.resume()
    return pieces


def keys_on_disk(tables: Sequence[StateTable], place: bytes) -> KeyPage | None:
    """The next few, deleted ones too. Places rise with the subtask, so one serves all of a step's tables."""
    for table in tables:
        last, page = table.disk.page_after(place, _PAGE)
        if page:
            return last, [key for key, _ in table.disk.decode(page)]
    return None


async def in_address_order(
    pieces: list[list[Any]], place: bytes, on_disk: Callable[[bytes], Awaitable[KeyPage | None]] | None
) -> AsyncGenerator[tuple[bytes, Any], None]:
    """Each key after `place` once, with its own place. It uses up the `pieces`, which are the keys in memory."""
    async with aclosing(_sorted(pieces, place)) as in_memory:
        first = await anext(in_memory, None)
        while on_disk is not None and (page := await on_disk(place)):
            place, keys = page
            for key in keys:
                own = group_and_key(key)
                while first is not None and first[0] <= own:
                    if first[0] != own:
                        yield first
                    first = await anext(in_memory, None)
                yield own, key
        while first is not None:
            yield first
            first = await anext(in_memory, None)


async def _sorted(pieces: list[list[Any]], place: bytes) -> AsyncGenerator[tuple[bytes, Any], None]:
    """One key group at a time, since the places of all keys could be as large as the table."""
    groups: list[list[Any]] = [[] for _ in range(KEY_GROUPS)]
    while pieces:
        for keys in _few_at_a_time(pieces.pop()):
            for group, key in zip(plain_key_groups(keys) or map(key_group, keys), keys):
                groups[group].append(key)
            await asyncio.sleep(0)
    for group in range(place[0] if place else 0, KEY_GROUPS):
        heap: list[tuple[bytes, Any]] = []
        for keys in _few_at_a_time(groups[group]):
            for key in keys:
                if (own := group_and_key(key)) > place:
                    heappush(heap, (own, key))
            await asyncio.sleep(0)
        groups[group] = []
        while heap:
            yield heappop(heap)


def _few_at_a_time(keys: list[Any]) -> Iterator[list[Any]]:
    return (keys[start : start + _PLACES_AT_ONCE] for start in range(0, len(keys), _PLACES_AT_ONCE))
