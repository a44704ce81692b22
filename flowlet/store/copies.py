"""Copies of a store. Each is written as a draft and then renamed, so it appears whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

import lmdb

from flowlet.core.errors import CheckpointError, StateError

from .image import StoreImage
from .lmdb_file import FILE_NAME, sync_directory

DRAFT = ".draft-"


def write_copy(image: StoreImage, path: Path) -> None:
    """Blocks. Makes a folder that has only a copy of the image."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _draft_folder(path) as draft:
            image.copy_to(draft / FILE_NAME)
            sync_directory(draft)
            draft.rename(path)
        sync_directory(path.parent)
    except (OSError, lmdb.Error) as error:
        raise CheckpointError(f"cannot write a savepoint to {path}: {error}") from error


def replace_store(image: StoreImage, directory: Path) -> None:
    """Blocks. Makes a copy of the image the store of a directory whose lock the caller holds."""
    try:
        with _draft_folder(directory / FILE_NAME) as draft:
            image.copy_to(draft / FILE_NAME)
            (draft / FILE_NAME).rename(directory / FILE_NAME)
        # The table of readers belongs to the old file, which another process may still be reading.
        if (readers := directory / f"{FILE_NAME}-lock").exists():
            readers.unlink()
            readers.touch(0o600)  # It shows that a job has run here: readers enter it, and a lost store is noticed.
        sync_directory(directory)
    except (OSError, lmdb.Error) as error:
        raise StateError(f"cannot copy {image.path} into {directory}: {error}") from error


def remove_unfinished_copies(directory: Path) -> None:
    """Blocks. Removes what a killed `replace_store` has left in a directory whose lock the caller holds."""
    for draft in directory.glob(f"{DRAFT}{FILE_NAME}-*"):
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def _draft_folder(target: Path) -> Iterator[Path]:
    draft = Path(mkdtemp(prefix=f"{DRAFT}{target.name[:50]}-", dir=target.parent))
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)
