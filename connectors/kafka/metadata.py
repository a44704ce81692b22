"""Version 10 of the Metadata request. aiokafka stops at 5, before the ids that give away a recreated topic."""

from typing import Any

from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest_v4
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Int64, Schema

_TEXT = CompactString("utf-8")
_ID = (("id_high", Int64), ("id_low", Int64))
_BROKERS = CompactArray(("node_id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT), tagged_fields=())
_PARTITIONS = CompactArray(
    ("error_code", Int16),
    ("partition", Int32),
    ("leader", Int32),
    ("leader_epoch", Int32),
    ("replicas", CompactArray(Int32)),
    ("isr", CompactArray(Int32)),
    ("offline_replicas", CompactArray(Int32)),
    tagged_fields=(),
)
_TOPICS = CompactArray(
    ("error_code", Int16),
    ("topic", _TEXT),
    *_ID,
    ("is_internal", Boolean),
    ("partitions", _PARTITIONS),
    ("operations", Int32),
    tagged_fields=(),
)


class _Response(Response):
    API_KEY = 3
    API_VERSION = 10
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", _BROKERS),
        ("cluster_id", _TEXT),
        ("controller_id", Int32),
        ("topics", _TOPICS),
        ("operations", Int32),
        tagged_fields=(),
    )


class _Request(RequestStruct):
    API_KEY = 3
    API_VERSION = 10
    RESPONSE_TYPE = _Response
    SCHEMA = Schema(
        ("topics", CompactArray(*_ID, ("topic", _TEXT), tagged_fields=())),
        ("create_topics", Boolean),
        ("with_cluster_operations", Boolean),
        ("with_topic_operations", Boolean),
        tagged_fields=(),
    )


class MetadataRequest(Request[MetadataRequest_v4 | _Request]):
    """Asks about these topics, or all if None, and never creates one."""

    API_KEY = 3

    def __init__(self, topics: list[str] | None) -> None:
        self._topics = topics

    def build(self, request_struct_class: type[Any]) -> MetadataRequest_v4 | _Request:
        if request_struct_class is MetadataRequest_v4:
            return MetadataRequest_v4(self._topics, False)
        topics = None if self._topics is None else [(0, 0, name) for name in self._topics]
        return _Request(topics, False, False, False)
