"""A store that is put together beside a directory's own, and then takes its place."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb

from flowlet.core.errors import StateError

from .addresses import LINK, Span, span_of
from .copies import install
from .lmdb_file import FILE_NAME, apply_sealed, map_file, sealed, sync_whole

# The spans to clear, the addresses to delete, and the entries to put, with their checksums.
SealedChanges = tuple[list[Span], list[bytes], list[tuple[bytes, bytes]]]


class Draft:
    """Starts with the bytes of a store's file, or with none, and then takes changes. Each method blocks."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME

    def append(self, data: memoryview) -> None:
        with self._writing():
            self._path.touch(0o600)
            with self._path.open("ab") as file:
                file.write(data)

    def sync(self) -> None:
        """May overlap with `append`, so that `install` has little left to wait for."""
        with self._writing(), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def apply(self, transactions: Iterable[SealedChanges]) -> None:
        """Not as one. A value that shrinks within a transaction keeps its pages, which passes for damage."""
        with self._writing(), map_file(self._path, lock=False, sync=False) as environment:
            for cleared, deleted, puts in transactions:
                while True:
                    try:
                        with environment.begin(write=True) as transaction:
                            apply_sealed(transaction, cleared, deleted, puts)
                        break
                    except lmdb.MapFullError:
                        environment.set_mapsize(2 * environment.info()["map_size"])

    def install(self, directory: Path, entries: dict[bytes, bytes]) -> None:
        """With these entries in place of any link to a remote. The caller holds the directory's lock."""
        self.apply([([span_of(LINK)], [], [(at, sealed(at, value)) for at, value in entries.items()])])
        with self._writing():
            with map_file(self._path, lock=False) as environment:
                sync_whole(environment, self._path)
            install(self._path, directory)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, lmdb.Error) as error:
            raise StateError(f"cannot write to {self._path}: {error}") from error
