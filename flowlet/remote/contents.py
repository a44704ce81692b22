"""Finds out what a remote holds."""

from dataclasses import dataclass
from itertools import chain

from flowlet.core.threads import run_blocking

from . import layout
from .bucket import Bucket
from .layout import BASES, LOG, PARTS, Header, Listing

# A thread costs more than the checksum of so few bytes.
_SMALL_BYTES = 256 << 10


@dataclass
class Contents:
    """A remote at one moment. Its last segment says what counts, and anything else is left over or outdated."""

    bucket: Bucket
    # Of each of flowlet's objects, by key.
    sizes: dict[str, int]
    log: Listing
    last: Header | None

    @property
    def checkpoint(self) -> int:
        return 0 if self.last is None else self.last.checkpoint

    @property
    def last_segment(self) -> int:
        return max(self.log.segments, default=0)

    @property
    def has_bases(self) -> bool:
        return any(key.startswith(BASES) for key in self.sizes)

    def replayed(self) -> dict[int, int]:
        """The segments after the base, in order, each with its bytes and those of its parts."""
        found = {number: size for number, size in sorted(self.log.segments.items()) if number > self._base_number}
        for key, size in self.sizes.items():
            if key.startswith(PARTS) and (number := layout.number_in(key)) in found:
                found[number] += size
        return found

    @property
    def missing(self) -> str | None:
        """As far as a listing shows it. Any object proves that there was a log, since a claim comes first."""
        entries = map(layout.entry_key, range(self._base_number + 1, max(self.log.last, self.has_bases) + 1))
        needed = chain(entries, self.last.base.keys if self.last else ())
        return next((key for key in needed if key not in self.sizes), None)

    def require_whole(self) -> None:
        if (key := self.missing) is not None:
            raise layout.missing(self.bucket.name, key)

    @property
    def _base_number(self) -> int:
        return 0 if self.last is None else self.last.base.number


async def survey(bucket: Bucket) -> Contents:
    """An owner may write and collect between two listings. So a flaw counts only if a second look finds it too."""
    before = None
    while True:
        found = await _look(bucket)
        flaw = found.missing or (BASES if found.has_bases and not found.checkpoint else None)
        if flaw in (None, before):
            return found
        before = flaw


async def _look(bucket: Bucket) -> Contents:
    while True:
        sizes = await all_sizes(bucket)
        log = Listing.of(sizes)
        if not log.segments:
            return Contents(bucket, sizes, log, None)
        key = layout.entry_key(max(log.segments))
        stored = await bucket.get(key, sizes[key])
        # Or else an owner has collected it meanwhile.
        if stored is not None or key in await bucket.sizes(LOG):
            frames = layout.frames_in(await checked(bucket, key, stored))
            return Contents(bucket, sizes, log, layout.decode_header(bucket.name, next(frames)))


async def all_sizes(bucket: Bucket) -> dict[str, int]:
    """The log is listed first, since a segment is written after all that it names."""
    sizes = await bucket.sizes(LOG) | await bucket.sizes(PARTS) | await bucket.sizes(BASES)
    return {key: size for key, size in sizes.items() if layout.number_in(key)}


async def checked(bucket: Bucket, key: str, stored: memoryview | None) -> memoryview:
    if stored is None:
        raise layout.missing(bucket.name, key)
    if len(stored) <= _SMALL_BYTES:
        return layout.unseal(bucket.name, key, stored)
    return await run_blocking(layout.unseal, bucket.name, key, stored)
