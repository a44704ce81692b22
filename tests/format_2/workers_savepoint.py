"""Savepoints of the job of `workers`, in a folder and at a URL. Its directory is not stored."""

import shutil

from flowlet import Checkpoints

from . import workers
from .parts import die
from .remote import URL_IN_CWD
from .workers import make


class Program(workers.Program):
    async def leave(self):
        await self.begin()
        async with self.cluster(2, self.checkpoints()) as job:
            self.allowed.set(16)
            await self.pass_on(job)
            await job.savepoint("savepoint")
            await job.savepoint(URL_IN_CWD)
            shutil.rmtree("state")
            die()

    async def resume(self, workers=None, at_url=False):
        """Without `workers`, as a plain job."""
        savepoint = (self.folder / "remote").as_uri() if at_url else self.folder / "savepoint"
        checkpoints = Checkpoints(self.folder / "state", interval=0.05)
        if workers:
            return await self.finish(workers, checkpoints, from_savepoint=savepoint)
        self.allowed.path.unlink()
        await make(self.folder).run(checkpoints=checkpoints, from_savepoint=savepoint)
        return self.result()
