"""What the engine asks of a store, and the changes that it hands to one."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

from flowlet.core.clock import Clock
from flowlet.core.errors import CheckpointError

from .addresses import Span, after
from .image import StoreImage
from .lmdb_file import missing


class Displaced(CheckpointError):
    """The store is no longer where the next start would look for it, so nothing in it counts as durable."""


class RemoteFailure(CheckpointError):
    """A request to a remote has failed, and the same may succeed later."""


class Changes:
    """Kept until they are durable, so a failed checkpoint loses none: the next one adds its own to them."""

    def __init__(self) -> None:
        self.reset()

    @classmethod
    def of(cls, cleared: list[Span], values: dict[bytes, bytes | None], bytes_put: int = 0) -> "Changes":
        changes = cls()
        changes.cleared, changes._values, changes.bytes_put = cleared, values, bytes_put
        return changes

    def __bool__(self) -> bool:
        return bool(self.cleared or self.values)

    @property
    def values(self) -> dict[bytes, bytes | None]:
        """Spans are cleared first. A value of None deletes its address."""
        if self._unswept:
            self._sweep()
        return self._values

    @property
    def bytes_pending(self) -> int:
        return self.bytes_put - self._bytes_replaced

    def put(self, address: bytes, value: bytes) -> None:
        values = self.values
        self.delete(address)
        values[address] = value
        self.bytes_put += len(value)

    def put_all(self, addresses: list[bytes], values: list[bytes]) -> None:
        """For addresses that are seldom pending already: what they replace still counts as pending."""
        self.values.update(zip(addresses, values))
        self.bytes_put += sum(map(len, values))

    def delete(self, address: bytes) -> None:
        self._bytes_replaced += len(self._values.get(address) or b"")
        self._values[address] = None

    def clear(self, span: Span) -> None:
        self.cleared.append(span)
        self._unswept.append(span)

    def reset(self) -> None:
        self.cleared: list[Span] = []
        self._values: dict[bytes, bytes | None] = {}
        self._unswept: list[Span] = []
        self.bytes_put = self._bytes_replaced = 0

    def _sweep(self) -> None:
        """Takes back the values in cleared spans, in one pass: a checkpoint may clear one for each window."""
        ordered = sorted(self._values)
        for start, stop in self._unswept:
            for address in ordered[bisect_left(ordered, start) : bisect_left(ordered, stop)]:
                self._values.pop(address, None)
        self._unswept = []


class Store(Protocol):
    """Values in the order of their addresses. Reads do not wait, and raise StateError for what is damaged.

    A store, or a wrapper around one, implements the first five methods. The next three are for one that has a
    remote, and the others are built on the first.
    """

    path: Path

    def get_many(self, addresses: Iterable[bytes]) -> list[bytes | None]: ...

    def page(self, span: Span, limit: int) -> list[tuple[bytes, bytes]]:
        """The first entries of a span, in order."""

    async def write(self, changes: Changes) -> None:
        """Applies the changes as one transaction on the disk, or raises CheckpointError. Calls do not overlap."""

    def image(self) -> StoreImage:
        """The store as it is now, until the image is closed."""

    async def scrub(self, clock: Clock) -> None:
        """Looks for damage in what the opening had no time for, beside reads and writes. It can be resumed."""

    async def upload(self) -> None:
        """Returns once the remote has all that has been written. Raises RemoteFailure or FencedError."""
        return

    async def maintain(self, clock: Clock) -> None:
        """Keeps the remote small, beside reads and writes. It can be resumed."""
        return

    async def require_owner(self) -> None:
        """Raises FencedError if it can find out that a newer start has taken over."""
        return

    async def prove_owner(self) -> None:
        """The same, but raises RemoteFailure if it cannot find out."""
        return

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
