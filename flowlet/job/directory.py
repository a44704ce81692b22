"""Takes a job's state directory, and opens the store in it."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from flowlet.checkpoint.manifest import encode_manifest, first_manifest, read_manifest
from flowlet.checkpoint.options import require_path
from flowlet.checkpoint.savepoints import fill_from_savepoint, write_savepoint
from flowlet.core.errors import CheckpointError, StateError
from flowlet.core.log import Log
from flowlet.core.threads import run_blocking
from flowlet.core.times import to_seconds
from flowlet.store import addresses
from flowlet.store.base import Store
from flowlet.store.copies import remove_unfinished_copies
from flowlet.store.image import open_image
from flowlet.store.lmdb_file import FILE_NAME
from flowlet.store.lmdb_store import LmdbStore, check_pages_if_small
from flowlet.store.lock import lock_directory

from .options import JobSettings


@asynccontextmanager
async def open_store(flow: str, settings: JobSettings, log: Log) -> AsyncIterator[Store]:
    options, savepoint = settings.checkpoints, settings.from_savepoint
    assert options is not None
    directory = require_path(options.directory, "Checkpoints")
    async with lock_directory(directory, to_seconds(options.lock_timeout, "lock_timeout"), log):
        if (directory / f"{FILE_NAME}-lock").exists() and not (directory / FILE_NAME).exists():
            raise StateError(
                f"{FILE_NAME} has been removed from {directory}. Put it back, "
                "or empty the directory to start from a savepoint or afresh"
            )
        await run_blocking(remove_unfinished_copies, directory)
        if (directory / FILE_NAME).exists():
            await run_blocking(check_pages_if_small, directory / FILE_NAME)
        if savepoint is not None:
            if await run_blocking(fill_from_savepoint, directory, Path(savepoint)):
                log.info("filled %s from the savepoint %s", directory, savepoint)
            else:
                log.warning("did not use the savepoint %s, because %s has a checkpoint already", savepoint, directory)
        with ExitStack() as stack:

            def open_file() -> Store:
                _warm_journals(directory)
                store = LmdbStore.open(directory, encode_manifest(first_manifest(flow)))
                stack.callback(store.close)  # Here, because a cancelled run_blocking returns nothing to close.
                return store

            yield await run_blocking(open_file)


def _warm_journals(directory: Path) -> None:
    """After a reboot, the store itself would fetch them one page at a time, and on the event loop."""
    if (directory / FILE_NAME).exists():
        with open_image(directory) as image:
            for step in read_manifest(image)["steps"].values():
                image.warm(addresses.span_of(addresses.step(step["id"], addresses.JOURNAL)))


def save_directory(directory: Path, path: Path, store_id: str | None) -> set[str]:
    """Blocks. Makes a savepoint of the last checkpoint of a job that is not running, and had this store if any."""
    with open_image(directory) as image:
        if store_id not in (None, read_manifest(image)["store_id"]):
            raise CheckpointError(f"cannot take a savepoint, because {directory} now holds another job's store")
        return write_savepoint(image, path)
