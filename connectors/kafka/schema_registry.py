"""The few calls of the Confluent Schema Registry's REST API that Avro needs."""

import re
import ssl
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import httpx

from flowlet import ConnectorError, FlowError, run_blocking

from .trouble import Trouble

_TIMEOUT_SECONDS = 10.0
_MEDIA_TYPE = "application/vnd.schemaregistry.v1+json"
_SCHEMA_NOT_FOUND = 40403
_MAY_PASS = (httpx.codes.REQUEST_TIMEOUT, httpx.codes.TOO_MANY_REQUESTS)
_DENIED = (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN)


class SchemaRegistry:
    """Where a registry is, and how to log in: with `username` and `password`, or with a bearer `token`."""

    def __init__(
        self,
        url: str,
        *,
        username: str | None = None,
        password: str | None = None,
        token: str | None = None,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        if not _is_plain_address(url):
            raise FlowError(
                "SchemaRegistry's url must be one address like 'https://HOST:PORT'. "
                "Credentials go in username= and password=, not in the url"
            )
        if (username is None) != (password is None) or (username is not None and token is not None):
            raise FlowError("SchemaRegistry takes both username and password, or else a token")
        if token is not None and not (token and token.isascii() and token.isprintable() and token == token.strip()):
            raise FlowError("SchemaRegistry's token must be printable ASCII, with no line break or space around it")
        self._url = url.rstrip("/")
        self._username, self._password, self._token = username, password, token
        self._ssl_context = ssl_context

    def _describe(self) -> Mapping[str, object]:
        return {"url": self._url, "username": self._username, "password": self._password, "token": self._token}

    @asynccontextmanager
    async def _session(self) -> AsyncIterator["Session"]:
        """Lookups are rare, so no connection outlives them."""
        headers = {"Accept": f"{_MEDIA_TYPE}, application/json", "Content-Type": _MEDIA_TYPE}
        if self._token is not None:
            headers["Authorization"] = f"Bearer {self._token}"
        # For HTTPS, making a client reads all trusted certificates.
        client = await run_blocking(
            httpx.AsyncClient,
            base_url=self._url,
            auth=None if self._username is None else (self._username, self._password or ""),
            headers=headers,
            verify=self._ssl_context or httpx.URL(self._url).scheme == "https",
            timeout=_TIMEOUT_SECONDS,
        )
        async with client:
            yield Session(client, f"the schema registry at {self._url}")


def _is_plain_address(url: object) -> bool:
    if not isinstance(url, str) or any(sign in url for sign in "@,?#"):
        return False
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        return False
    return parsed.scheme in ("http", "https") and bool(parsed.host) and 0 < (parsed.port or 80) < 2**16


@dataclass(frozen=True)
class Reference:
    name: str
    subject: str
    version: int


@dataclass(frozen=True)
class Registered:
    text: str
    type: str
    references: list[Reference]
    id: int | None


class Rejection(ConnectorError):
    """The registry has answered, and says no."""

    def __init__(self, message: str, status: int, code: object) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class Session:
    def __init__(self, client: httpx.AsyncClient, name: str) -> None:
        self._client = client
        self.name = name

    async def check(self) -> None:
        try:
            await self._ask("list its subjects", "subjects?limit=1")
        except Rejection as rejection:
            if rejection.status != httpx.codes.FORBIDDEN:  # The login was accepted, and a reader needs no list.
                raise

    async def by_id(self, schema_id: int) -> Registered | None:
        """None only on the registry's own word: the 404 of a proxy in front of it says nothing of the id."""
        try:
            return await self._schema(f"give the schema {schema_id}", f"schemas/ids/{schema_id}")
        except Rejection as rejection:
            if rejection.code == _SCHEMA_NOT_FOUND:
                return None
            raise

    async def latest(self, subject: str) -> Registered:
        return await self._schema(f"give the latest schema of {subject!r}", f"{_path(subject)}/versions/latest")

    async def referenced(self, references: Iterable[Reference], subject: str = "") -> list[str]:
        """The texts of these schemas and of all that they refer to. As in the registry, a name's first one counts."""
        texts: dict[str, str] = {}
        waiting = [(each, subject) for each in references]
        while waiting:
            each, parent = waiting.pop(0)
            if each.name not in texts:
                where = each.subject if _context(each.subject) else _context(parent) + each.subject
                path = f"{_path(where)}/versions/{each.version}?deleted=true"
                found = await self._schema(f"give version {each.version} of {where!r}", path)
                texts[each.name] = found.text
                waiting[:0] = [(inner, where) for inner in found.references]
        return list(texts.values())

    async def id_of(self, subject: str, text: str, references: list[Reference], *, register: bool) -> int:
        body = {"schema": text, **({"references": [vars(each) for each in references]} if references else {})}
        action, path = ("register", f"{_path(subject)}/versions") if register else ("find", _path(subject))
        answer = await self._ask(f"{action} the schema under {subject!r}", path, body, needs="id")
        return int(answer["id"])

    async def _schema(self, action: str, path: str) -> Registered:
        answer = await self._ask(action, path, needs="schema")
        references = [Reference(r["name"], r["subject"], r["version"]) for r in answer.get("references") or ()]
        return Registered(answer["schema"], answer.get("schemaType") or "AVRO", references, answer.get("id"))

    async def _ask(self, action: str, path: str, body: object = None, *, needs: str | None = None) -> Any:
        """The answer is an object with the field `needs`, or else a list."""
        try:
            response = await self._client.request("GET" if body is None else "POST", path, json=body)
        except httpx.RequestError as error:
            raise Trouble(f"{self.name} cannot be reached: {str(error) or type(error).__name__}") from error
        status = response.status_code
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if response.is_success and (
            isinstance(answer, dict) and needs in answer if needs else isinstance(answer, list)
        ):
            return answer
        said = answer if isinstance(answer, dict) else {}
        code, detail = said.get("error_code"), f"HTTP {status}: {said.get('message') or response.reason_phrase}"
        if status in _DENIED:
            advice = "check the username and password or the token, and what they may do"
            raise Rejection(f"{self.name} does not allow this user to {action} ({detail}): {advice}", status, code)
        if response.is_client_error and status not in _MAY_PASS and code is not None:
            raise Rejection(f"{self.name} refuses to {action} ({detail})", status, code)
        if response.is_server_error or status in _MAY_PASS:
            raise Trouble(f"{self.name} could not {action} ({detail})")
        raise Trouble(f"{self.name} does not answer as a schema registry does ({detail})")


def _path(subject: str) -> str:
    return f"subjects/{quote(subject, safe='')}"


def _context(subject: str) -> str:
    """The `:.shop:` of `:.shop:orders`. A reference without one is in that of the schema that has it."""
    found = re.match(r":\.[^:]+:", subject)
    return found[0] if found else ""
