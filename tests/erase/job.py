"""Reads people from the file in PEOPLE. As a program it erases one, and is killed at the store's so-manieth write."""

import asyncio
import os
import signal
import sys
from itertools import count

from flowlet import Checkpoints, Job
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource
from flowlet.store.lmdb_store import LmdbStore
from tests.erase.people import everything


class Discarding(JsonLinesSink):
    def encode(self, record):
        return super().encode(0)


def make():
    path = os.environ["PEOPLE"]
    source = JsonLinesSource(path, follow=True, poll_interval=0.01)
    return everything(source, sink=lambda name: Discarding(f"{path}.{name}"))[0]


async def erase_until_killed(directory, last_write, when):
    write, writes = LmdbStore.write, count(1)

    async def doomed(store, changes):
        is_last = next(writes) == last_write
        if not is_last or when == "after":
            await write(store, changes)
        if is_last:
            os.kill(os.getpid(), signal.SIGKILL)

    async with Job(flow, checkpoints=Checkpoints(directory, interval=0.001, cache_bytes=1)) as job:
        LmdbStore.write = doomed
        await job.erase("erased")
        os.kill(os.getpid(), signal.SIGKILL)


if "PEOPLE" in os.environ:
    flow = make()
if __name__ == "__main__":
    asyncio.run(erase_until_killed(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
