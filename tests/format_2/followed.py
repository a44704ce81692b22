"""Logs that are followed, one of which was rotated before the kill and is rotated again after it.

The stored inodes are not those of the unpacked files, as after a restore from a backup.
"""

from flowlet import Checkpoints, Job
from flowlet.connectors.files import CsvSource, LinesSource

from .parts import Base, die, lines_in, reach, settle

APPS = "abcd"
# In all files, at the end.
LINES = 15 * len(APPS) + 21


def append(path, data):
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        file.write(data.encode())


def write_logs(folder, stage):
    """Each stage adds five lines to each log, and three to the others. All but the first rotate `a.log`."""
    logs = folder / "logs"
    if stage:
        append(logs / "a.log", f"a before rotation {stage}\n")
        (logs / "a.log").rename(logs / f"a.log.{stage}")
    else:
        append(logs / "holed.log", "\0" * 700 + "after the hole\n")
        append(folder / "tables/0.csv", "n;stage\n")
    append(folder / "tables/0.csv", "".join(f"{number};{stage}\n" for number in range(3)))
    append(logs / "holed.log", "".join(f"holed {stage} {number}\n" for number in range(3)))
    for app in APPS:
        append(logs / f"{app}.log", "".join(f"{app} {stage} {number}\n" for number in range(5)))


def follow(flow, folder):
    options = {"follow": True, "poll_interval": 0.01}
    logs = flow.source(LinesSource(folder / "logs/*.log*", **options), name="logs")
    return {"logs": logs, "tables": flow.source(CsvSource(folder / "tables/*.csv", **options), name="tables")}


class Program(Base):
    def __init__(self, folder):
        super().__init__(folder)
        self.publish(follow(self.flow, folder))

    async def leave(self):
        write_logs(self.folder, 0)
        async with self.job() as job:
            await settle(job)
            await job.checkpoint()
            self.gate.passes = 4
            write_logs(self.folder, 1)
            await settle(job)
            await job.checkpoint()
            die()

    async def finish(self, checkpoints, **options):
        for stage in (2,) if checkpoints.must_exist else (0, 1, 2):
            write_logs(self.folder, stage)
        often = Checkpoints(checkpoints.directory, interval=0.02, must_exist=checkpoints.must_exist)
        async with Job(self.flow, checkpoints=often, **options) as job:
            await reach(job, lambda: len(set(lines_in(self.folder / "out.jsonl"))) >= LINES)
