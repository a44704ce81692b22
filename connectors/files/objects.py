"""The objects that a URL means, for readers that block on a thread. Importing this needs obstore."""

import asyncio
import glob
import math
import posixpath
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile
from typing import Any, BinaryIO, cast

import anyio

from flowlet import ConnectorError, run_blocking

from ..objects import RemoteFailure, Version, open_bucket
from ..outages import Health, Outage
from ..typevars import R
from .location import File, is_hidden
from .pages import Pages, RangeReader
from .pattern import alternatives, in_order

_SILENT_SECONDS = 5


@dataclass(frozen=True, slots=True)
class StoredObject:
    """One version of an object."""

    key: str
    listed: Version
    objects: "Objects" = field(compare=False)

    def __str__(self) -> str:
        return f"{self.objects.bucket_url}/{self.key}"

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    def open(self, mode: str) -> BinaryIO:
        return cast(BinaryIO, RangeReader(str(self), self.listed.size, partial(self.objects.read, self)))


class Objects:
    """A `Location`. The thread of `run` hands its requests to the event loop, which waits out an outage.

    So no decompressor or decoder is ever left halfway by one. Keys are taken as they are spelt, with any `%`.
    """

    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        bucket, _, self._key = rest.partition("/")
        self.url, self.bucket_url = url, f"{scheme}://{bucket}"
        parts = self._key.split("/")
        fixed = list(takewhile(lambda part: not glob.has_magic(part) and "{" not in part, parts))
        self._fixed, self._pattern = "/".join(fixed), "/".join(parts[len(fixed) :])
        # Both are false while the URL means nothing yet.
        self._is_literal = self._is_prefix = False
        self._pages = Pages()
        self._request: Future[Any] | None = None
        self._cancelled = False
        # A start does not wait, since the cause is more likely a mistake than an outage.
        self._patience = 0.0

    @property
    def root(self) -> str:
        return f"{self.bucket_url}/{self._folder}".rstrip("/")

    @property
    def _folder(self) -> str:
        return posixpath.dirname(self._key) if self._is_literal else self._fixed

    async def open(self, report: Callable[[str | None], None]) -> None:
        self._loop, self._health = asyncio.get_running_loop(), Health(report)
        try:
            self._bucket = await run_blocking(open_bucket, self.bucket_url, writing=False)
        except RemoteFailure as error:
            raise ConnectorError(str(error)) from None

    async def run(self, fn: Callable[..., R], *args: Any) -> R:
        """`run_blocking` waits for its thread when it is cancelled, so the thread must cease to wait for a request."""
        self._cancelled = False
        call = asyncio.create_task(run_blocking(fn, *args), name="flowlet objects")
        try:
            return await asyncio.shield(call)
        except asyncio.CancelledError:
            self._cancelled = True
            if self._request is not None:
                self._request.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.gather(call, return_exceptions=True)
            raise

    def files(self) -> dict[str, File]:
        """Blocks."""
        listed, folder = self._ask(self._list), self._folder
        self._patience = math.inf
        patterns = [each.split("/") for each in self._patterns()]
        folders = {key[:at] for key in listed for at, letter in enumerate(key) if letter == "/"}
        found = {}
        for key in in_order(listed):
            name, (size, tag) = key.removeprefix(folder).lstrip("/"), listed[key]
            # Consoles and Hadoop mark a folder by an empty object, whose last slash a listing leaves out.
            is_mark = not size and (key in folders or not name or not posixpath.splitext(key)[1])
            if (self._is_literal or not is_mark) and any(_matches(name.split("/"), each) for each in patterns):
                found[name] = File(StoredObject(key, listed[key], self), size, f"{size}-{tag}")
        return found

    def data_files(self) -> dict[str, File]:
        files, patterns = self.files(), self._patterns()
        return {name: each for name, each in files.items() if not is_hidden(name, patterns)}

    def gone(self, unlisted: set[str]) -> set[str]:
        return unlisted

    def unmatched(self, names: Collection[str]) -> list[str]:
        """The alternatives in braces that none of the names matches."""
        paths = [name.split("/") for name in names]
        alone = [each for each in self._patterns()[:-1] if not any(_matches(path, each.split("/")) for path in paths)]
        return [f"{self.root}/{each}" for each in alone]

    def nothing_found(self) -> ConnectorError:
        return ConnectorError(f"no object {'matches' if self._pattern else 'is at or under'} {self.url}")

    def read(self, stored: StoredObject, start: int, end: int) -> bytes:
        """Blocks."""
        return self._pages.read(stored, stored.listed.size, partial(self._fetch, stored), start, end)

    async def _list(self) -> dict[str, Version]:
        """The URL means an object if there is one, unless that is an empty one that marks a folder."""
        version = await self._bucket.version(self._key) if self._key and not self._is_prefix else None
        listed = {}
        if version is None or not (version.size or self._pattern):
            listed = await self._bucket.versions(self._fixed)
        self._is_prefix = self._is_prefix or bool(listed)
        self._is_literal = version is not None and not listed
        return listed if version is None or listed else {self._key: version}

    def _patterns(self) -> list[str]:
        return [glob.escape(posixpath.basename(self._key))] if self._is_literal else alternatives(self._pattern or "**")

    def _fetch(self, stored: StoredObject, start: int, end: int) -> memoryview:
        data = self._ask(partial(self._bucket.get_range, stored.key, stored.listed, start, end))
        if data is None or len(data) != end - start:
            raise ConnectorError(
                f"{stored} was replaced or removed while the job was reading. Put the old object back if some of it "
                "had been read, and start the job again"
            )
        return data

    def _ask(self, request: Callable[[], Awaitable[R]]) -> R:
        answer = asyncio.run_coroutine_threadsafe(self._persist(request), self._loop)
        self._request = answer
        if self._cancelled:
            answer.cancel()
        try:
            return answer.result()
        finally:
            self._request = None

    async def _persist(self, request: Callable[[], Awaitable[R]]) -> R:
        async def attempt() -> R:
            try:
                with self._health.unless_done_in(_SILENT_SECONDS, f"{self.bucket_url} is slow to answer"):
                    return await request()
            except RemoteFailure as error:
                advice = "" if self._patience else ". Check the URL, and the endpoint, region and login"
                raise Outage(f"{error}{advice}") from None

        return await self._health.persist(self.bucket_url, attempt, self._patience)


def _matches(name: list[str], pattern: list[str]) -> bool:
    """Part by part, and as on a disk: only a dot matches a dot that begins a name."""
    if not name or not pattern:
        return not name and not pattern
    is_open = not name[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(name, pattern[1:] or ["*"]) or (is_open and _matches(name[1:], pattern))
    return is_open and fnmatchcase(name[0], pattern[0]) and _matches(name[1:], pattern[1:])
