"""Copies of a store. Each is written as a draft and then renamed, so it appears whole or not at all."""

import shutil
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from tempfile import mkdtemp

import lmdb

from flowlet.core.errors import CheckpointError, StateError
from flowlet.core.threads import run_blocking

from .base import Changes
from .image import StoreImage
from .lmdb_file import FILE_NAME, bytes_in_use, damaged, map_file, sealed, sync_directory, sync_whole

DRAFT = ".draft-"

_SPARE_BYTES = 1 << 20


def write_copy(image: StoreImage, changes: Changes, path: Path) -> None:
    """Blocks. Makes a folder that has only a copy of the image, with the changes applied."""
    try:
        if not path.parent.name.startswith(DRAFT):  # A scratch folder that is gone has nobody left to remove it.
            path.parent.mkdir(parents=True, exist_ok=True)
        with _draft_folder(path) as draft:
            _copy(image, changes, draft / FILE_NAME)
            sync_directory(draft)
            draft.rename(path)
        sync_directory(path.parent)
    except (OSError, lmdb.Error) as error:
        raise CheckpointError(f"cannot write a savepoint to {path}: {error}") from error


def replace_store(image: StoreImage, directory: Path, changes: Changes | None = None) -> None:
    """Blocks. Makes a copy of the image the store of a directory whose lock the caller holds."""
    try:
        with _draft_folder(directory / FILE_NAME) as draft:
            _copy(image, changes or Changes(), draft / FILE_NAME)
            install(draft / FILE_NAME, directory)
    except (OSError, lmdb.Error) as error:
        raise StateError(f"cannot copy {image.path} into {directory}: {error}") from error


def install(file: Path, directory: Path) -> None:
    """Blocks. Makes a durable file the store of a directory whose lock the caller holds."""
    file.rename(directory / FILE_NAME)
    # The table of readers belongs to the old file, which another process may still be reading.
    if (readers := directory / f"{FILE_NAME}-lock").exists():
        readers.unlink()
        readers.touch(0o600)  # It shows that a job has run here: readers enter it, and a lost store is noticed.
    sync_directory(directory)


@asynccontextmanager
async def scratch_folder(directory: Path | None) -> AsyncIterator[Path]:
    """Room for a copy in a state directory, or without one in the system's temporary folder."""
    parent = directory if directory is not None and directory.is_dir() else None
    try:
        folder = Path(mkdtemp(prefix=f"{DRAFT}{FILE_NAME}-", dir=parent))
    except OSError as error:
        raise CheckpointError(f"cannot make a folder for a copy of the store: {error}") from error
    try:
        yield folder
    finally:
        await run_blocking(shutil.rmtree, folder, True)


def remove_unfinished_copies(directory: Path) -> None:
    """Blocks. Removes what a kill has left of copies in a directory whose lock the caller holds."""
    for draft in directory.glob(f"{DRAFT}{FILE_NAME}-*"):
        shutil.rmtree(draft, ignore_errors=True)


def _copy(image: StoreImage, changes: Changes, path: Path) -> None:
    """Entry by entry into a new file. LMDB's own copy takes whole pages, whose gaps still hold deleted bytes."""
    with map_file(path, lock=False, sync=False) as environment:
        for entries in _changed(image.sealed_pages(), changes):
            # A page may be only a third full.
            room = bytes_in_use(environment) + 3 * sum(len(at) + len(value) for at, value in entries) + _SPARE_BYTES
            if room > environment.info()["map_size"]:
                environment.set_mapsize(2 * room)
            with environment.begin(write=True) as transaction:
                if transaction.cursor().putmulti(entries, append=True)[1] != len(entries):
                    raise damaged(image.path, "its entries are out of order")
        sync_whole(environment, path)


def _changed(pages: Iterable[dict[bytes, bytes]], changes: Changes) -> Iterator[list[tuple[bytes, bytes]]]:
    waiting = sorted(changes.values, reverse=True)

    def apply(page: dict[bytes, bytes], address: bytes) -> None:
        if (value := changes.values[address]) is None:
            page.pop(address, None)
        else:
            page[address] = sealed(address, value)

    for page in filter(None, pages):
        last = next(reversed(page))
        for span in changes.cleared:
            page = {address: stored for address, stored in page.items() if not span.start <= address < span.stop}
        while waiting and waiting[-1] <= last:
            apply(page, waiting.pop())
        yield sorted(page.items())
    rest: dict[bytes, bytes] = {}
    while waiting:
        apply(rest, waiting.pop())
    yield list(rest.items())


@contextmanager
def _draft_folder(target: Path) -> Iterator[Path]:
    draft = Path(mkdtemp(prefix=f"{DRAFT}{target.name[:50]}-", dir=target.parent))
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)
