"""The folders that workers keep on a Ray node. Nobody is there to remove that of a killed job, so the next one does."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def take_folder(root: Path, launch: str, name: str) -> Path:
    """Holds it until this process ends. Removes those of other launches that no process holds."""
    root.mkdir(mode=0o700, exist_ok=True)
    folder = root / f"{launch}-{name}"
    with _locked(root, fcntl.LOCK_EX):  # Or a folder could be removed between its making and its lock.
        for other in root.iterdir():
            if not other.name.startswith(f"{launch}-"):
                with suppress(OSError), _locked(other, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(other)
        folder.mkdir(mode=0o700, exist_ok=True)
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
    return folder


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
