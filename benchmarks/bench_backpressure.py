"""How long a checkpoint takes when the channels are full."""

import asyncio
import statistics
import tempfile

from benchmarks.bids import bids
from benchmarks.harness import ROUNDS, show, verdict
from flowlet import CheckpointError, Checkpoints, Flow, Job, Sink
from flowlet.connectors.memory import IterableSource

SLOW_RECORDS_PER_SECOND = 5000
TIMEOUT_SECONDS = 5
TARGET_SECONDS = 0.05


class Slow(Sink):
    async def write(self, records):
        await asyncio.sleep(len(records) / SLOW_RECORDS_PER_SECOND)


class Stuck(Sink):
    async def write(self, records):
        await asyncio.Event().wait()


async def first_checkpoint(sink, mode):
    """The first one, since a later one would not encode again the records that have not moved."""
    flow = Flow("backpressure")
    stream = flow.source(IterableSource(bids(10**9))).key_by("bidder")
    stream.stateful_map(lambda seen, bid: ((seen or 0) + 1, bid)).sink(sink)
    with tempfile.TemporaryDirectory() as directory:
        checkpoints = Checkpoints(directory, interval=None, mode=mode, timeout=TIMEOUT_SECONDS)
        async with Job(flow, checkpoints=checkpoints) as job:
            await asyncio.sleep(0.5)
            try:
                return await job.checkpoint()
            except CheckpointError:
                return None
            finally:
                await job.stop(timeout=0)


def main():
    cases = [(sink, mode) for sink in (Slow, Stuck) for mode in ("unaligned", "aligned")]
    rounds = [[asyncio.run(first_checkpoint(sink(), mode)) for sink, mode in cases] for _ in range(ROUNDS)]
    rows = []
    for (sink, mode), infos in zip(cases, zip(*rounds)):
        if None in infos:
            rows.append((sink.__name__.lower(), mode, f"timed out at {TIMEOUT_SECONDS * 1000}", "", ""))
            continue
        seconds = statistics.median(info.duration for info in infos)
        target = f"{TARGET_SECONDS * 1000:.0f} ms: {verdict(seconds < TARGET_SECONDS)}" if mode == "unaligned" else ""
        rows.append((sink.__name__.lower(), mode, f"{seconds * 1000:.1f}", infos[0].in_flight_records, target))
    title = f"A checkpoint behind two full channels; the slow sink takes {SLOW_RECORDS_PER_SECOND} records a second"
    show(title, ("sink", "mode", "ms", "records stored", "target"), rows)
