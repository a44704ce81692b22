"""Runs the metering example with several workers, and reaches a chosen one."""

import asyncio
import os
import re
import signal
import ssl
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from decimal import Decimal

import httpx
import orjson
import psutil

from tests.embedding.server import serving, serving_with_gunicorn
from tests.helpers import until

PRICES = {"tokens": Decimal("0.002"), "gigabytes": Decimal("0.09")}
_SIGNED = "tests.embedding.signed:app"
# Otherwise each client loads the system's certificates, which takes longer than many requests.
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def event(id, customer, amount="1", meter="tokens"):
    return {"id": str(id), "customer": customer, "meter": meter, "amount": str(amount)}


def total_of(events):
    return len(events), sum(Decimal(each["amount"]) * PRICES[each["meter"]] for each in events)


def total_in(body):
    assert isinstance(body["cost"], str)  # A number would not be exact.
    return body["events"], Decimal(body["cost"])


def worker_of(response):
    return int(response.headers["worker"])


def new_client(url=""):
    limits = httpx.Limits(keepalive_expiry=None)
    return httpx.AsyncClient(base_url=url, timeout=60, limits=limits, trust_env=False, verify=_NO_CERTIFICATES)


class Service:
    """One server. Several may have the same `home`."""

    def __init__(self, server, home, size):
        self.server = server
        self.home = home
        self.size = size
        self._killed = set()

    @property
    def workers(self):
        """Those that are ready, and have not ended."""
        ready = set(map(int, re.findall(r"worker (\d+) is ready", self.server.log)))
        assert self.server.process.poll() is None, self.server.log
        return set(filter(psutil.pid_exists, ready - self._killed))

    async def until_ready(self, but_for=0):
        await until(lambda: len(self.workers) >= self.size - but_for, 60)

    async def runner(self):
        """The worker that runs the job. The file names the one before until another has taken over."""
        async with asyncio.timeout(60):
            while True:
                with suppress(FileNotFoundError, ValueError):
                    if (pid := int((self.home / "job" / "pid").read_text())) in self.workers:
                        return pid
                await asyncio.sleep(0.002)

    def kill(self, worker):
        self._killed.add(worker)
        os.kill(worker, signal.SIGKILL)

    async def stop(self):
        self.server.process.terminate()
        await until(lambda: self.server.process.poll() is not None, 60)

    def written(self, name):
        """Without a last line that is still being written."""
        path = self.home / f"{name}.jsonl"
        return [orjson.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []

    @asynccontextmanager
    async def clients(self):
        """One for each worker, by its pid. A client keeps its connection, and so stays with its worker."""
        await self.until_ready()
        clients, url = {}, self.server.url

        async def connect():
            client = await stack.enter_async_context(new_client(url))
            if clients.setdefault(worker_of(await client.get("/flowlet/healthz")), client) is not client:
                await client.aclose()

        async with AsyncExitStack() as stack:
            async with asyncio.timeout(60):
                while len(clients) < self.size:
                    # One at a time, the same idle worker could accept them all.
                    await asyncio.gather(*(connect() for _ in range(self.size)))
            yield clients


@contextmanager
def metering(directory, kind="uvicorn", *more, workers=4, name="server", period=None, app=_SIGNED):
    """The server keeps idle connections open, for the sake of `clients`."""
    home = directory / "home"
    environment = {"METERING_HOME": str(home)} | ({"SHORT_MONTH_SECONDS": str(period)} if period else {})
    if kind == "uvicorn":
        serve, options = serving, ["--timeout-keep-alive=600"]
    else:
        serve, options = serving_with_gunicorn, ["--keep-alive=600", *kind.split()[1:]]
    with serve(directory / name, f"--workers={workers}", *options, *more, app=app, environment=environment) as server:
        yield Service(server, home, workers)
