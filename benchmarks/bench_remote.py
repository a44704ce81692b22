"""What a remote costs, with MinIO on loopback.

REMOTE_PARTS chooses among workloads, service, large and small. The last two each make 1 GB of state, of large and of
small values, and need 10 GB of disk. STATE_SCALE scales them. All four take about 25 minutes.
"""

import asyncio
import itertools
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from uuid import uuid4

from obstore.store import from_url

from benchmarks import bench_embedding, bench_state, flows
from benchmarks.bench_embedding import durable_sends, loop_lag, ms
from benchmarks.bench_state import CHANGED_KEYS, SCALE, Counting, count, count_with_ballast
from benchmarks.bench_workloads import EVENTS
from benchmarks.bids import bids_file
from benchmarks.harness import CACHE, in_turns, measure, show, speed_ratio, verdict
from benchmarks.race.contestants import WORKLOADS
from flowlet import Checkpoints
from flowlet.job.job import supervisor_of
from flowlet.remote.contents import survey
from flowlet.remote.layout import BASES, number_in
from flowlet.remote.opening import open_bucket
from tests.remote.minio import BUCKET, MISSING, Minio, find_minio, login

PARTS = os.environ.get("REMOTE_PARTS", "workloads,service,large,small").split(",")
# Each makes a store of about 1 GB.
STATES = {"large": (count_with_ballast, int(500_000 * SCALE)), "small": (count, int(9_000_000 * SCALE))}
DOWNLOADS_AT_ONCE = 4
# Between the keys of one round of scattered changes.
STRIDE = 499


def new_url():
    return f"s3://{BUCKET}/{uuid4().hex}"


def sizes(url):
    return {each["path"]: each["size"] for each in from_url(url).list().collect()}


def on_remote(url, fn, *arguments):
    """Runs a function of the other benchmarks, whose job gets this remote. True stands for a new one."""
    for module in (flows, bench_embedding, bench_state):
        module.Checkpoints = partial(Checkpoints, remote=new_url() if url is True else url)
    answer = fn(*arguments)
    return asyncio.run(answer) if asyncio.iscoroutine(answer) else answer


def with_and_without(fn, *arguments):
    measured = in_turns({"remote": (on_remote, True, fn, *arguments), "local": (on_remote, None, fn, *arguments)})
    return measured["remote"], measured["local"]


def workload_rows():
    for name in WORKLOADS:
        remote, local = with_and_without(getattr(flows, name), bids_file(EVENTS))
        if any(ours.answer[0] != theirs.answer[0] for ours, theirs in zip(remote, local)):
            raise SystemExit(f"{name}: the totals with a remote differ from those without")
        ratio, by_wall_clock = speed_ratio(remote, local), speed_ratio(remote, local, "wall_seconds")
        yield f"{name}: share of its speed", f"{ratio:.2f} ({by_wall_clock:.2f} by the wall clock)", 0.9, ratio >= 0.9


def first_figure(runs):
    return statistics.median(run.answer[0] for run in runs)


def service_rows():
    remote, local = map(first_figure, with_and_without(loop_lag))
    yield "loop lag beside a saturating job, p99", f"{ms(remote)} ({ms(local)} without)", "5 ms", remote < 0.005
    remote, local = map(first_figure, with_and_without(durable_sends))
    yield "durable sends a second from 200 senders", f"{remote:,.0f} ({local:,.0f} without)", "2,000", remote >= 2000


async def churn(directory, url, fn, keys):
    """Changes every key twice, and then some until a base is near.

    Gives the remote's peak, the state's size, what a small checkpoint uploads, and the loop's lag.
    """
    counting, stored, lags = Counting(directory, fn), [], []

    async def watch():
        while True:
            stored.append(sum((await asyncio.to_thread(sizes, url)).values()))
            for _ in range(250):
                started = time.perf_counter()
                await asyncio.sleep(0.001)
                lags.append(time.perf_counter() - started - 0.001)

    async with counting.job as job:
        watching = asyncio.create_task(watch())
        for times in (1, 2):
            await counting.feed(range(keys), expect=times)
        watching.cancel()
        uploads = []
        for start in range(15):
            before = job.metrics().checkpoints.remote.uploaded_bytes
            await counting.feed(range(start, keys, keys // CHANGED_KEYS), expect=3)
            await job.checkpoint()
            uploads.append(job.metrics().checkpoints.remote.uploaded_bytes - before)
            await asyncio.sleep(1)
        store = supervisor_of(job).run.execution.store
        await until_a_base_is_near(counting, store, keys)
        state = store._local.live_bytes
    return max(stored), state, statistics.median(uploads), bench_embedding.percentile(lags, 0.99)


async def until_a_base_is_near(counting, store, keys):
    """That is the worst moment for a recovery, and keys that lie far apart are the worst to replay."""
    for start in itertools.cycle(range(STRIDE)):
        while store._base_is_due():
            await asyncio.sleep(1)
        if store._last.weight - store._last.base.weight > 0.45 * store._last.base.size:
            return
        await counting.feed(range(start, keys, STRIDE))
        await counting.job.checkpoint()


async def recover(fn, keys):
    """From an empty directory to the first output. It ends as a crash would, so that the next round finds as much."""
    with tempfile.TemporaryDirectory(dir=CACHE) as directory:
        started, counting = time.perf_counter(), Counting(directory, fn, interval=None)
        async with counting.job as job:
            await counting.feed(range(keys - 1, keys))
            seconds = time.perf_counter() - started
            await supervisor_of(job).abort_and_join()
    if counting.sink.total < 3:
        raise SystemExit("remote: a key has lost its count")
    return (seconds,)


async def needed(url):
    """The sizes of the objects that a recovery reads. A stop may have left part of a newer base."""
    found = await survey(open_bucket(url, writing=False))
    base = found.last.base
    later = {key: size for key, size in found.sizes.items() if number_in(key) > base.number}
    return {key: found.sizes[key] for key in base.keys} | {k: v for k, v in later.items() if not k.startswith(BASES)}


async def plain_download(url):
    """Every object into a file, as a copying tool would do it, and synced as a store is."""
    store, waiting = from_url(url), iter(enumerate(await needed(url)))

    def write(path, data):
        with path.open("wb") as file:
            file.write(data)
            os.fsync(file.fileno())

    async def fetch(directory):
        for number, key in waiting:
            data = await (await store.get_async(key)).bytes_async()
            await asyncio.to_thread(write, Path(directory, str(number)), data)

    with tempfile.TemporaryDirectory(dir=CACHE) as directory:
        started = time.perf_counter()
        await asyncio.gather(*(fetch(directory) for _ in range(DOWNLOADS_AT_ONCE)))
        return (time.perf_counter() - started,)


def state_rows(part):
    (fn, keys), url = STATES[part], new_url()
    with tempfile.TemporaryDirectory(dir=CACHE) as directory:
        peak, state, uploaded, lag = measure(on_remote, url, churn, directory, url, fn, keys).answer
    yield f"{part} values: {keys:,} keys", f"{state / 1e6:,.0f} MB", "", True
    yield "  the remote's peak against that", f"{peak / state:.1f}", "3", peak <= 3 * state
    yield "  loop lag meanwhile, p99", ms(lag), "", True
    yield f"  uploaded when {CHANGED_KEYS:,} keys change", f"{uploaded / 1e3:,.0f} kB", "", True
    held = asyncio.run(needed(url))
    segments = sum(size for key, size in held.items() if not key.startswith(BASES))
    runs = in_turns({"job": (on_remote, url, recover, fn, keys), "plain": (on_remote, url, plain_download, url)})
    ratio = statistics.median(job.answer[0] / plain.answer[0] for job, plain in zip(*runs.values()))
    seconds = " against ".join(f"{first_figure(each):.1f} s" for each in runs.values())
    what = f"  recovery of {sum(held.values()) / 1e6:,.0f} MB ({segments / 1e6:,.0f} in segments) against its download"
    yield what, f"{ratio:.2f} ({seconds})", "2", ratio <= 2
    from_url(url).delete(list(sizes(url)))


def main():
    if (program := find_minio()) is None:
        raise SystemExit(MISSING)
    parts = {"workloads": workload_rows, "service": service_rows} | {part: partial(state_rows, part) for part in STATES}
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder, Minio(program, folder) as minio:
        os.environ.update(login(minio.port))
        rows = [(*row, verdict(met) if row[-1] else "") for part in PARTS for *row, met in parts[part]()]
    show("With MinIO as the remote", ("figure", "measured", "target", ""), rows)
