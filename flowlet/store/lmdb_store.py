"""The LMDB file, with a checksum on every value."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

import lmdb

from flowlet.core.errors import CheckpointError, StateError
from flowlet.core.threads import run_blocking

from .addresses import MANIFEST, Span
from .base import Changes, Store
from .image import StoreImage
from .lmdb_file import FILE_NAME, bytes_in_use, map_file, open_environment, sealed, sync_directory, unsealed

_LONGEST_ENTRY_HEAD = 512
_SPARE_BYTES = 1 << 20
_LONGEST_KEPT_HOLE = 16 << 20
_BETWEEN_LOOKS_SECONDS = 0.01


class LmdbStore(Store):
    """Owns the LMDB file of a state directory. A write is whole and durable when it returns, or has changed nothing.

    Reads run on the event loop, each in a short transaction. Writes run on a thread, one at a time.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._env = open_environment(path)
        # The file's length with the hole at its end, once this store has made one.
        self._length = 0
        # Some may still be open. Every other read has ended by the time the event loop runs.
        self._images: WeakSet[StoreImage] = WeakSet()

    @classmethod
    def open(cls, directory: Path, first_manifest: bytes) -> "LmdbStore":
        """Opens the directory's store, or creates it. It blocks, and the caller holds the directory's lock."""
        path = directory / FILE_NAME
        if not path.exists():
            try:
                _create(path, first_manifest)
            except (OSError, lmdb.Error) as error:
                raise StateError(f"cannot create {path}: {error}") from error
        return cls(path)

    def close(self) -> None:
        if self._length:
            with suppress(OSError):  # The hole does no harm.
                self._resize(bytes_in_use(self._env))
            self._length = 0
        self._env.close()

    def get_many(self, addresses: Iterable[bytes]) -> list[bytes | None]:
        wanted, path = list(addresses), self.path
        try:
            with self._env.begin() as transaction:
                found = list(map(transaction.get, wanted))
                if None in found:
                    cursor = transaction.cursor()
                    for address, stored in zip(wanted, found):
                        if stored is None:
                            self._check_gap(cursor, address)
        except lmdb.Error as error:
            raise self._unreadable(error) from error
        return [None if stored is None else unsealed(path, address, stored) for address, stored in zip(wanted, found)]

    def page(self, span: Span, limit: int) -> list[tuple[bytes, bytes]]:
        entries: list[tuple[bytes, bytes]] = []
        try:
            with self._env.begin() as transaction:
                cursor = transaction.cursor()
                self._check_gap(cursor, span.start)
                found = cursor.set_range(span.start)
                while found and len(entries) < limit and (address := cursor.key()) < span.stop:
                    entries.append((address, unsealed(self.path, address, cursor.value())))
                    found = cursor.next()
                if len(entries) < limit:
                    self._check_gap(cursor, span.stop)
        except lmdb.Error as error:
            raise self._unreadable(error) from error
        return entries

    def image(self) -> StoreImage:
        image = StoreImage(self.path, self._env)
        self._images.add(image)
        return image

    async def write(self, changes: Changes) -> None:
        try:
            while True:
                try:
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
        self._env.reader_check()  # A reader that was killed would keep every freed page from being reused.
        needed = bytes_in_use(self._env) + self._most_growth(changes)
        if needed > self._length:
            self._resize(needed + _SPARE_BYTES)
        try:
            self._commit(changes)
        finally:
            if self._length > bytes_in_use(self._env) + _LONGEST_KEPT_HOLE:
                self._resize(bytes_in_use(self._env) + _SPARE_BYTES)

    def _most_growth(self, changes: Changes) -> int:
        in_use, tree, count = bytes_in_use(self._env), self._env.stat(), len(changes.values)
        # A change copies the pages on its path and their neighbours, and a new page may be only a third full.
        copied = in_use if changes.cleared else min(in_use, 2 * count * (tree["depth"] + 1) * tree["psize"])
        list_of_free_pages = in_use // 128
        return copied + list_of_free_pages + 3 * (changes.bytes_put + _LONGEST_ENTRY_HEAD * count) + _SPARE_BYTES

    def _resize(self, length: int) -> None:
        os.truncate(self.path, length)
        self._length = length

    def _commit(self, changes: Changes) -> None:
        values = changes.values
        ordered = sorted(values)
        with self._env.begin(write=True) as transaction:
            cursor = transaction.cursor()
            for span in changes.cleared:
                cursor.set_range(span.start)
                while span.start <= cursor.key() < span.stop:
                    cursor.delete()
            for address in ordered:
                if values[address] is None:
                    transaction.delete(address)
            puts = ((at, sealed(at, value)) for at in ordered if (value := values[at]) is not None)
            transaction.cursor().putmulti(puts)

    def _check_gap(self, cursor: lmdb.Cursor, address: bytes) -> None:
        """An entry with a damaged address passes for an absent one, but it lies beside the place of the search."""
        if cursor.set_range(address):
            unsealed(self.path, *map(bytes, cursor.item()))
            found = cursor.prev()
        else:
            found = cursor.last()
        if found:
            unsealed(self.path, *map(bytes, cursor.item()))

    def _unreadable(self, error: lmdb.Error) -> StateError:
        return StateError(f"cannot read {self.path}: {error}")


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
