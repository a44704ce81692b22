"""The LMDB file, with a checksum on every value."""

import asyncio
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO
from weakref import WeakSet

import lmdb

from flowlet.core.clock import Clock
from flowlet.core.errors import CheckpointError, StateError
from flowlet.core.pace import QUANTUM_SECONDS
from flowlet.core.threads import run_blocking

from .addresses import MANIFEST, Span, after
from .base import Changes, Displaced, Store
from .image import EVERYTHING, StoreImage
from .lmdb_file import (
    FILE_NAME,
    apply_sealed,
    bytes_in_use,
    check_pages,
    damaged,
    map_file,
    open_environment,
    sealed,
    sync_directory,
    unsealed,
)
from .lock import LOCK_NAME, in_place
from .scrub import Scrub

_LONGEST_ENTRY_HEAD = 512
_SPARE_BYTES = 1 << 20
_LONGEST_KEPT_HOLE = 16 << 20
_BETWEEN_LOOKS_SECONDS = 0.01
# What a start can check in about a third of a second.
_MOST_ENTRIES_AT_START = 50_000
_MOST_BYTES_AT_START = 64 << 20
_BETWEEN_SCRUBS_SECONDS = 0.009


class LmdbStore(Store):
    """Owns the LMDB file of a state directory. A write is whole and durable when it returns, or has changed nothing.

    Reads run on the event loop, each in a short transaction. Writes run on a thread, one at a time. It changes
    only the file that it opened, and a write counts only while that file is still at its path.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._env = open_environment(path)
        # From here on the path may lead to another job's file.
        self._file = path.open("r+b", buffering=0)
        self._opened = {each: each.stat() for each in (path, path.with_name(LOCK_NAME)) if each.exists()}
        # The file's length with the hole at its end, once this store has made one.
        self._length = 0
        # Some may still be open. Every other read has ended by the time the event loop runs.
        self._images: WeakSet[StoreImage] = WeakSet()
        self._scrub = Scrub(path)
        self._writing = asyncio.Lock()

    @classmethod
    def open(cls, directory: Path, first_manifest: bytes) -> "LmdbStore":
        """Opens the directory's store, or creates it. It blocks, and the caller holds the directory's lock."""
        path = directory / FILE_NAME
        if not path.exists():
            try:
                _create(path, first_manifest)
            except (OSError, lmdb.Error) as error:
                raise StateError(f"cannot create {path}: {error}") from error
        store = cls(path)
        try:
            if _is_small(store._env):
                with store._reading() as transaction:
                    store._scrub.finish(transaction)
        except BaseException:
            store.close()
            raise
        return store

    def close(self) -> None:
        if self._length:
            with suppress(OSError):  # The hole does no harm.
                self._resize(bytes_in_use(self._env))
            self._length = 0
        self._env.close()
        self._file.close()

    def get_many(self, addresses: Iterable[bytes]) -> list[bytes | None]:
        wanted, path = list(addresses), self.path
        try:  # Not `_reading`, which costs about as much as the read of one entry.
            with self._env.begin() as transaction:
                found = list(map(transaction.get, wanted))
                if None in found:
                    cursor = transaction.cursor()
                    for address, stored in zip(wanted, found):
                        if stored is None:
                            self._check_gap(cursor, address, after(address))
        except lmdb.Error as error:
            raise self._unreadable(error) from error
        return [None if stored is None else unsealed(path, address, stored) for address, stored in zip(wanted, found)]

    def page(self, span: Span, limit: int) -> list[tuple[bytes, bytes]]:
        entries: list[tuple[bytes, bytes]] = []
        with self._reading() as transaction:
            cursor = transaction.cursor()
            self._check_gap(cursor, span.start, span.start)
            found = cursor.set_range(span.start)
            while found and len(entries) < limit and (address := cursor.key()) < span.stop:
                entries.append((address, unsealed(self.path, address, cursor.value())))
                found = cursor.next()
            if len(entries) < limit:
                self._check_gap(cursor, span.stop, span.stop)
        return entries

    def image(self) -> StoreImage:
        image = StoreImage(self.path, self._env)
        self._images.add(image)
        return image

    @property
    def live_bytes(self) -> int:
        """Of the pages that hold entries."""
        tree = self._env.stat()
        return (tree["branch_pages"] + tree["leaf_pages"] + tree["overflow_pages"]) * tree["psize"]

    async def copy_pages(self, file: IO[bytes]) -> None:
        """Writes those pages as a store's file, which is far quicker than a copy of each entry, and needs no GIL."""
        with closing(self.image()):  # It keeps the map from being resized.
            try:
                await run_blocking(self._env.copyfd, file.fileno(), True)
            except lmdb.Error as error:
                raise CheckpointError(f"cannot copy {self.path}: {error}") from error

    async def scrub(self, clock: Clock) -> None:
        while not self._scrub.done:
            async with self._writing:
                deadline = clock.stopwatch() + QUANTUM_SECONDS
                with self._reading() as transaction:
                    for _ in self._scrub.go_on(transaction):
                        if clock.stopwatch() >= deadline:
                            break
            await clock.sleep(_BETWEEN_SCRUBS_SECONDS)

    async def write(self, changes: Changes) -> None:
        try:
            while True:
                try:
                    async with self._writing:
                        return await run_blocking(self._write, changes)
                except lmdb.MapFullError:
                    # Resizing would pull the map from under a savepoint's copy.
                    while not all(image.closed for image in self._images):
                        await asyncio.sleep(_BETWEEN_LOOKS_SECONDS)
                    self._env.set_mapsize(2 * self._env.info()["map_size"])
        except (OSError, lmdb.Error) as error:
            raise CheckpointError(f"cannot write to {self.path}: {error}") from error

    def _write(self, changes: Changes) -> None:
        """LMDB leaves out last pages that one transaction both took and freed, which looks like truncation.

        So a hole at its end makes the file long enough beforehand, wherever a crash may fall.
        """
        self._require_in_place()
        self._env.reader_check()  # A reader that was killed would keep every freed page from being reused.
        needed = bytes_in_use(self._env) + self._most_growth(changes)
        if needed > self._length:
            self._resize(needed + _SPARE_BYTES)
        try:
            self._commit(changes)
        finally:
            if self._length > bytes_in_use(self._env) + _LONGEST_KEPT_HOLE:
                self._resize(bytes_in_use(self._env) + _SPARE_BYTES)
        self._require_in_place()

    def _require_in_place(self) -> None:
        """Without its lock's file, a second job could be writing here."""
        for path, opened in self._opened.items():
            if not in_place(path, opened):
                raise Displaced(
                    f"{path} has been moved, replaced or deleted under the running job, so nothing can be made "
                    "durable. Move it back, or stop the job"
                )

    def _most_growth(self, changes: Changes) -> int:
        in_use, tree, count = bytes_in_use(self._env), self._env.stat(), len(changes.values)
        # A change copies the pages on its path and their neighbours, and a new page may be only a third full.
        copied = in_use if changes.cleared else min(in_use, 2 * count * (tree["depth"] + 1) * tree["psize"])
        list_of_free_pages = in_use // 128
        return copied + list_of_free_pages + 3 * (changes.bytes_put + _LONGEST_ENTRY_HEAD * count) + _SPARE_BYTES

    def _resize(self, length: int) -> None:
        self._file.truncate(length)
        self._length = length

    def _commit(self, changes: Changes) -> None:
        ordered, reached = sorted(changes.values), self._scrub.reached
        scrubbed = bisect_left(ordered, reached)
        with self._env.begin(write=True) as transaction:
            before = transaction.stat()["entries"]
            _apply(transaction, changes, ordered[:scrubbed], Span(b"", reached))
            added = transaction.stat()["entries"] - before
            _apply(transaction, changes, ordered[scrubbed:], Span(reached, EVERYTHING.stop))
        self._scrub.passed += added

    def _check_gap(self, cursor: "lmdb.Cursor[bytes]", address: bytes, least: bytes) -> None:
        """Damage can make an entry pass for an absent one, but then a search for it ends beside something wrong."""
        following = preceding = None
        if cursor.set_range(address):
            unsealed(self.path, following := cursor.key(), cursor.value())
        if cursor.last() if following is None else cursor.prev():
            unsealed(self.path, preceding := cursor.key(), cursor.value())
        if (following is not None and following < least) or (preceding is not None and preceding >= address):
            raise damaged(self.path, f"a search for the entry {address.hex()} went astray")

    @contextmanager
    def _reading(self) -> Iterator["lmdb.Transaction[bytes]"]:
        try:
            with self._env.begin() as transaction:
                yield transaction
        except lmdb.Error as error:
            raise self._unreadable(error) from error

    def _unreadable(self, error: lmdb.Error) -> StateError:
        return StateError(f"cannot read {self.path}: {error}")


def check_pages_if_small(path: Path) -> None:
    """Blocks. It goes before the first read of a file that nobody writes to, as LMDB may abort on a damaged page."""
    with open_environment(path, readonly=True, lock=False) as environment:
        small = _is_small(environment)
    if small:
        check_pages(path)


def _is_small(environment: lmdb.Environment) -> bool:
    return environment.stat()["entries"] <= _MOST_ENTRIES_AT_START and bytes_in_use(environment) <= _MOST_BYTES_AT_START


def _apply(transaction: "lmdb.Transaction[bytes]", changes: Changes, addresses: list[bytes], within: Span) -> None:
    values = changes.values
    cleared = [Span(max(start, within.start), min(stop, within.stop)) for start, stop in changes.cleared]
    puts = ((at, sealed(at, value)) for at in addresses if (value := values[at]) is not None)
    apply_sealed(transaction, cleared, [at for at in addresses if values[at] is None], puts)


def _create(path: Path, manifest: bytes) -> None:
    """Under another name first, so that a file with the real name always holds a manifest."""
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    with map_file(draft) as env, env.begin(write=True) as transaction:
        transaction.put(MANIFEST, sealed(MANIFEST, manifest))
    Path(f"{draft}-lock").unlink()
    draft.rename(path)
    sync_directory(path.parent)
    sync_directory(path.parent.parent)
