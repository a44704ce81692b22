"""Values and keys are exact from topic to topic, and so are dead letters."""

import json
from dataclasses import replace

from flowlet import Flow
from flowlet.connectors.decoding import too_deep
from flowlet.connectors.json import loads
from flowlet.connectors.kafka import KafkaSink, KafkaSource
from flowlet.connectors.kafka.avro import AvroEncoder, in_branch
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.connectors.payloads import key_bytes
from tests.kafka.flows import ON_ONE_BROKER, read_all
from tests.kafka.registry import Registry
from tests.test_docs import BLOCK, ROOT

pytestmark = ON_ONE_BROKER


def chain(levels):
    return b'{"id":' * levels + b"null" + b"}" * levels


async def test_wide_integers_and_nan_are_read_and_a_message_too_deep_follows_on_error(kafka):
    origin, target, wide = await kafka.topic(), await kafka.topic(), b'{"id":18446744073709551617}'
    await kafka.write(origin, [wide, chain(201), b'{"id":NaN}', chain(200)])
    flow, failures = Flow("copy"), ListSink()
    records = flow.source(KafkaSource(kafka.address, origin, bounded=True), on_error="dead_letter")
    records.sink(KafkaSink(kafka.address, target, key=lambda record: [record["id"]]))
    flow.dead_letters.sink(failures)
    await flow.run()
    messages = await kafka.messages(target, 3)
    assert [message.value() for message in messages] == [wide, b'{"id":null}', chain(200)]
    assert messages[0].key() == b"[18446744073709551617]"
    assert [failure.record for failure in failures.items] == [chain(201)]


async def test_a_record_too_deep_for_avro_follows_on_error(kafka):
    schema = {"type": "record", "name": "Link", "fields": [{"name": "id", "type": ["null", "Link"]}]}
    topic, flow, failures = await kafka.topic(), Flow("avro"), ListSink()
    with Registry() as registry:
        sink = KafkaSink(kafka.address, topic, encode=AvroEncoder(registry.url, schema))
        flow.source(IterableSource([json.loads(chain(201)), json.loads(chain(200))])).sink(sink, on_error="dead_letter")
        flow.dead_letters.sink(failures)
        await flow.run()
    assert [message.value()[5:] for message in await kafka.messages(topic, 1)] == [b"\2" * 199 + b"\0"]
    assert ["more than 200 levels" in failure.error.message for failure in failures.items] == [True]


async def test_the_round_trip_in_the_docs_keeps_every_byte_and_the_place(kafka):
    page = {"Flow": Flow, "loads": loads}
    exec(BLOCK.findall((ROOT / "docs/guides/dead-letters.md").read_text())[-1][1], page)
    orders, dead, euros = await kafka.topic(), await kafka.topic(), ListSink()
    values = [b'{"cents": 250}', b"\xff\\xff\0", b'{ "cents": "1.10" }', None]
    await kafka.write(orders, values, key=lambda _: b"\xfe", headers=[("trace", b"\xfd"), ("trace", None)])
    await page["billing"](kafka.address, orders, dead, euros).run()
    notes = [dict(letter.headers()) for letter in await kafka.messages(dead, 3)]
    places = [(note["dead.topic"].decode(), note["dead.partition"], note["dead.offset"]) for note in notes]
    assert (euros.items, places) == ([2.5], [(orders, b"0", b"%d" % offset) for offset in (1, 2, 3)])

    await page["replaying"](kafka.address, dead).run()
    await kafka.messages(orders, 7)
    records = await read_all(kafka.address, orders, decode=bytes, records=True)
    assert [replace(record, offset=record.offset - 3) for record in records[4:]] == records[1:4]


async def test_the_ways_in_the_docs_to_copy_long_decimals_keep_every_digit(kafka):
    page = {"brokers": kafka.address, "KafkaSource": KafkaSource, "KafkaSink": KafkaSink}
    [block] = [
        code for _, code, _ in BLOCK.findall((ROOT / "docs/connectors/kafka.md").read_text()) if "float_hook" in code
    ]
    exec(block, page)
    origin, value = await kafka.topic(), b'{"id":123456789012345678901234567890,"price":0.12345678901234567890120}'
    await kafka.write(origin, [value])
    rounded = b'{"id":123456789012345678901234567890,"price":0.12345678901234568}'
    ways = [(page["decode"], page["encode"], value), (bytes, None, value), (loads, None, rounded)]
    for decode, encode, expected in ways:
        target, flow = await kafka.topic(), Flow("copy")
        source = KafkaSource(kafka.address, origin, bounded=True, decode=decode)
        flow.source(source).sink(KafkaSink(kafka.address, target, encode=encode))
        await flow.run()
        assert [message.value() for message in await kafka.messages(target, 1)] == [expected]


def test_values_that_know_their_avro_branch_count_as_plain_ones():
    text, deep = in_branch("string", "[1]"), None
    assert loads(text) == [1]
    assert key_bytes({text: 1}) == b'{"[1]":1}'
    for _ in range(201):
        assert not too_deep([deep])
        deep = in_branch("Link", {"id": deep})
    assert too_deep([deep])
