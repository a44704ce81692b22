"""Reads the lines that a TCP server sends."""

import ssl
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, TypedDict, Unpack, overload

import anyio

from flowlet import Chunk, ConnectorError, Source, SourceContext, connector_log

from ..arguments import name_of, require_count
from ..decoding import decode_each, decoder_of
from ..typevars import T
from .lines import Failure, LineCutter
from .link import DISCONNECTS, Link, explain


class _Options(TypedDict, total=False):
    tls: bool | ssl.SSLContext
    reconnect: bool
    max_line_bytes: int
    connect_timeout: timedelta | float
    backoff: timedelta | float


class SocketSource(Source[T]):
    """Connects to a server and yields `decode(line)` for each line, by default as UTF-8 text.

    TCP cannot send anything again: a crash loses the lines that came since the last checkpoint, and a stop or a
    broken connection loses those on their way. With `reconnect=False`, the input ends when the server closes.

    - `decode` gets a line's bytes without LF or CRLF. `flowlet.connectors.json.loads` reads JSON. An error follows
      `on_error`.
    - A line longer than `max_line_bytes` follows `on_error` with its first 100 bytes, and the rest is thrown away.
    - `tls=True` checks the server against the system's certificates. An `ssl.SSLContext` can add a private authority or
      a client certificate.
    - `connect_timeout` is for one try, with its TLS handshake. `backoff` is the pause before connecting again, which
      doubles up to 5 seconds. The job is unhealthy meanwhile, and misses whatever the server does not keep for it.
    - Half a line is dropped with a warning when the connection breaks. With `reconnect=False`, a reset fails the job,
      and a last line with no newline follows `on_error`.
    """

    @overload
    def __init__(self: "SocketSource[str]", host: str, port: int, **options: Unpack[_Options]) -> None: ...

    @overload
    def __init__(self, host: str, port: int, *, decode: Callable[[bytes], T], **options: Unpack[_Options]) -> None: ...

    def __init__(
        self,
        host: str,
        port: int,
        *,
        decode: Callable[[bytes], Any] = bytes.decode,
        tls: bool | ssl.SSLContext = False,
        reconnect: bool = True,
        max_line_bytes: int = 1 << 20,
        connect_timeout: timedelta | float = 10,
        backoff: timedelta | float = 0.1,
    ) -> None:
        self._decode = decoder_of(decode, "SocketSource's decode")
        self._link = Link("SocketSource", host, port, tls, connect_timeout, backoff, partial(setattr, self, "problem"))
        self._reconnect = reconnect
        self._max_line_bytes = require_count(max_line_bytes, "SocketSource's max_line_bytes")

    def describe(self) -> Mapping[str, object]:
        own = {"decode": name_of(self._decode), "reconnect": self._reconnect, "max_line_bytes": self._max_line_bytes}
        return self._link.describe() | own

    async def open(self, context: SourceContext) -> None:
        await self._link.connect()
        context.add_split("")

    async def read(self, context: SourceContext) -> AsyncIterator[Chunk[T]]:
        link = self._link
        cutter = LineCutter(self._max_line_bytes, link.address)
        while True:
            context.report_backlog({"": 0})
            try:
                data = await link.stream.receive()
            except DISCONNECTS as error:
                if not self._reconnect:
                    yield self._last_chunk(error, bytes(cutter.unfinished))
                    return
                if cutter.unfinished:
                    message = "dropped %d bytes of a line that %s did not end"
                    connector_log.warning(message, len(cutter.unfinished), link.address)
                cutter = LineCutter(self._max_line_bytes, link.address)
                await link.reconnect(error)
            else:
                for chunk in self._chunks(*cutter.feed(data), context):
                    yield chunk

    async def close(self) -> None:
        await self._link.close()

    def _chunks(self, lines: list[bytes], too_long: list[Failure], context: SourceContext) -> Iterator[Chunk[T]]:
        start = 0
        while start < len(lines):
            context.report_backlog({"": len(lines) - start})
            some = lines[start : start + context.limit]
            start += len(some)
            yield self._decoded(some)
        if too_long:
            yield Chunk([], failures=too_long)

    def _decoded(self, lines: list[bytes]) -> Chunk[T]:
        records, errors = decode_each(self._decode, lines)
        if errors:
            records = [record for index, record in enumerate(records) if index not in errors]
        return Chunk(records, failures=[(lines[index], error) for index, error in errors.items()])

    def _last_chunk(self, error: Exception, unfinished: bytes) -> Chunk[T]:
        address = self._link.address
        if not isinstance(error, anyio.EndOfStream):
            raise ConnectorError(
                f"lost the connection to {address}: {explain(error)}. To connect again, leave out reconnect=False"
            ) from error
        cut = ConnectorError(
            f"{address} closed the connection in the middle of a line: "
            "make the server end its last line, or set on_error to pass over it"
        )
        return Chunk([], failures=[(unfinished, cut)] if unfinished else ())
