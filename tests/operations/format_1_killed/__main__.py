"""Wrote the files beside it, once."""

import asyncio
import gzip
import os
import signal
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from flowlet import Checkpoints, Job
from tests.operations.format_1_killed import CUT, FOLDER, Program

FILES = ("state.mdb.gz", "published.txt", "expected.txt")
QUIET_ROUNDS = 1000


async def feed(job, source, count):
    """Returns when the job has done all it can: a task that can work gets a turn within a few rounds of the loop."""
    source.allow(count)
    before = None
    while before != (now := [(s.records_in, s.records_out, s.watermark_ms) for s in job.metrics().steps.values()]):
        before = now
        for _ in range(QUIET_ROUNDS):
            await asyncio.sleep(0)


async def run_until_killed(directory):
    program = Program(directory / "published.txt", preload=False)

    def job_with(**options):
        checkpoints = Checkpoints(directory, interval=None, **options)
        return Job(program.flow, checkpoints=checkpoints, batch_size=1, capacity=2)

    # A first run spills everything, and publishes its output. Its tasks also wait for the disk.
    async with job_with(cache_bytes=1) as job:
        await feed(job, program.prices, 8)
        await feed(job, program.orders, 40)
        while job.metrics().steps["totals"].records_in < 40:
            await feed(job, program.orders, 40)

    # The second leaves its changes in the journals, and a transaction in the outbox at each checkpoint.
    async with job_with() as job:
        await feed(job, program.prices, 10)
        program.ledger.stalled = True
        for orders in (45, 50):
            await feed(job, program.orders, orders)
            await job.checkpoint()
        await feed(job, program.orders, 62)
        await feed(job, program.prices, 12)
        program.bundle.stalled = True
        await feed(job, program.orders, 72)
        program.drain.stalled = True
        await feed(job, program.orders, CUT)
        # Only one: the async step holds it, and a second would wait in a channel and race with the orders.
        await feed(job, program.prices, 13)
        await job.checkpoint()
        # At once, before the entries that this checkpoint has deleted are purged from the disk.
        os.kill(os.getpid(), signal.SIGKILL)


def write(directory):
    if existing := [name for name in FILES if (FOLDER / name).exists()]:
        sys.exit(f"refusing to overwrite {', '.join(existing)}: a stored fixture is never written anew")
    child = subprocess.run([sys.executable, "-m", __package__, "child", directory], timeout=120)
    if child.returncode != -signal.SIGKILL:
        sys.exit(f"the child was not killed, but ended with status {child.returncode}")
    unstopped = Program(directory / "unstopped.txt")
    asyncio.run(unstopped.finish())
    (FOLDER / "state.mdb.gz").write_bytes(gzip.compress((directory / "state.mdb").read_bytes(), mtime=0))
    (FOLDER / "published.txt").write_bytes((directory / "published.txt").read_bytes())
    (FOLDER / "expected.txt").write_text("".join(f"{line}\n" for line in unstopped.result()))


if sys.argv[1:2] == ["child"]:
    asyncio.run(run_until_killed(Path(sys.argv[2])))
else:
    with TemporaryDirectory() as scratch:
        write(Path(scratch))
