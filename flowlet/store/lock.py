"""One job at a time on a state directory. LMDB itself would let a second process in."""

import asyncio
import os
import shutil
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import filelock

from flowlet.core.errors import StateError

LOCK_NAME = "lock"

# A file of its own, because a try for the lock may empty the lock's file.
_HOLDER = "pid"
_POLL_SECONDS = 0.05


@asynccontextmanager
async def lock_directory(
    directory: Path, timeout: float, on_wait: Callable[[], None] = lambda: None
) -> AsyncIterator[None]:
    """The system releases the lock when its holder dies, however that happens. `on_wait` precedes each pause."""
    lock = filelock.FileLock(directory / LOCK_NAME, thread_local=False)
    deadline = time.monotonic() + timeout
    try:
        directory.mkdir(parents=True, exist_ok=True)
        found = directory.stat()
        while not _try(lock):
            if time.monotonic() >= deadline:
                raise StateError(_in_use(directory))
            on_wait()
            await asyncio.sleep(_POLL_SECONDS)
            if not in_place(directory, found):  # The next try would make it anew, and the job would start afresh.
                raise StateError(f"{directory} was moved or deleted while this job waited for it as a standby")
    except OSError as error:
        raise StateError(f"cannot use {directory} as a state directory: {error}") from error
    try:
        with suppress(OSError):  # It only serves a message, and must not stop a start on a full disk.
            (directory / _HOLDER).write_text(str(os.getpid()))
        yield
    finally:
        lock.release()


def remove_if_abandoned(directory: Path) -> None:
    """Removes a temporary state directory of this user's whose job has been killed."""
    lock = filelock.FileLock(directory / LOCK_NAME, thread_local=False)
    # Without a pid, its job has yet to take the lock.
    with suppress(OSError):
        if directory.lstat().st_uid == os.getuid() and (directory / _HOLDER).exists() and _try(lock):
            shutil.rmtree(directory, ignore_errors=True)
            lock.release()


def in_place(path: Path, opened: os.stat_result) -> bool:
    """Whether the path still leads to the same file."""
    try:
        return os.path.samestat(path.stat(), opened)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _try(lock: filelock.BaseFileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        return False
    return True


def is_locked(directory: Path) -> bool:
    lock = filelock.FileLock(directory / LOCK_NAME, thread_local=False)
    with suppress(OSError):
        if not directory.is_dir() or _try(lock):
            lock.release()
            return False
    return True


def holder_of(directory: Path) -> str:
    pid = ""
    with suppress(OSError):
        pid = (directory / _HOLDER).read_text()
    if pid == str(os.getpid()):
        return f"another job in this process ({pid})"
    return f"process {pid}" if pid else "another process"


def _in_use(directory: Path) -> str:
    return (
        f"the state directory {directory} is in use by {holder_of(directory)}. For several processes of one service, "
        "as with --workers 4 for uvicorn or gunicorn, give the Job shared=True (for a worker, --shared). Otherwise "
        "give each job a directory of its own, or set lock_timeout to wait as a standby"
    )
