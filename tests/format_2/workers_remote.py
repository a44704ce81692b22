"""The job of `workers`, killed with a remote. Its directory is not stored."""

import shutil

from flowlet import Checkpoints

from . import workers
from .parts import die
from .remote import URL_IN_CWD


class Program(workers.Program):
    async def leave(self):
        await self.begin()
        async with self.cluster(2, self.checkpoints(remote=URL_IN_CWD)) as job:
            await self.queue_up(job)
            shutil.rmtree("state")
            die()

    async def resume(self, workers=2):
        remote = (self.folder / "remote").as_uri()
        return await self.finish(
            workers, Checkpoints(self.folder / "state", interval=0.05, remote=remote, must_exist=True)
        )
