"""A store as it was at one moment, for copying and inspection. Writers go on meanwhile."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb

from flowlet.core.errors import StateError

from .addresses import Span
from .lmdb_file import FILE_NAME, RESTORE, missing, open_environment, unsealed

EVERYTHING = Span(b"\x00", b"\xff")


class StoreImage:
    """While it is open the store cannot reuse freed space, so close it soon."""

    def __init__(self, path: Path, environment: lmdb.Environment) -> None:
        self.path = path
        self._environment = environment
        self._transaction = environment.begin()
        self.closed = False

    def close(self) -> None:
        self._transaction.abort()
        self.closed = True

    def require(self, address: bytes) -> bytes:
        stored = self._transaction.get(address)
        if stored is None:
            raise missing(self.path, address)
        return unsealed(self.path, address, stored)

    def scan(self, span: Span = EVERYTHING) -> Iterator[tuple[bytes, bytes]]:
        cursor = self._transaction.cursor()
        if cursor.set_range(span.start):
            for address, stored in cursor:
                value = unsealed(self.path, address, stored)
                if address >= span.stop:
                    return
                yield address, value

    def warm(self, span: Span) -> None:
        """Blocks. Brings a span's values into the page cache."""
        cursor = self._transaction.cursor()
        found = cursor.set_range(span.start)
        while found and cursor.key() < span.stop:
            cursor.value()
            found = cursor.next()

    def copy_to(self, path: Path) -> None:
        """Blocks. The copy has no free pages, and is durable."""
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            self._environment.copyfd(file.fileno(), compact=True, txn=self._transaction)
            os.fsync(file.fileno())


@contextmanager
def open_image(directory: Path) -> Iterator[StoreImage]:
    """Opens a state directory or a savepoint without writing to it, also while another process runs a job there."""
    path = _store_in(directory)
    # A reader must enter itself in the table of readers, unless no job has ever opened this file here.
    with open_environment(path, readonly=True, lock=Path(f"{path}-lock").exists(), ahead=True) as environment:
        image = StoreImage(path, environment)
        try:
            yield image
        except lmdb.Error as error:
            raise StateError(f"cannot read {path}: {error}") from error
        finally:
            image.close()


def check_pages(directory: Path) -> None:
    """Walks the file in Python, because LMDB itself may abort the process on a damaged page."""
    from lmdb.verify import VerifyError, verify

    path = _store_in(directory)
    try:
        problems = verify(str(path), subdir=False)  # type: ignore[no-untyped-call]
    except VerifyError as error:
        problems = [str(error)]
    if problems:
        raise StateError(f"{path} is damaged: {'; '.join(problems[:3])}. {RESTORE}")


def _store_in(directory: Path) -> Path:
    path = directory / FILE_NAME
    if not path.is_file():
        raise StateError(f"{directory} is not a state directory or a savepoint: it has no {FILE_NAME}")
    return path
