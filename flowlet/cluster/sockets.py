"""Overlapping calls over one Unix socket."""

import asyncio
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any
from weakref import WeakSet

from flowlet.core.peer import Unreachable

from .calls import Pieces, answer, encode_call, result_of

# A call's number, and the size of what follows. A message with nothing in it cancels that call.
_HEADER = struct.Struct("<QQ")
_JOINED_BYTES = 64 * 1024
# A busy loop moves one buffer in each round. The system may grant less.
_BUFFER_BYTES = 4 * 1024 * 1024

_sockets: WeakSet[socket.socket] = WeakSet()


def _own(sock: socket.socket) -> socket.socket:
    sock.setblocking(False)
    sock.set_inheritable(False)
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    _sockets.add(sock)
    return sock


def _disown() -> None:
    """A child that user code forks would keep the sockets open, and so hide the death of its parent."""
    for sock in list(_sockets):
        sock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


class _Wire:
    """Owns a socket, and carries numbered messages both ways. Sending never waits, whatever the other end does."""

    def __init__(self, sock: socket.socket, receive: Callable[[int, bytearray], None]) -> None:
        self._socket = _own(sock)
        self._receive = receive
        self._loop = asyncio.get_running_loop()
        self._unsent: dict[int, Pieces] = {}
        self._more = asyncio.Event()
        self._writing = asyncio.create_task(self._write())
        self.reading = asyncio.create_task(self._read())
        self.reading.add_done_callback(lambda _: self._writing.cancel())
        # Only then does the loop no longer watch the socket.
        self.closed = asyncio.gather(self.reading, self._writing, return_exceptions=True)
        self.closed.add_done_callback(lambda _: sock.close())

    def send(self, number: int, pieces: Pieces) -> None:
        self._unsent[number] = pieces
        self._more.set()

    def withdraw(self, number: int) -> bool:
        return self._unsent.pop(number, None) is not None

    async def _write(self) -> None:
        while await self._more.wait():
            while self._unsent:
                await self._write_message(next(iter(self._unsent)))
            self._more.clear()

    async def _write_message(self, number: int) -> None:
        pieces = self._unsent.pop(number)
        size = sum(map(len, pieces))
        pieces = [_HEADER.pack(number, size), *pieces]
        with suppress(ConnectionError):  # The reader finds that out too, after what was still sent to it.
            for piece in pieces if size > _JOINED_BYTES else [b"".join(pieces)]:
                await self._loop.sock_sendall(self._socket, piece)

    async def _read(self) -> None:
        self._writing.add_done_callback(lambda _: self.reading.cancel())
        with suppress(OSError):
            while True:
                number, size = _HEADER.unpack(await self._read_exactly(_HEADER.size))
                self._receive(number, await self._read_exactly(size))

    async def _read_exactly(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (received := await self._loop.sock_recv_into(self._socket, rest)):
                raise ConnectionResetError
            rest = rest[received:]
        return data


class Caller:
    """The calling end of a connection. Once that is lost, every call raises ConnectionLost."""

    def __init__(self, sock: socket.socket) -> None:
        self._numbers = count()
        self._waiting: dict[int, asyncio.Future[bytearray | None]] = {}
        self._wire = _Wire(sock, self._settle)
        self._wire.reading.add_done_callback(self._give_up)

    @property
    def lost(self) -> bool:
        return self._wire.reading.done()

    async def call(self, method: str, *arguments: Any) -> Any:
        if self.lost:
            raise ConnectionLost
        number = next(self._numbers)
        self._wire.send(number, encode_call(method, arguments))
        reply = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            outcome = await reply
        finally:
            if self._waiting.pop(number, None) and not self._wire.withdraw(number):
                self._wire.send(number, [])
        if outcome is None:
            raise ConnectionLost
        return result_of(method, outcome)

    async def close(self) -> None:
        self._wire.reading.cancel()
        await asyncio.wait([self._wire.closed])

    def _settle(self, number: int, outcome: bytearray | None) -> None:
        if (reply := self._waiting.pop(number, None)) and not reply.done():
            reply.set_result(outcome)

    def _give_up(self, _: object) -> None:
        for number in list(self._waiting):
            self._settle(number, None)


class ConnectionLost(Exception):
    """Is no OSError and no Unreachable, since the method that is called may raise those."""


class SocketPeer:
    """Connects when it is called, and again after a loss."""

    def __init__(self, name: str, path: str) -> None:
        self._name = name
        self._path = path
        self._caller: Caller | None = None

    async def call(self, method: str, *arguments: Any) -> Any:
        if self._caller is None or self._caller.lost:
            self._caller = self._connect()
        try:
            return await self._caller.call(method, *arguments)
        except ConnectionLost:
            raise Unreachable(f"{self._name} has gone") from None

    def _connect(self) -> Caller:
        sock = _own(socket.socket(socket.AF_UNIX))
        try:
            sock.connect(self._path)  # A Unix socket does this at once or not at all.
        except OSError as error:
            sock.close()
            raise Unreachable(f"{self._name} is not there: {error.strerror}") from None
        return Caller(sock)


async def serve(target: object, sock: socket.socket) -> None:
    """Answers calls until the connection ends, and then cancels those that are under way."""
    calls: dict[int, asyncio.Task[None]] = {}

    async def reply(number: int, call: bytearray) -> None:
        wire.send(number, await answer(target, call))

    def receive(number: int, call: bytearray) -> None:
        if call:
            calls[number] = asyncio.create_task(reply(number, call))
            calls[number].add_done_callback(lambda _: calls.pop(number))
        elif number in calls:
            calls[number].cancel()
        else:
            wire.withdraw(number)

    wire = _Wire(sock, receive)
    try:
        await wire.reading
    finally:
        for task in calls.values():
            task.cancel()


def listen(path: str) -> socket.socket:
    with suppress(FileNotFoundError):
        os.unlink(path)
    listener = _own(socket.socket(socket.AF_UNIX))
    listener.bind(path)
    listener.listen(socket.SOMAXCONN)
    return listener


async def serve_all(target: object, listener: socket.socket) -> None:
    serving = set()
    while True:
        try:
            sock, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:  # Such as a lack of file descriptors, which may pass.
            await asyncio.sleep(0.1)
            continue
        serving.add(task := asyncio.create_task(serve(target, sock)))
        task.add_done_callback(serving.discard)
