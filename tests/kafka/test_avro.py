"""Avro through a real broker, against confluent-kafka's own serializer and deserializer."""

import importlib
import os
import sys
from base64 import b64encode
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from enum import Enum
from functools import cache
from typing import NamedTuple
from uuid import UUID

import orjson
import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import SerializationContext

from flowlet import Flow, FlowError, FlowletError, StepError
from flowlet.connectors.kafka import KafkaSink, KafkaSource, avro
from flowlet.connectors.kafka.avro import AvroDecoder, AvroEncoder, SchemaRegistry
from flowlet.connectors.memory import IterableSource, ListSink
from tests.helpers import until
from tests.java import free_ports
from tests.kafka.flows import ON_ONE_BROKER, read_all, reading, write_all
from tests.kafka.outsider import unique
from tests.kafka.registry import Registry, failure, logical, record

pytestmark = ON_ONE_BROKER

BY_TOPIC = {"subject.name.strategy.type": "TOPIC"}
ORDER = record("Order", id="int", note=(["null", "string"], None))
EVERYTHING = record(
    "Everything",
    at=logical("long", "timestamp-millis"),
    precisely=["null", logical("long", "timestamp-micros")],
    day=logical("int", "date"),
    hour=logical("long", "time-micros"),
    price=logical("bytes", "decimal", precision=6, scale=2),
    id=logical("string", "uuid"),
    size={"type": "enum", "name": "Size", "symbols": ["S", "L"]},
    tags={"type": "map", "values": {"type": "array", "items": "double"}},
    next=["null", "shop.Everything"],
)
ONE = {
    "at": datetime(1969, 5, 6, 12, 0, 0, 7000, UTC),
    "precisely": datetime(2024, 5, 6, 12, 0, 0, 7, UTC),
    "day": date(2024, 2, 29),
    "hour": time(1, 2, 3, 4),
    "price": Decimal("-1234.50"),
    "id": UUID(int=5),
    "size": "L",
    "tags": {"é": [0.5]},
    "next": None,
}


@pytest.fixture
def registry():
    with Registry() as running:
        yield running
    client.cache_clear()  # It remembers schemas, and another registry can get the same port.


@pytest.fixture
def url(request):
    """For the tests that can run on a real registry."""
    return os.environ.get("FLOWLET_TEST_REGISTRY") or request.getfixturevalue("registry").url


@cache
def client(url):
    return SchemaRegistryClient({"url": url})


def serialized(url, topic, schema, *values, references=()):
    schema = {"type": schema} if isinstance(schema, str) else schema
    serializer = AvroSerializer(client(url), Schema(orjson.dumps(schema).decode(), "AVRO", references), conf=BY_TOPIC)
    return [serializer(value, SerializationContext(topic, "value")) for value in values]


def deserialized(url, topic, data, part="value"):
    return AvroDeserializer(client(url), conf=BY_TOPIC)(data, SerializationContext(topic, part))


async def with_dead_letters(source, sink):
    flow, failures = Flow("avro"), ListSink()
    flow.source(source, on_error="dead_letter").sink(sink, on_error="dead_letter")
    flow.dead_letters.sink(failures)
    await flow.run()
    return failures.items


@pytest.mark.parametrize(
    ("schema", "values"),
    [(EVERYTHING, [ONE, None, {**ONE, "next": ONE}]), ("string", ["", "é"]), ("bytes", [b"", b"\0raw"])],
    ids=["logical types and a tombstone", "string", "bytes"],
)
async def test_both_ways_the_bytes_are_those_of_confluent_s_serializer(kafka, url, tmp_path, schema, values):
    topic = await kafka.topic()
    await write_all(kafka.address, topic, values, tmp_path, encode=AvroEncoder(url, schema))
    ours = [message.value() for message in await kafka.messages(topic)]
    theirs = serialized(url, topic, schema, *values)
    assert [data and data[5:] for data in ours] == [data and data[5:] for data in theirs]
    assert [deserialized(url, topic, data) for data in ours if data and data[5:]] == [
        each for each in values if each != b"" and each is not None
    ]
    await kafka.write(topic, theirs)
    assert await read_all(kafka.address, topic, decode=AvroDecoder(url)) == values * 2


async def test_a_reader_schema_gives_every_writer_s_messages_one_form(kafka, url):
    topic = await kafka.topic()
    old = serialized(url, unique("old"), record("Order", id="int", dropped="string"), {"id": 1, "dropped": "x"})
    new = serialized(url, unique("new"), ORDER, {"id": 2, "note": "n"})
    unfit = serialized(url, unique("unfit"), record("Order", id="string"), {"id": "3"})
    await kafka.write(topic, old + unfit + new + old)
    reader, sink = record("Order", id="double", note=(["string", "null"], "none")), ListSink()
    source = KafkaSource(kafka.address, topic, bounded=True, decode=AvroDecoder(url, reader_schema=reader))
    [dead] = await with_dead_letters(source, sink)
    assert sink.items == [{"id": 1.0, "note": "none"}, {"id": 2.0, "note": "n"}, {"id": 1.0, "note": "none"}]
    assert dead.record == unfit[0] and "SchemaResolutionError" in dead.error.message


@pytest.mark.parametrize("union", [False, True], ids=["record", "union"])
async def test_references_are_followed_both_ways(kafka, registry, union):
    """Two of them lead to the same third."""
    topic, url = await kafka.topic(), registry.url
    place, buyer, seller = [SchemaReference(f"shop.{name}", f"shop/{name}", 1) for name in ("Place", "Buyer", "Seller")]
    for reference, schema, references in [
        (place, record("Place", city="string"), []),
        (buyer, record("Buyer", home="shop.Place"), [place]),
        (seller, record("Seller", site="shop.Place"), [place]),
    ]:
        client(url).register_schema(reference.subject, Schema(orjson.dumps(schema).decode(), "AVRO", references))
    schema = record("Deal", buyer="shop.Buyer", seller="shop.Seller")
    value = {"buyer": {"home": {"city": "a"}}, "seller": {"site": {"city": "b"}}}
    if union:
        schema, value = ["shop.Buyer", "shop.Seller"], value["seller"]

    references = {each.name: (each.subject, each.version) for each in (buyer, seller)}
    await write_all(kafka.address, topic, [value], encode=AvroEncoder(url, schema, references=references))
    await write_all(kafka.address, topic, [value], encode=AvroEncoder(url))
    first, second = [message.value() for message in await kafka.messages(topic)]
    assert [first] == [second] == serialized(url, topic, schema, value, references=[buyer, seller])
    assert await read_all(kafka.address, topic, decode=AvroDecoder(url)) == [value] * 2


class Line(NamedTuple):
    size: Enum


@dataclass
class Basket:
    id: int
    lines: list[Line]
    deleted: bool = False


async def test_typed_records_avro_keys_and_keyed_tombstones(kafka, url):
    topic, size = await kafka.topic(), Enum("Size", {"LARGE": "L"})
    lines = {"type": "array", "items": record("Line", size="string")}
    schema = record("Basket", id="long", lines=lines, deleted="boolean")
    encode = AvroEncoder(url, schema, value=lambda basket: None if basket.deleted else basket)
    baskets = [Basket(7, [Line(size.LARGE)]), Basket(7, [], deleted=True)]
    await write_all(kafka.address, topic, baskets, encode=encode, key=AvroEncoder(url, "long", value="id"))
    messages = await kafka.messages(topic)
    assert [(deserialized(url, topic, m.key(), "key"), deserialized(url, topic, m.value())) for m in messages] == [
        (7, {"id": 7, "lines": [{"size": "L"}], "deleted": False}),
        (7, None),
    ]
    assert {f"{topic}-key", f"{topic}-value"} <= set(client(url).get_subjects())

    copy = await kafka.topic()
    source = KafkaSource(kafka.address, topic, bounded=True, records=True, decode=AvroDecoder(url))
    sink = KafkaSink(kafka.address, copy, encode=AvroEncoder(url, schema, subject=f"{topic}-value", register=False))
    assert await with_dead_letters(source, sink) == []
    assert [(m.key(), m.value()) for m in await kafka.messages(copy)] == [(m.key(), m.value()) for m in messages]


async def test_a_record_that_does_not_fit_the_schema_follows_on_error(kafka, url):
    topic = await kafka.topic()
    bad = [{"id": 1.5}, {"id": 2**31}, {"id": "1"}, {"id": None}, {}, {"id": 1, "Note": "x"}, {"id": 1, "note": 5}, 5]
    sink = KafkaSink(kafka.address, topic, encode=AvroEncoder(url, ORDER))
    failures = await with_dead_letters(IterableSource([*bad, {"id": 1}]), sink)
    assert [each.record for each in failures] == bad
    assert "shop.Order.id is <1.5>" in failures[0].error.message
    assert await read_all(kafka.address, topic, decode=AvroDecoder(url)) == [{"id": 1, "note": None}]


async def test_a_message_that_is_not_avro_follows_on_error(kafka, url):
    topic = await kafka.topic()
    [good] = serialized(url, topic, ORDER, {"id": 1, "note": "n"})
    other = client(url).register_schema(
        unique("json"), Schema('{"$schema": "http://json-schema.org/draft-07/schema#"}', "JSON")
    )
    [chain] = serialized(url, unique("chain"), record("Link", next=["null", "Link"]), {"next": None})
    bad = {
        chain[:5] + b"\2" * 500_000 + b"\0": "RecursionError",
        b'{"id": 1}': "magic byte",
        b"": "magic byte",
        b"\0\0": "magic byte",
        b"\0\xff\xff\xff\xff": "magic byte",
        b"\0\0\x0f\x42\x40": "no schema with the id 1000000",
        b"\0" + other.to_bytes(4) + b"{}": "is JSON, not Avro",
        good[:-1]: "EOFError",
        good + b"\0": "1 bytes follow",
    }
    await kafka.write(topic, [good, *bad, good])
    sink = ListSink()
    failures = await with_dead_letters(KafkaSource(kafka.address, topic, bounded=True, decode=AvroDecoder(url)), sink)
    assert sink.items == [{"id": 1, "note": "n"}] * 2
    assert [each.record for each in failures] == list(bad)
    for each in failures:
        assert bad[each.record] in each.error.message


async def test_each_id_is_looked_up_once_and_an_unknown_one_again_later(kafka, registry):
    topic = await kafka.topic()
    [good] = serialized(registry.url, topic, "long", 1)
    early = b"\0\0\0\0\2\2a"
    await kafka.write(topic, [good, early] * 200)
    decoder = AvroDecoder(registry.url)
    job, items = reading(KafkaSource(kafka.address, topic, decode=decoder), on_error="skip")
    async with job:
        await until(lambda: job.metrics().steps["in"].failed == 200)
        assert [path for path in registry.requests if "/ids/" in path] == ["/schemas/ids/1", "/schemas/ids/2"]
        assert serialized(registry.url, unique("late"), "string", "a") == [early]
        decoder._unusable = {header: (why, 0) for header, (why, _) in decoder._unusable.items()}
        await kafka.write(topic, [early])
        await until(lambda: len(items) == 201)
    assert items == [1] * 200 + ["a"]


async def test_a_registry_that_is_down_is_an_outage_and_costs_no_record(kafka, registry, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "flowlet")
    monkeypatch.setattr(avro, "_SLOW_SECONDS", 0.1)
    topic = await kafka.topic()
    faults = {
        "hang up": "cannot be reached",
        (503, b"busy"): "HTTP 503",
        (429, b""): "HTTP 429",
        (404, b"<html>no route</html>"): "does not answer as a schema registry does (HTTP 404",
        (200, b"<html>log in</html>"): "does not answer as a schema registry does (HTTP 200",
    }
    messages = [serialized(registry.url, topic, record(f"R{n}", n="int"), {"n": n})[0] for n in range(len(faults) + 1)]

    def start():
        return reading(KafkaSource(kafka.address, topic, decode=AvroDecoder(registry.url)), tmp_path, on_error="skip")

    job, items = start()
    async with job:
        for number, (registry.fault, complaint) in enumerate(faults.items()):
            await kafka.write(topic, [messages[number]])
            await until(lambda complaint=complaint: complaint in job.problems.get("in", ""))
            assert job.status == "unhealthy"
            registry.fault = None
            await until(lambda number=number: len(items) > number)
        assert job.status == "running"
        assert caplog.text.count(f"the schema registry at {registry.url} works again") == len(faults)

        registry.answering.clear()
        await kafka.write(topic, messages[-1:])
        await until(lambda: "does not answer" in job.problems.get("in", ""))
    registry.answering.set()
    job, more = start()
    async with job:
        await until(lambda: more)
    assert items + more == [{"n": n} for n in range(len(messages))]


async def test_a_login_that_is_revoked_fails_the_job_and_skips_nothing(kafka, registry):
    topic = await kafka.topic()
    messages = serialized(registry.url, topic, "long", 1)
    job, _ = reading(KafkaSource(kafka.address, topic, decode=AvroDecoder(registry.url)), on_error="skip")
    with pytest.raises(StepError, match="does not allow this user to give the schema 1"):
        async with job:
            registry.authorization = "Bearer another"
            await kafka.write(topic, messages)
            await job.wait()
    assert job.metrics().steps["in"].failed == 0


@pytest.mark.parametrize(
    ("login", "header"),
    [
        ({"username": "me", "password": "secret:/é"}, f"Basic {b64encode('me:secret:/é'.encode()).decode()}"),
        ({"token": "secret"}, "Bearer secret"),
    ],
    ids=["password", "token"],
)
async def test_a_login_is_sent_and_a_wrong_one_fails_the_start(kafka, registry, login, header):
    topic, access = await kafka.topic(), SchemaRegistry(registry.url, **login)
    registry.authorization = header
    await write_all(kafka.address, topic, [1], encode=AvroEncoder(access, "long"))
    assert await read_all(kafka.address, topic, decode=AvroDecoder(access)) == [1]
    registry.authorization = "Bearer another"
    with pytest.raises(StepError, match=r"HTTP 401.*check the username") as caught:
        await read_all(kafka.address, topic, decode=AvroDecoder(access))
    assert "secret" not in str(caught.value)


async def test_what_the_registry_lacks_or_refuses_fails_the_start_by_name(kafka, registry):
    topic, url = await kafka.topic(), registry.url
    nowhere = f"http://127.0.0.1:{free_ports(0)[0]}"
    with pytest.raises(StepError, match=f"the schema registry at {nowhere} cannot be reached"):
        await read_all(kafka.address, topic, decode=AvroDecoder(nowhere))
    with pytest.raises(StepError, match="refuses to list its subjects"):
        await read_all(kafka.address, topic, decode=AvroDecoder(f"{url}/wrong/path"))
    with pytest.raises(StepError, match="needs subject="):
        await write_all(kafka.address, lambda _: topic, [], topics=[topic], encode=AvroEncoder(url, ORDER))
    for encoder, registry.fault, complaint in [
        (AvroEncoder(url), None, f"latest schema of '{topic}-value'.*not found"),
        (AvroEncoder(url, ORDER, register=False), None, "refuses to find the schema"),
        (AvroEncoder(url, ORDER), failure(409, "incompatible with an earlier schema"), "register.*incompatible"),
    ]:
        with pytest.raises(StepError, match=complaint):
            await write_all(kafka.address, topic, [], encode=encoder)


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: AvroDecoder("127.0.0.1:8081"), "must be one address"),
        (lambda: AvroDecoder("http://me:secret@127.0.0.1"), "Credentials go in"),
        (lambda: SchemaRegistry("http://127.0.0.1", password="secret"), "both username and password"),
        (lambda: SchemaRegistry("http://127.0.0.1", token="secret\n"), "line break"),
        (lambda: AvroDecoder("http://127.0.0.1", reader_schema="order.avsc"), "not a valid Avro schema"),
        (lambda: AvroEncoder("http://127.0.0.1", record("A", b="shop.B")), "not a valid Avro schema.*shop.B"),
        (lambda: AvroEncoder("http://127.0.0.1", ORDER, references={"a": "b"}), "pair"),
        (lambda: AvroEncoder("http://127.0.0.1", subject=".."), "must be a name"),
    ],
)
def test_a_wrong_option_is_refused_at_once(build, complaint):
    with pytest.raises(FlowError, match=complaint) as caught:
        build()
    assert "secret" not in str(caught.value)


def test_importing_it_without_the_extra_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, avro.__name__)
    monkeypatch.setitem(sys.modules, "fastavro", None)
    with pytest.raises(ImportError, match=r"`avro`, since fastavro is missing") as caught:
        importlib.import_module(avro.__name__)
    assert isinstance(caught.value, FlowletError)
