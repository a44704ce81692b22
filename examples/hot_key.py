"""Writes each user's updates to a slow store, in order, while one user makes half of them.

That user's writes cannot overlap, so they set the pace, and the channel before the step stays full. An aligned
checkpoint waits behind all that is queued there. An unaligned one stores the queue and the running writes instead.

    python examples/hot_key.py
"""

import asyncio
from collections.abc import Iterable, Iterator
from itertools import count
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from flowlet import CheckpointInfo, Checkpoints, Flow, Job, Retry
from flowlet.connectors.memory import IterableSource

HOT_USER = "user-0"
OTHER_USERS = 200
WRITE_SECONDS = 0.001


class Update(NamedTuple):
    user: str
    version: int


def updates() -> Iterator[Update]:
    for version in count():
        yield Update(f"user-{1 + version // 2 % OTHER_USERS}" if version % 2 else HOT_USER, version)


class SlowStore:
    """Stands in for a remote store in which the last write wins."""

    def __init__(self) -> None:
        self.versions: dict[str, int] = {}

    async def write(self, update: Update) -> None:
        await asyncio.sleep(WRITE_SECONDS)
        # A crash repeats the latest writes, and a repeated one must not undo a newer.
        self.versions[update.user] = max(update.version, self.versions.get(update.user, 0))


def build(source: Iterable[Update], store: SlowStore) -> Flow:
    flow = Flow("hot-key")
    by_user = flow.source(IterableSource(source), name="updates").key_by("user")
    by_user.for_each(store.write, concurrency=32, timeout=5, retry=Retry(3), name="write")
    return flow


async def checkpoint_under_load(mode: Literal["unaligned", "aligned"]) -> CheckpointInfo:
    with TemporaryDirectory() as directory:
        async with Job(
            build(updates(), SlowStore()), checkpoints=Checkpoints(directory, interval=None, mode=mode)
        ) as job:
            await asyncio.sleep(0.5)  # The channel fills.
            checkpoint = await job.checkpoint()
            await job.stop(timeout=0)
    return checkpoint


async def main() -> None:
    for mode in ("unaligned", "aligned"):
        checkpoint = await checkpoint_under_load(mode)
        print(f"{mode}: {checkpoint.duration * 1000:,.0f} ms, {checkpoint.in_flight_records:,} records stored")


if __name__ == "__main__":
    asyncio.run(main())
