"""The objects under one prefix of an object store."""

import os
import re
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import anyio
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from flowlet.core.errors import StateError
from flowlet.core.masking import mask_text, remember_secrets
from flowlet.core.typevars import R
from flowlet.store.base import RemoteFailure

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta
    from obstore.store import ObjectStore

# A request gets so long, and as much more as its bytes take on a very slow line. obstore's own limit holds too.
_PATIENCE_SECONDS = 10.0
_SLOWEST_BYTES_PER_SECOND = 200_000
_MOST_RESETS = 5
_RESET = re.compile("ConnectionReset|BrokenPipe|IncompleteMessage")
_KEYS_AT_ONCE = 250
_LOGIN_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_")
_CAUSES = {
    "BadScheme": "the endpoint is plain HTTP, which needs AWS_ALLOW_HTTP=true",
    "InvalidCertificate": "the server's certificate is not trusted",
}


class Version(NamedTuple):
    """What an object is at one time. Another content has another `tag`."""

    size: int
    tag: str | None


class Bucket:
    """Keys are relative to the prefix. Every failure is a RemoteFailure, whose text holds no credentials.

    A write that fails may have happened all the same, or may yet happen.
    """

    def __init__(self, store: "ObjectStore", name: str) -> None:
        self.name = name
        self._store = store
        self._under_way: dict[anyio.CancelScope, float] = {}
        login = {key: value for key, value in os.environ.items() if key.startswith(_LOGIN_VARIABLES)}
        remember_secrets(self, login | getattr(store, "config", {}))

    async def sizes(self, folder: str = "") -> dict[str, int]:
        """Of all objects under the folder."""
        return {each["path"]: each["size"] async for each in self._list(folder)}

    async def versions(self, folder: str = "") -> dict[str, Version]:
        """Of all objects under the folder."""
        return {each["path"]: Version(each["size"], each["e_tag"]) async for each in self._list(folder)}

    async def version(self, key: str) -> Version | None:
        """None if there is no such object."""

        async def head() -> Version | None:
            try:
                found = await self._store.head_async(key)
            except FileNotFoundError:
                return None
            return Version(found["size"], found["e_tag"])

        return await self._ask("read from", head())

    async def get_range(self, key: str, version: Version, start: int, end: int) -> memoryview | None:
        """None if the object has been replaced or removed."""

        async def fetch() -> memoryview | None:
            options: GetOptions = {"range": (start, end), "if_match": version.tag}
            try:
                found = await self._store.get_async(key, options=options)
                return memoryview(await found.bytes_async())
            except (FileNotFoundError, PreconditionError):
                return None
            except BaseError as error:
                if "InvalidRange" in str(error):  # A server may look at the range before the condition.
                    return None
                raise

        return await self._ask("read from", fetch(), end - start)

    async def get(self, key: str, size: int = 0) -> memoryview | None:
        """None if there is no such object."""

        async def fetch() -> memoryview | None:
            try:
                return memoryview(await (await self._store.get_async(key)).bytes_async())
            except FileNotFoundError:
                return None

        return await self._ask("read from", fetch(), size)

    async def create(self, key: str, data: bytes) -> bool:
        """Says False, and changes nothing, if the key is taken."""

        async def put(resets: int = 0) -> bool:
            try:
                await self._store.put_async(key, data, mode="create")
            except AlreadyExistsError as error:
                # S3 also says that of a write that collides with another, which need not succeed either.
                if "ConditionalRequestConflict" in str(error):
                    return await put()
                return False
            except NotImplementedError:
                raise without_conditional_writes(self.name) from None
            except BaseError as error:
                if "501 Not Implemented" in str(error):
                    raise without_conditional_writes(self.name) from None
                # MinIO drops the connection after it has refused a write, and obstore repeats no conditional one.
                if resets < _MOST_RESETS and _RESET.search(str(error)):
                    return await put(resets + 1)
                raise
            return True

        return await self._ask("write to", put(), len(data))

    async def delete(self, keys: list[str]) -> None:
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            await self._ask("delete from", self._store.delete_async(keys[start : start + _KEYS_AT_ONCE]))

    async def _list(self, folder: str) -> "AsyncIterator[ObjectMeta]":
        # obstore prints a panic, and carries on, if it frees a listing that was cancelled while it connected.
        pages = self._store.list(folder, chunk_size=_KEYS_AT_ONCE)
        while page := await self._ask("list", anext(pages, None)):
            for each in page:
                yield each

    async def _ask(self, verb: str, request: Awaitable[R], size: int = 0) -> R:
        """Requests share the line, so each gets time for the bytes of all that overlap it."""
        seconds = size / _SLOWEST_BYTES_PER_SECOND
        for other in self._under_way:
            other.deadline += seconds
        with anyio.move_on_after(_PATIENCE_SECONDS + seconds + sum(self._under_way.values())) as scope:
            self._under_way[scope] = seconds
            try:
                with failing_to(verb, self.name):
                    return await request
            finally:
                del self._under_way[scope]
        raise RemoteFailure(f"cannot {verb} {self.name}: it does not answer")


def without_conditional_writes(name: str) -> StateError:
    return StateError(
        f"{name} does not honour conditional writes (If-None-Match), without which two copies of a job could both "
        "go on. Use a store that has them, or a newer version of this one"
    )


@contextmanager
def failing_to(verb: str, name: str) -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or _reason(str(error))
        raise RemoteFailure(f"cannot {verb} {name}: {reason}") from None
    except Exception as error:
        if type(error).__name__ != "RustPanic":  # It cannot be imported.
            raise
        reason = "no request can be made, as when the endpoint lacks https:// or a credential ends in a line break"
        raise RemoteFailure(f"cannot {verb} {name}: {reason}") from None


def _reason(text: str) -> str:
    """The same words for each try. The rest of a server's answer can quote the request, with its token."""
    summary, _, details = text.partition("\n\nDebug source:")
    if code := re.search(r"<Code>(.*?)</Code>", summary):
        message = re.search(r"<Message>([^<\n]*)", summary)
        return mask_text(f"{code[1]} ({message[1].rstrip('.')})" if message else code[1])
    if request := re.search(r"Error performing [A-Z]+ (\w+://[^/\s]+)\S* in .*? - ([^<{\n]*)", summary):
        cause = re.search(r'message: "([^"]+)"|(BadScheme|InvalidCertificate)', details)
        outcome = request[2].rstrip(": ") if cause is None else _CAUSES.get(cause[2], cause[1] or cause[2])
        return mask_text(f"{outcome}, at {request[1]}")
    return mask_text(summary.partition("\n")[0])
