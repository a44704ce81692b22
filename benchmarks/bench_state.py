"""State that is far larger than its cache: memory, restarts, checkpoints, and keys that come and go.

STATE_SCALE multiplies the numbers of keys and the cache, STATE_MINUTES is how long keys come and expire, and
STATE_PARTS chooses among large, small, standby and churn. At full size it needs 3 GB of disk and 20 minutes.
"""

import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.harness import CACHE, ROUNDS, heap_samples, measure, memory_mb, show, verdict
from flowlet import Checkpoints, Chunk, Flow, Job, Sink, Source

SCALE = float(os.environ.get("STATE_SCALE", "1"))
MINUTES = float(os.environ.get("STATE_MINUTES", "10"))
PARTS = os.environ.get("STATE_PARTS", "large,small,standby,churn").split(",")

CACHE_BYTES = int(64e6 * SCALE)
LARGE_KEYS, SMALL_KEYS, FEW_KEYS = (int(keys * SCALE) for keys in (1_000_000, 10_000_000, 100_000))
# Nearly as many as the cache holds, all of which a start has to load.
CACHED_KEYS = int(400_000 * SCALE)
LARGE_VALUE_BYTES = 1000
CHANGED_KEYS = min(1000, FEW_KEYS)
CHECKPOINTS_PER_ROUND = 15
# The keys alive at any time are several times what the cache holds.
CHURN_PER_SECOND = 5000 * SCALE
CHURN_TTL_SECONDS = 6 * MINUTES

TARGET_HEAP_MB = 350
TARGET_FIRST_OUTPUT_SECONDS = 1
TARGET_TAKEOVER_SECONDS = 1
TARGET_CHECKPOINT_RATIO = 2
TARGET_GROWTH = 1.1


def key_of(number):
    """Distinct, and in no order, so that each spill lands all over the store."""
    return f"{number * 0x9E3779B97F4A7C15 % 2**48:012x}"


def count(seen, key):
    seen = (seen or 0) + 1
    return seen, seen


def count_with_ballast(state, key):
    seen = 1 if state is None else state[0] + 1
    return (seen, os.urandom(LARGE_VALUE_BYTES)), seen


class Keys(Source):
    """The keys of the numbers it is given."""

    def __init__(self):
        self.queue = asyncio.Queue()

    async def read(self, context):
        while True:
            numbers = await self.queue.get()
            while numbers:
                limit = context.limit
                yield Chunk([key_of(number) for number in numbers[:limit]])
                numbers = numbers[limit:]


class Tally(Sink):
    def __init__(self):
        self.records = self.total = 0
        self.wrote = asyncio.Event()

    async def write(self, records):
        self.records += len(records)
        self.total += sum(records)
        self.wrote.set()


class Counting:
    """A job that emits how often each key has come."""

    def __init__(self, directory, fn, interval=1.0, lock_timeout=0, **options):
        self.source, self.sink = Keys(), Tally()
        flow = Flow("state")
        flow.source(self.source).key_by(lambda key: key).stateful_map(fn, **options).sink(self.sink)
        checkpoints = Checkpoints(directory, interval=interval, lock_timeout=lock_timeout, cache_bytes=CACHE_BYTES)
        self.job = Job(flow, checkpoints=checkpoints)

    async def feed(self, numbers, expect=None):
        """Returns once they are through. `expect` is how often each must then have come."""
        records, total = self.sink.records + len(numbers), self.sink.total
        self.source.queue.put_nowait(numbers)
        while self.sink.records < records:
            self.sink.wrote.clear()
            await self.sink.wrote.wait()
        if expect is not None and self.sink.total - total != expect * len(numbers):
            raise SystemExit(f"state: keys {numbers} were not all counted {expect} times")


def file_mb(directory):
    return sum(path.stat().st_blocks for path in Path(directory).iterdir()) * 512 / 2**20


def in_loop(fn, *args):
    return asyncio.run(fn(*args))


async def fill(directory, fn, keys):
    """Counts every key once, and a tenth of them again. The job stops wherever eviction happens to stand."""
    counting = Counting(directory, fn)
    with heap_samples() as heap:
        async with counting.job:
            started = time.perf_counter()
            await counting.feed(range(keys), expect=1)
            filled = time.perf_counter()
            again = range(0, keys, 10)
            await counting.feed(again, expect=2)
            rates = keys / (filled - started), len(again) / (time.perf_counter() - filled)
    return max(heap), *rates


async def first_output(directory, fn, number):
    started = time.perf_counter()
    counting = Counting(directory, fn)
    async with counting.job:
        await counting.feed(range(number, number + 1), expect=2)
        return time.perf_counter() - started


def forget_cached_pages(directory):
    """As after a reboot."""
    with open(Path(directory, "state.mdb"), "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def work_when_free(directory, number, pipe):
    """Says when it begins to wait for the directory, and when it has its first output."""
    counting = Counting(directory, count, lock_timeout=600)
    pipe.send(time.monotonic())
    async with counting.job as job:
        await counting.feed(range(number, number + 1), expect=2)
        pipe.send(time.monotonic())
        await job.wait()


def takeover_seconds(directory):
    """From each leader's SIGKILL to the first output of its standby, which is the next leader."""
    context, workers, seconds = multiprocessing.get_context("spawn"), [], []
    try:
        for number in range(ROUNDS + 1):
            pipe, theirs = context.Pipe()
            workers.append(context.Process(target=in_loop, args=(work_when_free, directory, 10 * number + 1, theirs)))
            workers[-1].start()
            theirs.close()
            pipe.recv()
            if number:
                time.sleep(0.3)
                killed = time.monotonic()
                workers[-2].kill()
                seconds.append(pipe.recv() - killed)
            else:
                pipe.recv()
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    return seconds


async def checkpoint_seconds(directory, keys):
    """Between evictions. During one, a checkpoint may first wait for one of its transactions."""
    counting, durations = Counting(directory, count, interval=None), []
    stride = keys // CHANGED_KEYS
    async with counting.job as job:
        for offset in range(CHECKPOINTS_PER_ROUND):
            await counting.feed(range(offset, offset + stride * CHANGED_KEYS, stride))
            while job._supervisor.run.coordinator.budget.evicting:
                await asyncio.sleep(0.01)
            durations.append((await job.checkpoint()).duration)
    return statistics.median(durations)


async def churn(directory):
    """How many keys came, and samples of the share of time gone, the heap and the file."""
    counting = Counting(directory, count, ttl=CHURN_TTL_SECONDS)
    samples, fed = [], 0
    async with counting.job:
        started = time.perf_counter()
        while (elapsed := time.perf_counter() - started) < 60 * MINUTES:
            due = min(int(elapsed * CHURN_PER_SECOND), fed + int(CHURN_PER_SECOND))
            await counting.feed(range(fed, due), expect=1)
            fed = due
            samples.append((elapsed / (60 * MINUTES), memory_mb("RssAnon"), file_mb(directory)))
            await asyncio.sleep(0.1)
    return fed, samples


def row(figure, value, unit, target=None, digits=0):
    goal = "" if target is None else f"{target:g} {unit}: {verdict(value <= target)}"
    return figure, f"{value:,.{digits}f} {unit}", goal


def restart_rows(directory, fn, title):
    cold, warm = [], []
    for number in range(ROUNDS):
        forget_cached_pages(directory)
        cold.append(measure(in_loop, first_output, directory, fn, 10 * number + 1).answer)
        warm.append(measure(in_loop, first_output, directory, fn, 10 * number + 2).answer)
    return [
        row(f"{title}: slowest first output {when}", max(seconds), "s", TARGET_FIRST_OUTPUT_SECONDS, 2)
        for when, seconds in (("after a restart", warm), ("with nothing in the page cache", cold))
    ]


def filled_rows(directory, fn, keys, title):
    heap, new_rate, cold_rate = measure(in_loop, fill, directory, fn, keys).answer
    return [
        row(f"{title}: peak heap", heap, "MB", TARGET_HEAP_MB),
        *restart_rows(directory, fn, title),
        row(f"{title}: file", file_mb(directory), "MB"),
        row(f"{title}: new keys", new_rate, "a second"),
        row(f"{title}: keys read back", cold_rate, "a second"),
    ]


def large(directory):
    return filled_rows(directory, count_with_ballast, LARGE_KEYS, f"{LARGE_KEYS:,} keys of 1 kB")


def small(directory):
    many, few = directory / "many", directory / "few"
    rows = filled_rows(many, count, SMALL_KEYS, f"{SMALL_KEYS:,} small keys")
    measure(in_loop, fill, few, count, FEW_KEYS)
    cases = [(few, FEW_KEYS), (many, SMALL_KEYS)]
    rounds = [[measure(in_loop, checkpoint_seconds, *case).answer for case in cases] for _ in range(ROUNDS)]
    for (_, keys), seconds in zip(cases, zip(*rounds)):
        figure = f"checkpoint of {CHANGED_KEYS:,} keys among {keys:,}"
        rows.append(row(figure, 1000 * statistics.median(seconds), "ms", digits=1))
    ratio = statistics.median(slow / quick for quick, slow in rounds)
    return [*rows, row("the second against the first", ratio, "times", TARGET_CHECKPOINT_RATIO, 2)]


def standby(directory):
    measure(in_loop, fill, directory, count, CACHED_KEYS)
    figure = f"{CACHED_KEYS:,} keys in memory: slowest first output of a standby after SIGKILL"
    return [row(figure, max(takeover_seconds(directory)), "s", TARGET_TAKEOVER_SECONDS, 2)]


def churning(directory):
    """Both rise and fall with each eviction, so the peak of the last third is set against that of the middle one."""
    fed, samples = measure(in_loop, churn, directory).answer
    title = f"{fed:,} keys expiring over {MINUTES:g} minutes"
    rows = []
    for column, what in ((1, "heap"), (2, "file")):
        middle, last = (max(s[column] for s in samples if int(3 * s[0]) == third) for third in (1, 2))
        rows.append(row(f"{title}: peak {what}", last, "MB"))
        rows.append(row(f"{title}: growth of the {what}", last / middle, "times", TARGET_GROWTH, 2))
    return rows


def main():
    parts = {"large": large, "small": small, "standby": standby, "churn": churning}
    if unknown := set(PARTS) - set(parts):
        raise SystemExit(f"STATE_PARTS has no {', '.join(sorted(unknown))}: choose from {', '.join(parts)}")
    CACHE.mkdir(parents=True, exist_ok=True)  # The system's temporary folder may be in memory.
    for name in PARTS:
        with tempfile.TemporaryDirectory(dir=CACHE) as directory:
            rows = parts[name](Path(directory))
        show(f"State with a cache of {CACHE_BYTES / 1e6:g} MB: {name}", ("figure", "measured", "target"), rows)
