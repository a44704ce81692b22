"""Mistakes that are found before anything connects."""

import pickle
import subprocess
import sys
from datetime import datetime

import pytest

from flowlet import FlowError
from flowlet.connectors.kafka import KafkaRecord, KafkaSink, KafkaSource
from tests.kafka.flows import ON_ONE_BROKER

pytestmark = ON_ONE_BROKER

UNUSED = "127.0.0.1:9092"


async def coroutine(value):
    return value


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"brokers": ""}, "host:port"),
        ({"brokers": "127.0.0.1:port"}, "host:port"),
        ({"brokers": "kafka://127.0.0.1:9092"}, "host:port"),
        ({"brokers": None}, "host:port"),
        ({"topics": []}, "at least one topic"),
        ({"topics": "orders.*"}, "re.compile"),
        ({"start": "newest"}, "one of 'earliest', 'latest', 'group'"),
        ({"start": datetime(2024, 1, 1)}, "no time zone"),
        ({"start": "group"}, "name of a consumer group"),
        ({"decode": coroutine}, "plain function"),
        ({"on_data_loss": "ignore"}, "one of 'fail', 'skip'"),
        ({"config": {"security.protocol": "SSL"}}, "did you mean 'security_protocol'"),
        ({"config": {"group_id": "g"}}, "use group="),
        ({"config": {"enable_auto_commit": True}}, "must be False"),
        ({"config": {"fetch_max_bytes": "1MB"}}, "whole number"),
        ({"config": {"security_protocol": "SSL"}}, "needs ssl_context"),
        ({"config": {"security_protocol": "SASL_PLAINTEXT"}}, "needs sasl_plain_username and sasl_plain_password"),
    ],
)
def test_a_mistake_in_a_source_is_named(arguments, message):
    with pytest.raises(FlowError, match=message):
        KafkaSource(**{"brokers": UNUSED, "topics": "orders", **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"topic": "no spaces"}, "not a topic's name"),
        ({"topic": ["a", "b"]}, "plain function"),
        ({"topics": ["a"]}, "a function in place of the topic"),
        ({"guarantee": "exactly-once"}, "one of 'exactly_once', 'at_least_once'"),
        ({"key": coroutine}, "key needs a plain function"),
        ({"take_over": None}, "marker that an error names"),
        ({"config": {"acks": 1}}, "must be one of 'all', -1"),
        ({"config": {"compression_type": "brotli"}}, "'zstd'"),
    ],
)
def test_a_mistake_in_a_sink_is_named(arguments, message):
    with pytest.raises(FlowError, match=message):
        KafkaSink(**{"brokers": UNUSED, "topic": "orders", **arguments})


def test_a_record_pickles_under_its_public_name():
    record = KafkaRecord({"a": 1}, b"key", [("h", b"v")], "orders", 1, 2, 3, False)
    assert pickle.loads(pickle.dumps(record)) == record
    assert b"kafka.record" not in pickle.dumps(record)


def test_only_the_kafka_connector_imports_aiokafka():
    program = "import sys, flowlet, flowlet.connectors.files; print('aiokafka' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
