"""Checks the options that a source and a sink share."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import pulsar

from flowlet import FlowError

from ..arguments import require_choice, require_count, require_option, require_text, require_topics

_URL = re.compile(r"pulsar(\+ssl)?://[^\s/@]+/?")
_ADMIN_URL = re.compile(r"https?://[^\s/@]+(/\S*)?")
_TOPIC = re.compile(r"(?:(?:persistent://)?([-=:.\w]+/[-=:.\w]+)/)?([-=:.\w]+)", re.ASCII)
_CLIENT_OPTIONS = inspect.signature(pulsar.Client).parameters.keys() - {"service_url"}
_CLIENT_DEFAULTS = {"operation_timeout_seconds": 10, "tls_validate_hostname": True, "stats_interval_in_seconds": 0}

COMPRESSIONS = {
    None: pulsar.CompressionType.NONE,
    "lz4": pulsar.CompressionType.LZ4,
    "snappy": pulsar.CompressionType.SNAPPY,
    "zlib": pulsar.CompressionType.ZLib,
    "zstd": pulsar.CompressionType.ZSTD,
}


@dataclass(frozen=True)
class Tuning:
    """What `config` takes beside the options of `pulsar.Client`."""

    admin_headers: Mapping[str, str] = field(default_factory=dict)
    metadata_max_age_ms: int = 5000
    receiver_queue_size: int = 1000
    expect_chunks: bool = True
    batching_max_messages: int = 1000
    max_message_size: int | None = None
    compression_type: str | None = None
    producer_name: str | None = None


class Config:
    def __init__(self, url: str, admin_url: str | None, given: Mapping[str, Any] | None) -> None:
        require_text(url, "Pulsar's url", "like 'pulsar://host:6650' or 'pulsar+ssl://host:6651'", _URL.fullmatch)
        if admin_url is not None:
            require_text(admin_url, "Pulsar's admin_url", "like 'http://host:8080'", _ADMIN_URL.fullmatch)
        self.url, self.admin_url, self._given = url, admin_url, dict(given or {})
        for name, value in self._given.items():
            _check_option(name, value)
        self.tuning = Tuning(**{name: value for name, value in self._given.items() if name not in _CLIENT_OPTIONS})
        own = {name: value for name, value in self._given.items() if name in _CLIENT_OPTIONS}
        self.client: dict[str, Any] = {**_CLIENT_DEFAULTS, **own}

    def describe(self) -> dict[str, object]:
        return {"url": self.url, "admin_url": self.admin_url, "config": self._given}


def topic_names(topics: object, what: str) -> list[str]:
    """In full, as the broker spells them."""
    wanted = "the name of a persistent topic, such as 'orders' or 'persistent://tenant/namespace/orders'"
    matches = filter(None, map(_TOPIC.fullmatch, require_topics(topics, what, wanted, _TOPIC.fullmatch)))
    return list(dict.fromkeys(f"persistent://{parts[1] or 'public/default'}/{parts[2]}" for parts in matches))


def _check_option(name: str, value: object) -> None:
    what = f"Pulsar's config[{name!r}]"
    require_option(name, what, _CLIENT_OPTIONS | {each.name for each in fields(Tuning)})
    if name.endswith(("_size", "_messages", "_ms", "timeout_seconds")):
        require_count(value, what, 2**31 - 1)
    elif name == "expect_chunks" and not isinstance(value, bool):
        raise FlowError(f"{what} must be True or False, not {value!r}")
    elif name == "compression_type":
        require_choice(value, what, list(COMPRESSIONS))
    elif name == "producer_name":
        require_text(value, what, "a name")
    elif name == "admin_headers" and not isinstance(value, Mapping):
        raise FlowError(f"{what} must be a dict of HTTP headers")
    elif name == "logger" and not isinstance(value, pulsar.FileLogger | pulsar.ConsoleLogger):
        raise FlowError(f"{what} must be a pulsar.FileLogger or ConsoleLogger: a Python logger can deadlock the client")
