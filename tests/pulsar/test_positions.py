"""Stored positions, spelt out as the first release wrote them."""

import pytest
from pulsar import MessageId

from flowlet import StepError
from flowlet.connectors.pulsar.ids import ends_its_entry
from tests.connectors.test_stored_positions import plain
from tests.kafka.flows import finish, reading
from tests.pulsar.flows import ON_ONE_BROKER, Observed
from tests.pulsar.wire import WHOLE, WireProducer, varint

pytestmark = ON_ONE_BROKER

BEGINNING = b"\x08" + b"\xff" * 9 + b"\x01\x10" + b"\xff" * 9 + b"\x01"
# Here L stands for the ledger.
IN_THE_BATCH = b"\x08L\x10\x00\x20\x01\x30\x03"
BETWEEN_THE_CHUNKS = b"\x08L\x10\x02"
IN_CHUNKS = b"\x08L\x10\x04\x3a\x04\x08L\x10\x01"
AT_THE_LAST_CHUNK = b"\x08L\x10\x04"
LAST = b"\x08L\x10\x05"
VALUES = [b"a", b"b", b"c", b"between", WHOLE, b"last"]


@pytest.fixture
async def filled(server):
    """The topic, the publish time of each value, and a function that puts the ledger into an id."""
    topic = server.topic()
    large, small = WireProducer(server, topic), WireProducer(server, topic)
    await server.send(topic, VALUES[:3], batch=3)
    large.chunks(0)
    small.message(b"between")
    large.chunks(1, 2)
    small.message(b"last")
    ledger = varint(server.ledger_ids(topic)[0])
    times = {message.data(): message.publish_timestamp() for message in await server.messages(topic)}

    def with_ledger(identity):
        return identity.replace(b"\x3a\x04", bytes([0x3A, 3 + len(ledger)])).replace(b"L", ledger)

    return topic, times, with_ledger


async def test_positions_of_the_first_release_resume(server, filled):
    topic, times, with_ledger = filled
    open_gaps = ((BEGINNING, times[b"a"]),)
    for (read, published_ms, stop, gaps), unread in [
        ((BEGINNING, None, None, ()), VALUES),
        ((IN_THE_BATCH, times[b"b"], None, open_gaps), VALUES[2:]),
        ((IN_THE_BATCH, times[b"b"], BETWEEN_THE_CHUNKS, ()), VALUES[2:4]),
        ((BETWEEN_THE_CHUNKS, times[b"between"], None, open_gaps), VALUES[4:]),
        ((BETWEEN_THE_CHUNKS, times[b"between"], None, ()), VALUES[4:]),
        ((IN_CHUNKS, times[WHOLE], None, ()), VALUES[5:]),
        ((AT_THE_LAST_CHUNK, None, None, ()), VALUES[5:]),
    ]:
        stored = {topic: (with_ledger(read), published_ms, stop and with_ledger(stop), gaps)}
        job, items = reading(Observed(server, topic, stored, decode=bytes, bounded=True))
        await finish(job)
        assert items == unread


async def test_a_position_is_stored_as_the_format_says(server, filled):
    topic, times, with_ledger = filled
    source = Observed(server, topic, decode=bytes, bounded=True)
    await finish(reading(source)[0])
    last = with_ledger(LAST)
    assert plain(source.positions[topic]) == (last, times[b"last"], last, ((BEGINNING, times[b"a"]),))


async def test_another_message_under_the_stored_id_is_an_error(server, filled):
    topic, times, with_ledger = filled
    stored = {topic: (with_ledger(BETWEEN_THE_CHUNKS), times[b"between"] - 1, None, ())}
    with pytest.raises(StepError, match="is it a new cluster"):
        await finish(reading(Observed(server, topic, stored, decode=bytes, bounded=True))[0])


@pytest.mark.parametrize("size", [1, 3, 128, 20_000])
def test_only_the_last_message_of_a_batch_ends_its_entry(size):
    def identity(index):
        return MessageId.deserialize(b"\x08\x01\x10\x00\x20" + varint(index) + b"\x30" + varint(size))

    assert [index for index in range(size) if ends_its_entry(identity(index))] == [size - 1]
