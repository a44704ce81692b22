"""A savepoint of a job that is not running, whatever its number of workers."""

from contextlib import AsyncExitStack
from pathlib import Path

from flowlet.checkpoint.manifest import read_manifest
from flowlet.checkpoint.options import Checkpoints, require_path
from flowlet.checkpoint.redistribution import settled
from flowlet.checkpoint.savepoints import write_savepoint
from flowlet.core.errors import CheckpointError
from flowlet.core.log import Log
from flowlet.core.options import Url
from flowlet.core.threads import run_blocking
from flowlet.store.image import open_image

from .stores import images_of, write_merged


async def save_stored(options: Checkpoints, path: Path, log: Log) -> set[str]:
    """Returns the steps that could not be compacted."""
    source = directory = require_path(options.directory, "Checkpoints")
    remote = None if options.remote is None else Url(options.remote)
    async with AsyncExitStack() as stack:
        if remote is not None:
            from flowlet.remote import copies

            source = await stack.enter_async_context(copies.downloaded(remote, directory, log))
        image = stack.enter_context(open_image(source))
        if (layout := read_manifest(image).get("layout")) is None:
            return await run_blocking(write_savepoint, image, path)
        images = await stack.enter_async_context(images_of(layout, directory, remote, log))
        if not settled([read_manifest(each) for each in images]):
            raise CheckpointError(
                "the workers' checkpoints hold records in flight or unpublished output, which their savepoint may "
                "not: stop the job cleanly first, or have it take the savepoint itself"
            )
        return await write_merged(images, layout, path, directory)
