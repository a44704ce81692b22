"""Turns a record into a message, and refuses what its topic would refuse."""

import time
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any

from flowlet import ConnectorError

from ..arguments import epoch_ms, require_function
from ..payloads import Pick, dumps, key_bytes, reader_of, to_bytes
from .batches import DefaultRecordBatchBuilder
from .options import TOPIC_NAME, TOPIC_NAME_RULE
from .record import Headers, KafkaRecord
from .remote import RemoteEncoder
from .topic_rules import TopicRules

Message = tuple[str, bytes | None, bytes | None, int | None, Headers | None]
"""Topic, key, value, timestamp and headers. Checkpoints store it, so its shape is fixed for good."""

# No message without headers takes more than this beside its key and value, in a batch of its own.
_FRAMING_BYTES = 100


class Encoder:
    def __init__(
        self,
        topic: str | Callable[[Any], str],
        key: Pick | RemoteEncoder | None,
        encode: Callable[[Any], object] | RemoteEncoder | None,
        headers: Pick | None,
        timestamp: Pick | None,
    ) -> None:
        self.rules: dict[str, TopicRules] = {}
        self.other_topics: TopicRules | None = None
        """The rules for a topic that is not in `rules`. None refuses it."""
        self._topic = topic
        self._remote_key = key if isinstance(key, RemoteEncoder) else None
        self._remote_value = encode if isinstance(encode, RemoteEncoder) else None
        self._key = None if isinstance(key, RemoteEncoder) else reader_of(key, "KafkaSink's key")
        self._headers = reader_of(headers, "KafkaSink's headers")
        self._timestamp = reader_of(timestamp, "KafkaSink's timestamp_ms")
        self._encode = None if isinstance(encode, RemoteEncoder) else encode
        if self._encode is not None:
            require_function(encode, "KafkaSink's encode")

    async def open(self) -> None:
        topic = self._topic if isinstance(self._topic, str) else None
        if self._remote_key is not None:
            self._key = await self._remote_key._open(topic, "key")
        if self._remote_value is not None:
            self._encode = await self._remote_value._open(topic, "value")

    def encode(self, record: Any) -> Message:
        key: Any
        content, key, headers, timestamp = record, None, None, None
        tombstone = record is None
        if type(record) is KafkaRecord:
            content, key, headers, timestamp = record.value, record.key, record.headers, record.timestamp_ms
            tombstone = record.tombstone and content is None

        value: Any
        if self._encode is not None and record is not None:
            value = self._encode(record)
            if type(value) is not bytes:
                value = to_bytes(value, "what encode returned")
        elif tombstone:
            value = None
        else:
            value = bytes(content) if isinstance(content, bytes) else dumps(content)

        if self._key is not None:
            key = self._key(record)
        if key is not None:
            kind = type(key)
            key = key.encode() if kind is str else b"%d" % key if kind is int else key_bytes(key)

        topic = self._topic
        if isinstance(topic, str):
            rules = self.rules[topic]
        else:
            topic = topic(record)
            rules = self.rules.get(topic) or self._rules_for_new(topic)
            topic = str.__str__(topic)  # An enum's member would be stored by its class.
        if self._timestamp is not None:
            timestamp = self._timestamp(record)
        if timestamp is not None:
            timestamp = _timestamp(timestamp, topic, rules)
        if self._headers is not None:
            headers = self._headers(record)
        headers = _headers(headers) if headers else None

        size = (len(key) if key else 0) + (len(value) if value else 0) + _FRAMING_BYTES
        if size > rules.most_bytes or headers:
            _check_size(key, value, headers, topic, rules)
        if key is None and rules.needs_key:
            raise ConnectorError(f"the topic {topic!r} is compacted, so each message needs a key: pass key=")
        return topic, key, value, timestamp, headers

    def _rules_for_new(self, topic: object) -> TopicRules:
        if not isinstance(topic, str) or not TOPIC_NAME.fullmatch(topic):
            raise ConnectorError(f"{topic!r} is not {TOPIC_NAME_RULE}")
        if self.other_topics is None:
            raise ConnectorError(f"the topic {topic!r} is not one of the sink's topics")
        return self.other_topics


def _headers(headers: Mapping[str, object] | Iterable[tuple[str, object]]) -> Headers:
    pairs = list(headers.items() if isinstance(headers, Mapping) else headers)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str) for pair in pairs):
        raise ConnectorError("headers must be a dict or a list of (name, value) pairs, and each name must be text")
    # Encoding a name refuses a lone surrogate now, and not when the message can no longer be given up.
    return [(name.encode().decode(), to_bytes(value, f"the header {name!r}")) for name, value in pairs]


def _timestamp(timestamp: object, topic: str, rules: TopicRules) -> int:
    if isinstance(timestamp, datetime) and timestamp.utcoffset() is not None:
        timestamp = epoch_ms(timestamp)
    if type(timestamp) is not int or not 0 <= timestamp < 2**62:
        raise ConnectorError(f"a timestamp must be whole milliseconds since 1970 or an aware datetime: {timestamp!r}")
    ahead_ms = timestamp - time.time() * 1000
    if not -rules.most_behind_ms <= ahead_ms <= rules.most_ahead_ms:
        side = "after" if ahead_ms > 0 else "before"
        raise ConnectorError(
            f"the timestamp {timestamp} is further from now than the topic {topic!r} allows "
            f"(message.timestamp.{side}.max.ms){rules.caveat}"
        )
    return timestamp


def _check_size(key: bytes | None, value: bytes | None, headers: Headers | None, topic: str, rules: TopicRules) -> None:
    size = DefaultRecordBatchBuilder.estimate_size_in_bytes(key, value, headers or [])
    if size > rules.most_bytes:
        raise ConnectorError(
            f"a message of {size:,} bytes is too large for the topic {topic!r}, which takes {rules.most_bytes:,}: "
            f'raise its max.message.bytes, or set on_error="dead_letter" on the sink{rules.caveat}'
        )
