"""The same handlers behind uvicorn, on flowlet and on PostgreSQL, with several numbers of workers and connections."""

import asyncio
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from random import Random

import asyncpg
import orjson
import uvloop

from benchmarks.harness import in_turns, percentile, show
from benchmarks.service.events import events, expected
from benchmarks.service.on_postgres import SCHEMA
from tests.java import HOST, free_ports
from tests.sql.server import MISSING, Server, find_programs

CONNECTIONS = 64
# By the events in a write: how many events there are.
MIXES = {1: 20_000, 100: 100_000}
WORKERS, POOLS = (1, 2), (2, 8)
_LENGTH = re.compile(rb"content-length: (\d+)")


def request(method, path, body=b""):
    head = f"{method} {path} HTTP/1.1\r\nhost: {HOST}\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


def requests_of(sent, size):
    """Nine in ten write. Of the reads, one in ten is of the top ten."""
    random, made = Random(2), []
    for start in range(0, len(sent), size):
        body = ",".join(event.model_dump_json() for event in sent[start : start + size])
        made.append(request("POST", "/events", f"[{body}]".encode()))
        if random.random() < 1 / 9:
            made.append(request("GET", "/top" if random.random() < 0.1 else f"/customers/{sent[start].customer}"))
    return made


async def exchange(reader, writer, message):
    """A client library would take more of the two cores than the service does."""
    writer.write(message)
    head = await reader.readuntil(b"\r\n\r\n")
    if not head.startswith(b"HTTP/1.1 2"):
        raise SystemExit(f"the service answered {head.splitlines()[0].decode()}")
    return await reader.readexactly(int(length[1])) if (length := _LENGTH.search(head)) else b""


async def load(port, requests):
    """Each connection sends its next request when it has its answer."""
    remaining, latencies = iter(requests), []

    async def client(reader, writer):
        for message in remaining:
            started = time.perf_counter()
            await exchange(reader, writer, message)
            latencies.append(time.perf_counter() - started)

    connections = []
    for _ in range(CONNECTIONS):  # One at a time, or the first worker to wake accepts them all.
        connections.append(await asyncio.open_connection(HOST, port))
        await exchange(*connections[-1], request("GET", "/top"))
    started = time.perf_counter()
    await asyncio.gather(*(client(*each) for each in connections))
    rate = len(requests) / (time.perf_counter() - started)
    tables = orjson.loads(await exchange(*connections[0], request("GET", "/dump")))
    for _, writer in connections:
        writer.close()
    return rate, percentile(latencies, 0.99), tables


@contextmanager
def serving(workers, environment):
    [port] = free_ports(0)
    options = [f"--host={HOST}", f"--port={port}", f"--workers={workers}", "--loop=uvloop", "--http=httptools"]
    command = [sys.executable, "-m", "uvicorn", "benchmarks.service.app:app", *options, "--no-access-log"]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        environment = os.environ | {"SERVICE_STATE": f"{folder}/state"} | environment
        with subprocess.Popen([*command, "--timeout-keep-alive=600"], env=environment, stderr=output) as server:
            try:
                while (text := log.read_text()).count("startup complete") < workers or "running on" not in text:
                    if server.poll() is not None:
                        raise SystemExit(text)
                    time.sleep(0.05)
                yield port
            finally:
                server.terminate()


async def empty(dsn):
    connection = await asyncpg.connect(dsn)
    await connection.execute(SCHEMA)
    await connection.execute("checkpoint")
    await connection.close()


def run(dsn, workers, pool, requests, answer):
    if pool:
        uvloop.run(empty(dsn))
    with serving(workers, {"SERVICE_DSN": dsn, "SERVICE_POOL": str(pool)} if pool else {}) as port:
        rate, p99, tables = uvloop.run(load(port, requests))
    if tables != answer:
        raise SystemExit(f"{'PostgreSQL' if pool else 'flowlet'} with {workers} workers has wrong tables")
    return rate, p99


def race():
    if (programs := find_programs()) is None:
        print(f"The race of a service is left out: {MISSING}")
        return
    rows, settings = [], list(product(WORKERS, (None, *POOLS)))
    with Server(programs, fsync=True) as database:
        dsn = f"postgresql://admin@{HOST}:{database.port}/postgres?sslmode=disable"
        for size, count in MIXES.items():
            sent = events(round(count * float(os.environ.get("SCALE", "1"))))
            requests, answer = requests_of(sent, size), expected(sent)
            measured = in_turns({each: (dsn, *each, requests, answer) for each in settings}, run=run)
            medians = {each: [*map(statistics.median, zip(*runs))] for each, runs in measured.items()}
            best = measured[max((each for each in settings if each[1]), key=medians.get)]
            for (workers, pool), (rate, p99) in medians.items():
                ratio = statistics.median(own[0] / its[0] for own, its in zip(measured[workers, pool], best))
                store = f"PostgreSQL, pools of {pool}" if pool else "flowlet"
                rows.append((size, store, workers, f"{rate:,.0f}", f"{p99 * 1000:.0f} ms", f"{ratio:.2f}"))
    columns = ("events in a write", "store", "web workers", "requests a second", "p99", "of PostgreSQL's best")
    show(f"A service behind uvicorn, with {CONNECTIONS} connections", columns, rows)
