"""Kafka's connectors against the contract that every connector has."""

import socket

import pytest

from flowlet.connectors.kafka import KafkaSink, KafkaSource
from flowlet.testing import check_sink, check_source
from tests.kafka.flows import ON_ONE_BROKER, WATCHFUL
from tests.kafka.outsider import TIMEOUT, unique

pytestmark = ON_ONE_BROKER


@pytest.fixture
def nowhere():
    """The address of a port that refuses connections."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield "{}:{}".format(*unused.getsockname())


@pytest.mark.parametrize("bounded", [False, True])
async def test_the_source_is_exactly_once(kafka, nowhere, bounded):
    topic, producer = await kafka.topic(partitions=2), kafka.producer()
    options = {"bounded": True} if bounded else {"start": "latest", "group": unique("group")}

    async def add(records):
        for partition in (0, 1):
            await kafka.write(topic, records[partition::2], partition, producer=producer)

    await check_source(
        lambda: KafkaSource(kafka.address, topic, config=WATCHFUL, **options),
        add=add,
        guarantee="exactly_once",
        bounded=bounded,
        broken=lambda: KafkaSource(nowhere, topic),
        timeout=TIMEOUT,
    )


@pytest.mark.parametrize("guarantee", ["exactly_once", "at_least_once"])
async def test_the_sink_keeps_its_guarantee(kafka, nowhere, guarantee):
    topic = await kafka.topic()
    await check_sink(
        lambda: KafkaSink(kafka.address, topic, guarantee=guarantee),
        read=lambda: kafka.values(topic),
        guarantee=guarantee,
        broken=lambda: KafkaSink(nowhere, topic),
        timeout=TIMEOUT,
    )


def test_settings_are_described_without_a_connection(nowhere):
    config = {"sasl_plain_password": "secret"}
    source = KafkaSource(nowhere, "in", start="latest", config=config).describe()
    sink = KafkaSink(nowhere, "out", key=len).describe()
    assert (source["brokers"], source["topics"], source["decode"], source["config"]) == (
        nowhere,
        ["in"],
        "loads",
        config,
    )
    assert (sink["topic"], sink["key"], sink["guarantee"]) == ("out", "len", "exactly_once")
