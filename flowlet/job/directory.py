"""Takes a job's state directory, and opens the store in it."""

import signal
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from flowlet.checkpoint.manifest import encode_manifest, first_manifest, read_manifest
from flowlet.checkpoint.options import Checkpoints, directory_of, require_place
from flowlet.core.errors import StateError
from flowlet.core.log import Log
from flowlet.core.threads import run_blocking
from flowlet.core.times import to_seconds
from flowlet.remote.counters import RemoteCounters
from flowlet.store import addresses
from flowlet.store.base import Store
from flowlet.store.copies import remove_unfinished_copies
from flowlet.store.image import open_image
from flowlet.store.link import Link, needs_its_remote, read_link
from flowlet.store.lmdb_file import FILE_NAME
from flowlet.store.lmdb_store import LmdbStore, check_pages_if_small
from flowlet.store.lock import holder_of, lock_directory

from . import savepoints
from .options import JobSettings


class NoState(StateError):
    """There is nothing to start from, and there must be."""


@asynccontextmanager
async def open_store(flow: str, settings: JobSettings, counters: RemoteCounters, log: Log) -> AsyncIterator[Store]:
    options = settings.checkpoints
    assert options is not None
    directory = directory_of(options)
    timeout = to_seconds(options.lock_timeout, "lock_timeout")
    # A shared job holds the lock around this.
    async with nullcontext() if settings.shared else lock_directory(directory, timeout, _Standby(directory, log).wait):
        await run_blocking(remove_unfinished_copies, directory)
        with ExitStack() as stack:
            opening = _Opening(flow, settings, options, directory, stack, log)
            yield await (opening.alone() if options.remote is None else opening.with_remote(counters))


@dataclass
class _Standby:
    directory: Path
    log: Log
    has_said_so: bool = False

    def wait(self) -> None:
        if not self.has_said_so:
            self.has_said_so = True
            # A warning, since a web server that has not come up shows nothing less.
            self.log.warning(
                "waits as a standby, because %s is in use by %s", self.directory, holder_of(self.directory)
            )
        # On a signal uvicorn only sets this flag, and looks at it once the lifespan has started.
        server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        if getattr(server, "should_exit", False) is True:
            raise StateError(f"gave up waiting for {self.directory} as a standby, because the server was told to stop")


@dataclass
class _Opening:
    flow: str
    settings: JobSettings
    options: Checkpoints
    directory: Path
    closing: ExitStack
    log: Log

    async def alone(self) -> Store:
        self._require_not_removed()
        checkpoint, link = await run_blocking(self._look)
        if link is not None:
            raise StateError(needs_its_remote(self.directory, link))
        self._require_state(checkpoint, f"{self.directory} has no checkpoint")
        return await self._open(checkpoint, self.directory)

    async def with_remote(self, counters: RemoteCounters) -> Store:
        from flowlet.remote import start
        from flowlet.remote.contents import survey
        from flowlet.remote.opening import as_state_error, open_bucket

        assert self.options.remote is not None
        with as_state_error():
            bucket = open_bucket(self.options.remote, writing=True)
            found = await survey(bucket)
            if not found.checkpoint:
                self._require_not_removed()
            try:
                checkpoint, _ = await run_blocking(self._look)
            except StateError as error:
                if not found.checkpoint:
                    raise
                raise StateError(f"{error}. Or empty it, and it is filled from {bucket.name}") from error
            self._require_state(checkpoint or found.checkpoint, f"{bucket.name} has no checkpoint")
            has_savepoint = self.settings.from_savepoint is not None
            claimed = await start.take_over(found, self.flow, self.directory, has_savepoint, counters, self.log)
            local = await self._open(checkpoint or claimed.checkpoint, bucket.name)
            return await start.attach(local, claimed, self.flow, counters, self.log)

    def _require_not_removed(self) -> None:
        if (self.directory / f"{FILE_NAME}-lock").exists() and not (self.directory / FILE_NAME).exists():
            raise StateError(
                f"{FILE_NAME} has been removed from {self.directory}. Put it back, "
                "or empty the directory to start from a savepoint or afresh"
            )

    def _require_state(self, checkpoint: int, otherwise: str) -> None:
        if self.options.must_exist and not checkpoint and self.settings.from_savepoint is None:
            raise NoState(
                f"{otherwise}, and must_exist forbids a start from nothing. Check its name, or leave that option out "
                "for the job's first start"
            )

    def _look(self) -> tuple[int, Link | None]:
        """Blocks. The number of the directory's checkpoint, and its link."""
        if not (self.directory / FILE_NAME).exists():
            return 0, None
        check_pages_if_small(self.directory / FILE_NAME)
        with open_image(self.directory) as image:
            return read_manifest(image)["checkpoint"], read_link(image)

    async def _open(self, checkpoint: int, home: object) -> LmdbStore:
        if self.settings.from_savepoint is not None:
            savepoint = require_place(self.settings.from_savepoint, "from_savepoint")
            if checkpoint:
                self.log.warning("did not use the savepoint %s, because %s has a checkpoint already", savepoint, home)
            else:
                await savepoints.fill(self.directory, savepoint, self.log)
                self.log.info("filled %s from the savepoint %s", self.directory, savepoint)
        return await run_blocking(self._open_file)

    def _open_file(self) -> LmdbStore:
        _warm_journals(self.directory)
        store = LmdbStore.open(self.directory, encode_manifest(first_manifest(self.flow)))
        self.closing.callback(store.close)  # Here, because a cancelled run_blocking returns nothing to close.
        return store


def _warm_journals(directory: Path) -> None:
    """After a reboot, the store itself would fetch them one page at a time, and on the event loop."""
    if (directory / FILE_NAME).exists():
        with open_image(directory) as image:
            for step in read_manifest(image)["steps"].values():
                image.warm(addresses.span_of(addresses.step(step["id"], addresses.JOURNAL)))
