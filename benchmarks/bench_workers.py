"""Two workers against the limit, which is two unrelated jobs on half the input each.

WORKER_PARTS picks among files, kafka, slow, crossing, delay and frozen, and WORKLOADS among the five.
SCALE sizes the inputs, and WIDTHS gives the numbers of workers for crossing.
"""

import asyncio
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks import divided
from benchmarks.bids import bids_file, dealt
from benchmarks.harness import in_turns, memory_mb, percentile, show, verdict
from benchmarks.race.answers import difference
from benchmarks.race.topics import Topics
from flowlet import Checkpoints, Chunk, Flow, Source
from flowlet.cluster import Cluster
from flowlet.core.heap import tune_collector

SCALE = float(os.environ.get("SCALE", "1"))
ALL_PARTS = ["files", "kafka", "slow", "crossing", "delay", "frozen"]
PARTS = os.environ.get("WORKER_PARTS", ",".join(ALL_PARTS)).split(",")
# The events, and the least share of the limit.
TARGETS = {
    "etl": (8_000_000, 0.9),
    "keyed": (8_000_000, 0.6),
    "tumbling": (8_000_000, 0.8),
    "sliding": (8_000_000, 0.8),
    "session": (3_000_000, 0.6),
}
WORKLOADS = os.environ.get("WORKLOADS", ",".join(TARGETS)).split(",")
CHECKED_EVENTS = 300_000
SPLITS = 8


def on_workers(job, source, workers):
    tune_collector()
    return divided.run(job, source, workers)[1]


def one_of_two(job, source, start, seconds):
    tune_collector()
    seconds.put(divided.run(job, source, None, on_started=start.wait)[1])


def unrelated(job, halves):
    context = multiprocessing.get_context("spawn")
    start, seconds = context.Barrier(2), context.Queue()
    for half in halves:
        context.Process(target=one_of_two, args=(job, half, start, seconds)).start()
    return max(seconds.get(timeout=600) for _ in halves)


def ratios(ours, theirs):
    each = sorted(b.answer / a.answer for a, b in zip(ours, theirs))
    return statistics.median(each), f"{statistics.median(each):.2f} ({each[0]:.2f}-{each[-1]:.2f})"


def scaling(title, share, inputs):
    """`inputs` gives the whole source of so many events, and its halves."""
    rows = []
    for job in WORKLOADS:
        divided.run(job, inputs(CHECKED_EVENTS)[0], 2, got := [])
        if problem := difference(job, bids_file(CHECKED_EVENTS), got, in_order=False):
            raise SystemExit(f"{job}: {problem}")
        events, target = round(TARGETS[job][0] * SCALE * share), TARGETS[job][1]
        whole, halves = inputs(events)
        measured = in_turns(
            {
                "two": (on_workers, job, whole, 2),
                "limit": (unrelated, job, halves),
                "one": (on_workers, job, whole, None),
            }
        )
        speed = events / statistics.median(each.answer for each in measured["two"]) / 1000
        (ratio, shown), (_, gain) = ratios(measured["two"], measured["limit"]), ratios(measured["two"], measured["one"])
        rows.append((job, f"{events:,}", f"{speed:,.0f}", gain, shown, f"{target}: {verdict(ratio >= target)}"))
    columns = ("workload", "events", "thousands a second", "times one worker", "share of the limit", "target")
    show(f"Two workers on {title}, by the wall clock", columns, rows)


def files():
    def inputs(events):
        folder = dealt(bids_file(events), SPLITS)
        return f"{folder}/*.jsonl", [f"{folder}/[0246].jsonl", f"{folder}/[1357].jsonl"]

    scaling("eight files", 1, inputs)


def kafka():
    def inputs(events):
        parts = sorted(dealt(bids_file(events), SPLITS).iterdir())
        return topics.of_files(*parts), [topics.of_files(*parts[::2]), topics.of_files(*parts[1::2])]

    with ExitStack() as stack:
        topics = Topics(stack)
        scaling("a topic of eight partitions, with the broker on the same cores", 0.5, inputs)


def slow():
    path = str(bids_file(round(200_000 * SCALE)))
    measured = in_turns({"two": (on_workers, "slow_map", path, 2), "one": (on_workers, "slow_map", path, None)})
    ratio, shown = ratios(measured["two"], measured["one"])
    seconds = statistics.median(each.answer for each in measured["one"])
    row = f"{seconds:.1f}", shown, f"1.8: {verdict(ratio >= 1.8)}"
    show("A slow map after rebalance(), from one file", ("seconds on one worker", "two are faster by", "target"), [row])


def cpu_seconds(source, workers):
    """Only a full exchange demands a checkpoint, since workers that share a core would have little in a timed one."""
    tune_collector()
    return divided.run("crossing", source, workers, interval=600)[2].process.cpu_seconds


def crossing():
    """A run on hardly any input gives the cost of starting and ending, which is taken off."""
    events, widths = round(4_000_000 * SCALE), [int(each) for each in os.environ.get("WIDTHS", "2,16,64").split(",")]
    sources = [f"{dealt(bids_file(count), 128)}/*.jsonl" for count in (events, 128)]
    measured = in_turns({(n, each): (cpu_seconds, each, n) for n in (None, *widths) for each in sources})

    def micros(workers):
        full, empty = (measured[workers, each] for each in sources)
        return statistics.median(a.answer - b.answer for a, b in zip(full, empty)) / events * 1e6

    rows = [(workers or 1, f"{micros(workers):.1f}") for workers in (None, *widths)]
    show("Reading a bid and passing it to its key's worker, in all processes", ("workers", "µs of CPU"), rows)


class Endless(Source):
    """Each record is its key and the time at which it was read."""

    divisible = True

    def __init__(self, pause):
        self._pause = pause

    async def open(self, context):
        self._splits = [split for split in "01" if context.owns(split)]
        for split in self._splits:
            context.add_split(split)

    async def read(self, context):
        number = 0
        while True:
            size = 1 if self._pause else context.limit
            number += size
            records = [(key % 10_000, time.time(), "x" * 40) for key in range(number - size, number)]
            yield Chunk(records, number, split=self._splits[0])
            await asyncio.sleep(self._pause)


def note_delay(record):
    with Path(os.environ["BENCHMARK_DELAYS"]).open("a") as file:
        print(time.time() - record[1], file=file)


trickle, flood = Flow("trickle"), Flow("flood")
trickle.source(Endless(0.01)).key_by(0).for_each(note_delay)
flood.source(Endless(0)).key_by(0).stateful_map(lambda count, _: ((count or 0) + 1, None)).filter(bool).for_each(print)


async def delays(interval):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BENCHMARK_DELAYS"] = str(path := Path(folder, "delays"))
        checkpoints = interval and Checkpoints(Path(folder, "state"), interval=interval)
        async with Cluster(f"{__name__}:trickle", 2, checkpoints=checkpoints):
            await asyncio.sleep(10)
        # Half of the keys stay in their worker.
        crossed = (each := sorted(map(float, path.read_text().split())))[len(each) // 2 :]
    return interval or "no checkpoints", *(f"{1000 * percentile(crossed, share):.0f}" for share in (0.5, 0.99))


def delay():
    rows = [asyncio.run(delays(interval)) for interval in (None, 0.1, 1)]
    show("The delay of a record that crosses one exchange, in ms", ("interval", "median", "p99"), rows)


async def beside_a_frozen_peer():
    with tempfile.TemporaryDirectory() as folder:
        async with Cluster(f"{__name__}:flood", 2, checkpoints=Checkpoints(folder)) as cluster:
            await asyncio.sleep(3)
            awake, frozen = (int(next(Path(folder).glob(f"workers/*/{n}/pid")).read_text()) for n in range(2))
            heap = [memory_mb("RssAnon", awake)]
            os.kill(frozen, signal.SIGSTOP)
            try:
                await asyncio.sleep(5)
                durations = []
                for _ in range(30):
                    heap.append(memory_mb("RssAnon", awake))
                    durations.append((await cluster._supervisor.workers.ask(0, "checkpoint")).duration * 1000)
                    await asyncio.sleep(1)
            finally:
                os.kill(frozen, signal.SIGCONT)
    longest = max(durations)
    return (
        f"{statistics.median(durations):.1f}, {longest:.1f}",
        ", ".join(f"{heap[at]:.0f}" for at in (0, 1, -1)),
        f"50 ms: {verdict(longest < 50)}",
    )


def frozen():
    columns = ("checkpoint in ms: median, longest", "heap in MB: before, after 5 s, after 35 s", "target")
    show("A worker that reads without end, while its peer is frozen", columns, [asyncio.run(beside_a_frozen_peer())])


def main():
    for part in PARTS:
        globals()[part]()
