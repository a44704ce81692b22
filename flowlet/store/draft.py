"""A store that is put together beside a directory's own, and then takes its place."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb

from flowlet.core.errors import StateError

from .base import Changes
from .copies import install
from .image import EVERYTHING
from .lmdb_file import FILE_NAME, map_file, sync_whole
from .lmdb_store import apply_changes


class Draft:
    """Starts with the bytes of a store's file, or with none, and then takes changes. Each method blocks."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME

    def append(self, data: memoryview) -> None:
        with self._writing():
            self._path.touch(0o600)
            with self._path.open("ab") as file:
                file.write(data)

    def apply(self, transactions: list[Changes]) -> None:
        with self._writing(), map_file(self._path, lock=False, sync=False) as environment:
            while True:
                try:
                    with environment.begin(write=True) as transaction:
                        for changes in transactions:
                            apply_changes(transaction, changes, sorted(changes.values), EVERYTHING)
                    return
                except lmdb.MapFullError:
                    environment.set_mapsize(2 * environment.info()["map_size"])

    def install(self, directory: Path) -> None:
        """The caller holds the directory's lock."""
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
