"""One job at a time on a state directory. LMDB itself would let a second process in."""

import asyncio
import os
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import filelock

from flowlet.core.errors import StateError
from flowlet.core.log import Log

LOCK_NAME = "lock"

_POLL_SECONDS = 0.05


@asynccontextmanager
async def lock_directory(directory: Path, timeout: float, log: Log | None = None) -> AsyncIterator[None]:
    """The system releases the lock when its holder dies, however that happens."""
    lock = filelock.FileLock(directory / LOCK_NAME, thread_local=False)
    # A file of its own, because a try for the lock may empty the lock's file.
    holder = directory / "pid"
    deadline = time.monotonic() + timeout
    try:
        directory.mkdir(parents=True, exist_ok=True)
        found = directory.stat()
        if timeout and log is not None and not _try(lock):
            log.info("waits as a standby, because %s is in use", directory)
        while not lock.is_locked and not _try(lock):
            if time.monotonic() >= deadline:
                raise StateError(_in_use(directory, holder))
            await asyncio.sleep(_POLL_SECONDS)
            if not in_place(directory, found):  # The next try would make it anew, and the job would start afresh.
                raise StateError(f"{directory} was moved or deleted while this job waited for it as a standby")
    except OSError as error:
        raise StateError(f"cannot use {directory} as a state directory: {error}") from error
    try:
        with suppress(OSError):  # It only serves a message, and must not stop a start on a full disk.
            holder.write_text(str(os.getpid()))
        yield
    finally:
        lock.release()


def remove_if_abandoned(directory: Path) -> None:
    """Removes a temporary state directory of this user's whose job has been killed."""
    lock = filelock.FileLock(directory / LOCK_NAME, thread_local=False)
    # Without a pid, its job has yet to take the lock.
    with suppress(OSError):
        if directory.lstat().st_uid == os.getuid() and (directory / "pid").exists() and _try(lock):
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


def _in_use(directory: Path, holder: Path) -> str:
    pid = holder.read_text() if holder.exists() else ""
    who = f"process {pid}" if pid else "another process"
    if pid == str(os.getpid()):
        who = f"another job in this process ({pid})"
    return (
        f"the state directory {directory} is in use by {who}. Give each job a directory of its own and run it "
        "in one process (for uvicorn or gunicorn, --workers 1), or set lock_timeout to wait as a standby"
    )
