"""Jobs to show, and ways to reach a dashboard."""

import socket
from contextlib import asynccontextmanager

import httpx

from flowlet import Checkpoints, Flow, Job
from flowlet.connectors.memory import ListSink
from flowlet.web.server import serving
from tests.helpers import Scripted

TOKEN = "t0ken-for-tests"
MARKUP = '<img src=x onerror="window.hacked=1"> & <b>é</b>'


class Sample:
    """A job that divides 12 by what is fed to it, so that 0 is a bad record."""

    def __init__(
        self, directory=None, *, name="sums", step="divide", on_error="fail", sink=None, remote=None, **options
    ):
        self.source, self.sink = Scripted(), sink or ListSink()
        flow = Flow(name)
        results = flow.source(self.source, name="numbers").map(lambda n: 12 // int(n), name=step, on_error=on_error)
        results.sink(self.sink, name="out")
        if on_error == "dead_letter":
            flow.dead_letters.sink(ListSink(), name="rejected")
        checkpoints = directory and Checkpoints(directory / "state", interval=None, remote=remote)
        self.job = Job(flow, checkpoints=checkpoints, **options)
        self.job._supervisor.observer.sample_seconds = 0.05


def client_of(app, token=None):
    headers = {} if token is None else {"Authorization": f"Bearer {token}"}
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost", headers=headers)


@asynccontextmanager
async def served(app, port=0):
    """Gives the URL of a real server on loopback."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with serving(app, listener, None):
            yield url
