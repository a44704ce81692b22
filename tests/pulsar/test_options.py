"""What needs no broker."""

import pickle
import subprocess
import sys
from datetime import datetime
from logging import getLogger

import pytest

from flowlet import ConnectorError, FlowError, MarkerError
from flowlet.connectors.pulsar import PulsarRecord, PulsarSink, PulsarSource
from flowlet.connectors.pulsar.encoding import Encoder
from flowlet.connectors.pulsar.numbering import NONE, Numbering

URL = "pulsar://127.0.0.1:6650"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "127.0.0.1:6650"}, "pulsar://host:6650"),
        ({"admin_url": URL}, "http://host:8080"),
        ({"topics": []}, "at least one topic"),
        ({"topics": "non-persistent://a/b/c"}, "not the name of a persistent topic"),
        ({"topics": "a/b"}, "not the name of a persistent topic"),
        ({"subscription": ""}, "must be a name"),
        ({"start": "group"}, "one of 'earliest', 'latest'"),
        ({"decode": "json"}, "plain function"),
        ({"config": {"receiver_queue": 5}}, "did you mean 'receiver_queue_size'"),
        ({"config": {"receiver_queue_size": 0}}, "whole number"),
        ({"config": {"expect_chunks": "no"}}, "True or False"),
        ({"config": {"compression_type": "gzip"}}, "'zstd'"),
        ({"config": {"logger": getLogger()}}, "FileLogger"),
    ],
)
def test_a_mistaken_option_says_what_is_right(options, message):
    with pytest.raises(FlowError, match=message):
        PulsarSource(**{"url": URL, "topics": "orders", "subscription": "job", **options})


def test_exactly_once_needs_the_admin_url():
    with pytest.raises(FlowError, match="needs admin_url"):
        PulsarSink(URL, "orders")


def test_settings_are_described():
    settings = PulsarSink(URL, "shop/live/orders", guarantee="at_least_once").describe()
    assert (settings["url"], settings["topic"]) == (URL, "persistent://shop/live/orders")
    assert PulsarSource(URL, "orders", subscription="job").describe()["subscription"] == "job"


@pytest.mark.parametrize(
    ("key", "properties", "timestamp", "message"),
    [
        (b"\xff", None, None, "not UTF-8"),
        ("k" * 2000, None, None, "make it smaller"),
        (None, {"count": 1}, None, "names and values are text"),
        (None, {"large": "x" * 2000}, None, "make it smaller"),
        (None, None, -1, "epoch milliseconds"),
        (None, None, datetime(2020, 1, 1), "aware datetime"),
    ],
    ids=range(6),
)
def test_what_the_broker_would_refuse_fails_in_encode(key, properties, timestamp, message):
    encoder = Encoder(0, lambda record: b"", 1, 2)
    encoder.most_bytes = 1000
    with pytest.raises(ConnectorError, match=message):
        encoder.encode((key, properties, timestamp))


@pytest.mark.parametrize(("last", "message"), [(6, "fenced"), (3, "has lost"), (NONE, "has lost")])
def test_a_reconnection_notices_a_rival_and_a_broker_that_has_lost_batches(last, message):
    numbering = Numbering({"orders": (5, 4)}, take_over=True)
    numbering.meet({"orders": 4})
    numbering.sequences["orders"].tried = 5
    with pytest.raises(MarkerError, match=message):
        numbering.meet({"orders": last})


def test_a_record_pickles_under_its_public_name():
    record = PulsarRecord(1, "k", {}, "orders", -1, (1, 2, 3), 4, False)
    assert pickle.loads(data := pickle.dumps(record)) == record
    assert b"pulsar.record" not in data


def test_importing_without_the_client_says_what_to_install():
    program = "import sys; sys.modules['pulsar'] = None; import flowlet.connectors.pulsar"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'flowlet-dataflow[pulsar]'" in done.stderr
