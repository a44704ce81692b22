"""`flowlet run --http`. It is imported only then."""

import errno
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NoReturn

import click

from flowlet.core.errors import FlowError
from flowlet.core.log import Log
from flowlet.core.options import Place
from flowlet.job.control import JobControl
from flowlet.web.actions import Actions
from flowlet.web.app import make_app
from flowlet.web.farewell import Farewell
from flowlet.web.security import Guard, LoopbackOnly, is_loopback
from flowlet.web.server import serving


class Http:
    """Building it checks the flags. Only `serve` takes the port."""

    def __init__(
        self,
        port: int,
        host: str,
        token: str | None,
        tls_cert: Path | None,
        tls_key: Path | None,
        savepoints: Place | None,
        stop_timeout: float,
        stays_up: bool,
    ) -> None:
        if token is None and not is_loopback(host):
            raise click.UsageError(f"--http-host {host} lets other machines in, so it needs FLOWLET_TOKEN or --token")
        if token is None and savepoints is not None:
            raise click.UsageError("--http-savepoints needs FLOWLET_TOKEN or --token: without one nothing can be asked")
        try:
            self._guard = Guard(token)
        except FlowError as error:
            raise click.UsageError(str(error)) from error
        self._host, self._port = host, port
        self._tls = None if tls_cert is None else _tls_context(tls_cert, tls_key)
        self.stays_up = stays_up
        self._actions = Actions(savepoints, stop_timeout, in_worker=True, exits=not stays_up)

    @asynccontextmanager
    async def serve(
        self, job: JobControl, handler: logging.Handler
    ) -> AsyncIterator[Callable[[float], Awaitable[None]]]:
        """Gives the function that tells open pages of the worker's exit, within so many seconds."""

        async def take_leave(patience: float) -> None:
            self._actions.note_exit()
            await farewell.say(job.status, patience)

        app = make_app([job], self._guard, self._actions)
        farewell = Farewell(LoopbackOnly(app) if self._guard.read_only else app)
        server_log, log = logging.getLogger("uvicorn.error"), Log(job.name)
        server_log.setLevel(logging.ERROR)  # Its warnings are about clients' bad requests.
        server_log.addHandler(handler)
        server_log.propagate = False
        with self._listen() as listener:
            host = f"[{self._host}]" if ":" in self._host else self._host
            url = f"{'https' if self._tls else 'http'}://{host}:{listener.getsockname()[1]}/"
            log.info("the dashboard is at %s%s", url, " (read-only)" if self._guard.read_only else "")
            if self._tls is None and not is_loopback(self._host):
                log.warning("the token crosses the network unencrypted: add --tls-cert, or a proxy that ends TLS")
            async with serving(farewell, listener, self._tls):
                yield take_leave

    def _listen(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        try:
            return socket.create_server((self._host, self._port), family=family)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                problem = f"port {self._port} on {self._host} is in use: give --http another, or 0 for any free one"
            else:
                problem = f"cannot listen on {self._host}, port {self._port}: {error.strerror}"
            raise click.ClickException(problem) from error


def _tls_context(cert: Path, key: Path | None) -> ssl.SSLContext:
    def refuse_to_prompt() -> NoReturn:
        raise click.UsageError(f"the key in {key or cert} has a passphrase: remove it with `openssl pkey`")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, refuse_to_prompt)
    except OSError as error:
        raise click.UsageError(f"--tls-cert and --tls-key must be a PEM certificate and its key: {error}") from error
    return context
