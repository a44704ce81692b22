"""Kafka's requests: aiokafka's, and our own where it lacks the versions that have topic ids and leader epochs.

Only this file, `batches.py` and `connections.py` import aiokafka's internals. tests/kafka/test_internals.py pins them.
"""

from io import BytesIO
from typing import Any

from aiokafka.conn import collect_hosts as collect_hosts
from aiokafka.protocol import fetch, metadata, offset
from aiokafka.protocol.abstract import AbstractType
from aiokafka.protocol.admin import ApiVersionRequest as ApiVersionRequest
from aiokafka.protocol.admin import CreateTopicsRequest as CreateTopicsRequest
from aiokafka.protocol.admin import DescribeConfigsRequest as DescribeConfigsRequest
from aiokafka.protocol.api import Request as Request
from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.commit import OffsetCommitRequest as OffsetCommitRequest
from aiokafka.protocol.commit import OffsetFetchRequest as OffsetFetchRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest as FindCoordinatorRequest
from aiokafka.protocol.produce import ProduceRequest as ProduceRequest
from aiokafka.protocol.transaction import AddPartitionsToTxnRequest as AddPartitionsToTxnRequest
from aiokafka.protocol.transaction import EndTxnRequest as EndTxnRequest
from aiokafka.protocol.transaction import InitProducerIdRequest as InitProducerIdRequest
from aiokafka.protocol.types import (
    Array,
    Boolean,
    CompactArray,
    CompactString,
    Int8,
    Int16,
    Int32,
    Int64,
    Schema,
    String,
    UnsignedVarInt32,
)

NO_EPOCH = -1

Topics = list[tuple[str, list[Any]]]

_CONSUMER = -1


class _TaggedFields(AbstractType[None]):
    """None is sent, and all are passed over. aiokafka's own type for them differs from release to release."""

    @classmethod
    def encode(cls, value: None) -> bytes:
        return UnsignedVarInt32.encode(0)

    @classmethod
    def decode(cls, data: BytesIO) -> None:
        for _ in range(UnsignedVarInt32.decode(data)):
            UnsignedVarInt32.decode(data)
            data.read(UnsignedVarInt32.decode(data))


_TAGS = ("tags", _TaggedFields)
# They end the header, and so may as well begin the body.
_HEADER_TAGS = ("header_tags", _TaggedFields)
_TEXT = CompactString("utf-8")
_ID = (("id_high", Int64), ("id_low", Int64))


def _by_topic(*fields: tuple[str, Any]) -> tuple[str, Array]:
    return "topics", Array(("topic", String("utf-8")), ("partitions", Array(*fields)))


class _MetadataResponse(Response):
    API_KEY, API_VERSION = 3, 10
    _PARTITIONS = CompactArray(
        ("error_code", Int16),
        ("partition", Int32),
        ("leader", Int32),
        ("leader_epoch", Int32),
        ("replicas", CompactArray(Int32)),
        ("isr", CompactArray(Int32)),
        ("offline_replicas", CompactArray(Int32)),
        _TAGS,
    )
    _TOPICS = CompactArray(
        ("error_code", Int16),
        ("topic", _TEXT),
        *_ID,
        ("is_internal", Boolean),
        ("partitions", _PARTITIONS),
        ("operations", Int32),
        _TAGS,
    )
    SCHEMA = Schema(
        _HEADER_TAGS,
        ("throttle_time_ms", Int32),
        ("brokers", CompactArray(("node_id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT), _TAGS)),
        ("cluster_id", _TEXT),
        ("controller_id", Int32),
        ("topics", _TOPICS),
        ("operations", Int32),
        _TAGS,
    )


class _Metadata(RequestStruct):
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 10, _MetadataResponse
    SCHEMA = Schema(
        _HEADER_TAGS,
        ("topics", CompactArray(*_ID, ("topic", _TEXT), _TAGS)),
        ("create_topics", Boolean),
        ("with_cluster_operations", Boolean),
        ("with_topic_operations", Boolean),
        _TAGS,
    )


class MetadataRequest(Request[metadata.MetadataRequest_v4 | _Metadata]):
    """Asks about these topics, or all if None, and never creates one."""

    API_KEY = 3

    def __init__(self, topics: list[str] | None) -> None:
        self._topics = topics

    def build(self, request_struct_class: type[Any]) -> Any:
        if request_struct_class is not _Metadata:
            return request_struct_class(self._topics, False)
        topics = None if self._topics is None else [(0, 0, name, None) for name in self._topics]
        return _Metadata(None, topics, False, False, False, None)


class FetchRequest(Request[fetch.FetchRequest_v5 | fetch.FetchRequest_v10]):
    """A row is a partition, its leader's epoch, an offset, -1 and the most bytes."""

    API_KEY = 1

    def __init__(self, wait_ms: int, least_bytes: int, most_bytes: int, committed: bool, topics: Topics) -> None:
        self._head = _CONSUMER, wait_ms, least_bytes, most_bytes, committed
        self._topics = topics

    def build(self, request_struct_class: type[Any]) -> Any:
        if request_struct_class is fetch.FetchRequest_v5:
            return request_struct_class(*self._head, _without_epochs(self._topics))
        no_session = 0, -1
        return request_struct_class(*self._head, *no_session, self._topics, [])


class _ListOffsets(RequestStruct):
    API_KEY, API_VERSION, RESPONSE_TYPE = 2, 4, offset.OffsetResponse_v4
    SCHEMA = Schema(
        ("replica_id", Int32),
        ("isolation_level", Int8),
        _by_topic(("partition", Int32), ("current_leader_epoch", Int32), ("timestamp", Int64)),
    )


class ListOffsetsRequest(Request[offset.OffsetRequest_v2 | _ListOffsets]):
    """A row is a partition, its leader's epoch and a time."""

    API_KEY = 2

    def __init__(self, committed: bool, topics: Topics) -> None:
        self._committed = committed
        self._topics = topics

    def build(self, request_struct_class: type[Any]) -> Any:
        topics = self._topics if request_struct_class is _ListOffsets else _without_epochs(self._topics)
        return request_struct_class(_CONSUMER, self._committed, topics)


class _EpochEndsResponse(Response):
    API_KEY, API_VERSION = 23, 3
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        _by_topic(("error_code", Int16), ("partition", Int32), ("leader_epoch", Int32), ("end_offset", Int64)),
    )


class _EpochEnds(RequestStruct):
    API_KEY, API_VERSION, RESPONSE_TYPE = 23, 3, _EpochEndsResponse
    SCHEMA = Schema(
        ("replica_id", Int32),
        _by_topic(("partition", Int32), ("current_leader_epoch", Int32), ("leader_epoch", Int32)),
    )


class OffsetForLeaderEpochRequest(Request[_EpochEnds]):
    """A row is a partition, its leader's epoch, and the epoch whose end is asked for."""

    API_KEY = 23

    def __init__(self, topics: Topics) -> None:
        self._topics = topics

    def build(self, request_struct_class: type[_EpochEnds]) -> _EpochEnds:
        return _EpochEnds(_CONSUMER, self._topics)


def _without_epochs(topics: Topics) -> Topics:
    return [(topic, [(number, *rest) for number, _, *rest in rows]) for topic, rows in topics]
