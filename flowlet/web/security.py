"""Who may read and who may act, and what a browser may do with an answer."""

import hashlib
import hmac
import re
from ipaddress import ip_address

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flowlet.core.errors import FlowError
from flowlet.core.masking import OwnWords, remember_secrets

from .responses import json_response

_TOKEN = re.compile(r"[!-~]+")
_HOST = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")
_READ_ONLY = OwnWords("without a token the dashboard is read-only: give it token=, or FLOWLET_TOKEN")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'self'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class Guard:
    """The token counts only in a header. No browser adds that by itself, so no other site can post in a user's name."""

    def __init__(self, token: str | None) -> None:
        if token is not None and not (isinstance(token, str) and _TOKEN.fullmatch(token)):
            raise FlowError(
                "the dashboard's token must be one or more printable ASCII characters with no space or line break, "
                "as secrets.token_urlsafe() makes them"
            )
        remember_secrets(self, {"token": token})
        self._digest = None if token is None else _digest(token)

    @property
    def read_only(self) -> bool:
        return self._digest is None

    @property
    def refusal(self) -> str | None:
        """Of every action, whoever asks."""
        return _READ_ONLY if self.read_only else None

    def allow_reading(self, request: Request) -> None:
        if self._digest is None:
            return
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(token.strip()), self._digest):
            problem = "the token is missing or wrong: send the header `Authorization: Bearer TOKEN`"
            raise HTTPException(401, OwnWords(problem), {"WWW-Authenticate": "Bearer"})

    def allow_acting(self, request: Request) -> None:
        if self.read_only:
            raise HTTPException(403, _READ_ONLY)
        self.allow_reading(request)


def _digest(token: str) -> bytes:
    """Of one length, so that the comparison does not give away the token's."""
    return hashlib.sha256(token.encode()).digest()


class SecurityHeaders:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                # Files are revalidated, so that an upgrade never mixes old modules with new.
                headers["Cache-Control"] = "no-cache" if "ETag" in headers else "no-store"
            await send(message)

        await self._app(scope, receive, send_with_headers)


class LoopbackOnly:
    """A site can point its own name at 127.0.0.1, and then read from it. Its requests still carry that name."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        host = _HOST.fullmatch(Headers(scope=scope).get("Host", ""))
        if host and is_loopback(host["ipv6"] or host["name"]):
            await self._app(scope, receive, send)
        else:
            problem = "without a token this worker answers only to localhost: use that name, or set FLOWLET_TOKEN"
            await json_response({"error": OwnWords(problem)}, 421)(scope, receive, send)


def is_loopback(host: str) -> bool:
    """No name is looked up, since its owner decides the answer."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
