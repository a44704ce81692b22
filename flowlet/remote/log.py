"""Owning a remote: the claim, the segments that follow it, and the collection of what is outdated."""

from collections.abc import Iterator
from uuid import uuid4

from flowlet.core.errors import FencedError
from flowlet.core.threads import run_blocking
from flowlet.store.base import RemoteFailure

from . import layout
from .bucket import without_conditional_writes
from .contents import Contents, all_sizes, survey
from .counters import RemoteCounters
from .layout import BASES, CLAIM, LOG, Header, Listing, Parts
from .requests import Requests

_MISSES_BEFORE_A_LOOK = 4


class RemoteLog:
    """The log as its owner sees it. An entry is created only if its number is free, and numbers have no gaps.

    So a newer start's claim lies where this owner would write next. Claims are never collected, and however long
    an owner has slept, it cannot get past that one.
    """

    def __init__(self, claimed: Contents, counters: RemoteCounters) -> None:
        self.name = claimed.bucket.name
        self.counters = counters
        counters.stored_bytes = sum(claimed.sizes.values())
        # The last entry and the last segment that are known to be there, and the header of that segment.
        self.end, self.last_segment, self.last = claimed.log.last, claimed.last_segment, claimed.last
        self._bucket = claimed.bucket
        self._claim, self._claim_is_gone = layout.entry_key(self.end), False
        # A segment whose write has failed may exist. So nothing else is ever written under its number.
        self._in_doubt: tuple[Header, bytes] | None = None

    def start_over(self, header: Header) -> None:
        """The next segment begins a log of its own, as if it followed one with this header."""
        self.last, self.last_segment = header, 0

    async def append(self, header: Header, frames: list[bytes]) -> None:
        """The one before must have been settled."""
        assert self._in_doubt is None
        pieces = layout.framed([layout.encode_header(header), *frames])
        self._in_doubt = header, await run_blocking(layout.seal, layout.entry_key(self.end + 1), pieces)
        await self.settle()

    async def settle(self) -> None:
        """Writes the segment that is in doubt, if there is one."""
        if self._claim_is_gone:
            await self.require_owner()
        if self._claim_is_gone:
            raise RemoteFailure(
                f"cannot write to {self.name}: its object {self._claim} is gone, so a recovery would fail. Restore "
                "the objects, or stop the job and go on from its directory after `flowlet state detach`"
            )
        if self._in_doubt is None:
            return
        (header, data), key = self._in_doubt, layout.entry_key(self.end + 1)
        while not await self._bucket.create(key, data):
            # This may be an earlier try, and a newer owner may even collect that before it is read.
            if (found := await self._bucket.get(key, len(data))) is not None:
                if len(found) != len(data) or not data.startswith(found):
                    raise _fenced(self.name)
                break
        self._count(len(data))
        self.end = self.last_segment = self.end + 1
        self.last, self._in_doubt = header, None

    async def put_parts(self, folder: str, number: int, bodies: Iterator[list[bytes]]) -> Parts:
        """`bodies` gives each object's bytes in pieces, and may block."""
        name, count, size = f"{layout.entry_key(number, folder)}-{uuid4().hex[:12]}", 0, 0

        def next_part(key: str) -> bytes | None:
            return None if (body := next(bodies, None)) is None else layout.seal(key, body)

        async def put(key: str, data: bytes) -> None:
            await self._bucket.create(key, data)  # Only an earlier try can have taken the name.
            self._count(len(data))

        async with Requests[None]() as requests:
            while data := await run_blocking(next_part, key := f"{name}-{count}"):
                requests.start(put(key, data), len(data))
                count, size = count + 1, size + len(data)
                while requests.full:
                    await requests.oldest()
            while requests:
                await requests.oldest()
        return Parts(name, count, size)

    async def collect(self) -> None:
        """Deletes what the last segment makes needless. No base of this owner's may be on its way.

        It is safe however late it comes. A newer owner starts from this segment's base, and all that it writes has
        a number after the segment's.
        """
        assert self.last is not None
        base, segment = self.last.base, self.last_segment
        sizes = await all_sizes(self._bucket)
        needed = {*base.keys, *map(layout.entry_key, Listing.of(sizes).claims)}
        outdated = [
            key
            for key in sizes
            if key not in needed and layout.number_in(key) <= (segment if key.startswith(BASES) else base.number)
        ]
        await self._bucket.delete(outdated)
        self.counters.stored_bytes = sum(sizes.values()) - sum(map(sizes.__getitem__, outdated))

    async def require_owner(self) -> None:
        """A segment in doubt may have been written, and then a claim lies behind it.

        It also notices if the log has been deleted, which a write would not.
        """
        for number in range(self.end + 1, self.end + (2 if self._in_doubt is None else 3)):
            if (entry := await self._bucket.get(layout.entry_key(number))) is not None and CLAIM.startswith(entry):
                raise _fenced(self.name)
        self._claim_is_gone = await self._bucket.get(self._claim) is None

    def _count(self, size: int) -> None:
        self.counters.uploaded_bytes += size
        self.counters.stored_bytes += size


async def claim(found: Contents) -> Contents:
    """Fences the former owner. Returns what the remote holds then, which only a newer owner can change."""
    bucket = found.bucket
    while True:
        number, misses = found.log.last + 1, 0
        # A try that meets its own first one claims twice, which does no harm.
        while not await bucket.create(layout.entry_key(number), CLAIM):
            number, misses = number + 1, misses + 1
            # A look catches up with a busy owner. With one before each try, that owner would stay a step ahead.
            if misses >= _MISSES_BEFORE_A_LOOK and misses.bit_count() == 1:
                number = max(number, Listing.of(await bucket.sizes(LOG)).last + 1)
        # This start may have slept until its number was used and collected. Then the log goes on behind it.
        if (found := await survey(bucket)).log.last > number:
            continue
        # Only now, since a claim in a collected segment's place can be deleted with it.
        if await bucket.create(layout.entry_key(number), CLAIM):
            raise without_conditional_writes(bucket.name)
        if found.log.last == number:
            return found


async def require_last_claim(claimed: Contents) -> None:
    if max(Listing.of(await claimed.bucket.sizes(LOG)).claims, default=0) > claimed.log.last:
        raise _fenced(claimed.bucket.name)


def _fenced(name: str) -> FencedError:
    return FencedError(
        f"a newer start has taken over {name}, so this copy of the job ends. The other goes on from the last "
        "checkpoint. If they are meant to be two jobs, give each a prefix of its own"
    )
