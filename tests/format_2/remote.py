"""A remote with a base and a segment of several objects each, and the directory that is its cache.

The remote was down at the last checkpoint, so the cache has that left to upload.
"""

import asyncio
from zlib import crc32

from flowlet import Checkpoints, EventTime, agg, windows
from flowlet.remote import layout

from .parts import Base, Script, die, settle

# A base holds the remote's URL. This one, which needs Linux, has no path of the machine in it.
URL_IN_CWD = "file:///proc/self/cwd/remote"
# Ten of them are more than one frame of changes.
PADDING = 70_000
# The records that the source has read: without a remote, with it, and after a second start.
LOCAL, UPLOADED, RESTARTED = 30, 50, 70


def previous(last, number):
    """Every fifth record deletes its key's state."""
    return None if number % 5 == 0 else number, (number, last)


def padded(last, number):
    return bytes([number]) * PADDING, (number, last and crc32(last))


class Program(Base):
    def __init__(self, folder):
        super().__init__(folder)
        self.source = Script(range(130))
        numbers = self.flow.source(self.source, time=EventTime(lambda n: n, unit="s"), name="numbers")
        keyed = numbers.key_by(lambda number: number % 23, name="keyed")
        large = numbers.filter(lambda n: n // 10 in (0, 6, 12), name="some").key_by(lambda n: n % 10, name="digits")
        self.publish(
            {
                "previous": keyed.stateful_map(previous, name="previous"),
                "windows": keyed.window(windows.Tumbling(40)).aggregate(agg.Collect(), name="windows"),
                "padded": large.stateful_map(padded, name="padded"),
            }
        )

    async def leave(self):
        layout.PART_BYTES = 256 << 10  # Or a second object would take many megabytes. Only a writer goes by it.
        self.source.allowed = LOCAL
        async with self.job(cache_bytes=1) as job:
            await settle(job)
        self.source.allowed = UPLOADED
        async with self.job(remote=URL_IN_CWD) as job:
            await settle(job)
        async with self.job(remote=URL_IN_CWD) as job:
            self.gate.passes, self.source.allowed = 44, RESTARTED
            await settle(job)
            await job.checkpoint()
            await settle(job)
            (log := self.folder / "remote/log").rename(away := self.folder / "away")
            log.touch()
            self.gate.passes, self.source.allowed = 5, 100
            await settle(job)
            checkpoint = asyncio.create_task(job.checkpoint())
            await settle(job)
            checkpoint.cancel()
            log.unlink()
            away.rename(log)
            die()

    async def resume(self, directory="state", **options):
        remote = (self.folder / "remote").as_uri()
        await self.finish(checkpoints=Checkpoints(self.folder / directory, remote=remote, must_exist=True), **options)
        return self.result()
