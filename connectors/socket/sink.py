"""Sends each record to a TCP server as one line."""

import asyncio
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from flowlet import ConnectorError, SinkContext, Transaction, TransactionalSink

from ..arguments import name_of, require_function
from ..payloads import dumps
from ..typevars import T
from .link import DISCONNECTS, Link, send_whole

_LINGER_SECONDS = 0.5
_BETWEEN_CANCELS_SECONDS = 0.05
# As numbers, which `in` finds several times sooner than bytes.
_CR, _LF = b"\r\n"


def _text_or_json(record: Any) -> str | bytes:
    return record if isinstance(record, str | bytes) else dumps(record)


class SocketSink(TransactionalSink[T]):
    """Connects to a server and sends `encode(record)` and a newline: by default text as it is, and the rest as JSON.

    After a crash, what followed the last checkpoint is sent again. TCP has no receipts, so a connection that breaks
    can lose the lines on their way.

    `encode` returns text or bytes. A result that holds LF or CR follows `on_error`, and none of it is sent. `tls`,
    `connect_timeout` and `backoff` are as for SocketSource.

    While the server is down, the sink holds its records, and in the end holds up the job. It then sends an interrupted
    batch again from its start. At a stop, the checkpoint keeps what the server has not taken by the timeout. The sink
    discards whatever the server sends, and takes the end of that for the end of the connection.
    """

    # Lines leave at once. The sink is transactional for `encode`, which lets `on_error` set aside single records.
    eager = True

    def __init__(
        self,
        host: str,
        port: int,
        *,
        encode: Callable[[T], str | bytes] | None = None,
        tls: bool | ssl.SSLContext = False,
        connect_timeout: timedelta | float = 10,
        backoff: timedelta | float = 0.1,
    ) -> None:
        self._encode: Callable[[T], str | bytes] = _text_or_json if encode is None else encode
        require_function(self._encode, "SocketSink's encode")
        self._link = Link("SocketSink", host, port, tls, connect_timeout, backoff, partial(setattr, self, "problem"))
        self._keeper: asyncio.Task[None] | None = None
        self._closing = False

    def describe(self) -> Mapping[str, object]:
        return self._link.describe() | {"encode": None if self._encode is _text_or_json else name_of(self._encode)}

    async def open(self, context: SinkContext) -> None:
        await self._link.connect()
        self._connected, self._closing = asyncio.Event(), False
        self._connected.set()
        self._keeper = asyncio.create_task(self._keep_connected(), name="flowlet socket")
        self._keeper.add_done_callback(lambda _: self._connected.set())

    def encode(self, record: T) -> bytes:
        line = self._encode(record)
        if isinstance(line, str):
            line = line.encode()
        elif not isinstance(line, bytes):
            raise ConnectorError(f"SocketSink's encode must return str or bytes, not {type(line).__name__}")
        if _LF in line or _CR in line:
            raise ConnectorError(
                "the record has a line break, so the server would read it as two: "
                "escape it, for example with encode=flowlet.connectors.json.dumps"
            )
        return line

    async def commit(self, transaction: Transaction) -> None:
        for lines in transaction.batches():
            if lines:
                await self._send(b"\n".join(lines) + b"\n")

    async def close(self) -> None:
        keeper, self._keeper, self._closing = self._keeper, None, True
        try:
            if keeper is not None and self._connected.is_set():
                # Closing while the server still speaks would reset the connection, and lose what is on its way.
                with suppress(*DISCONNECTS):
                    await self._link.end_output()
                await asyncio.wait([keeper], timeout=_LINGER_SECONDS)
        finally:
            # Before 4.16, anyio swallows a cancellation that arrives just as a connection is made.
            while keeper is not None and keeper.cancel():
                await asyncio.wait([keeper], timeout=_BETWEEN_CANCELS_SECONDS)
            await self._link.close()

    async def _send(self, data: bytes) -> None:
        """A new connection gets all of `data` again, so it starts with a whole line."""
        assert self._keeper is not None
        while True:
            await self._connected.wait()
            if self._keeper.done():
                self._keeper.result()
            if not self._connected.is_set():
                continue
            stream = self._link.stream
            try:
                return await send_whole(stream, data)
            except DISCONNECTS:
                if self._connected.is_set() and self._link.stream is stream:
                    self._connected.clear()
                await stream.aclose()  # The keeper, which is reading from it, then makes the next.

    async def _keep_connected(self) -> None:
        """Only a reader learns that the server has closed. A send would seem to succeed, and its lines be lost."""
        while True:
            try:
                await self._link.stream.receive()
            except DISCONNECTS as error:
                if self._closing:
                    return
                self._connected.clear()
                await self._link.reconnect(error)
                self._connected.set()
