"""A savepoint of a job that is not running, whatever its number of workers."""

from contextlib import AsyncExitStack
from pathlib import Path

from flowlet.checkpoint.manifest import Layout, read_manifest
from flowlet.checkpoint.options import Checkpoints, directory_of
from flowlet.checkpoint.redistribution import settled
from flowlet.checkpoint.savepoints import write_savepoint
from flowlet.core.errors import CheckpointError, StateError
from flowlet.core.log import Log
from flowlet.core.options import Url
from flowlet.core.threads import run_blocking
from flowlet.job.savepoints import last_checkpoint
from flowlet.store.image import StoreImage

from .stores import images_of, write_merged


async def save_stored(options: Checkpoints, store_id: str | None, path: Path, log: Log) -> set[str]:
    """Returns the steps that could not be compacted."""
    directory = directory_of(options)
    remote = None if options.remote is None else Url(options.remote)
    failures: dict[str, StateError] = {}
    while True:
        async with last_checkpoint(options, store_id, log) as image, AsyncExitStack() as stack:
            if (layout := read_manifest(image).get("layout")) is None:
                return await run_blocking(write_savepoint, image, path)
            if layout["generation"] in failures:
                raise failures[layout["generation"]]
            try:
                images = await stack.enter_async_context(images_of(layout, directory, remote, log))
            except StateError as error:  # Another start may have replaced this generation, and be removing it.
                failures[layout["generation"]] = error
            else:
                return await save_images(images, layout, path, directory)


async def save_images(
    images: list[StoreImage], layout: Layout, path: Path, scratch: Path, *, may_import: bool = True
) -> set[str]:
    """Of the workers' last checkpoints, which count only if they are a state that the whole job could have had."""
    manifests = [read_manifest(each) for each in images]
    if layout["draining"] and not all(manifest["finished"] for manifest in manifests):
        raise CheckpointError("the job is amid a drain, which only some workers may have stored: let it finish first")
    if not settled(manifests):
        raise CheckpointError(
            "the workers' checkpoints hold records in flight or unpublished output, which their savepoint may "
            "not: stop the job cleanly first, or have it take the savepoint itself"
        )
    return await write_merged(images, layout, path, scratch, may_import=may_import)
