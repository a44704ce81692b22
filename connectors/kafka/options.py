"""The arguments that the source and the sink share, checked before anything connects."""

import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

from flowlet import FlowError

from ..arguments import require_choice, require_count, require_option, require_topics
from .protocol import collect_hosts

Address = tuple[str, int]

TOPIC_NAME = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")
TOPIC_NAME_RULE = "a topic's name, which has 1 to 249 letters, digits, dots, underscores and hyphens"
# A codec's place is its number on the wire.
CODECS = (None, "gzip", "snappy", "lz4", "zstd")

_AIOKAFKA_OPTIONS = {*inspect.signature(AIOKafkaConsumer).parameters, *inspect.signature(AIOKafkaProducer).parameters}
_CHOICES = {
    "security_protocol": ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"),
    "sasl_mechanism": ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "GSSAPI"),
    "isolation_level": ("read_committed", "read_uncommitted"),
    "compression_type": CODECS,
    "acks": ("all", -1),
    "enable_auto_commit": (False,),
}
_INSTEAD = {
    "bootstrap_servers": "the first argument",
    "group_id": "group=",
    "auto_offset_reset": "start= and on_data_loss=",
    "key_deserializer": "records=True",
    "value_deserializer": "decode=",
    "key_serializer": "key=",
    "value_serializer": "encode=",
    "partitioner": "key=",
}


@dataclass(frozen=True)
class Config:
    """aiokafka's options under aiokafka's names. `connection` goes to it as it is."""

    addresses: list[Address]
    connection: dict[str, Any] = field(repr=False)
    request_timeout_ms: int = 30_000
    connections_max_idle_ms: int = 540_000
    metadata_max_age_ms: int = 5000
    isolation_level: str = "read_committed"
    check_crcs: bool = True
    fetch_min_bytes: int = 1
    fetch_max_wait_ms: int = 500
    fetch_max_bytes: int = 4 << 20
    max_partition_fetch_bytes: int = 1 << 20
    compression_type: str | None = None
    max_batch_size: int = 256 << 10
    max_request_size: int = 64 << 20
    transactional_id: str | None = None
    transaction_timeout_ms: int = 60_000

    @property
    def brokers(self) -> str:
        return ",".join(f"{host}:{port}" for host, port in self.addresses)

    @property
    def read_committed(self) -> bool:
        return self.isolation_level == "read_committed"


_DEFAULTS = {each.name: each.default for each in fields(Config) if each.name in _AIOKAFKA_OPTIONS}


def make_config(brokers: str | Iterable[str], options: Mapping[str, Any] | None) -> Config:
    options = options or {}
    for name, value in options.items():
        _check_option(name, value)
    connection = {"client_id": "flowlet", "security_protocol": "PLAINTEXT", "sasl_mechanism": "PLAIN"}
    connection |= {name: options[name] for name in options if name in connection or name.startswith(("sasl_", "ssl_"))}
    _check_security(connection)
    return Config(_addresses(brokers), connection, **{name: options[name] for name in options if name in _DEFAULTS})


def topic_names(topics: object, what: str, hint: str = "") -> list[str]:
    return require_topics(topics, what, TOPIC_NAME_RULE + hint, TOPIC_NAME.fullmatch)


def _check_option(name: str, value: object) -> None:
    what = f"Kafka's config[{name!r}]"
    if name in _INSTEAD:
        raise FlowError(f"{what} is not allowed: use {_INSTEAD[name]}")
    require_option(name, what, _AIOKAFKA_OPTIONS, "an option of aiokafka")
    if name in _CHOICES:
        require_choice(value, what, _CHOICES[name])
    elif type(_DEFAULTS.get(name)) is int:
        require_count(value, what, 2**31 - 1)


def _check_security(connection: Mapping[str, Any]) -> None:
    protocol, mechanism = connection["security_protocol"], connection["sasl_mechanism"]
    needed = ["ssl_context"] if protocol.endswith("SSL") else []
    if protocol.startswith("SASL") and mechanism != "GSSAPI":
        password = ["sasl_plain_username", "sasl_plain_password"]
        needed += ["sasl_oauth_token_provider"] if mechanism == "OAUTHBEARER" else password
    if missing := [name for name in needed if connection.get(name) is None]:
        raise FlowError(f"Kafka's config needs {' and '.join(missing)} for the security_protocol {protocol}")


def _addresses(brokers: str | Iterable[str]) -> list[Address]:
    try:
        listed = brokers if isinstance(brokers, str) else ",".join(brokers)
        hosts = collect_hosts(listed, randomize=False)  # type: ignore[no-untyped-call]
        addresses = [(host, port) for host, port, _ in hosts]
        if all(host and "/" not in host and 0 < port < 2**16 for host, port in addresses):
            return addresses
    except (TypeError, ValueError):
        pass
    raise FlowError(f"Kafka's brokers must be 'host:port', or several in a list or between commas, not {brokers!r}")
