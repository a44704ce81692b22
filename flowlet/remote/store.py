"""A store whose transactions go on to a remote."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from tempfile import TemporaryFile
from uuid import uuid4

import anyio
from msgspec.structs import replace

from flowlet.checkpoint.manifest import FORMAT, encode_manifest, read_manifest
from flowlet.core.clock import Clock
from flowlet.core.conditions import Conditions
from flowlet.core.errors import CheckpointError
from flowlet.core.log import Log
from flowlet.core.retry import backoff_seconds
from flowlet.core.threads import run_blocking
from flowlet.store import addresses
from flowlet.store.addresses import Span
from flowlet.store.base import Changes, RemoteFailure, Store
from flowlet.store.image import StoreImage
from flowlet.store.link import Link, encode_link, unlinking
from flowlet.store.lmdb_store import LmdbStore

from . import backlog, layout
from .layout import BASES, PARTS, Base, Header
from .log import RemoteLog

# Beyond it no further transaction is written until the remote has caught up.
_MOST_BACKLOG_BYTES = 256 << 20
# Less than this is not worth a new base.
_LEAST_OUTDATED_BYTES = 8 << 20
# A recovery takes about as long for a request, and for an entry however small, as for so many bytes of a base.
_SEGMENT_WEIGHT, _ENTRY_WEIGHT = 32 << 10, 400
_BETWEEN_LOOKS_SECONDS = 10.0
_MOST_LOOKS_IN_A_PAUSE = 30


class RemoteStore(Store):
    """Owns a directory's store and the log of its remote. A write is local, and `upload` then makes it durable.

    The directory is never behind the remote. Each transaction notes in the store which addresses it has written, so
    what waits for an upload takes no memory, and outlives a crash.
    """

    def __init__(self, local: LmdbStore, remote: RemoteLog, flow: str, log: Log) -> None:
        self.path = local.path
        self._local = local
        self._remote = remote
        self._counters = remote.counters
        self._flow = flow
        self._log = log
        # Their addresses, in order. One whose write has failed may be missing from the store.
        self._transactions: list[bytes] = []
        # A base that is complete, until a segment names it.
        self._new_base: Base | None = None
        self._uploading = asyncio.Lock()
        self._uploads = Conditions()

    async def resume(self) -> None:
        """Goes on from the remote's last segment, which the directory has.

        The transaction without changes outdates every other directory, before anything is published.
        """
        with closing(self.image()) as image:
            self._transactions = await run_blocking(backlog.transactions_in, image)
        await self.write(Changes())
        await self.upload()

    async def found(self, log_id: str | None = None) -> None:
        """Makes the store the remote's, in place of whatever that holds."""
        first, changes = backlog.next_transaction(), unlinking()
        empty = Base(layout.entry_key(self._remote.end, BASES))
        self._remote.start_over(Header(FORMAT, log_id or uuid4().hex, self._flow, 0, first.hex(), empty))
        self._transactions = [first]
        changes.put(first, backlog.describe(Changes()))
        changes.put(addresses.LINK, self._link)
        # A release that knows no remotes would go on in the directory, and upload nothing.
        changes.put(addresses.MANIFEST, encode_manifest(read_manifest(self) | {"format": FORMAT}))
        await self._local.write(changes)
        if read_manifest(self)["checkpoint"]:
            self._new_base = await self._put_base()
        await self.write(Changes.of([], {addresses.MANIFEST: self.require(addresses.MANIFEST)}))
        await self.upload()

    def get_many(self, addresses: Iterable[bytes]) -> list[bytes | None]:
        return self._local.get_many(addresses)

    def page(self, span: Span, limit: int) -> list[tuple[bytes, bytes]]:
        return self._local.page(span, limit)

    def image(self) -> StoreImage:
        return self._local.image()

    async def scrub(self, clock: Clock) -> None:
        await self._local.scrub(clock)

    async def write(self, changes: Changes) -> None:
        if self._counters.backlog_bytes >= _MOST_BACKLOG_BYTES:
            await self.upload()
        transaction, description = backlog.next_transaction(self._transactions[-1]), backlog.describe(changes)
        # The last one that is uploaded stays: by it a start knows that the directory follows the remote.
        passed = self._transactions[: self._transactions.index(self._uploaded)]
        noted = Changes.of(changes.cleared, changes.values | dict.fromkeys(passed), changes.bytes_put)
        noted.put(transaction, description)
        noted.put(addresses.LINK, self._link)
        self._transactions.append(transaction)
        await self._local.write(noted)
        del self._transactions[: len(passed)]
        self._counters.backlog_bytes += changes.bytes_pending + len(description)

    async def upload(self) -> None:
        async with self._uploading:
            await self._remote.settle()
            waiting = self._counters.backlog_bytes
            with closing(self.image()) as image:
                transaction = next(filter(image.has, reversed(self._transactions))).hex()
                base, checkpoint = self._new_base or self._last.base, read_manifest(image)["checkpoint"]
                if (transaction, base) != (self._last.transaction, self._last.base):
                    header = Header(FORMAT, self._last.log_id, self._flow, checkpoint, transaction, base)
                    await self._append(header, image)
            self._new_base = None if self._new_base is base else self._new_base
            self._counters.backlog_bytes -= waiting
        self._uploads.notify()

    async def require_owner(self) -> None:
        with suppress(RemoteFailure):
            await self.prove_owner()

    async def prove_owner(self) -> None:
        await self._remote.require_owner()

    async def maintain(self, clock: Clock) -> None:
        failures = 0
        while True:
            try:
                await self._maintain()
                failures, self._counters.problem = 0, None
            except CheckpointError as error:
                if self._counters.problem != str(error):
                    self._log.warning("cannot remove what is outdated from the remote, and will try again: %s", error)
                failures, self._counters.problem = failures + 1, str(error)
                for _ in range(round(backoff_seconds(1, failures, _MOST_LOOKS_IN_A_PAUSE))):
                    await clock.sleep(_BETWEEN_LOOKS_SECONDS)
                    await self.require_owner()
                continue
            while not self._base_is_due():
                with anyio.move_on_after(_BETWEEN_LOOKS_SECONDS) as waiting:
                    await self._uploads.until(self._base_is_due)
                if waiting.cancelled_caught:  # An idle job would never find out by a write.
                    await self.require_owner()

    async def _maintain(self) -> None:
        """A base comes even if nothing can be deleted, since it also keeps a recovery short."""
        if self._new_base is None and self._base_is_due():
            await self._remote.require_owner()  # It spares the disk a copy that could not be uploaded.
            with suppress(RemoteFailure):
                await self._remote.collect()  # Bases that were cut short would pile up until one succeeds.
            self._new_base = await self._put_base()
        if self._new_base is not None:
            await self.upload()
        await self._remote.collect()

    @property
    def _last(self) -> Header:
        assert self._remote.last is not None
        return self._remote.last

    @property
    def _uploaded(self) -> bytes:
        return bytes.fromhex(self._last.transaction)

    @property
    def _link(self) -> bytes:
        remote, last = self._remote, self._last
        link = Link(remote=remote.name, log_id=last.log_id, segment=remote.last_segment, checkpoint=last.checkpoint)
        return encode_link(link)

    async def _append(self, header: Header, image: StoreImage) -> None:
        frames = backlog.frames_after(image, self._uploaded)
        rest: list[bytes] = []
        weight = self._last.weight + _SEGMENT_WEIGHT

        def full_parts() -> Iterator[list[bytes]]:
            nonlocal weight
            for frame, entries in frames:
                weight += max(len(frame), entries * _ENTRY_WEIGHT)
                if sum(map(len, rest)) >= layout.PART_BYTES:
                    yield layout.framed(rest)
                    rest.clear()
                rest.append(frame)

        parts = await self._remote.put_parts(PARTS, self._remote.end + 1, full_parts())
        image.close()  # The store could not reuse any space while a write hangs.
        await self._remote.append(replace(header, weight=weight, parts=parts if parts.count else None), rest)

    def _base_is_due(self) -> bool:
        """At half the base, so that the old base, its segments and the new one stay within three times the state."""
        if not self._last.checkpoint:  # A start would take such a base for a first upload that was cut short.
            return False
        base = self._last.base
        outdated = max(self._last.weight - base.weight, base.size - self._local.live_bytes)
        return outdated > max(_LEAST_OUTDATED_BYTES, base.size / 2)

    async def _put_base(self) -> Base:
        """The copy may be newer than its number says. A segment holds whole values, so replaying one does no harm."""
        number, weight = self._remote.end, self._last.weight
        try:
            # Beside the store, since the system's temporary folder may be in memory.
            with TemporaryFile(dir=self.path.parent, buffering=0) as file:
                try:
                    await self._local.copy_pages(file)
                    file.seek(0)
                    bodies = ([part] for part in iter(partial(file.read, layout.PART_BYTES), b""))
                    parts = await self._remote.put_parts(BASES, number, bodies)
                    return Base(parts.name, parts.count, parts.size, weight)
                finally:
                    await run_blocking(file.close)  # To free its space takes a while.
        except OSError as error:
            raise CheckpointError(f"cannot copy {self.path} for the remote: {error}") from error
