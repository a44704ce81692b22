"""JSON answers, and the ids in them."""

import re
from collections.abc import Mapping
from typing import Any

import orjson
from starlette.responses import Response

from flowlet.core.masking import mask_text

# Names are the program's own, and must still find their job or step when they are sent back. The others are
# flowlet's own words, which the page and other programs go by.
_NAMES = {
    *("id", "name", "step", "task", "from", "to", "sender", "receiver", "exchange", "waits_for"),
    *("kind", "status", "routing", "action", "actions"),
}
_UNSAFE = re.compile(rb"[^A-Za-z0-9._-]|^\.")


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(_presentable(body)), status, headers, "application/json")


def _presentable(value: Any, masked: bool = True) -> Any:
    """Every answer passes through here, so that no route can forget to mask."""
    if isinstance(value, str):
        # Half a surrogate pair, as in a file's name or an error's text, is not UTF-8.
        return (mask_text(value) if masked else value).encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_presentable(key, False): _presentable(item, key not in _NAMES) for key, item in value.items()}
    if isinstance(value, list) and not (value and isinstance(value[0], int | float)):
        return [_presentable(item, masked) for item in value]
    return value


def to_id(name: str) -> str:
    """Like percent-encoding with ~ for %, since servers and proxies decode %2F, and clients resolve `..`."""
    return _UNSAFE.sub(lambda match: b"~%02X" % match[0][0], name.encode(errors="surrogatepass")).decode()
