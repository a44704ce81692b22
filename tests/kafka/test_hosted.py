"""Clusters with quotas, narrow permissions and rules for new topics, as hosted ones have."""

import asyncio
import shutil
import time

import pytest

from flowlet import StepError
from flowlet.connectors.kafka import KafkaSink, KafkaSource, connections, markers
from tests.helpers import Scripted, until
from tests.java import fetch_jars, run
from tests.kafka.broker import POM, three_brokers
from tests.kafka.by_hand import set_quota
from tests.kafka.flows import ON_ONE_BROKER, published, reading, write_all, writing
from tests.kafka.outsider import Outsider, unique
from tests.kafka.test_access import login
from tests.kafka.test_markers import publish
from tests.kafka.test_sink import dead_letters_of

pytestmark = ON_ONE_BROKER

POLICY = """
import org.apache.kafka.common.errors.PolicyViolationException;

public class Policy implements org.apache.kafka.server.policy.CreateTopicPolicy {
    public void validate(RequestMetadata topic) {
        if (topic.topic().startsWith("sizes") && topic.configs().containsKey("segment.bytes"))
            throw new PolicyViolationException("segment.bytes cannot be set");
        if (topic.topic().startsWith("replicas") && topic.replicationFactor() != 2)
            throw new PolicyViolationException("the replication factor must be 2");
        if (topic.topic().startsWith("never"))
            throw new PolicyViolationException("no more topics");
    }
    public void configure(java.util.Map<String, ?> settings) {}
    public void close() {}
}
"""


def from_now(hours):
    return int((time.time() + hours * 3600) * 1000)


async def fill(kafka, marker_topic, count, size):
    """With the markers of other sinks."""
    producer = kafka.producer(**{"batch.size": 4000})
    await kafka.write(marker_topic, [b"x" * size] * count, key=lambda _: "other", producer=producer)


async def test_a_sink_waits_for_a_quota_on_its_read_of_the_markers(kafka, tmp_path):
    topic, marker_topic, client, source = await kafka.topic(), unique("markers"), unique("client"), Scripted()
    options = {"marker_topic": marker_topic, "config": {"client_id": client}}
    await set_quota(kafka.address, client, "consumer_byte_rate", 100_000)
    await publish(kafka, topic, tmp_path, source, 1, **options)
    await fill(kafka, marker_topic, 150, 1000)
    await publish(kafka, topic, tmp_path, source, 2, **options)
    assert await kafka.values(topic) == [1, 2]


async def test_a_throttled_job_says_so_and_loses_nothing(kafka, tmp_path, monkeypatch):
    monkeypatch.setattr(connections, "_SILENCE_SECONDS", 0.1)
    topic, client, records = await kafka.topic(), unique("client"), [f"{n:1000}" for n in range(200)]
    for name in ("consumer_byte_rate", "producer_byte_rate"):
        await set_quota(kafka.address, client, name, 100_000)
    config = {"client_id": client, "max_batch_size": 20_000}
    writer, source = writing(kafka.address, topic, tmp_path, config=config)
    reader, items = reading(KafkaSource(kafka.address, topic, config=config))
    async with writer, reader:
        source.add(*records)
        await until(lambda: "quota" in writer.problems.get("out", ""))
        await until(lambda: "quota" in reader.problems.get("in", ""))
        await until(lambda: len(items) >= len(records))
    assert items == records


@pytest.mark.parametrize("behind", [0, 3, 2000])
async def test_a_start_reads_the_marker_topic_only_back_to_its_own_marker(kafka, tmp_path, monkeypatch, behind):
    topic, marker_topic, source = await kafka.topic(), await kafka.topic(cleanup_policy="compact"), Scripted()
    monkeypatch.setattr(markers, "_FIRST_STRETCH", 4)
    await fill(kafka, marker_topic, 20_000, 1)
    for record in (1, 2):
        await publish(kafka, topic, tmp_path, source, record, marker_topic=marker_topic)
    await fill(kafka, marker_topic, behind, 1)
    asked, fetch = [], markers.fetch
    monkeypatch.setattr(markers, "fetch", lambda *a, **k: asked.extend(a[2].values()) or fetch(*a, **k))
    await publish(kafka, topic, tmp_path, source, 3, marker_topic=marker_topic)
    assert await kafka.values(topic) == [1, 2, 3]
    assert min(asked).offset >= 20_000 - 8 * (behind + 2)


@pytest.mark.parametrize("refused", [False, True])
async def test_the_marker_topic_has_small_segments_unless_kafka_refuses_them(kafka, tmp_path, monkeypatch, refused):
    if refused:
        monkeypatch.setattr(markers, "_SEGMENT_BYTES", 1000)  # Kafka 4 takes no less than 1 MiB.
    topic, marker_topic = await kafka.topic(), unique("markers")
    await write_all(kafka.address, topic, [1], tmp_path, marker_topic=marker_topic)
    assert await kafka.values(topic) == [1]
    assert await kafka.setting(marker_topic, "cleanup.policy") == "compact"
    assert await kafka.setting(marker_topic, "segment.bytes") == str(1 << 30 if refused else 4 << 20)


@pytest.mark.soak
@pytest.mark.skipif(not shutil.which("javac"), reason="it needs a JDK")
async def test_the_marker_topic_takes_the_brokers_defaults_where_a_policy_refuses_ours(tools, tmp_path):
    (tmp_path / "Policy.java").write_text(POLICY)
    run("javac", "-cp", f"{fetch_jars(POM)}/*", "-d", tmp_path / "1", tmp_path / "Policy.java")
    with three_brokers(tmp_path, create_topic_policy_class_name="Policy", default_replication_factor=2) as nodes:
        kafka = Outsider(nodes[0].address)
        topic = await kafka.topic(replicas=[1])
        for name, segment_bytes, replicas in [("sizes", 1 << 30, 3), ("replicas", 4 << 20, 2), ("usual", 4 << 20, 3)]:
            if name == "usual":  # A broker that is down for the moment does not cost the topic a replica.
                nodes[2].kill()
                await kafka.await_partition("sizes", lambda partition: 3 not in partition.isrs)
            await write_all(kafka.address, topic, [1], tmp_path / name, marker_topic=name)
            assert await kafka.setting(name, "segment.bytes") == str(segment_bytes)
            assert len((await kafka.await_partition(name)).replicas) == replicas
        assert await kafka.values(topic) == [1, 1, 1]
        with pytest.raises(StepError, match=r"did not create the marker topic 'never' \(no more topics\): create it"):
            await write_all(kafka.address, topic, [1], tmp_path / "never", marker_topic="never")


@pytest.mark.parametrize("picks", [False, True], ids=["one topic", "a function"])
async def test_without_describe_configs_a_sink_starts_and_goes_by_kafkas_defaults(broker, kafka, tmp_path, picks):
    topic, name = await kafka.topic(), unique("narrow")
    await kafka.allow("limited", "TOPIC", topic, "WRITE")
    await kafka.allow("limited", "TOPIC", name, "READ", "WRITE", "CREATE")
    await kafka.allow("limited", "TRANSACTIONAL_ID", name, "WRITE")
    await kafka.topic()  # A broker that knows of this topic knows of the ACLs before it.
    options = {"marker_topic": name, "timestamp_ms": int, "config": login("limited", transactional_id=name)}
    sink = KafkaSink(broker.address_for("SASL_PLAINTEXT"), (lambda _: topic) if picks else topic, **options)
    times = [1, from_now(0.5), from_now(2)]
    async with asyncio.timeout(60):
        [message] = await dead_letters_of(sink, times, tmp_path)
    assert "message.timestamp.after.max.ms" in message and "DescribeConfigs" in message
    assert await kafka.values(topic) == times[:2]


async def test_a_topic_newer_than_the_job_has_kafkas_defaults_until_the_first_write(kafka, tmp_path):
    topic, times = unique("later"), [from_now(2), 1, from_now(3)]
    job, source = writing(kafka.address, lambda _: topic, timestamp_ms=int, on_error="skip")
    async with job:
        await kafka.topic(name=topic, message_timestamp_after_max_ms=86_400_000)
        source.add(*times[:2])
        await until(lambda: published(job))
        source.add(times[2])
        await kafka.messages(topic, at_least=2)
    assert await kafka.values(topic) == times[1:]


@pytest.mark.parametrize(("side", "hours"), [("before", -0.5), ("after", 0.5)])
async def test_stored_output_with_a_refused_timestamp_names_the_setting_that_refuses_it(kafka, side, hours):
    topic, setting, times = await kafka.topic(), f"message.timestamp.{side}.max.ms", [from_now(0), from_now(hours)]
    job, source = writing(kafka.address, topic, timestamp_ms=int)
    async with job:
        await kafka.configure(topic, setting, 600_000)
        source.add(*times)
        await until(lambda: "message.timestamp" in job.problems.get("out", ""))
        assert setting in job.problems["out"]
        await kafka.configure(topic, setting, 3_600_000)
        await until(lambda: published(job) == 2)
    assert await kafka.values(topic) == times
