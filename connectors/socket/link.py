"""A connection to one TCP server, which is made again when it breaks."""

import socket
import ssl
import time
from collections.abc import Callable
from datetime import timedelta

import anyio
from anyio.abc import AnyByteStream, ByteStream, SocketAttribute
from anyio.streams.tls import TLSStream

from flowlet import ConnectorError, FlowError, connector_log, run_blocking

from ..arguments import require_count, require_text, to_seconds
from ..outages import backoff_seconds, sleep_up_to

# What `receive` and `send` raise when the connection is over.
DISCONNECTS = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)

_LONGEST_PAUSE_SECONDS = 5.0
# A host that vanishes sends nothing. These probes notice it within a minute, on systems that have the options.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class Link:
    def __init__(
        self,
        owner: str,
        host: str,
        port: int,
        tls: bool | ssl.SSLContext,
        connect_timeout: timedelta | float,
        backoff: timedelta | float,
        report: Callable[[str | None], None],
    ) -> None:
        wanted = "a name or an address, with no scheme and no port"
        require_text(host, f"{owner}'s host", wanted, lambda text: text and "/" not in text and text.count(":") != 1)
        if not isinstance(tls, bool | ssl.SSLContext):
            raise FlowError(f"{owner}'s tls must be True, False or an ssl.SSLContext, not {tls!r}")
        self._host, self._port, self._tls = host, require_count(port, f"{owner}'s port", 65535), tls
        self._connect_timeout = to_seconds(connect_timeout, f"{owner}'s connect_timeout", zero=False)
        self._backoff = to_seconds(backoff, f"{owner}'s backoff", zero=False)
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._report = report
        self._stream: ByteStream | None = None
        self._connected_at = 0.0
        self._tries = 0

    @property
    def stream(self) -> ByteStream:
        if self._stream is None:
            raise anyio.ClosedResourceError
        return self._stream

    def describe(self) -> dict[str, object]:
        times = {"connect_timeout": self._connect_timeout, "backoff": self._backoff}
        return {"address": self.address, "tls": bool(self._tls), **times}

    async def connect(self) -> None:
        if self._tls is True:  # Loading the system's certificates takes tens of milliseconds.
            self._tls = await run_blocking(ssl.create_default_context)
        with anyio.move_on_after(self._connect_timeout):
            try:
                self._stream = await self._dial()
            except (*DISCONNECTS, UnicodeError) as error:
                raise ConnectorError(f"cannot connect to {self.address}: {explain(error)}. {_fix(error)}") from error
            self._connected_at = time.monotonic()
            return
        hint = ", that the server speaks TLS" if self._tls else ""
        raise ConnectorError(
            f"cannot connect to {self.address}: no answer in {self._connect_timeout:g} s. "
            f"Check the host, the port{hint} and connect_timeout"
        )

    async def reconnect(self, error: BaseException) -> None:
        """Tries until it works. The pause doubles, also while a server accepts connections only to drop them."""
        problem = f"lost the connection to {self.address}: {explain(error)}"
        self._report(problem)
        connector_log.warning("%s. Connecting again", problem)
        await self.disconnect()
        if time.monotonic() - self._connected_at > self._next_pause():
            self._tries = 0
        while self._stream is None:
            await sleep_up_to(self._next_pause())
            self._tries += 1
            try:
                await self.connect()
            except ConnectorError as failure:
                self._report(str(failure))
        self._report(None)
        connector_log.info("connected to %s again", self.address)

    async def end_output(self) -> None:
        await _plain(self.stream).send_eof()

    async def disconnect(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            await stream.aclose()

    async def close(self) -> None:
        self._report(None)
        self._tries = 0
        await self.disconnect()

    def _next_pause(self) -> float:
        return backoff_seconds(self._backoff, self._tries + 1, _LONGEST_PAUSE_SECONDS)

    async def _dial(self) -> ByteStream:
        plain = await anyio.connect_tcp(self._host, self._port)
        try:
            raw = plain.extra(SocketAttribute.raw_socket)
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                if hasattr(socket, name):
                    raw.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            if not isinstance(self._tls, ssl.SSLContext):
                return plain
            # Many servers close without TLS's farewell. Line ends show where a stream was cut.
            return await TLSStream.wrap(plain, hostname=self._host, ssl_context=self._tls, standard_compatible=False)
        except BaseException:
            await anyio.aclose_forcefully(plain)
            raise


async def send_whole(stream: ByteStream, data: bytes) -> None:
    await stream.send(data)
    # Before anyio 4.16, a send that is cut off returns as if it were done, and only the next one raises.
    await _plain(stream).send(b"")


def _plain(stream: ByteStream) -> AnyByteStream:
    return stream.transport_stream if isinstance(stream, TLSStream) else stream


def explain(error: BaseException) -> str:
    if isinstance(error, anyio.EndOfStream):
        return "the server closed the connection"
    while error.__cause__ is not None or isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error
    return "connection refused" if isinstance(error, ConnectionRefusedError) else str(error) or "the connection broke"


def _fix(error: BaseException) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            "For a private certificate, pass tls=ssl.create_default_context(cafile=...), and use a host that it names"
        )
    if isinstance(error, ssl.SSLError | anyio.EndOfStream | anyio.BrokenResourceError):
        return "Check that the server speaks TLS on this port"
    return "Check the host and the port, and that the server is running"
