"""One program before and after each change of an aggregator, and a start of the second that is killed.

`python -m tests.operations.changing FOLDER` copies FOLDER/state to FOLDER/killed-N, and kills a start there after its
Nth write, for every N up to its first checkpoint.
"""

import asyncio
import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

from flowlet import Checkpoints, EventTime, Flow, Job, agg, windows
from flowlet.checkpoint import migration
from flowlet.connectors.memory import ListSink
from flowlet.store import addresses
from flowlet.store.lmdb_store import LmdbStore
from tests.helpers import Scripted

# A key, a second and an amount.
FIRST, SECOND, THIRD = ([(key, second, second + key) for key in range(6)] for second in (1, 4, 7))


class Visits(agg.Aggregator):
    def create(self):
        return 0

    def add(self, accumulator, record):
        return accumulator + 1

    def result(self, accumulator):
        return accumulator


Hits = Visits


def in_cents(total):
    return 100 * total, 1


def program(new, *chunks):
    flow, source, sink = Flow("changing"), Scripted(), ListSink()
    for chunk in chunks:
        source.add(*chunk)
    keyed = flow.source(source, time=EventTime(1, unit="s"), name="in").key_by(0)
    figures = agg.Fields(n=agg.Count(), **{"all": agg.Collect(2)} if new else {"top": agg.Max(2)})
    keyed.window(windows.Sliding(8, 2)).aggregate(figures, name="parts").sink(sink, name="out")
    keyed.aggregate(agg.Mean(2) if new else agg.Sum(2), name="other", **{"migrate": in_cents} if new else {})
    visits = keyed.aggregate(Visits() if new else type("Hits", (Visits,), {})(), name="renamed")
    parts = {"most": agg.Max("value")} if new else {}
    visits.group_by(lambda row: row.key % 2, name="by").aggregate(agg.Fields(n=agg.Count(), **parts), name="groups")
    return flow, sink


async def start(directory, writes):
    write = LmdbStore.write

    async def counted(store, changes):
        nonlocal writes
        last = addresses.MANIFEST in changes.values
        await write(store, changes)
        if last:
            (directory / "last").touch()
        if last or not (writes := writes - 1):
            os.kill(os.getpid(), signal.SIGKILL)

    LmdbStore.write, migration._ENTRIES_PER_TRANSACTION = counted, 5
    async with Job(program(True, FIRST, SECOND)[0], checkpoints=Checkpoints(directory, interval=None)) as job:
        await job.checkpoint()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for number in count(1):
        copy = shutil.copytree(folder / "state", folder / f"killed-{number}")
        if not (child := os.fork()):
            asyncio.run(start(copy, number))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        if (copy / "last").exists():
            break
