from flowlet import Flow
from flowlet.connectors.kafka import KafkaSink, KafkaSource
from flowlet.connectors.kafka.avro import AvroDecoder, AvroEncoder, in_branch
from flowlet.connectors.memory import IterableSource
from flowlet.connectors.typed import Converter
from tests.kafka.flows import ON_ONE_BROKER
from tests.kafka.registry import Registry, logical, record
from tests.typed.kinds import KINDS, VALUES, AsStruct, line, order, read

pytestmark = ON_ONE_BROKER

SCHEMA = record(
    "Order",
    n=["long", "string"],
    price=logical("bytes", "decimal", precision=6, scale=2),
    at=logical("long", "timestamp-millis"),
    day=logical("int", "date"),
    id=logical("string", "uuid"),
    side={"type": "enum", "name": "Side", "symbols": ["buy", "sell"]},
    rate=(["null", "double"], None),
)


async def write(kafka, topic, records, **options):
    flow = Flow("write")
    flow.source(IterableSource(records)).sink(KafkaSink(kafka.address, topic, guarantee="at_least_once", **options))
    await flow.run()


async def test_json_with_a_tombstone_and_misfits(kafka):
    topic, bad = await kafka.topic(), line('"x"')
    await write(kafka, topic, [*(order(kind, 1, rate=0.5) for kind in KINDS), None, bad, b"null"])
    for kind in KINDS:
        records, failures = await read(KafkaSource(kafka.address, topic, bounded=True, type=kind))
        assert records == [*[order(kind, 1, rate=0.5)] * 5, None]
        assert [raw for raw, _ in failures] == [bad, b"null"]
        assert all(part in failures[0][1] for part in (topic, "offset 6", "$.n"))
    records, failures = await read(KafkaSource(kafka.address, topic, bounded=True, type=AsStruct, records=True))
    assert [(each.value, each.tombstone) for each in records[4:]] == [
        (order(AsStruct, 1, rate=0.5), False),
        (None, True),
    ]
    assert (failures[0][0].value, failures[0][0].offset) == (bad, 6)


async def test_avro(kafka):
    topic = await kafka.topic()
    with Registry() as registry:
        written = [None, {"n": "x", **VALUES}, *(order(kind, 1, rate=0.5) for kind in KINDS)]
        await write(kafka, topic, written, encode=AvroEncoder(registry.url, SCHEMA))
        for kind in KINDS:
            source = KafkaSource(kafka.address, topic, bounded=True, decode=AvroDecoder(registry.url), type=kind)
            records, [(raw, problem)] = await read(source)
            assert records == [None, *[order(kind, 1, rate=0.5)] * 5]
            assert raw.startswith(b"\0")
            assert all(part in problem for part in ("offset 1", "$.n"))


def test_values_that_know_their_avro_branch_are_converted():
    value = in_branch("Order", {"n": 1, **VALUES, "side": in_branch("Side", "buy")})
    assert [Converter(kind).convert(value) for kind in KINDS] == [order(kind, 1) for kind in KINDS]
