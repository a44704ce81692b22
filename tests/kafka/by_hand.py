"""Requests that confluent-kafka cannot make."""

import asyncio
import struct
from contextlib import closing

from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy

from flowlet.connectors.kafka.options import CODECS

_PRODUCE, _ALTER_CLIENT_QUOTAS = (0, 7), (49, 0)


class RawName(str):
    """A header's name whose bytes are Latin-1."""

    def encode(self, encoding=None):
        return str.encode(self, "latin-1")


def text(string):
    return struct.pack(">h", len(string)) + string.encode()


async def ask(address, api, body):
    reader, writer = await asyncio.open_connection(*address.split(":"))
    with closing(writer):
        request = struct.pack(">hhi", *api, 1) + text("by-hand") + body
        writer.write(struct.pack(">i", len(request)) + request)
        return (await reader.readexactly(int.from_bytes(await reader.readexactly(4))))[4:]


async def set_quota(address, client_id, name, rate):
    entity = struct.pack(">ii", 1, 1) + text("client-id") + text(client_id)
    change = struct.pack(">i", 1) + text(name) + struct.pack(">d??", rate, False, False)
    answer = await ask(address, _ALTER_CLIENT_QUOTAS, entity + change)
    assert answer[8:10] == bytes(2), answer


async def write_batch(address, topic, messages, codec=None):
    """Each message is its timestamp, key, value and headers."""
    builder = _DefaultRecordBatchBuilderPy(2, CODECS.index(codec), False, -1, -1, -1, 1 << 20)
    for offset, message in enumerate(messages):
        builder.append(offset, *message)
    batch = builder.build()
    head = struct.pack(">hhii", -1, -1, 30_000, 1) + text(topic)
    answer = await ask(address, _PRODUCE, head + struct.pack(">iii", 1, 0, len(batch)) + batch)
    assert answer[14 + len(topic) :][:2] == bytes(2), answer
