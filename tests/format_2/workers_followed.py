"""The logs of `followed`, which three workers have followed and then two."""

from pathlib import Path

from flowlet import Checkpoints, Flow

from . import workers
from .followed import LINES, follow, write_logs
from .parts import die, reach


def make(folder: Path):
    flow = Flow("format 2")
    for name, stream in follow(flow, folder).items():
        stream.map(str, name=f"{name} lines").sink(workers.Ledger(folder), name=f"{name} out")
    return flow


class Program(workers.Program):
    target = f"{__name__}:make"

    async def leave(self):
        write_logs(self.folder, 0)
        async with self.cluster(3, self.checkpoints()) as job:
            await self.pass_on(job, 1)
        async with self.cluster(2, self.checkpoints()) as job:
            write_logs(self.folder, 1)
            await self.pass_on(job, 2)
            die()

    async def finish(self, workers, checkpoints):
        write_logs(self.folder, 2)
        async with self.cluster(workers, checkpoints, {}) as job:
            await reach(job, lambda: len(set(self.result())) >= LINES)
        return self.result()

    async def never_stop(self):
        for stage in (0, 1):
            write_logs(self.folder, stage)
        return await self.finish(1, Checkpoints(self.folder / "state", interval=0.05))
