"""What a sink writes, and what it refuses before anything is stored."""

import asyncio
import os
import time
from datetime import UTC, datetime
from uuid import NAMESPACE_URL, UUID, uuid5

import pytest

from flowlet import Checkpoints, Flow, StepError
from flowlet.connectors.kafka import KafkaSink, KafkaSource
from flowlet.connectors.kafka.producer import Producer
from flowlet.connectors.kafka.trouble import Refusal, Trouble
from flowlet.connectors.memory import IterableSource, ListSink
from tests.helpers import until
from tests.kafka.flows import ON_ONE_BROKER, published, write_all, writing
from tests.kafka.outsider import unique

pytestmark = ON_ONE_BROKER


async def dead_letters_of(sink, records, state, on_error="dead_letter"):
    flow, dead = Flow(f"refusing-{uuid5(NAMESPACE_URL, str(state))}"), ListSink()
    flow.source(IterableSource(records)).sink(sink, on_error=on_error, name="out")
    if on_error == "dead_letter":
        flow.dead_letters.sink(dead, name="dead")
    await flow.run(checkpoints=Checkpoints(state))
    return [failure.error.message for failure in dead.items]


@pytest.mark.parametrize("guarantee", ["exactly_once", "at_least_once"])
async def test_keys_go_where_the_java_client_sends_them_and_keep_their_order(kafka, tmp_path, guarantee):
    ours, theirs = await kafka.topic(7), await kafka.topic(7)
    records = [{"key": "é" * (n % 5) + str(n % 300), "n": n} for n in range(22_000)]
    await write_all(kafka.address, ours, records, tmp_path, key="key", guarantee=guarantee)
    java_like = kafka.producer(partitioner="murmur2", **{"enable.idempotence": True})
    await kafka.write(theirs, records, partition=-1, key=lambda record: record["key"], producer=java_like)
    placed = [{(m.partition(), m.offset()): m.value() for m in await kafka.messages(topic)} for topic in (ours, theirs)]
    in_order = [[(place[0], each[place]) for place in sorted(each)] for each in placed]
    assert in_order[0] == in_order[1]


async def test_messages_without_a_key_spread_over_the_partitions(kafka):
    topic = await kafka.topic(3)
    await write_all(kafka.address, topic, range(10_000))
    messages = await kafka.messages(topic)
    assert sorted(int(message.value()) for message in messages) == list(range(10_000))
    assert {message.partition() for message in messages} == {0, 1, 2}


async def test_keys_of_each_kind_become_plain_bytes(kafka):
    topic, keys = await kafka.topic(), ["é", b"\xff", "", 42, True, UUID(int=1), ("a", 1), None]
    await write_all(kafka.address, topic, [(key,) for key in keys], key=0, encode=lambda _: "text")
    written = ["é".encode(), b"\xff", b"", b"42", b"true", str(UUID(int=1)).encode(), b'["a",1]', None]
    assert [(message.key(), message.value()) for message in await kafka.messages(topic)] == [
        (k, b"text") for k in written
    ]


async def test_each_record_chooses_its_topic_headers_and_timestamp(kafka, tmp_path):
    first, second = await kafka.topic(), await kafka.topic()
    records = [
        {"to": first, "at": 1234, "tags": {"a": "é", "b": None}},
        {"to": second, "at": datetime.fromtimestamp(5, UTC), "tags": [("a", b"1"), ("a", b"2")]},
        {"to": second, "at": None, "tags": None},
    ]
    before_ms = time.time() * 1000 - 1
    await write_all(
        kafka.address,
        lambda r: r["to"],
        records,
        tmp_path,
        headers="tags",
        timestamp_ms="at",
        config={"transactional_id": first},
    )
    one, two, three = [*await kafka.messages(first), *await kafka.messages(second)]
    assert (one.timestamp()[1], one.headers()) == (1234, [("a", "é".encode()), ("b", None)])
    assert (two.timestamp()[1], two.headers()) == (5000, [("a", b"1"), ("a", b"2")])
    assert three.timestamp()[1] >= before_ms and not three.headers()


async def test_none_is_a_tombstone_and_differs_from_empty_bytes_and_json_null(kafka):
    topic = await kafka.topic()
    await write_all(kafka.address, topic, [None, b"", b"null"], key=lambda _: "k")
    await write_all(kafka.address, topic, [{"deleted": True}], encode=lambda _: None)
    assert [message.value() for message in await kafka.messages(topic)] == [None, b"", b"null", None]


async def test_records_are_copied_with_key_headers_timestamp_and_tombstone(kafka):
    origin, copy = await kafka.topic(), await kafka.topic()
    await kafka.write(origin, [None, b"null", {"a": 1}], key=repr, timestamp=lambda _: 77, headers=[("h", b"v")])
    flow = Flow("copy")
    flow.source(KafkaSource(kafka.address, origin, records=True, bounded=True)).sink(KafkaSink(kafka.address, copy))
    await flow.run()
    both = [[(m.key(), m.value(), m.headers(), m.timestamp()) for m in await kafka.messages(t)] for t in (origin, copy)]
    assert both[0] == both[1]


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
async def test_another_client_reads_every_compression(kafka, tmp_path, codec):
    topic, records = await kafka.topic(), ["text" * 50] * 2000
    await write_all(kafka.address, topic, records, tmp_path, config={"compression_type": codec})
    assert await kafka.values(topic) == records


async def test_a_record_too_large_for_its_topic_fails_or_is_dead_lettered_before_it_is_stored(kafka, tmp_path):
    topic, records = await kafka.topic(), [1, "x" * 2_000_000, 3]
    with pytest.raises(StepError, match=f"too large for the topic '{topic}'"):
        await dead_letters_of(KafkaSink(kafka.address, topic), records, tmp_path, on_error="fail")
    [message] = await dead_letters_of(KafkaSink(kafka.address, topic), records, tmp_path)
    assert "too large" in message
    assert await kafka.values(topic) == [1, 3]


@pytest.mark.parametrize("codec", [None, "gzip", "snappy", "lz4", "zstd"])
async def test_whatever_passes_the_size_check_is_taken_by_the_topic(kafka, tmp_path, codec):
    topic = await kafka.topic(max_message_bytes=2000)
    records = [os.urandom(size) for size in [*range(1800, 2010), *[10] * 500]]
    sink = KafkaSink(kafka.address, topic, config={"compression_type": codec})
    refused = await dead_letters_of(sink, records, tmp_path)
    assert 10 < len(refused) < 110
    assert len(await kafka.messages(topic)) == len(records) - len(refused)


async def test_a_topic_that_allows_large_messages_gets_them(kafka, tmp_path):
    topic, large = await kafka.topic(max_message_bytes=5 << 20), "x" * 3_000_000
    await write_all(kafka.address, topic, [1, large, 3], tmp_path)
    assert await kafka.values(topic) == [1, large, 3]


async def test_what_a_topic_would_refuse_follows_on_error(kafka, tmp_path):
    topic = await kafka.topic(cleanup_policy="compact", message_timestamp_after_max_ms=3_600_000)
    good = {"to": topic, "key": "k", "at": None, "tags": None}
    faults = {
        "needs a key": {"key": None},
        "message.timestamp.after.max.ms": {"at": int(time.time() * 1000) + 86_400_000},
        "whole milliseconds": {"at": 1.5},
        "aware datetime": {"at": datetime(2024, 1, 1)},
        "header 'n' must be bytes": {"tags": {"n": 1}},
        "each name must be text": {"tags": ["ab"]},
        "surrogates": {"tags": {"\ud800": "v"}},
        "not a topic's name": {"to": "a b"},
        "not one of the sink's topics": {"to": "elsewhere"},
        "not JSON serializable": {"extra": range(3)},
    }
    sink = KafkaSink(kafka.address, lambda r: r["to"], topics=[topic], key="key", headers="tags", timestamp_ms="at")
    messages = await dead_letters_of(sink, [*(good | fault for fault in faults.values()), good], tmp_path)
    assert [expected in message for expected, message in zip(faults, messages, strict=True)] == [True] * len(faults)
    assert await kafka.values(topic) == [good]


async def test_output_for_a_topic_that_does_not_exist_yet_waits_for_it(kafka):
    topic = unique("later")
    job, source = writing(kafka.address, lambda _: topic)
    async with job:
        source.add(1)
        await until(lambda: f"no topic '{topic}'" in job.problems.get("out", ""))
        await kafka.topic(name=topic)
        await until(lambda: published(job) == 1 and job.status == "running")
    assert await kafka.values(topic) == [1]


@pytest.mark.parametrize("guarantee", ["exactly_once", "at_least_once"])
async def test_a_limit_lowered_under_stored_output_holds_it_up_and_loses_nothing(kafka, tmp_path, guarantee):
    topic, records = await kafka.topic(), [*range(2000), "x" * 5000]
    job, source = writing(kafka.address, topic, tmp_path, guarantee=guarantee)
    async with job:
        await kafka.configure(topic, "max.message.bytes", 3000)
        source.add(*records)
        await until(lambda: "max.message.bytes" in job.problems.get("out", ""))
        await kafka.configure(topic, "max.message.bytes", 10_000)
        await until(lambda: published(job) == len(records))
    assert await kafka.values(topic) == records


async def test_refused_output_does_not_hold_up_other_readers_while_it_waits(kafka, tmp_path, monkeypatch):
    topic, mended = await kafka.topic(), asyncio.Event()
    monkeypatch.setattr(Refusal, "back_off", lambda *_: mended.wait())
    # A periodic checkpoint could fall between the records, and publish the first ones on their own.
    job, source = writing(kafka.address, topic, tmp_path, interval=None, config={"transaction_timeout_ms": 600_000})
    async with job:
        await kafka.configure(topic, "max.message.bytes", 3000)
        source.add(*range(10), "x" * (300 << 10))
        await until(lambda: job.metrics().steps["out"].records_in == 11)
        await job.checkpoint()
        await until(lambda: "max.message.bytes" in job.problems.get("out", ""))
        await kafka.write(topic, ["another producer's"])
        assert await kafka.values(topic) == ["another producer's"]
        await kafka.configure(topic, "max.message.bytes", 1 << 20)
        mended.set()
        await until(lambda: published(job))
    assert (await kafka.values(topic))[1:] == [*range(10), "x" * (300 << 10)]


@pytest.mark.parametrize("guarantee", ["exactly_once", "at_least_once"])
async def test_answers_that_get_lost_double_nothing(kafka, tmp_path, monkeypatch, guarantee):
    topic = await kafka.topic(3)
    job, source = writing(kafka.address, topic, tmp_path, guarantee=guarantee, key=lambda n: n)
    to_lose = ["EndTxnRequest", "AddPartitionsToTxnRequest"] * (guarantee == "exactly_once") + ["ProduceRequest"] * 3
    send = Producer.send

    def with_lossy_network(producer, lanes):
        request = producer._cluster._connections.request

        async def lossy(address, asked, *rest):
            response = await request(address, asked, *rest)
            if type(asked).__name__ in to_lose:
                to_lose.remove(type(asked).__name__)
                raise Trouble("the answer was lost")
            return response

        producer._cluster.request = lossy
        return send(producer, lanes)

    monkeypatch.setattr(Producer, "send", with_lossy_network)
    async with job:
        source.add(*range(100))
        await until(lambda: published(job) == 100)
    assert to_lose == []
    assert sorted(await kafka.values(topic)) == list(range(100))


async def test_sequence_numbers_wrap_as_kafka_expects(kafka, monkeypatch):
    topic, start = await kafka.topic(), Producer.start

    async def start_near_the_end(producer):
        await start(producer)
        producer._sequences[topic, 0] = 2**31 - 3
        monkeypatch.setattr(Producer, "start", None)  # A refused number would lead to another start.

    monkeypatch.setattr(Producer, "start", start_near_the_end)
    job, source = writing(kafka.address, topic)
    async with job:
        for sent in (2, 4, 6):
            source.add(sent - 1, sent)
            await until(lambda: published(job) == sent or job.status == "failed")  # noqa: B023
    assert await kafka.values(topic) == [1, 2, 3, 4, 5, 6]
