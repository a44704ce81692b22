"""Savepoints wherever they are kept. One for a URL is written as a folder first, and then uploaded.

The remote's code is imported only for a URL, since it needs an extra.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path

from flowlet.checkpoint import savepoints
from flowlet.checkpoint.manifest import read_manifest
from flowlet.checkpoint.options import Checkpoints, directory_of
from flowlet.core.errors import CheckpointError, StateError
from flowlet.core.log import Log
from flowlet.core.options import Place
from flowlet.core.threads import run_blocking
from flowlet.store.copies import install, scratch_folder
from flowlet.store.image import StoreImage, open_image
from flowlet.store.lmdb_file import FILE_NAME

# Writes a savepoint to a path, and returns the steps that could not be compacted.
Write = Callable[[Path], Awaitable[set[str]]]


async def save(place: Place, write: Write, scratch: Path | None, log: Log) -> set[str]:
    if isinstance(place, Path):
        savepoints.require_free(place)
        return await write(place)
    from flowlet.remote import copies

    with _failing_the_savepoint():
        await copies.require_free(place)
    async with scratch_folder(scratch) as folder:
        uncompacted = await write(folder / "savepoint")
        with _failing_the_savepoint():
            await copies.upload_savepoint(folder / "savepoint", place, log)
    return uncompacted


@contextmanager
def _failing_the_savepoint() -> Iterator[None]:
    """What is wrong at its URL says nothing of the job's own state, and must not end the job."""
    try:
        yield
    except StateError as error:
        raise CheckpointError(f"cannot write a savepoint: {error}") from None


@asynccontextmanager
async def last_checkpoint(options: Checkpoints, store_id: str | None, log: Log) -> AsyncIterator[StoreImage]:
    """Of a job that is not running, and had this store if any."""
    source = directory = directory_of(options)
    async with AsyncExitStack() as stack:
        if options.remote is not None:  # The directory may be outdated.
            from flowlet.remote import copies

            source = await stack.enter_async_context(copies.downloaded(options.remote, directory, log))
        image = stack.enter_context(open_image(source))
        if store_id not in (None, read_manifest(image)["store_id"]):
            name = directory if options.remote is None else "its remote"
            raise CheckpointError(f"cannot take a savepoint, because {name} now holds another job's store")
        yield image


async def fill(directory: Path, savepoint: Place, log: Log) -> None:
    """Replaces the store of a directory whose lock the caller holds."""

    def take(download: Path) -> None:
        with open_image(download) as image:
            savepoints.require_whole(image, savepoint)
        install(download / FILE_NAME, directory)

    if isinstance(savepoint, Path):
        await run_blocking(savepoints.fill_from_savepoint, directory, savepoint)
    else:
        from flowlet.remote import copies

        async with copies.downloaded(savepoint, directory, log) as folder:
            await run_blocking(take, folder)


async def periodic(folder: Place) -> list[str]:
    """The names of the periodic savepoints, oldest first."""
    if isinstance(folder, Path):
        return [path.name for path in savepoints.periodic_savepoints(folder)]
    from flowlet.remote import copies

    return await copies.periodic_savepoints(folder)


async def remove_periodic(folder: Place, kept: list[str]) -> None:
    if isinstance(folder, Path):
        await run_blocking(savepoints.remove_periodic, folder, kept)
    else:
        from flowlet.remote import copies

        await copies.remove_periodic(folder, kept)
