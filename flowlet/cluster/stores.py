"""Where the workers' stores lie, and the one step that puts others in their place.

The job's own store has either the state of its only worker, or a layout that names a generation of workers' stores.
A new generation is written beside the old, and counts from the transaction that names it.
"""

import re
import shutil
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import orjson

from flowlet.checkpoint.manifest import Layout, Manifest, encode_manifest, first_manifest, read_manifest
from flowlet.checkpoint.options import Checkpoints, directory_of
from flowlet.checkpoint.redistribution import Redistribution
from flowlet.checkpoint.savepoints import write_savepoint
from flowlet.core.log import Log
from flowlet.core.options import Url
from flowlet.core.share import Dealt, Share
from flowlet.core.source import Source
from flowlet.core.threads import run_blocking
from flowlet.plan.graph import Node
from flowlet.plan.planner import Plan
from flowlet.store import addresses
from flowlet.store.base import Changes, RemoteFailure, Store
from flowlet.store.copies import scratch_folder
from flowlet.store.image import StoreImage, open_image
from flowlet.store.link import Link, read_link
from flowlet.store.lmdb_file import FILE_NAME, sync_directory
from flowlet.store.lmdb_store import LmdbStore

WORKERS = "workers"

_GENERATION = re.compile("[0-9a-f]{12}")
_STATE = addresses.span_of(addresses.BLOBS), addresses.span_of(addresses.STEPS)


def share_in(layout: Layout | None, worker: int = 0) -> Share:
    return Share() if layout is None else Share(worker, layout["workers"], layout["dealt"])


def steps_of(plan: Plan) -> dict[str, tuple[str, int, Any]]:
    """As they come back from the manifest."""
    steps = {name: (step.node.kind, step.node.workers, _crucial(step.node)) for name, step in plan.steps.items()}
    return orjson.loads(orjson.dumps(steps))  # type: ignore[no-any-return]


def _crucial(node: Node) -> Any:
    """What no worker can change alone: the meaning of partial results, or the classes in a source's Concats."""

    def halves(source: Source[Any]) -> list[Any]:
        return [halves(each) or type(each).__name__ for each in source.inner_sources]

    return (halves(node.connector) or None) if isinstance(node.connector, Source) else node.sends


def folder_of(layout: Layout, worker: int) -> str:
    return f"{WORKERS}/{layout['generation']}/{worker}"


def options_of(options: Checkpoints, layout: Layout, worker: int) -> Checkpoints:
    """A worker never starts from nothing: it would read again what the job has read."""
    folder = folder_of(layout, worker)
    remote = None if options.remote is None else f"{options.remote}/{folder}"
    directory = directory_of(options) / folder
    # Its last process may still be on its way out.
    return replace(options, directory=directory, remote=remote, savepoints=None, must_exist=True, lock_timeout=10)


@asynccontextmanager
async def images_of(
    layout: Layout, directory: Path | None, remote: Url | None, log: Log, *, fencing: bool = False
) -> AsyncIterator[list[StoreImage]]:
    """From the remote if there is one, and then the directory only gives room for the copies."""
    async with AsyncExitStack() as stack:
        images = []
        for folder in (folder_of(layout, worker) for worker in range(layout["workers"])):
            if remote is None:
                assert directory is not None
                place = directory / folder
            else:
                from flowlet.remote import copies

                copy = copies.downloaded(remote / folder, directory, log, fencing=fencing)
                place = await stack.enter_async_context(copy)
            images.append(stack.enter_context(open_image(place)))
        yield images


async def write_merged(
    images: list[StoreImage], layout: Layout, path: Path, scratch: Path | None, *, may_import: bool = True
) -> set[str]:
    """A savepoint is one store, whatever the number of workers. Returns the steps that could not be compacted."""
    async with scratch_folder(scratch) as folder:
        with ExitStack() as stack:
            store = await _create(folder, stack)
            [manifest] = await Redistribution(images, share_in(layout), Share(), {}).write([store])
            await _put_manifest(store, manifest)
            image = stack.enter_context(closing(store.image()))
            return await run_blocking(write_savepoint, image, path, may_import=may_import)


class Stores:
    """Owns the job's own store, and the generations of workers' stores under it."""

    def __init__(self, root: Store, options: Checkpoints, drop_state: Collection[str], log: Log) -> None:
        self.root = root
        self.drop_state = sorted(drop_state)
        self.directory = directory_of(options)
        self.remote = None if options.remote is None else Url(options.remote)
        self._log = log

    @property
    def layout(self) -> Layout | None:
        return read_manifest(self.root).get("layout")

    @asynccontextmanager
    async def taken(self) -> AsyncIterator[list[StoreImage]]:
        """The state as it is, which no worker of an older supervisor can change any more."""
        if (layout := self.layout) is None:
            with closing(self.root.image()) as image:
                yield [image]
        else:
            async with images_of(layout, self.directory, self.remote, self._log, fencing=True) as images:
                yield images

    async def merge(self, images: list[StoreImage]) -> None:
        """Into the job's own store. What an earlier attempt has left there is cleared first."""
        await self._commit(read_manifest(self.root), clear=True)
        [manifest] = await Redistribution(images, share_in(self.layout), Share(), {}).write([self.root])
        await self._commit(manifest, clear=False)

    async def divide(self, images: list[StoreImage], plan: Plan, dealt: Dealt, *, keep_copies: bool) -> None:
        """`keep_copies` leaves the stores in the directory as caches, for workers that run on this machine."""
        before, workers = self.layout, plan.graph.share.workers
        layout = Layout(
            workers=workers,
            generation=uuid4().hex[:12],
            dealt={name: dict(owners) for name, owners in dealt.items()},
            steps=steps_of(plan),
            dropped=self.drop_state,
            draining=before is not None and before["draining"],
        )
        placement = {name: step.divided for name, step in plan.steps.items()}
        folders = [folder_of(layout, worker) for worker in range(workers)]
        with ExitStack() as stack:
            stores = [await _create(self.directory / folder, stack) for folder in folders]
            manifests = await Redistribution(images, share_in(before), share_in(layout), placement).write(stores)
            for worker, (store, manifest) in enumerate(zip(stores, manifests)):
                await _put_manifest(store, manifest | {"worker": [worker, workers]} if workers > 1 else manifest)
        for parent in (self.directory / folders[0]).parents[:3]:
            await run_blocking(sync_directory, parent)
        if self.remote is not None:
            from flowlet.remote import copies

            for folder in folders:
                await copies.upload_savepoint(self.directory / folder, self.remote / folder, self._log)
                if not keep_copies:
                    await run_blocking(shutil.rmtree, self.directory / folder)
        await self._commit(manifests[0] | {"steps": {}, "layout": layout}, clear=True)

    async def note_dropped(self, adding: Collection[str]) -> None:
        """A name that has left `drop_state` acts again when it comes back."""
        manifest = read_manifest(self.root)
        before = manifest["layout"]["dropped"]
        if (now := [name for name in (*before, *adding) if name in self.drop_state]) != before:
            manifest["layout"]["dropped"] = now
            await self._commit(manifest, clear=False)

    async def note_draining(self) -> None:
        """A drain that only some workers had stored would leave their splits unread for good."""
        manifest = read_manifest(self.root)
        if "layout" in manifest:
            manifest["layout"]["draining"] = True
            await self._commit(manifest, clear=False)

    async def note_rewind(self, to_ms: int, plan: Plan) -> None:
        """From this write on the job is rewound. A worker whose store does not say so yet does it when it starts."""
        manifest = read_manifest(self.root)
        manifest["rewinds"] = [*manifest.get("rewinds", ()), to_ms]
        manifest["layout"] |= {"steps": steps_of(plan), "dropped": self.drop_state, "draining": False}
        await self._commit(manifest, clear=False)

    async def upload_missing(self) -> None:
        """The workers' stores of a job that has had no remote until now."""
        layout, remote = self.layout, self.remote
        if layout is None or remote is None:
            return
        from flowlet.remote import copies

        for folder in (folder_of(layout, worker) for worker in range(layout["workers"])):
            exists, link = await run_blocking(_link_of, self.directory / folder)
            # A kill can come between linking a store and the end of its first upload.
            unsure = link is not None and not link["segment"]
            if (exists and link is None) or (unsure and await copies.first_upload_is_unfinished(remote / folder)):
                await copies.upload_savepoint(self.directory / folder, remote / folder, self._log)

    async def remove_others(self, *, and_caches: bool = False) -> None:
        """The generations that the layout does not name, once its own has proved to be there.

        With workers that run elsewhere, caches that an earlier start has left here would pass for the job's state.
        """
        kept = (layout := self.layout) and layout["generation"]

        def is_other(name: str) -> bool:
            return name != kept and _GENERATION.fullmatch(name) is not None

        for folder in (self.directory / WORKERS).glob("*"):
            if is_other(folder.name) or (and_caches and folder.name == kept):
                await run_blocking(shutil.rmtree, folder, True)
        if self.remote is not None:
            from flowlet.remote import copies

            with suppress(RemoteFailure):  # The next start tries again.
                await copies.remove_stores(self.remote / WORKERS, is_other, self.root.prove_owner)

    async def _commit(self, manifest: Manifest, *, clear: bool) -> None:
        changes = Changes()
        for span in _STATE if clear else ():
            changes.clear(span)
        await _put_manifest(self.root, manifest, changes)
        await self.root.upload()


def deal(splits: Mapping[str, set[str]], plan: Plan, most: int = 4096) -> dict[str, dict[str, int]]:
    """In turn, also from one source to the next. Very many splits are even enough by their names."""
    dealt: dict[str, dict[str, int]] = {}
    turn = 0
    for name, step in plan.steps.items():
        if step.node.workers > 1 and 0 < len(own := sorted(splits.get(name, ()))) <= most:
            dealt[name] = {split: rank % step.node.workers for rank, split in enumerate(own, turn)}
            turn += len(own)
    return dealt


def _link_of(folder: Path) -> tuple[bool, Link | None]:
    """Blocks. Also whether it has a store."""
    if not (folder / FILE_NAME).exists():
        return False, None
    with open_image(folder) as image:
        return True, read_link(image)


async def _create(folder: Path, stack: ExitStack) -> LmdbStore:
    def create() -> LmdbStore:
        folder.mkdir(parents=True, exist_ok=True)
        store = LmdbStore.open(folder, encode_manifest(first_manifest("")))
        stack.callback(store.close)  # Here, because a cancelled run_blocking returns nothing to close.
        return store

    return await run_blocking(create)


async def _put_manifest(store: Store, manifest: Manifest, changes: Changes | None = None) -> None:
    changes = changes or Changes()
    changes.put(addresses.MANIFEST, encode_manifest(manifest))
    await store.write(changes)
