"""What Kafka's and Pulsar's connectors store, and the names of their markers. None of it may change.

The tests of each connector check the same on a broker. These need none, so they never skip for lack of Java.
"""

import pickle
from datetime import UTC, datetime
from types import SimpleNamespace
from uuid import UUID

import pytest

from flowlet.connectors.brokers import KnownTopics, note_start
from flowlet.connectors.kafka import KafkaRecord, KafkaSink
from flowlet.connectors.kafka.avro import branch_of, in_branch
from flowlet.connectors.kafka.cluster import Cluster, TopicPartition
from flowlet.connectors.kafka.encoding import Encoder
from flowlet.connectors.kafka.positions import split_of, stored_in
from flowlet.connectors.kafka.topic_rules import TopicRules
from flowlet.connectors.payloads import key_bytes
from flowlet.state import codec
from tests.connectors.test_stored_positions import plain
from tests.files.parts import Context
from tests.format_2.reading import texts_in
from tests.format_2.records import Address, Flat
from tests.pulsar_client import need_pulsar_client

# Nothing listens here, and each test ends before it would connect.
NOWHERE = "127.0.0.1:1"
# The ids of entries 2, 5 and 1 in ledger 7, as the client serializes them.
READ, STOP, GAP = b"\x08\x07\x10\x02", b"\x08\x07\x10\x05", b"\x08\x07\x10\x01"


class Connecting(Exception):
    pass


async def refuse(*arguments):
    raise Connecting


def context_of(worker, position=None):
    name = "flow/step#2" if worker else "flow/step"
    return SimpleNamespace(name=name, worker=worker, checkpointing=True, position=position)


def loaded(module, name, *arguments):
    """What a stored call of that name gives."""
    return codec.decode(f"c{module}\n{name}\n".encode() + pickle.dumps(arguments, 0)[:-1] + b"R.", "step")


def test_a_kafka_partitions_split_and_position():
    assert split_of(TopicPartition("a-b", 3)) == "a-b-3"
    position = stored_in({"a-b-3": (10, 2, 30, 77, 4)}, "a-b-3")
    assert position._asdict() == {"offset": 10, "epoch": 2, "stop": 30, "topic_id": 77, "leader_epoch": 4}


def test_the_notes_on_topics_and_the_start():
    context = Context({"topics": {"a": (3, True, 2)}})
    context.request_checkpoint = lambda: None
    known = KnownTopics(context)
    assert known.topics["a"]._asdict() == {"partitions": 3, "at_start": True, "bounded": 2}
    known.note({"b": known.topics["a"]})
    note_start(context, "earliest", "KafkaSource")
    assert plain(context.positions) == {"topics": {"a": (3, True, 2), "b": (3, True, 2)}, "start": "earliest"}


def test_a_kafka_record_and_its_message():
    fields = {"value": [1], "key": b"k", "headers": [("h", b"v")], "topic": "in"}
    fields |= {"partition": 2, "offset": 3, "timestamp_ms": 4, "tombstone": False}
    record = loaded("flowlet.connectors.kafka", "KafkaRecord", *fields.values())
    assert record == KafkaRecord(**fields) == codec.decode(codec.dumps(record), "step")
    assert list(texts_in(codec.dumps(record)))[:2] == ["flowlet.connectors.kafka", "KafkaRecord"]
    encoder = Encoder("out", None, None, None, None)
    encoder.rules["out"] = TopicRules(1000, "", False, 2**62, 2**62)
    assert plain(encoder.encode(record)) == ("out", b"k", b"[1]", 4, [("h", b"v")])


@pytest.mark.parametrize("value", [{"a": 1}, "text", b"bytes"])
def test_a_value_that_knows_its_avro_branch(value):
    found = loaded("flowlet.connectors.kafka.avro", "in_branch", "shop.Sale", value)
    assert (found, branch_of(found)) == (value, "shop.Sale")
    stored = codec.dumps(in_branch("shop.Sale", value))
    assert list(texts_in(stored))[:3] == ["flowlet.connectors.kafka.avro", "in_branch", "shop.Sale"]


@pytest.mark.parametrize(
    ("key", "encoded"),
    [
        ("zoë", b"zo\xc3\xab"),
        (UUID(int=1), b"00000000-0000-0000-0000-000000000001"),
        ((1, 2.5, 1e16, None, True), b"[1,2.5,1e+16,null,true]"),
        ({"b": 1, "a": 2}, b'{"a":2,"b":1}'),
        (Address("Ulm", 3), b'{"town":"Ulm","floor":3,"code":null}'),
        (Flat(1, "a"), b'{"number":1,"text":"a"}'),
        (datetime(2024, 1, 1, tzinfo=UTC), b'"2024-01-01T00:00:00+00:00"'),
    ],
)
def test_the_bytes_of_a_messages_key(key, encoded):
    assert key_bytes(key) == encoded


@pytest.mark.parametrize(
    ("topic", "config", "worker", "name"),
    [
        ("out", None, 0, b"flowlet/flow/step/out"),
        ("out", None, 2, b"flowlet/flow/step#2/out"),
        (str, None, 0, b"flowlet/flow/step"),
        ("out", {"transactional_id": "own"}, 0, b"own"),
        ("out", {"transactional_id": "own"}, 2, b"own#2"),
    ],
)
async def test_the_message_that_holds_kafkas_marker(topic, config, worker, name, monkeypatch):
    monkeypatch.setattr(Cluster, "connect", refuse)
    sink = KafkaSink(NOWHERE, topic, config=config)
    with pytest.raises(Connecting):
        await sink.open(context_of(worker))
    assert sink._markers.message("marker") == ("flowlet-markers", name, b"marker", None, None)
    assert sink._markers.place.partition == 0
    await sink.close()


def test_a_pulsar_partitions_position():
    need_pulsar_client()
    from flowlet.connectors.pulsar.ids import entry_of
    from flowlet.connectors.pulsar.options import Config
    from flowlet.connectors.pulsar.partition import Partition

    stored = (READ, 1000, STOP, ((GAP, 900),))
    side = SimpleNamespace(config=Config(f"pulsar://{NOWHERE}", None, None))
    partition = Partition("t", "t-partition-1", SimpleNamespace(bounded=True), stored, side)
    assert plain(partition.position) == stored
    assert (partition.backlog, entry_of(partition._durable)) == (3, (7, 1))


def test_a_pulsar_record_and_its_message():
    need_pulsar_client()
    from flowlet.connectors.pulsar import PulsarRecord
    from flowlet.connectors.pulsar.encoding import Encoder, Origin

    fields = {"value": [1], "key": "key", "properties": {"p": "v"}, "topic": "in"}
    fields |= {"partition": 2, "message_id": (7, 2, -1), "timestamp_ms": 4, "tombstone": False}
    record = loaded("flowlet.connectors.pulsar", "PulsarRecord", *fields.values())
    assert record == PulsarRecord(**fields) == codec.decode(codec.dumps(record), "step")
    assert list(texts_in(codec.dumps(record)))[:2] == ["flowlet.connectors.pulsar", "PulsarRecord"]
    encoder = Encoder(None, None, None, None)
    encoder.origin = tuple(Origin(run="run", found={"t": 5}, batch_bytes=900, batch_messages=10))
    encoder.partitions, encoder.most_bytes = 7, 1000
    run, partition, size, *rest = plain(encoder.encode(record))
    assert (run, partition, rest) == (("run", {"t": 5}, 900, 10), 1, [b"[1]", "key", 4, {"p": "v"}])
    assert size > len(b"[1]keypv")


@pytest.mark.parametrize(
    ("config", "worker", "name"),
    [(None, 0, "flowlet/flow/step"), (None, 2, "flowlet/flow/step#2"), ({"producer_name": "own"}, 2, "own#2")],
)
async def test_pulsars_producer_and_its_sequence_ids(config, worker, name, monkeypatch):
    need_pulsar_client()
    from flowlet.connectors.pulsar import PulsarSink
    from flowlet.connectors.pulsar.link import Link

    monkeypatch.setattr(Link, "start", refuse)
    sink = PulsarSink(f"pulsar://{NOWHERE}", "out", admin_url=f"http://{NOWHERE}", config=config)
    with pytest.raises(Connecting):
        await sink.open(context_of(worker, {"t": (8, 5)}))
    sequence = sink._numbering.sequences["t"]
    assert (sink._name, sequence.next, sequence.confirmed) == (name, 8, 5)
    assert plain(sink._numbering.position) == {"t": (8, 5)}
    await sink.close()
