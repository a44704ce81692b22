"""What only the broker's HTTP service can tell."""

import ssl
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import orjson

from flowlet import ConnectorError, run_blocking

from .link import Trouble
from .options import Config

_ANSWER_SECONDS = 5.0
_USUAL_MESSAGE_BYTES = 5 << 20


class Denied(ConnectorError):
    """The service knows the question, and will not answer this caller."""


async def require_topic(config: Config, topic: str) -> None:
    """The client cannot ask this: a broker that creates topics on first use would create it."""
    if config.admin_url is not None:
        await _get(config, f"{_path(topic)}/partitions", f"find {topic}")


async def require_deduplication(config: Config, partition: str) -> None:
    stats = await _get(config, f"{_path(partition)}/stats", f"describe {partition}")
    status = stats.get("deduplicationStatus")
    if status == "Recovering":
        raise Trouble(f"Pulsar is still loading the sequence ids of {partition}")
    if status != "Enabled":
        namespace = "/".join(partition.split("/")[2:4])
        raise ConnectorError(
            f"deduplication is off for {partition}, so records could be published twice. Turn it on with "
            f'`pulsar-admin namespaces set-deduplication {namespace} --enable`, or pass guarantee="at_least_once"'
        )


async def message_limit(config: Config, topic: str) -> int:
    """A limit that this caller may not read, or that the cluster does not offer, is taken to be the usual one."""
    if config.tuning.max_message_size or config.admin_url is None:
        return config.tuning.max_message_size or _USUAL_MESSAGE_BYTES
    settings = await _get_if_allowed(config, "brokers/configuration/runtime") or {}
    most = int(settings.get("maxMessageSize", _USUAL_MESSAGE_BYTES))
    return min(most, await _get_if_allowed(config, f"{_path(topic)}/maxMessageSize") or most)


async def _get_if_allowed(config: Config, path: str) -> Any:
    try:
        return await _get(config, path, "tell its limit on messages")
    except Denied:
        return None


async def _get(config: Config, path: str, action: str) -> Any:
    server = f"Pulsar's admin_url {config.admin_url}"
    try:
        body = await run_blocking(_fetch, config, path)
        return orjson.loads(body) if body else None
    except HTTPError as error:
        error.close()
        problem = f"{server} could not {action} (HTTP {error.code})"
        if error.code == HTTPStatus.NOT_FOUND:
            raise Trouble(f"{problem}: there is no such topic, so create it first") from None
        if error.code >= HTTPStatus.INTERNAL_SERVER_ERROR or error.code == HTTPStatus.TOO_MANY_REQUESTS:
            raise Trouble(problem) from None
        raise Denied(f"{problem}: check admin_headers in config, and the role's permissions") from None
    except (OSError, HTTPException, orjson.JSONDecodeError) as error:
        raise Trouble(f"{server} gave no answer when asked to {action}: {error}") from error


def _fetch(config: Config, path: str) -> bytes:
    assert config.admin_url is not None
    tls, client = None, config.client
    if config.admin_url.startswith("https:"):
        tls = ssl.create_default_context(cafile=client.get("tls_trust_certs_file_path"))
        if certificate := client.get("tls_certificate_file_path"):
            tls.load_cert_chain(certificate, client.get("tls_private_key_file_path"))
    request = Request(f"{config.admin_url.rstrip('/')}/admin/v2/{path}", headers=dict(config.tuning.admin_headers))
    with urlopen(request, timeout=_ANSWER_SECONDS, context=tls) as response:
        return bytes(response.read())


def _path(topic: str) -> str:
    return topic.replace("://", "/", 1)
