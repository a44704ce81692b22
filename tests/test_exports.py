"""A public name has to keep working for ever, so adding one takes a change here too."""

import pickle
from importlib import import_module

import pytest

import flowlet
from tests.pulsar_client import need_pulsar_client

EXPORTS = {
    "flowlet": [
        "CheckpointError",
        "CheckpointInfo",
        "Checkpoints",
        "Chunk",
        "ConnectorError",
        "ErrorInfo",
        "EventTime",
        "Failure",
        "FencedError",
        "Finding",
        "Flow",
        "TableView",
        "Table",
        "Change",
        "Row",
        "ListState",
        "ProcessContext",
        "SideOutput",
        "Timer",
        "ValueState",
        "TTL",
        "Savepoints",
        "Restart",
        "Resource",
        "triggers",
        "FlowError",
        "FlowletError",
        "IngestionTime",
        "Job",
        "JobError",
        "JobStatus",
        "KeyedStream",
        "MarkerError",
        "Retry",
        "Sink",
        "SinkContext",
        "Source",
        "SourceContext",
        "StateError",
        "StepError",
        "Stream",
        "Transaction",
        "TransactionalSink",
        "WindowResult",
        "WindowedStream",
        "agg",
        "connector_log",
        "field",
        "run_blocking",
        "windows",
    ],
    "flowlet.agg": [
        "Aggregator",
        "ApproxCountDistinct",
        "Collect",
        "Count",
        "CountDistinct",
        "Fields",
        "First",
        "Last",
        "Max",
        "Mean",
        "Min",
        "Quantile",
        "Sum",
        "TopK",
    ],
    "flowlet.windows": ["Calendar", "Count", "Global", "Session", "Sliding", "Tumbling"],
    "flowlet.metrics": [
        "Counter",
        "Gauge",
        "Graphite",
        "Histogram",
        "JobMetrics",
        "Logging",
        "Meter",
        "Prometheus",
        "Reading",
        "Report",
        "Reporter",
        "StatsD",
    ],
    "flowlet.triggers": ["Count", "Every", "OnWatermark"],
    "flowlet.client": [
        "AsyncClient",
        "AsyncClientInbox",
        "Client",
        "ClientInbox",
        "ClientTable",
        "connect",
        "connect_async",
    ],
    "flowlet.cluster": ["Cluster"],
    "flowlet.web": ["dashboard"],
    "flowlet.testing": ["Harness", "check_sink", "check_source"],
    "flowlet.connectors.app": [
        "Feed",
        "FeedOverflow",
        "Inbox",
        "InboxClosed",
        "InboxFull",
        "InboxUnconfirmed",
        "NoReply",
        "Replies",
        "Subscription",
    ],
    "flowlet.connectors.files": ["CsvSink", "CsvSource", "JsonLinesSink", "JsonLinesSource", "LinesSource"],
    "flowlet.connectors.json": ["dumps", "loads"],
    "flowlet.connectors.kafka": ["KafkaRecord", "KafkaSink", "KafkaSource"],
    "flowlet.connectors.parquet": ["ParquetSink", "ParquetSource"],
    "flowlet.connectors.pulsar": ["PulsarRecord", "PulsarSink", "PulsarSource"],
    "flowlet.connectors.sql": ["PostgresSink", "SqliteSink"],
    "flowlet.connectors.kafka.avro": ["AvroDecoder", "AvroEncoder", "SchemaRegistry", "branch_of", "in_branch"],
    "flowlet.connectors.memory": ["AsyncIterableSource", "Concat", "IterableSource", "ListSink", "PrintSink"],
    "flowlet.connectors.socket": ["SocketSink", "SocketSource"],
}


@pytest.mark.parametrize("name", EXPORTS)
def test_a_module_exports_exactly_these_names(name):
    if name.endswith(".pulsar"):
        need_pulsar_client()
    module = import_module(name)
    assert sorted(module.__all__) == sorted(EXPORTS[name])
    assert all(hasattr(module, exported) for exported in module.__all__)


def test_every_error_is_a_flowlet_error():
    errors = [getattr(flowlet, name) for name in flowlet.__all__ if name.endswith("Error")]
    assert all(issubclass(error, flowlet.FlowletError) for error in errors)


def test_a_steps_error_can_come_back_from_another_process():
    error = flowlet.StepError("parse", ValueError("no number"), {"id": 1})
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.step, copy.record) == (flowlet.StepError, str(error), "parse", {"id": 1})
