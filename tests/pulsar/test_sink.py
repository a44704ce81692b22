"""What the sink writes, and what it refuses."""

from datetime import UTC, datetime

import pytest

from flowlet import Checkpoints, Flow, StepError
from flowlet.connectors.memory import IterableSource
from flowlet.connectors.pulsar import PulsarRecord, PulsarSink
from tests.helpers import until
from tests.kafka.flows import published
from tests.pulsar.flows import ON_ONE_BROKER, WATCHFUL, dead_letters, sink_to, write_all, writing

pytestmark = ON_ONE_BROKER


def parts(message):
    value = None if message.has_null_value() else message.data()
    return value, message.partition_key(), message.properties(), message.event_timestamp()


async def test_values_keys_properties_and_times_arrive(server, tmp_path):
    topic, copied = server.topic(), PulsarRecord([1], "k", {"a": "b"}, "elsewhere", -1, (1, 2, 3), 7, False)
    await write_all(sink_to(server, topic, config={"compression_type": "zstd"}), tmp_path, [b"\xff", None, copied, {}])
    options = {"key": "id", "encode": lambda _: "é", "properties": "tags", "timestamp_ms": "at"}
    record = {"id": 5, "tags": {"c": "d"}, "at": datetime.fromtimestamp(2, UTC)}
    await write_all(sink_to(server, topic, **options), None, [record])
    assert [parts(message) for message in await server.messages(topic)] == [
        (b"\xff", "", {}, 0),
        (None, "", {}, 0),
        (b"[1]", "k", {"a": "b"}, 7),
        (b"{}", "", {}, 0),
        ("é".encode(), "5", {"c": "d"}, 2000),
    ]


async def test_keys_go_where_the_java_client_puts_them_also_after_partitions_are_added(server, tmp_path):
    # What String.hashCode() returns for each.
    hashes = {"a": 97, "hello": 99162322, "polygenelubricants": -(2**31), "😀": 1772899, "flowlet": -765278323}
    topic = server.topic(2)
    job, source = writing(sink_to(server, topic, key=0, config={"metadata_max_age_ms": 1}), tmp_path)
    async with job:
        server.manage("POST", topic, "partitions", 3)
        for count, sent in [(2, 5), (3, 10)]:  # The sink learns of the third when it next publishes.
            source.add(*[(key, count) for key in hashes])
            await until(lambda sent=sent: published(job) == sent)
    for number in range(3):
        expected = [[key, n] for n in (2, 3) for key, code in hashes.items() if (code & 0x7FFFFFFF) % n == number]
        assert await server.values(f"{topic}-partition-{number}") == expected


async def test_records_without_a_key_are_spread(server, tmp_path):
    topic = server.topic(2)
    await write_all(sink_to(server, topic, config={**WATCHFUL, "batching_max_messages": 5}), tmp_path, range(40))
    halves = [await server.values(f"{topic}-partition-{number}") for number in range(2)]
    assert len(halves[0]) == 20
    assert sorted(halves[0] + halves[1]) == list(range(40))


@pytest.mark.parametrize("limit", [None, 2000])
async def test_an_oversized_record_follows_on_error_and_those_just_within_the_limit_arrive(server, tmp_path, limit):
    topic, flow = server.topic(), Flow("writing")
    if limit:
        server.manage("POST", topic, "maxMessageSize", limit)
        await until(lambda: server.manage("GET", topic, "maxMessageSize") == limit)
    limit = limit or 5 << 20
    sizes = [10, limit, limit - 330, 900, 900, 900]
    flow.source(IterableSource([b"x" * size for size in sizes])).sink(sink_to(server, topic), on_error="dead_letter")
    failures = dead_letters(flow)
    await flow.run(checkpoints=Checkpoints(tmp_path))
    assert [len(failure.record) for failure in failures] == [limit]
    assert "make it smaller" in failures[0].error.message
    assert [len(message.data()) for message in await server.messages(topic)] == [10, *sizes[2:]]


async def test_without_deduplication_only_at_least_once_starts(server, tmp_path):
    topic = server.topic(2, server.namespace(deduplicationEnabled=False))
    with pytest.raises(StepError, match=f"deduplication is off for {topic}-partition-0.*set-deduplication"):
        await write_all(sink_to(server, topic), tmp_path, [1])
    await write_all(PulsarSink(server.url, topic, guarantee="at_least_once"), tmp_path, [1])
    assert await server.values(topic) == [1]
