"""Serves the dashboard beside a worker's job, on its event loop."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp

# Time for the answer to a stop to leave. It has to fit in the grace that a signal gives the worker.
_SHUTDOWN_SECONDS = 1


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the worker's."""
        yield


@asynccontextmanager
async def serving(app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
    config.load()
    config.ssl = tls  # Only recent versions take a ready context as an argument.
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]), name="flowlet dashboard")
    try:
        yield
    finally:
        server.should_exit = True
        await asyncio.wait([task], timeout=_SHUTDOWN_SECONDS)
        # An idle TLS client never answers a polite close, and uvicorn's own timeout would log that as an error.
        server.force_exit = True
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await task
