"""Overlapping calls over one Unix socket."""

import asyncio
import os
import socket
import struct
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any
from weakref import WeakSet

from .calls import Pieces, answer, encode_call, result_of
from .peer import Unreachable

# A call's number, and the size of what follows. A message with nothing in it cancels that call.
_HEADER = struct.Struct("<QQ")
# The number of a server's last message, which holds that of the first call that it has not begun.
_FAREWELL = 2**64 - 1
# Small messages are written and read together, up to about this size.
_JOINED_BYTES = 64 * 1024
# For the calls whose outcome is settled to return it, and for the other end to read that.
_LAST_ROUNDS = 8
_FAREWELL_SECONDS = 0.5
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
        self._unsent: OrderedDict[int, Pieces] = OrderedDict()
        self._more = asyncio.Event()
        self._finishing = False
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

    def finish(self) -> None:
        """Closes once all has been sent."""
        self._finishing = True
        self._more.set()

    async def _write(self) -> None:
        while not self._finishing:
            await self._more.wait()
            while self._unsent:
                with suppress(ConnectionError):  # The reader finds that out too, after what was still sent to it.
                    for piece in self._take_unsent():
                        await self._loop.sock_sendall(self._socket, piece)
            self._more.clear()

    def _take_unsent(self) -> Pieces:
        joined = bytearray()
        while self._unsent and len(joined) < _JOINED_BYTES:
            number, pieces = self._unsent.popitem(last=False)
            joined += _HEADER.pack(number, size := sum(map(len, pieces)))
            if size > _JOINED_BYTES:
                return [bytes(joined), *pieces]
            for piece in pieces:
                joined += piece
        return [bytes(joined)]

    async def _read(self) -> None:
        self._writing.add_done_callback(lambda _: self.reading.cancel())
        unread = bytearray()
        with suppress(OSError):
            while received := await self._loop.sock_recv(self._socket, _JOINED_BYTES):
                unread += received
                while len(unread) >= _HEADER.size:
                    number, size = _HEADER.unpack_from(unread)
                    message = unread[_HEADER.size : _HEADER.size + size]
                    del unread[: _HEADER.size + size]
                    self._receive(number, message if len(message) == size else await self._complete(message, size))

    async def _complete(self, start: bytearray, size: int) -> bytearray:
        message = bytearray(size)
        message[: len(start)] = start
        rest = memoryview(message)[len(start) :]
        while rest:
            if not (received := await self._loop.sock_recv_into(self._socket, rest)):
                raise ConnectionResetError
            rest = rest[received:]
        return message


class Caller:
    """The calling end of a connection. Once that is lost, every call raises ConnectionLost."""

    def __init__(self, sock: socket.socket) -> None:
        self._numbers = count()
        self._waiting: dict[int, asyncio.Future[bytearray | None]] = {}
        self._first_not_begun = _FAREWELL
        self._wire = _Wire(sock, self._settle)
        self._wire.reading.add_done_callback(self._give_up)

    @property
    def lost(self) -> bool:
        return self._wire.reading.done()

    async def call(self, method: str, *arguments: Any) -> Any:
        if self.lost:
            raise ConnectionLost(begun=False)
        number = next(self._numbers)
        self._wire.send(number, encode_call(method, arguments))
        reply = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            outcome = await reply
        finally:
            if self._waiting.pop(number, None) and not self._wire.withdraw(number):
                self._wire.send(number, [])
        if outcome is None:
            raise ConnectionLost(begun=number < self._first_not_begun and not self._wire.withdraw(number))
        return result_of(method, outcome)

    def post(self, method: str, *arguments: Any) -> None:
        """A call whose outcome is of no interest. It begins before any later one."""
        self._wire.send(next(self._numbers), encode_call(method, arguments))

    async def close(self) -> None:
        self._wire.reading.cancel()
        await asyncio.wait([self._wire.closed])

    def _settle(self, number: int, outcome: bytearray | None) -> None:
        if number == _FAREWELL and outcome is not None:
            self._first_not_begun = int.from_bytes(outcome)
        elif (reply := self._waiting.pop(number, None)) and not reply.done():
            reply.set_result(outcome)

    def _give_up(self, _: object) -> None:
        for number in list(self._waiting):
            self._settle(number, None)


class ConnectionLost(Exception):
    """Is no OSError and no Unreachable, since the method that is called may raise those."""

    def __init__(self, *, begun: bool) -> None:
        # False if the call is known to have had no effect.
        self.begun = begun


class SocketPeer:
    """Connects when it is called, and again after a loss."""

    def __init__(self, name: str, path: str) -> None:
        self._name = name
        self._path = path
        self._caller: Caller | None = None

    async def call(self, method: str, *arguments: Any) -> Any:
        if self._caller is None or self._caller.lost:
            try:
                self._caller = connect(self._path)
            except OSError as error:
                raise Unreachable(f"{self._name} is not there: {error.strerror}") from None
        try:
            return await self._caller.call(method, *arguments)
        except ConnectionLost:
            raise Unreachable(f"{self._name} has gone") from None


def connect(path: str) -> Caller:
    sock = _own(socket.socket(socket.AF_UNIX))
    try:
        sock.connect(path)  # A Unix socket does this at once or not at all.
    except OSError:
        sock.close()
        raise
    return Caller(sock)


async def serve(target: object, sock: socket.socket, closing: asyncio.Future[None] | None = None) -> None:
    """Answers calls until the connection ends, and then cancels those that are under way.

    Once `closing` is done it begins no more, and tells the caller which those are.
    """
    calls: dict[int, asyncio.Task[None]] = {}
    loop, first_not_begun = asyncio.get_running_loop(), 0
    closing = closing or loop.create_future()

    async def reply(number: int, call: bytearray) -> None:
        outcome = await answer(target, call)
        if calls.pop(number, None):
            wire.send(number, outcome)

    def receive(number: int, call: bytearray) -> None:
        nonlocal first_not_begun
        if not call:
            calls.pop(number).cancel() if number in calls else wire.withdraw(number)
        elif not closing.done():
            calls[number], first_not_begun = loop.create_task(reply(number, call)), number + 1

    wire = _Wire(sock, receive)
    try:
        await asyncio.wait([wire.reading, closing], return_when=asyncio.FIRST_COMPLETED)
        if not wire.reading.done():
            for _ in range(_LAST_ROUNDS):
                await asyncio.sleep(0)
            wire.send(_FAREWELL, [first_not_begun.to_bytes(8)])
            wire.finish()
            await asyncio.wait([wire.closed], timeout=_FAREWELL_SECONDS)
        elif not wire.reading.cancelled():
            wire.reading.result()
    finally:
        wire.reading.cancel()
        for task in calls.values():
            task.cancel()


def listen(path: str) -> socket.socket:
    with suppress(FileNotFoundError):
        os.unlink(path)
    listener = _own(socket.socket(socket.AF_UNIX))
    try:
        listener.bind(path)
    except OSError:
        listener.close()
        raise
    listener.listen(socket.SOMAXCONN)
    return listener


async def accept(listener: socket.socket) -> socket.socket:
    """The loop's own would drop a connection that comes together with a cancellation."""
    loop = asyncio.get_running_loop()
    while True:
        try:
            return listener.accept()[0]
        except BlockingIOError:
            knock = asyncio.Event()
            loop.add_reader(number := listener.fileno(), knock.set)
            try:
                await knock.wait()
            finally:
                loop.remove_reader(number)
        except OSError:  # Such as a lack of file descriptors, which may pass.
            await asyncio.sleep(0.1)


async def serve_all(target: object, listener: socket.socket) -> None:
    serving = set()
    while True:
        serving.add(task := asyncio.create_task(serve(target, await accept(listener))))
        task.add_done_callback(serving.discard)
