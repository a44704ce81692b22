"""What a topic's settings let a producer write."""

from collections.abc import Iterable
from dataclasses import dataclass

from aiokafka.errors import TopicAuthorizationFailedError, UnknownTopicOrPartitionError
from aiokafka.protocol.admin import DescribeConfigsRequest

from .cluster import Cluster
from .trouble import check

_TOPIC_RESOURCE = 2
_UNLIMITED = 2**63 - 1
# Kafka's own defaults, which stand in where the settings cannot be read.
_SETTINGS = {
    "max.message.bytes": "1048588",
    "cleanup.policy": "",
    "message.timestamp.type": "CreateTime",
    "message.timestamp.before.max.ms": str(_UNLIMITED),
    "message.timestamp.after.max.ms": str(_UNLIMITED),
}
_UNREADABLE = (TopicAuthorizationFailedError.errno, UnknownTopicOrPartitionError.errno)


@dataclass(frozen=True, slots=True)
class TopicRules:
    most_bytes: int
    """Of one batch, and so of one message."""
    cleanup_policy: str
    needs_key: bool
    most_behind_ms: int
    most_ahead_ms: int


def make_rules(settings: dict[str, str], most_bytes: int) -> TopicRules:
    size, policy, clock, behind, ahead = (settings.get(name) or default for name, default in _SETTINGS.items())
    skew = (int(behind), int(ahead)) if clock == "CreateTime" else (_UNLIMITED, _UNLIMITED)
    return TopicRules(min(int(size), most_bytes), policy, "compact" in policy, *skew)


async def read_rules(cluster: Cluster, topics: Iterable[str]) -> dict[str, TopicRules]:
    request = DescribeConfigsRequest([(_TOPIC_RESOURCE, topic, list(_SETTINGS)) for topic in topics])
    rules = {}
    for code, _, _, topic, entries in (await cluster.ask_any(request)).resources:
        if code not in _UNREADABLE:
            check(code, f"describe the settings of the topic {topic!r}")
        rules[topic] = make_rules({name: value for name, value, *_ in entries}, cluster.config.max_request_size)
    return rules
