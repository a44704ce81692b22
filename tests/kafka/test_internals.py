"""What the connector takes from aiokafka's internals. A failure here means that a release of it has moved something."""

import ast
import inspect
import pkgutil
from pathlib import Path

import aiokafka
import pytest

FOLDER = Path(__file__).parents[2] / "connectors" / "kafka"
BORROWERS = {"batches.py", "connections.py", "protocol.py"}
PUBLIC = {"aiokafka.AIOKafkaConsumer", "aiokafka.AIOKafkaProducer", "aiokafka.errors"}

# The parameters that are passed by position.
PARAMETERS = {
    "conn.AIOKafkaConnection": "host port",
    "conn.collect_hosts": "hosts randomize",
    "protocol.admin.CreateTopicsRequest": "create_topic_requests timeout validate_only",
    "protocol.admin.DescribeConfigsRequest": "resources",
    "protocol.commit.OffsetCommitRequest": "consumer_group consumer_group_generation_id consumer_id retention_time",
    "protocol.commit.OffsetFetchRequest": "consumer_group partitions",
    "protocol.coordination.FindCoordinatorRequest": "coordinator_key coordinator_type",
    "protocol.produce.ProduceRequest": "transactional_id required_acks timeout topics",
    "protocol.transaction.AddPartitionsToTxnRequest": "transactional_id producer_id producer_epoch topics",
    "protocol.transaction.EndTxnRequest": "transactional_id producer_id producer_epoch transaction_result",
    "protocol.transaction.InitProducerIdRequest": "transactional_id transaction_timeout_ms",
}
# The newest version of a request decides the shape of the answer, which is read by position.
NEWEST_VERSIONS = {
    "protocol.admin.ApiVersionRequest": 2,
    "protocol.admin.CreateTopicsRequest": 3,
    "protocol.admin.DescribeConfigsRequest": 2,
    "protocol.commit.OffsetCommitRequest": 3,
    "protocol.commit.OffsetFetchRequest": 3,
    "protocol.coordination.FindCoordinatorRequest": 1,
    "protocol.produce.ProduceRequest": 7,
    "protocol.transaction.AddPartitionsToTxnRequest": 0,
    "protocol.transaction.EndTxnRequest": 0,
    "protocol.transaction.InitProducerIdRequest": 0,
}
ATTRIBUTES = {
    "codec": "gzip_decode snappy_decode lz4_decode zstd_decode",
    "conn.AIOKafkaConnection": "connect connected send close authenticator_oauth",
    "conn.OAuthAuthenticator": "step",
    "protocol.api.Request": "build prepare",
    "protocol.fetch": "FetchRequest_v5 FetchRequest_v10",
    "protocol.metadata": "MetadataRequest_v4",
    "protocol.offset": "OffsetRequest_v2 OffsetResponse_v4",
    "record.default_records.DefaultRecord": "offset timestamp key value headers",
    "record.default_records.DefaultRecordBatch": "base_offset next_offset first_timestamp max_timestamp timestamp_type "
    "compression_type producer_id is_transactional is_control_batch validate_crc",
    "record.default_records.DefaultRecordBatchBuilder": "append build estimate_size_in_bytes",
    "record.memory_records.MemoryRecords": "next_batch",
}


def moved(what):
    return f"aiokafka {aiokafka.__version__} has changed {what}: see {', '.join(sorted(BORROWERS))} in connectors/kafka"


def find(name):
    try:
        return pkgutil.resolve_name(f"aiokafka.{name}")
    except (ImportError, AttributeError):
        pytest.fail(moved(name), pytrace=False)


def internals_in(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names |= {prefix + each.name for each in node.names}
    ours = {name for name in names if name.startswith("aiokafka") and not name.startswith(tuple(PUBLIC))}
    return {name.removeprefix("aiokafka.") for name in ours}


def test_few_files_import_internals_and_each_is_still_there():
    borrowed = {path.name: names for path in FOLDER.glob("*.py") if (names := internals_in(path))}
    assert borrowed.keys() == BORROWERS
    for name in set().union(*borrowed.values()):
        find(name)


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters_keep_their_order(name):
    expected = PARAMETERS[name].split()
    assert list(inspect.signature(find(name)).parameters)[: len(expected)] == expected, moved(name)


@pytest.mark.parametrize("name", NEWEST_VERSIONS)
def test_requests_have_no_versions_with_other_answers(name):
    assert NEWEST_VERSIONS[name] >= find(name)._CLASSES[-1].API_VERSION, moved(f"the versions of {name}")


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_attributes_are_still_there(name):
    assert [each for each in ATTRIBUTES[name].split() if not hasattr(find(name), each)] == [], moved(name)


def test_a_connection_takes_every_option_that_is_passed_on_to_it():
    options = [name for name in inspect.signature(aiokafka.AIOKafkaProducer).parameters if name.startswith("s")]
    options += ["client_id", "request_timeout_ms", "max_idle_ms"]
    assert set(options) <= inspect.signature(find("conn.AIOKafkaConnection")).parameters.keys(), moved("its options")
