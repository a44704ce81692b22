"""What the connector needs of the client beyond its public interface."""

import ast
import ctypes
import os
import subprocess
import sys
from functools import reduce
from pathlib import Path

import _pulsar
import pulsar

from flowlet.connectors.pulsar import client_log
from tests.pulsar.flows import ON_ONE_BROKER
from tests.pulsar.outsider import TIMEOUT
from tests.pulsar.wire import WHOLE, WireProducer

pytestmark = ON_ONE_BROKER

METHODS = {
    "Client": "close_async create_producer_async create_reader_async get_topic_partitions_async subscribe_async",
    "Consumer": "acknowledge_async acknowledge_cumulative_async close_async get_last_message_id_async seek_async",
    "Reader": "close_async is_connected read_next",
    "Producer": "flush_async last_sequence_id send_async",
    "Message": "has_null_value producer_name",
    "MessageBuilder": "set_null_value",
}

WITH_A_CLIENT_OF_ITS_OWN = """
import asyncio, sys, pulsar
from flowlet import Flow
from flowlet.connectors.memory import ListSink
from flowlet.connectors.pulsar import PulsarSource

url, topic, own_log, copy = sys.argv[1:]
own = pulsar.Client(url, logger=pulsar.FileLogger(pulsar.LoggerLevel.Error, own_log))
flow, sink, config = Flow("reading"), ListSink(), {"logger": pulsar.FileLogger(pulsar.LoggerLevel.Info, copy)}
flow.source(PulsarSource(url, topic, subscription="job", bounded=True, decode=bytes, config=config)).sink(sink)
asyncio.run(flow.run())
print(sink.items)
own.create_producer(topic, producer_name="after-the-job")
own.close()
"""


def test_the_private_names_of_the_client_are_there():
    sources = [ast.parse(path.read_text()) for path in Path(client_log.__file__).parent.glob("*.py")]
    spelt = (ast.unparse(node) for source in sources for node in ast.walk(source) if isinstance(node, ast.Attribute))
    names = {name.removeprefix("_pulsar.") for name in spelt if name.startswith("_pulsar.")}
    names |= {f"{owner}.{method}" for owner, methods in METHODS.items() for method in methods.split()}
    missing = [
        name for name in names if reduce(lambda at, part: getattr(at, part, None), name.split("."), _pulsar) is None
    ]
    assert not missing, f"_pulsar of pulsar-client {pulsar.__version__} lacks {sorted(missing)}"
    assert hasattr(ctypes.CDLL(_pulsar.__file__), client_log._RESET_LOGGER), "the client's log cannot be taken over"


def test_a_source_takes_the_log_from_another_client_says_so_and_copies_it(server, tmp_path):
    topic, copy = server.topic(), tmp_path / "copy"
    WireProducer(server, topic).chunks(0, 1, 0, 1, 2)
    command = [sys.executable, "-c", WITH_A_CLIENT_OF_ITS_OWN, server.url, topic, tmp_path / "own", copy]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.stdout == f"{[WHOLE]}\n"
    assert done.stderr.count("has taken over the log") == 1
    assert " INFO " in copy.read_text()
    assert "Received an uncached chunk" in copy.read_text()
    assert "after-the-job" in copy.read_text()


def test_the_log_takes_no_room_once_it_is_read():
    log = client_log.ClientLog()
    try:
        os.write(log._file, b"a line\n" * (1 << 20))
        log.read()
        assert os.fstat(log._file).st_blocks * 512 <= (2 << 20 if sys.platform == "linux" else 8 << 20)
    finally:
        os.close(log._file)
