"""A value keeps its branch of a union. The bytes are written out, so that they depend on no library's choice."""

import copy
import pickletools
import struct
from dataclasses import asdict, dataclass
from datetime import UTC, date, datetime, time
from enum import Enum

import pytest

from flowlet import Checkpoints, ConnectorError, Flow, Job, agg
from flowlet.connectors.json import dumps
from flowlet.connectors.kafka import KafkaSink, KafkaSource, avro
from flowlet.connectors.kafka.avro import AvroDecoder, AvroEncoder
from flowlet.core.keys import encode_key
from flowlet.state import codec
from tests.helpers import until
from tests.kafka.flows import ON_ONE_BROKER
from tests.kafka.registry import Registry, array, enum, fixed, logical, mapping, record

pytestmark = ON_ONE_BROKER

OPENED, CLOSED = record("Opened", id="int"), record("Closed", id="int")
EVENT = record("Event", what=[OPENED, CLOSED])
ID = {"id": 1}
DATE, MOMENT = logical("int", "date"), logical("long", "timestamp-millis")
# A union, and for each of its branches the bytes after the index, the value, and the name that the value has.
UNIONS = {
    "records": (
        ["null", OPENED, CLOSED],
        [(b"", None, None), (b"\2", ID, "shop.Opened"), (b"\2", ID, "shop.Closed")],
    ),
    "namespaces": (
        [OPENED, {**OPENED, "namespace": "bank"}],
        [(b"\2", ID, "shop.Opened"), (b"\2", ID, "bank.Opened")],
    ),
    "record and map": ([OPENED, mapping("int")], [(b"\2", ID, "shop.Opened"), (b"\2\4id\2\0", ID, "map")]),
    "enums and string": (
        [enum("Size", "L"), "string", enum("Side", "L")],
        [(b"\0", "L", "shop.Size"), (b"\2L", "L", "string"), (b"\0", "L", "shop.Side")],
    ),
    "fixed and bytes": (
        [fixed("Tag", 1), "bytes", fixed("Flag", 1)],
        [(b"x", b"x", "shop.Tag"), (b"\2x", b"x", "bytes"), (b"x", b"x", "shop.Flag")],
    ),
    "double and long": (
        ["double", "long"],
        [(struct.pack("<d", 1), 1.0, None), (b"\x82" + b"\x80" * 7 + b"\x20", 2**60 + 1, None)],
    ),
    "date and timestamp": (
        [DATE, MOMENT],
        [(b"\2", date(1970, 1, 2), None), (b"\2", datetime(1970, 1, 1, 0, 0, 0, 1000, UTC), None)],
    ),
    "date, text and long": (
        [DATE, "string", "long"],
        [(b"\2", date(1970, 1, 2), None), (b"\x142024-05-06", "2024-05-06", None), (b"\2", 1, None)],
    ),
    "array and bytes": ([array("int"), "bytes"], [(b"\2\2\0", [1], None), (b"\2x", b"x", None)]),
}


@pytest.fixture
def registry():
    with Registry() as running:
        yield running


@pytest.mark.parametrize("with_reader", [False, True])
@pytest.mark.parametrize("case", UNIONS)
async def test_each_branch_is_named_and_written_back_after_it_was_stored(registry, case, with_reader):
    union, branches = UNIONS[case]
    header = registry.add("s", record("All", all=array(mapping(union))))
    items = [b"\2\2k%c%b\0" % (2 * index, data) for index, (data, _, _) in enumerate(branches)]
    message = header + b"%c%b\0" % (2 * len(items), b"".join(items))
    reader = record("All", all=array(mapping(union[::-1]))) if with_reader else None
    value = codec.decode(codec.dumps(await registry.decode(message, reader_schema=reader)), "step")
    assert await registry.encode("s", value) == message
    for item, (_, plain, name) in zip(value["all"], branches, strict=True):
        assert (item["k"], avro.branch_of(item["k"])) == (plain, name) and isinstance(item["k"], type(plain))


async def test_a_copy_from_topic_to_topic_keeps_the_branches_through_a_checkpoint(kafka, registry, tmp_path):
    """Each message waits in the state until the next one comes, which is after a restart."""
    topic, copies = await kafka.topic(), await kafka.topic()
    header = registry.add("events", EVENT)
    messages = [header + b"\2\2", header + b"\0\2", header + b"\2\2"]

    def job():
        flow = Flow("copy")
        events = flow.source(KafkaSource(kafka.address, topic, decode=AvroDecoder(registry.url)))
        held = events.key_by(lambda event: event["what"]["id"]).aggregate(agg.Collect(), name="held")
        earlier = held.changes().flat_map(lambda change: change.new[-2:-1], name="earlier")
        sink = KafkaSink(kafka.address, copies, encode=AvroEncoder(registry.url, subject="events"))
        earlier.sink(sink, name="out")
        return Job(flow, checkpoints=Checkpoints(tmp_path))

    for message in messages:
        await kafka.write(topic, [message])
        async with job() as running:
            await until(lambda running=running: running.metrics().steps["earlier"].records_in)
    assert [message.value() for message in await kafka.messages(copies)] == messages[:2]


@dataclass
class Closed:
    id: int


@dataclass
class Event:
    what: object


@pytest.mark.parametrize(("name", "plain"), [("shop.Closed", ID), ("shop.Size", "L"), ("shop.Tag", b"x")])
def test_a_value_with_a_branch_serves_as_the_plain_one(name, plain):
    value = avro.in_branch(name, plain)
    assert (value, repr(value), dumps([value])) == (plain, repr(plain), dumps([plain]))
    if isinstance(plain, dict):
        assert avro.branch_of(value.copy()) == avro.branch_of(value | {"id": 2}) == name
    else:
        assert {plain: 1}[value] == 1 and encode_key(value) == encode_key(plain)
    assert avro.branch_of(copy.deepcopy(value)) == avro.branch_of(asdict(Event(value))["what"]) == name
    texts = [text for _, text, _ in pickletools.genops(codec.dumps(value)) if isinstance(text, str)]
    assert texts[:3] == ["flowlet.connectors.kafka.avro", "in_branch", name] and len(texts) <= 4


async def test_a_union_whose_branches_differ_in_python_gives_plain_values(registry):
    header = registry.add("s", record("Event", what=["null", "string", OPENED]))
    assert type((await registry.decode(header + b"\4\2"))["what"]) is dict


async def test_the_ways_to_choose_a_branch(registry):
    side = Enum("Side", {"LEFT": "L"})
    header = registry.add(
        "s", record("Event", what=[OPENED, CLOSED, enum("Size", "L"), enum("Side", "L"), "int", "long"])
    )
    for what, data in [
        (ID, b"\0\2"),
        (avro.in_branch("shop.Closed", ID), b"\2\2"),
        (avro.in_branch("older.Closed", ID), b"\2\2"),
        (avro.in_branch("Opened", Closed(1)), b"\0\2"),
        (Closed(1), b"\2\2"),
        ({**ID, "-type": "shop.Closed"}, b"\2\2"),
        (("shop.Closed", ID), b"\2\2"),
        (("shop.Side", "L"), b"\6\0"),
        (side.LEFT, b"\6\0"),
        (("long", 1), b"\x0a\2"),
    ]:
        assert await registry.encode("s", {"what": what}) == await registry.encode("s", Event(what)) == header + data
    for what, complaint in [(("Lost", ID), "is not a pair"), (avro.in_branch("Lost", ID), "could be several")]:
        with pytest.raises(ConnectorError, match=complaint):
            await registry.encode("s", {"what": what})
    with pytest.raises(TypeError, match=r"write \(name, value\)"):
        avro.in_branch("long", 1)


async def test_a_value_goes_to_another_branch_only_if_it_has_become_that(registry):
    header = registry.add("s", [OPENED, record("Closed", id="long"), record("Moved", to="int")])
    assert await registry.encode("s", avro.in_branch("shop.Opened", {"to": 1})) == header + b"\4\2"
    assert await registry.encode("s", avro.in_branch("shop.Relocated", {"to": 1})) == header + b"\4\2"
    with pytest.raises(ConnectorError, match=r"shop\.Opened\.id is <2147483648>"):
        await registry.encode("s", avro.in_branch("shop.Opened", {"id": 2**31}))


@pytest.mark.parametrize(
    ("union", "value"),
    [(["float", "double"], 0.1), ([logical("int", "time-millis"), logical("long", "time-micros")], time(0, 0, 0, 1))],
)
async def test_the_finer_branch_is_chosen(registry, union, value):
    registry.add("s", union)
    assert await registry.decode(await registry.encode("s", value)) == value
