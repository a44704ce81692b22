"""What the engine asks of a store."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

from .addresses import Span, after
from .changes import Changes
from .image import StoreImage
from .lmdb_file import missing


class Store(Protocol):
    """Values in the order of their addresses. Reads do not wait, and raise StateError for what is damaged.

    A store, or a wrapper around one, implements the first four methods. The others are built on them.
    """

    path: Path

    def get_many(self, addresses: Iterable[bytes]) -> list[bytes | None]: ...

    def page(self, span: Span, limit: int) -> list[tuple[bytes, bytes]]:
        """The first entries of a span, in order."""

    async def write(self, changes: Changes) -> None:
        """Applies the changes as one durable transaction, or raises CheckpointError. Calls do not overlap."""

    def image(self) -> StoreImage:
        """The store as it is now, until the image is closed."""

    def get(self, address: bytes) -> bytes | None:
        return self.get_many([address])[0]

    def require(self, address: bytes) -> bytes:
        if (value := self.get(address)) is None:
            raise missing(self.path, address)
        return value

    def scan(self, span: Span, page_size: int = 256) -> Iterator[tuple[bytes, bytes]]:
        """All entries of a span. No transaction is open while the caller runs: it would make the file grow."""
        while entries := self.page(span, page_size):
            yield from entries
            span = Span(after(entries[-1][0]), span.stop)
