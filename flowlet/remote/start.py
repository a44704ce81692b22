"""Brings a directory and a remote together when a job starts. Nothing that only one of them has is given up.

If a remote has lost its very last objects, only the job's directory or a sink's marker can tell, and each refuses the
start. Without them the job resumes from an earlier checkpoint. A start with an up-to-date directory reads only the last
object, so `flowlet state verify` is the only full check.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from flowlet.checkpoint.manifest import read_manifest
from flowlet.core.errors import StateError
from flowlet.core.log import Log
from flowlet.core.threads import run_blocking
from flowlet.store.addresses import LINK
from flowlet.store.base import Changes, RemoteFailure
from flowlet.store.image import StoreImage, open_image
from flowlet.store.link import Link, encode_link, read_link
from flowlet.store.lmdb_file import FILE_NAME
from flowlet.store.lmdb_store import LmdbStore

from . import backlog
from .contents import Contents
from .counters import RemoteCounters
from .download import download
from .log import RemoteLog, claim, require_last_claim
from .store import RemoteStore


async def take_over(
    found: Contents, flow: str, directory: Path, has_savepoint: bool, counters: RemoteCounters, log: Log
) -> Contents:
    """Claims the remote, and fills the directory from it if that is needed. Returns what the remote holds then."""
    counters.name = found.bucket.name
    # Also before the claim, so that a start by mistake leaves the owner alone.
    await run_blocking(needs_download, found, flow, directory, has_savepoint)
    claimed = await claim(found)
    if await run_blocking(needs_download, claimed, flow, directory, has_savepoint):
        assert claimed.last is not None
        last = claimed.last
        link = Link(remote=counters.name, log_id=last.log_id, segment=claimed.last_segment, checkpoint=last.checkpoint)
        entries = {LINK: encode_link(link), bytes.fromhex(last.transaction): backlog.describe(Changes())}
        async with _unless_replaced(claimed):
            await download(claimed, directory, entries, counters, log)
    return claimed


async def attach(local: LmdbStore, claimed: Contents, flow: str, counters: RemoteCounters, log: Log) -> RemoteStore:
    """Returns once the remote has all that the store has."""
    store = RemoteStore(local, RemoteLog(claimed, counters), flow, log)
    with closing(local.image()) as image:
        follows, checkpoint = _follows(image, claimed), read_manifest(image)["checkpoint"]
    if checkpoint and not follows:
        log.info("uploads its state of %s bytes to %s", f"{local.live_bytes:,}", claimed.bucket.name)
    async with _unless_replaced(claimed):
        await (store.resume() if follows else store.found())
    return store


@asynccontextmanager
async def _unless_replaced(claimed: Contents) -> AsyncIterator[None]:
    """While this start slept, its request may have timed out, or a newer owner may have collected what it needs."""
    try:
        yield
    except (StateError, RemoteFailure):
        with suppress(RemoteFailure):
            await require_last_claim(claimed)
        raise


def _follows(image: StoreImage, remote: Contents) -> bool:
    """Whether the store is at the remote's last segment, or has gone on from it."""
    return remote.last is not None and image.has(bytes.fromhex(remote.last.transaction))


def needs_download(remote: Contents, flow: str, directory: Path, has_savepoint: bool) -> bool:
    """Blocks. Raises StateError if the two do not belong together."""
    name, last = remote.bucket.name, remote.last
    remote.require_whole()
    if last is not None and last.flow != flow:
        raise StateError(
            f"{name} belongs to the flow {last.flow!r}, and this is {flow!r}. Give each job a prefix of its own. "
            "To rename a flow, start it from a savepoint on a new prefix"
        )
    if (directory / FILE_NAME).exists():
        with open_image(directory) as image:
            link = read_link(image)
            # Even without a checkpoint, a cache shows where the job may have gone on.
            misled = link is not None and link["remote"] != name and not remote.checkpoint
            if read_manifest(image)["checkpoint"] or misled:
                return not _follows(image, remote) and _is_outdated(directory, link, remote)
    if not remote.checkpoint and remote.has_bases and not has_savepoint:
        raise StateError(
            f"{name} has no checkpoint, but part of a job's state: its first upload was cut short. Start again with "
            "the directory or the savepoint that it came from, or delete the prefix to start afresh"
        )
    return last is not None


def _is_outdated(directory: Path, link: Link | None, remote: Contents) -> bool:
    """Of a directory with a checkpoint that does not follow the remote. If it is not outdated, it is uploaded."""
    name, last = remote.bucket.name, remote.last
    detach = f"`flowlet state detach {directory}`"
    if link is not None and last is not None and (link["remote"], link["log_id"]) == (name, last.log_id):
        # Starts that were refused since the loss have added segments too, but no checkpoint.
        if remote.last_segment < link["segment"] or last.checkpoint < link["checkpoint"]:
            raise StateError(
                f"{name} has lost its latest objects: {directory} has seen checkpoint {link['checkpoint']} there, in "
                f"segment {link['segment']}. Restore them, or go on from the directory: run {detach}, "
                "and start on a new prefix"
            )
        return True
    if link is not None and (link["segment"] or link["remote"] != name):
        has = "holds other state" if remote.checkpoint else "has none of that state"
        raise StateError(
            f"{directory} is a cache of {link['remote']}, but {name} {has}. Correct the URL, or empty the directory. "
            f"If that remote is lost and the directory is the job's latest, run {detach} and start on a new prefix"
        )
    if remote.checkpoint:
        raise StateError(
            f"both {directory} and {name} have checkpoints, and the one is no cache of the other. Empty the directory "
            "to go on from the remote, or give a new prefix to upload the directory"
        )
    return False
