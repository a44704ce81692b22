"""What a job costs the program around it, and how quickly it serves that program.

EMBEDDING_PARTS=lag,idle,crossing,sends,calls,handlers,hot_key chooses the parts.
"""

import asyncio
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import count

import uvicorn
import uvloop
from fastapi import FastAPI

from benchmarks.harness import ROUNDS, measure, percentile, show, verdict
from examples.hot_key import checkpoint_under_load
from flowlet import Checkpoints, Flow, IngestionTime, Job, agg, windows
from flowlet.connectors.app import Feed, Inbox
from flowlet.connectors.memory import IterableSource, ListSink

LOOPS = {"asyncio": asyncio.run, "uvloop": uvloop.run}
SECONDS = 2
KEYS = 100_000
SENDERS = 200
CALL_SECONDS = 0.01
CONCURRENCY = 100


@asynccontextmanager
async def running(flow):
    with tempfile.TemporaryDirectory() as directory:
        async with Job(flow, checkpoints=Checkpoints(directory)) as job:
            yield job


def require(condition, problem):
    if not condition:
        raise SystemExit(problem)


@asynccontextmanager
async def saturating_job():
    """Counts endless records as fast as it can, so each second's checkpoint finds every key changed."""
    flow = Flow("saturating")
    keyed = flow.source(IterableSource(count())).key_by(lambda number: number % KEYS)
    keyed.stateful_map(lambda seen, _: ((seen or 0) + 1, False)).filter(bool).sink(ListSink())
    async with running(flow) as job:
        await asyncio.sleep(0.5)
        started, before = time.perf_counter(), checkpoints_and_records(job)
        yield
        checkpoints, records = (now - then for now, then in zip(checkpoints_and_records(job), before))
        require(checkpoints > 0, "the saturating job took no checkpoint")
        require(records / (time.perf_counter() - started) > KEYS, "the job changed too few keys to be a fair load")


def checkpoints_and_records(job):
    metrics = job.metrics()
    return metrics.checkpoints.completed, metrics.steps["stateful_map-1"].records_in


@asynccontextmanager
async def job_on_frames(name):
    """On sixty million bids, in files that follow each other in time."""
    from benchmarks import frames

    with tempfile.TemporaryDirectory() as folder:
        for number in range(30):
            moved = frames.pl.scan_parquet(frames.parquet_file(2_000_000)).with_columns(frames.TS + number * 200_000)
            moved.sink_parquet(f"{folder}/{number:02}.parquet")
        flow, stream, sink = frames.job(name, frames.ParquetSource(folder))
        stream.sink(sink)
        async with running(flow) as job:
            await asyncio.sleep(0.2)
            yield job
            require(job.status in ("running", "finished") and sink.count, "the job on frames has failed")


async def loop_lag(on_frames=None):
    """How much later than asked a 1 ms sleep ends."""
    lags = []
    async with job_on_frames(on_frames) if on_frames else saturating_job() as job:
        deadline = time.perf_counter() + SECONDS
        while (started := time.perf_counter()) < deadline and not (on_frames and job.status != "running"):
            await asyncio.sleep(0.001)
            lags.append(time.perf_counter() - started - 0.001)
    return percentile(lags, 0.99), max(lags)


def request_latencies(port):
    """Runs in a process of its own, one request at a time, with the two kinds of handler in turns."""
    connection, latencies = HTTPConnection("127.0.0.1", port), {"/async": [], "/def": []}
    deadline = time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        for path, measured in latencies.items():
            started = time.perf_counter()
            connection.request("GET", path)
            require(connection.getresponse().read() == b'"ok"', f"{path} gave a wrong answer")
            measured.append(time.perf_counter() - started)
            time.sleep(0.002)
    return {path: (statistics.median(measured), percentile(measured, 0.99)) for path, measured in latencies.items()}


async def handler_latencies():
    app = FastAPI()

    @app.get("/async")
    async def on_the_loop():
        return "ok"

    @app.get("/def")
    def on_a_thread():
        return "ok"

    # With the protocol named, asyncio turns off Nagle's algorithm for the connections.
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        serving, loop = asyncio.create_task(server.serve([listener])), asyncio.get_running_loop()
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as client:
            idle = await loop.run_in_executor(client, request_latencies, listener.getsockname()[1])
            async with saturating_job():
                busy = await loop.run_in_executor(client, request_latencies, listener.getsockname()[1])
        server.should_exit = True
        await serving
    return idle, busy


async def idle_cost():
    """With a window open, as a service has between requests."""
    flow, inbox = Flow("idle"), Inbox()
    keyed = flow.source(inbox, time=IngestionTime()).key_by(str)
    keyed.window(windows.Tumbling(24 * 3600)).aggregate(agg.Count()).sink(Feed())
    async with running(flow) as job:
        await inbox.send(1)
        await asyncio.sleep(0.05)
        await job.checkpoint()
        cpu, checkpoints = time.process_time(), job.metrics().checkpoints.completed
        await asyncio.sleep(SECONDS)
        return (time.process_time() - cpu) / SECONDS, job.metrics().checkpoints.completed - checkpoints


async def crossing():
    flow, inbox, feed = Flow("crossing"), Inbox(), Feed()
    flow.source(inbox).key_by(lambda number: number % 10).stateful_map(lambda _, number: (number, number)).sink(feed)
    latencies = []
    async with running(flow), feed.subscribe() as results:
        for number in range(200):
            await asyncio.sleep(0.002)
            started = time.perf_counter()
            await inbox.send(number, durable=False)
            require(await anext(results) == number, "a record went astray")
            latencies.append(time.perf_counter() - started)
    return statistics.median(latencies), percentile(latencies, 0.99)


async def durable_sends():
    flow, inbox, sink = Flow("sends"), Inbox(), ListSink()
    flow.source(inbox).key_by("user").stateful_map(lambda seen, _: ((seen or 0) + 1, None)).sink(sink)

    async def sender(user, deadline):
        sent = 0
        while time.perf_counter() < deadline:
            await inbox.send({"user": user, "page": "/home"})
            sent += 1
        return sent

    async with running(flow):
        started = time.perf_counter()
        sent = sum(await asyncio.gather(*(sender(user, started + SECONDS / 2) for user in range(SENDERS))))
        seconds = time.perf_counter() - started
    require(len(sink.items) == sent, f"{sent} records were sent, but {len(sink.items)} arrived")
    return (sent / seconds,)


async def async_calls():
    """The share of the ideal rate: that of flowlet, and that of bare tasks, which a late timer slows too."""

    async def call(number):
        await asyncio.sleep(CALL_SECONDS)
        return number

    async def bare_worker(numbers):
        for number in numbers:
            await call(number)

    records = round(SECONDS / CALL_SECONDS * CONCURRENCY)
    flow, sink = Flow("calls"), ListSink()
    flow.source(IterableSource(range(records))).map_async(call, concurrency=CONCURRENCY).sink(sink)
    async with running(flow) as job:
        started = time.perf_counter()
        await job.wait()
        seconds = time.perf_counter() - started
    require(sink.items == list(range(records)), "map_async gave a wrong answer")
    started, numbers = time.perf_counter(), iter(range(records))
    await asyncio.gather(*(bare_worker(numbers) for _ in range(CONCURRENCY)))
    return SECONDS / seconds, SECONDS / (time.perf_counter() - started)


def repeat(loop, scenario, rounds):
    return [LOOPS[loop](scenario()) for _ in range(rounds)]


def medians(loop, scenario, rounds=ROUNDS):
    """Of each figure that the scenario returns, in a fresh process."""
    return [statistics.median(figures) for figures in zip(*measure(repeat, loop, scenario, rounds).answer)]


def ms(seconds):
    return f"{seconds * 1000:.2f} ms"


def lag_rows(loop):
    p99, worst = medians(loop, loop_lag)
    yield "loop lag beside a saturating job, p99", f"{ms(p99)} (worst {ms(worst)})", "5 ms", p99 <= 0.005
    for name in ("etl", "tumbling", "sliding"):
        p99, worst = medians(loop, partial(loop_lag, name))
        yield f"the same beside {name} on frames", f"{ms(p99)} (worst {ms(worst)})", "5 ms", p99 <= 0.005


def idle_rows(loop):
    share, checkpoints = medians(loop, idle_cost, rounds=1)
    yield "an idle job's share of a core", f"{share:.2%}", "1%", share < 0.01
    yield "an idle job's checkpoints", checkpoints, "0", checkpoints == 0


def crossing_rows(loop):
    median, p99 = medians(loop, crossing)
    yield "one record through an idle flow, median", f"{ms(median)} (p99 {ms(p99)})", "1 ms", median < 0.001


def send_rows(loop):
    (rate,) = medians(loop, durable_sends)
    yield f"durable sends a second from {SENDERS} senders", f"{rate:,.0f}", "10,000", rate >= 10_000


def call_rows(loop):
    ours, bare = medians(loop, async_calls)
    yield "map_async's share of the ideal rate", f"{ours:.2f} (bare tasks {bare:.2f})", "0.9", ours >= 0.9


def show_handlers():
    rows = []
    for loop in LOOPS:
        [(idle, busy)] = measure(repeat, loop, handler_latencies, 1).answer
        for path, handler in (("/async", "async def"), ("/def", "def")):
            rows.append((handler, loop, *map(ms, idle[path]), *map(ms, busy[path])))
    title = f"FastAPI's latency, idle and beside a job that saturates the loop and checkpoints {KEYS:,} keys a second"
    show(title, ("handler", "loop", "idle median", "idle p99", "busy median", "busy p99"), rows)


def show_hot_key():
    rows = []
    for mode, rounds in (("unaligned", ROUNDS), ("aligned", 1)):
        checkpoints = [asyncio.run(checkpoint_under_load(mode)) for _ in range(rounds)]
        seconds = statistics.median(checkpoint.duration for checkpoint in checkpoints)
        target = f"50 ms: {verdict(seconds < 0.05)}" if mode == "unaligned" else ""
        rows.append((mode, ms(seconds), checkpoints[0].in_flight_records, target))
    show("A checkpoint of examples/hot_key.py", ("mode", "time", "records stored", "target"), rows)


TARGETS = {"lag": lag_rows, "idle": idle_rows, "crossing": crossing_rows, "sends": send_rows, "calls": call_rows}
TABLES = {"handlers": show_handlers, "hot_key": show_hot_key}


def main():
    known = [*TARGETS, *TABLES]
    parts = os.environ.get("EMBEDDING_PARTS", ",".join(known)).split(",")
    require(set(parts) <= set(known), f"EMBEDDING_PARTS must name some of {','.join(known)}")
    rows = [
        (figure, loop, measured, target, verdict(met))
        for part in parts
        if part in TARGETS
        for loop in LOOPS
        for figure, measured, target, met in TARGETS[part](loop)
    ]
    if rows:
        show("A job inside a service", ("figure", "loop", "measured", "target", ""), rows)
    for part in parts:
        if part in TABLES:
            TABLES[part]()
