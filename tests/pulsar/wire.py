"""A producer that writes single entries in Pulsar's protocol. No client lets a test pause between chunks."""

import socket
import time
from contextlib import contextmanager
from urllib.parse import urlsplit
from uuid import uuid4

from tests.pulsar.outsider import TIMEOUT

_CONNECT, _PRODUCER, _SEND, _CLOSE_PRODUCER, _LOOKUP, _END_TRANSACTION = 2, 5, 6, 15, 23, 58
_ANSWERS = {_CONNECT: 3, _PRODUCER: 17, _SEND: 7, _CLOSE_PRODUCER: 13, _LOOKUP: 24, _END_TRANSACTION: 59}
_ZLIB, _COMMIT_MARKER = 2, 21

WHOLE = b"<first><second><third>"
_PARTS = [b"<first>", b"<second>", b"<third>"]


class WireProducer:
    def __init__(self, server, topic):
        self._address, self._topic, self._name = urlsplit(server.url), topic, uuid4().hex
        self._sequence = 0

    def chunks(self, *numbers, sequence=0):
        """Those chunks of `WHOLE`."""
        uuid = f"{self._name}-{sequence}"
        described = ({26: uuid, 27: len(_PARTS), 28: len(WHOLE), 29: number} for number in numbers)
        self._write([(sequence, _PARTS[each[29]], {7: True}, each) for each in described])

    def message(self, value, *, late_ms=0):
        self._write([self._entry(value, {3: _now_ms() + late_ms})])

    def damaged(self):
        self._write([self._entry(b"not compressed", {8: _ZLIB, 9: 100})])

    def marked(self, values):
        """After each value comes an entry that the broker keeps from consumers."""
        pairs = ((self._entry(value), self._entry(b"", {20: _COMMIT_MARKER})) for value in values)
        self._write([entry for pair in pairs for entry in pair])

    def transaction(self, values, *, commit):
        """It plays the coordinator too."""
        number = self._sequence + 1
        self._write([self._entry(value, {22: number, 23: 0}, {4: number, 5: 0}) for value in values])
        with self._connection() as ask:
            ask(_END_TRANSACTION, {1: 3, 2: number, 3: 0, 4: self._topic, 5: int(not commit), 6: 0})

    def _entry(self, value, metadata=(), command=()):
        self._sequence += 1
        return self._sequence, value, dict(command), dict(metadata)

    def _write(self, entries):
        with self._connection() as ask:
            ask(_PRODUCER, {1: self._topic, 2: 1, 3: 1, 4: self._name})
            for sequence, value, command, metadata in entries:
                described = _sized(_encode({1: self._name, 2: sequence, 3: _now_ms(), **metadata}))
                ask(_SEND, {1: 1, 2: sequence, **command}, described + value)
            ask(_CLOSE_PRODUCER, {1: 1, 2: 2})

    @contextmanager
    def _connection(self):
        address = self._address.hostname, self._address.port
        with socket.create_connection(address, TIMEOUT) as peer, peer.makefile("rb") as answers:

            def ask(kind, fields, payload=b""):
                peer.sendall(_sized(_sized(_encode({1: kind, kind: _encode(fields)})) + payload))
                answer = answers.read(int.from_bytes(answers.read(4)))
                assert answer[5] == _ANSWERS[kind], answer

            ask(_CONNECT, {1: "tests", 4: 19})
            ask(_LOOKUP, {1: self._topic, 2: 0})
            yield ask


def _now_ms():
    return int(time.time() * 1000)


def _sized(data):
    return len(data).to_bytes(4) + data


def _encode(fields):
    encoded = b""
    for number, value in fields.items():
        if isinstance(value, int):
            encoded += varint(number << 3) + varint(value)
        else:
            data = value.encode() if isinstance(value, str) else value
            encoded += varint(number << 3 | 2) + varint(len(data)) + data
    return encoded


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)
