"""Whole stores to and from a URL, for savepoints and `flowlet state`. A savepoint is a remote with no job on it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import TYPE_CHECKING

from flowlet.checkpoint.manifest import read_manifest
from flowlet.checkpoint.savepoints import already_exists, is_periodic
from flowlet.core.errors import FencedError, StateError
from flowlet.core.log import Log
from flowlet.core.options import Url
from flowlet.core.threads import run_blocking
from flowlet.store.copies import scratch_folder
from flowlet.store.lmdb_file import FILE_NAME
from flowlet.store.lmdb_store import LmdbStore

from .contents import Contents, survey
from .counters import RemoteCounters
from .download import download
from .layout import LOG, Listing, entry_key, number_in
from .log import RemoteLog, claim
from .opening import as_state_error, open_bucket
from .store import RemoteStore

if TYPE_CHECKING:
    from obstore.store import ObjectStore


@asynccontextmanager
async def downloaded(
    remote: "str | ObjectStore", parent: Path | None, log: Log, *, fencing: bool = False
) -> AsyncIterator[Path]:
    """A folder with a copy of the remote's store. Unless `fencing` it writes nothing there, so a job may be running."""
    if fencing:
        with as_state_error():
            await claim(await survey(open_bucket(remote, writing=True)))
    async with scratch_folder(parent) as folder:
        await download_copy(remote, folder, log)
        yield folder


async def download_copy(remote: "str | ObjectStore", directory: Path, log: Log) -> None:
    with as_state_error():
        found = await survey(open_bucket(remote, writing=False))
        while True:
            try:
                return await _download(found, directory, log)
            except StateError:
                before, found = found.last, await survey(found.bucket)
                # Or else its owner has collected what was missing.
                if before is None or found.last is None or found.last.base == before.base:
                    raise


async def first_upload_is_unfinished(url: Url) -> bool:
    """One that has not even a claim has lost its objects, and what it held may have been newer than any copy."""
    found = await survey(open_bucket(url, writing=False))
    return found.last is None and bool(found.sizes)


async def require_free(url: Url) -> Contents:
    if (found := await survey(open_bucket(url, writing=True))).last is not None:
        raise already_exists(url)
    return found


async def upload_savepoint(savepoint: Path, url: Url, log: Log) -> None:
    """It appears whole, or not at all. The folder is changed."""
    if (claimed := await claim(await require_free(url))).last is not None:
        raise already_exists(url)
    try:
        await _replace(claimed, savepoint, log)
    except FencedError:
        raise already_exists(url) from None


async def rewrite(url: Url, change: Callable[[Path], None], log: Log) -> None:
    """Takes the remote over, and replaces its store by what `change`, which may block, makes of a copy."""
    with as_state_error():
        _require_store(found := await survey(open_bucket(url, writing=False)))
        claimed = await claim(found)
        async with scratch_folder(None) as folder:
            await _download(claimed, folder, log)
            await run_blocking(change, folder)
            await (await _replace(claimed, folder, log)).collect()


async def remove_stores(folder: Url, unwanted: Callable[[str], bool], prove: Callable[[], Awaitable[None]]) -> None:
    """Those in the unwanted subfolders. Their claims stay, or an owner that has slept would find its number free.

    `prove` shows that no successor, whose stores these could be, had begun when they were listed.
    """
    bucket = open_bucket(folder, writing=True)
    inner = {
        key: (key.split("/", 2)[-1], size)
        for key, size in (await bucket.sizes()).items()
        if unwanted(key.split("/")[0])
    }
    if keys := [key for key, (own, size) in inner.items() if number_in(own) and not Listing.of({own: size}).claims]:
        await prove()
        await bucket.delete(keys)


async def periodic_savepoints(folder: Url) -> list[str]:
    """The names of those that are whole, oldest first."""
    return [name for name, sizes in (await _periodic(folder)).items() if Listing.of(sizes).segments]


async def remove_periodic(folder: Url, kept: list[str]) -> None:
    """Also those that a kill has cut short. A segment goes first, so that none is left that lacks its base."""
    bucket = open_bucket(folder, writing=True)
    for name, sizes in (await _periodic(folder)).items():
        if name not in kept:
            await bucket.delete([f"{name}/{entry_key(number)}" for number in Listing.of(sizes).segments])
            await bucket.delete([f"{name}/{key}" for key in sorted(sizes, key=lambda key: key.startswith(LOG))])


async def _periodic(folder: Url) -> dict[str, dict[str, int]]:
    """The sizes of each one's objects. Anything else in the folder is not ours."""
    found: dict[str, dict[str, int]] = {}
    for path, size in sorted((await open_bucket(folder, writing=True).sizes()).items()):
        name, _, key = path.partition("/")
        if is_periodic(name) and number_in(key):
            found.setdefault(name, {})[key] = size
    return found


def _require_store(found: Contents) -> None:
    found.require_whole()
    if found.last is None:
        raise StateError(f"{found.bucket.name} is not a job's remote or a savepoint: it has no checkpoint")


async def _download(found: Contents, directory: Path, log: Log) -> None:
    _require_store(found)
    await download(found, directory, {}, RemoteCounters(), log)


async def _replace(claimed: Contents, directory: Path, log: Log) -> RemoteLog:
    """The log keeps its id, so that a directory which has cached it counts as outdated."""
    remote = RemoteLog(claimed, RemoteCounters())
    with closing(LmdbStore(directory / FILE_NAME)) as local:
        flow = read_manifest(local)["flow"] if claimed.last is None else claimed.last.flow
        await RemoteStore(local, remote, flow, log).found(claimed.last.log_id if claimed.last else None)
    return remote
