"""A store as it was at one moment, for copying and inspection. Writers go on meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb

from flowlet.core.errors import StateError

from .addresses import Span
from .lmdb_file import FILE_NAME, missing, open_environment, require_all_entries, unsealed
from .scrub import Scrub

EVERYTHING = Span(b"\x00", b"\xff")

_PAGE_ENTRIES = 2048
_PAGE_BYTES = 8 << 20


class StoreImage:
    """While it is open the store cannot reuse freed space, so close it soon."""

    def __init__(self, path: Path, environment: lmdb.Environment) -> None:
        self.path = path
        self._environment = environment
        self._transaction = environment.begin()
        self.closed = False

    def close(self) -> None:
        if not self.closed:
            self._transaction.abort()
            # It keeps its place among the store's readers while it lives, as it may in a traceback.
            del self._transaction
        self.closed = True

    def has(self, address: bytes) -> bool:
        return self._transaction.get(address) is not None

    def get(self, address: bytes) -> bytes | None:
        stored = self._transaction.get(address)
        return None if stored is None else unsealed(self.path, address, stored)

    def get_sealed(self, address: bytes) -> bytes | None:
        """With its checksum, which is checked."""
        if (stored := self._transaction.get(address)) is not None:
            unsealed(self.path, address, stored)
        return stored

    def require(self, address: bytes) -> bytes:
        if (value := self.get(address)) is None:
            raise missing(self.path, address)
        return value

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

    def check(self) -> int:
        """Blocks. Looks at every entry, and returns how many there are."""
        scrub = Scrub(self.path)
        scrub.finish(self._transaction)
        return scrub.passed

    def sealed_pages(self) -> Iterator[dict[bytes, bytes]]:
        """All entries in order, with checksums that are not checked: a copy keeps them, so damage stays visible."""
        page: dict[bytes, bytes] = {}
        size = found = 0
        for address, stored in self._transaction.cursor():
            page[address] = stored
            size += len(stored)
            if size > _PAGE_BYTES or len(page) == _PAGE_ENTRIES:
                found += len(page)
                yield page
                page, size = {}, 0
        require_all_entries(self.path, self._transaction, found + len(page))
        yield page


@contextmanager
def open_image(directory: Path) -> Iterator[StoreImage]:
    """Opens a state directory or a savepoint without writing to it, also while another process runs a job there."""
    path = store_in(directory)
    # A reader must enter itself in the table of readers, unless no job has ever opened this file here.
    with open_environment(path, readonly=True, lock=Path(f"{path}-lock").exists(), ahead=True) as environment:
        image = StoreImage(path, environment)
        try:
            yield image
        except lmdb.Error as error:
            raise StateError(f"cannot read {path}: {error}") from error
        finally:
            image.close()


def store_in(directory: Path) -> Path:
    path = directory / FILE_NAME
    if not path.is_file():
        raise StateError(f"{directory} is not a state directory or a savepoint: it has no {FILE_NAME}")
    return path
