"""The LMDB file, with a checksum on every value."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from zlib import crc32

import lmdb

from flowlet.core.errors import CheckpointError, StateError
from flowlet.core.threads import run_blocking

from .addresses import MANIFEST, Span, after
from .changes import Changes

FILE_NAME = "state.mdb"

# The map is only address space. Where that is limited, it starts smaller and grows.
_MAP_SIZES = (1 << 40, 1 << 28)
_PAGE_OF_SCAN = 256
_LONGEST_ENTRY_HEAD = 512
_SPARE_BYTES = 1 << 20
_RESTORE = "Restore the directory from a backup or a savepoint"


class Store:
    """Reads run on the event loop, each in a short transaction. Writes run on a thread, one at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.stat().st_size == 0:
            raise StateError(f"{path} is empty, which a store never is. {_RESTORE}")
        with self._reporting_damage():
            self._env = _open(path)
        # LMDB would die of SIGBUS on the first page past the end.
        if path.stat().st_size < self._bytes_in_use():
            self._env.close()
            raise StateError(f"{path} is truncated. {_RESTORE}")

    @classmethod
    def open(cls, directory: Path, first_manifest: bytes) -> "Store":
        """Opens the directory's store, or creates it. It blocks, and the caller holds the directory's lock."""
        path = directory / FILE_NAME
        if not path.exists():
            try:
                _create(path, first_manifest)
            except (OSError, lmdb.Error) as error:
                raise StateError(f"cannot create {path}: {error}") from error
        return cls(path)

    def close(self) -> None:
        self._env.close()

    def get(self, address: bytes) -> bytes | None:
        return self.get_many([address])[0]

    def require(self, address: bytes) -> bytes:
        value = self.get(address)
        if value is None:
            raise StateError(f"{self.path} is damaged: the entry {address.hex()} is missing. {_RESTORE}")
        return value

    def get_many(self, addresses: Iterable[bytes]) -> list[bytes | None]:
        with self._reporting_damage(), self._env.begin() as transaction:
            found = [(address, transaction.get(address)) for address in addresses]
        return [None if stored is None else self._checked(address, stored) for address, stored in found]

    def page(self, span: Span, limit: int) -> list[tuple[bytes, bytes]]:
        """The first entries of a span, in order."""
        entries: list[tuple[bytes, bytes]] = []
        with self._reporting_damage(), self._env.begin() as transaction:
            cursor = transaction.cursor()
            if cursor.set_range(span.start):
                for address, stored in cursor:
                    if address >= span.stop:
                        break
                    entries.append((bytes(address), self._checked(address, stored)))
                    if len(entries) == limit:
                        break
        return entries

    def scan(self, span: Span, page_size: int = _PAGE_OF_SCAN) -> Iterator[tuple[bytes, bytes]]:
        """All entries of a span. No transaction is open while the caller runs: it would make the file grow."""
        while entries := self.page(span, page_size):
            yield from entries
            span = Span(after(entries[-1][0]), span.stop)

    async def write(self, changes: Changes) -> None:
        """Applies the changes as one durable transaction, or not at all."""
        try:
            while True:
                try:
                    return await run_blocking(self._write, changes)
                except lmdb.MapFullError:
                    # Resizing invalidates readers, and on the loop's thread none is open.
                    self._env.set_mapsize(2 * self._env.info()["map_size"])
        except (OSError, lmdb.Error) as error:
            raise CheckpointError(f"cannot write to {self.path}: {error}") from error

    def _write(self, changes: Changes) -> None:
        """LMDB leaves out last pages that one transaction both took and freed, which looks like truncation.

        So a hole at its end makes the file long enough beforehand, wherever a crash may fall.
        """
        # Every page may be copied, and a new one may be only a third full.
        growth = self._bytes_in_use() + 3 * (changes.bytes_put + _LONGEST_ENTRY_HEAD * len(changes.values))
        os.truncate(self.path, self._bytes_in_use() + growth + _SPARE_BYTES)
        try:
            self._commit(changes)
        finally:
            os.truncate(self.path, self._bytes_in_use())

    def _commit(self, changes: Changes) -> None:
        with self._env.begin(write=True) as transaction:
            cursor = transaction.cursor()
            for span in changes.cleared:
                cursor.set_range(span.start)
                while span.start <= bytes(cursor.key()) < span.stop:
                    cursor.delete()
            for address in sorted(changes.values):
                value = changes.values[address]
                if value is None:
                    transaction.delete(address)
                else:
                    transaction.put(address, _sealed(address, value))

    def _bytes_in_use(self) -> int:
        return (self._env.info()["last_pgno"] + 1) * self._env.stat()["psize"]

    def _checked(self, address: bytes, stored: bytes) -> bytes:
        value = bytes(stored[4:])
        if stored[:4] != _checksum(address, value):
            raise StateError(f"{self.path} is damaged: the entry {address.hex()} fails its checksum. {_RESTORE}")
        return value

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except lmdb.Error as error:
            raise StateError(f"cannot read {self.path}: {error}") from error


def _checksum(address: bytes, value: bytes) -> bytes:
    return crc32(value, crc32(address)).to_bytes(4)


def _sealed(address: bytes, value: bytes) -> bytes:
    return _checksum(address, value) + value


def _open(path: Path) -> lmdb.Environment:
    def with_map(size: int) -> lmdb.Environment:
        return lmdb.open(str(path), map_size=size, subdir=False, readahead=False, mode=0o600, lib_version=0)

    try:
        return with_map(_MAP_SIZES[0])
    except lmdb.MemoryError:
        return with_map(_MAP_SIZES[1])


def _create(path: Path, manifest: bytes) -> None:
    """Under another name first, so that a file with the real name always holds a manifest."""
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    with _open(draft) as env, env.begin(write=True) as transaction:
        transaction.put(MANIFEST, _sealed(MANIFEST, manifest))
    Path(f"{draft}-lock").unlink()
    draft.rename(path)
    sync_directory(path.parent)
    sync_directory(path.parent.parent)


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
