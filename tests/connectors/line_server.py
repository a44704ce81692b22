"""A TCP server on loopback that a test can stop and start again."""

import asyncio
import socket
import struct
from contextlib import suppress

from tests.helpers import until

HOST = "127.0.0.1"


class LineServer:
    def __init__(self, tls=None):
        self.received = []
        """The bytes of each connection."""
        self.reading = asyncio.Event()
        self.reading.set()
        self._tls = tls
        self._writers, self._handlers = [], []
        # It keeps the port while the server is down, and refuses connections.
        self._claim = socket.socket()
        self._claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._claim.bind((HOST, 0))
        self.port = self._claim.getsockname()[1]

    @property
    def lines(self):
        return [line.decode() for data in self.received for line in data.split(b"\n")[:-1]]

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *exception):
        self.stop()
        self.reading.set()
        for writer in self._writers:
            writer.transport.abort()
        await asyncio.gather(*self._handlers)
        self._claim.close()

    async def start(self):
        self._server = await asyncio.start_server(self._serve, HOST, self.port, ssl=self._tls, reuse_port=True)

    def stop(self):
        self._server.close()

    async def connection(self, index):
        await until(lambda: len(self._writers) > index)
        return self._writers[index]

    async def _serve(self, reader, writer):
        self._handlers.append(asyncio.current_task())
        self._writers.append(writer)
        self.received.append(received := bytearray())
        with suppress(OSError):
            while await self.reading.wait() and (data := await reader.read(1 << 20)):
                received += data
        writer.close()


def reset(writer):
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    writer.transport.abort()
