"""The objects under one prefix of an object store."""

import os
import re
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote, urlsplit

import anyio
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import LocalStore, from_url

from flowlet.core.errors import StateError
from flowlet.core.masking import mask_text, remember_secrets
from flowlet.core.threads import run_blocking
from flowlet.core.typevars import R
from flowlet.store.base import RemoteFailure
from flowlet.store.lmdb_file import sync_directory

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta
    from obstore.store import ObjectStore, RetryConfig

# A request gets so long, and as much more as its bytes take on a very slow line. obstore's own limit holds too.
_PATIENCE_SECONDS = 10.0
_SLOWEST_BYTES_PER_SECOND = 200_000
# Enough for a stray 503. An outage must show, and is waited out further up.
_RETRIES: "RetryConfig" = {"max_retries": 3, "backoff": {"max_backoff": timedelta(seconds=1)}}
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
                with _failing_to(verb, self.name):
                    return await request
            finally:
                del self._under_way[scope]
        raise RemoteFailure(f"cannot {verb} {self.name}: it does not answer")


class Folder(Bucket):
    """A folder, such as one on a network's file system. obstore would not sync what it writes there."""

    def __init__(self, root: Path, name: str, drafts: str | None = None) -> None:
        super().__init__(LocalStore(root), name)
        self._root = root
        self._drafts = None if drafts is None else root / drafts

    async def create(self, key: str, data: bytes) -> bool:
        with _failing_to("write to", self.name):
            return await run_blocking(_create_file, self._root, key, data, self._drafts)

    async def delete(self, keys: list[str]) -> None:
        with _failing_to("delete from", self.name):
            await run_blocking(self._delete_files, keys)

    def _delete_files(self, keys: list[str]) -> None:
        for key in keys:
            (self._root / key).unlink(missing_ok=True)


def open_bucket(remote: "str | ObjectStore", *, writing: bool, drafts: str | None = None) -> Bucket:
    """Asks no server. A folder that is missing is made, if it is for `writing`.

    `drafts` is for a folder that others read: files get the usual permissions, and lie under that key until whole.
    """
    name = name_of(remote)
    with _failing_to("use", name):
        if (root := folder_behind(remote)) is not None:
            if writing and not root.is_dir():
                root.mkdir(parents=True, exist_ok=True)
                sync_directory(root.parent)
            return Folder(root.resolve(strict=True), name, drafts)
        if isinstance(remote, str):
            # No `client_options`, which would hide those of the environment.
            remote = from_url(remote, retry_config=_RETRIES)
        return Bucket(remote, name)


def name_of(remote: "str | ObjectStore") -> str:
    """A store's repr has its bucket and prefix, and none of its settings."""
    return remote.rstrip("/") if isinstance(remote, str) else mask_text(repr(remote))


@contextmanager
def as_state_error() -> Iterator[None]:
    """For a start, which does not wait for a remote: the cause is more likely a mistake than an outage."""
    try:
        yield
    except RemoteFailure as error:
        raise StateError(f"{error}. Check the URL, and the endpoint, region and login in the environment") from None


def without_conditional_writes(name: str) -> StateError:
    return StateError(
        f"{name} does not honour conditional writes (If-None-Match), without which two copies of a job could both "
        "go on. Use a store that has them, or a newer version of this one"
    )


def folder_behind(remote: "str | ObjectStore") -> Path | None:
    if isinstance(remote, LocalStore):
        return remote.prefix or Path("/")
    if isinstance(remote, str) and (url := urlsplit(remote)).scheme == "file":
        return Path(unquote(url.path))
    return None


def _make_folder(folder: Path, root: Path) -> Path:
    """Never the root, which may be a volume that is gone."""
    if folder != root and not folder.is_dir():
        _make_folder(folder.parent, root)
        folder.mkdir(exist_ok=True)
        sync_directory(folder.parent)
    return folder


def _create_file(root: Path, key: str, data: bytes, drafts: Path | None) -> bool:
    """A link, unlike a rename, fails if the name is taken."""
    path = root / key
    _make_folder(path.parent, root)
    with NamedTemporaryFile(dir=_make_folder(drafts or path.parent, root), prefix=f"{path.name}.draft-") as draft:
        if drafts is not None:
            os.chmod(draft.name, drafts.stat().st_mode & 0o666)
        draft.write(data)
        draft.flush()
        os.fsync(draft.fileno())
        try:
            os.link(draft.name, path)
        except FileExistsError:
            return False
        finally:  # Also what is there already may be an earlier try, which failed at this point.
            sync_directory(path.parent)
    return True


@contextmanager
def _failing_to(verb: str, name: str) -> Iterator[None]:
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
