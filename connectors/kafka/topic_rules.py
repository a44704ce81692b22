"""What a topic's settings let a producer write."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from aiokafka.errors import TopicAuthorizationFailedError, UnknownTopicOrPartitionError

from .cluster import Cluster
from .protocol import ApiVersionRequest, DescribeConfigsRequest, FetchRequest
from .trouble import check

_TOPIC_RESOURCE = 2
_UNLIMITED = 2**63 - 1
_AHEAD = "message.timestamp.after.max.ms"
# The defaults before Kafka 4, which stand in for settings that a broker lacks.
_SETTINGS = {
    "max.message.bytes": "1048588",
    "cleanup.policy": "",
    "message.timestamp.type": "CreateTime",
    "message.timestamp.before.max.ms": str(_UNLIMITED),
    _AHEAD: str(_UNLIMITED),
}
_SINCE_KAFKA_4 = {_AHEAD: "3600000"}
# A broker does not tell its release, but Kafka 4 is the first that has dropped the versions before this.
_OLDEST_FETCH_OF_KAFKA_4 = 4
_UNREADABLE = (TopicAuthorizationFailedError.errno, UnknownTopicOrPartitionError.errno)
_ASSUMED = (
    ". The limit is Kafka's default, since the sink has not read the topic's settings: "
    "that takes DescribeConfigs, and a topic that exists when the job starts"
)


@dataclass(frozen=True, slots=True)
class TopicRules:
    most_bytes: int
    """Of one batch, and so of one message."""
    cleanup_policy: str
    needs_key: bool
    most_behind_ms: int
    most_ahead_ms: int
    caveat: str = ""
    """For the end of an error."""


async def default_rules(cluster: Cluster) -> TopicRules:
    """For the topics whose settings have not been read."""
    oldest = {key: version for key, version, _ in (await cluster.ask_any(ApiVersionRequest())).api_versions}
    settings = _SINCE_KAFKA_4 if oldest[FetchRequest.API_KEY] >= _OLDEST_FETCH_OF_KAFKA_4 else {}
    return replace(_rules(cluster, settings), caveat=_ASSUMED)


async def read_rules(cluster: Cluster, topics: Iterable[str]) -> dict[str, TopicRules]:
    """A topic whose settings cannot be read is left out."""
    request = DescribeConfigsRequest([(_TOPIC_RESOURCE, topic, list(_SETTINGS)) for topic in topics])
    rules = {}
    for code, _, _, topic, entries in (await cluster.ask_any(request)).resources:
        if code not in _UNREADABLE:
            check(code, f"describe the settings of the topic {topic!r}")
            rules[topic] = _rules(cluster, {name: value for name, value, *_ in entries})
    return rules


def _rules(cluster: Cluster, settings: Mapping[str, str]) -> TopicRules:
    size, policy, clock, behind, ahead = (settings.get(name) or default for name, default in _SETTINGS.items())
    skew = (int(behind), int(ahead)) if clock == "CreateTime" else (_UNLIMITED, _UNLIMITED)
    return TopicRules(min(int(size), cluster.config.max_request_size), policy, "compact" in policy, *skew)
