"""What the tests of reading again share. A record is `[key, second]`."""

import asyncio
from collections import Counter

from flowlet import Checkpoints, Chunk, EventTime, Flow, Job, Source, agg, windows
from flowlet.core.times import to_datetime
from tests.checkpoints.parts import at_rest
from tests.helpers import crash

BY_SECOND = EventTime(1, unit="s")


def second(number):
    return to_datetime(1000 * number)


def events(start, stop):
    return [["ab"[number % 2], number] for number in range(start, stop)]


def counts(start, stop):
    """What `tens` makes of those events."""
    found = Counter((key, at // 10 * 10) for key, at in events(start, stop))
    return sorted((*window, count) for window, count in found.items())


class Log(Source):
    """A list for each split, which may grow. It ends once it has read all, if `ends`."""

    rewindable = True

    def __init__(self, records=(), *, ends=False, **splits):
        self.splits, self.ends, self.context = splits or {"": list(records)}, ends, None

    async def open(self, context):
        self.context = context
        self.splits = {split: records for split, records in self.splits.items() if context.owns(split)}
        for split in self.splits:
            context.add_split(split)

    async def read(self, context):
        while True:
            for split, records in self.splits.items():
                while (done := context.positions.get(split, 0)) < len(records):
                    yield Chunk(part := records[done : done + context.limit], done + len(part), split=split)
            context.report_backlog(dict.fromkeys(self.splits, 0))
            if self.ends:
                return
            await asyncio.Event().wait()


class Archive(Log):
    """Another class."""


class Live(Log):
    rewindable = False


def tens(stream, sink, late=None, name="tens"):
    windowed = stream.key_by(0).window(windows.Tumbling(10))
    if late is not None:
        windowed.late.sink(late, name="late")
    results = windowed.aggregate(agg.Count(), name=name)
    results.map(lambda each: (each.key, each.start_ms // 1000, each.value)).sink(sink, name=f"{name} out")


def counting(source, sink, late=None, name="in"):
    flow = Flow("test")
    tens(flow.source(source, name=name, time=BY_SECOND), sink, late)
    return flow


def job_in(directory, flow, **options):
    return Job(flow, checkpoints=Checkpoints(directory, interval=None), **{"batch_size": 5, "capacity": 10} | options)


async def run(directory, flow, *, killed=False, **options):
    """Until nothing moves. If it is `killed`, its last checkpoint holds what is stuck."""
    async with job_in(directory, flow, **options) as job:
        await at_rest(job)
        if job.status != "finished" and killed:
            await job.checkpoint()
            await crash(job)
    return job


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
