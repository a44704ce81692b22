"""Makes a store of a remote's base and segments."""

import time
from collections.abc import Awaitable, Callable, Iterable
from itertools import count
from pathlib import Path

from flowlet.core.log import Log
from flowlet.core.threads import run_blocking
from flowlet.store.copies import scratch_folder
from flowlet.store.draft import Draft

from . import layout
from .contents import Contents, checked
from .counters import RemoteCounters
from .requests import Requests

_BETWEEN_REPORTS_SECONDS = 3.0
_PARTS_BETWEEN_SYNCS = 8


async def download(
    remote: Contents, directory: Path, link: dict[bytes, bytes], counters: RemoteCounters, log: Log
) -> None:
    """Replaces the store of a directory whose lock the caller holds, once the new one is whole and has the link."""
    async with scratch_folder(directory) as folder:
        draft = Draft(folder)
        await _Download(remote, draft, counters, log).run()
        await run_blocking(draft.install, directory, link)


class _Download:
    def __init__(self, remote: Contents, draft: Draft, counters: RemoteCounters, log: Log) -> None:
        assert remote.last is not None
        self._remote, self._last = remote, remote.last
        self._draft = draft
        self._counters = counters
        self._log = log
        self._next_report = time.monotonic() + _BETWEEN_REPORTS_SECONDS
        # Many small segments share a thread.
        self._frames: list[memoryview] = []
        self._frame_bytes = 0

    async def run(self) -> None:
        segments, counters = self._remote.replayed(), self._counters
        counters.downloaded_bytes, counters.download_bytes = 0, self._last.base.size + sum(segments.values())
        name, size = self._remote.bucket.name, f"{counters.download_bytes:,}"
        self._log.info("downloads checkpoint %d from %s: %s bytes", self._last.checkpoint, name, size)
        await self._fetch_base()
        await self._fetch(map(layout.entry_key, segments), self._take_segment)
        await self._apply()
        counters.download_bytes = counters.downloaded_bytes  # Parts that no segment names were counted too.

    async def _fetch_base(self) -> None:
        parts = count(1)

        async def take(part: memoryview) -> None:
            await run_blocking(self._draft.append, part)
            if next(parts) % _PARTS_BETWEEN_SYNCS == 0:
                if syncs:
                    await syncs.oldest()
                syncs.start(run_blocking(self._draft.sync), 0)

        async with Requests[None]() as syncs:
            await self._fetch(self._last.base.keys, take)
            if syncs:
                await syncs.oldest()  # The system reports a failed write only once.

    async def _fetch(self, keys: Iterable[str], take: Callable[[memoryview], Awaitable[None]]) -> None:
        bucket = self._remote.bucket

        async def get(key: str, size: int) -> tuple[str, memoryview | None]:
            return key, await bucket.get(key, size)

        async def take_oldest() -> None:
            key, stored = await requests.oldest()
            await take(await checked(bucket, key, stored))
            self._report(len(stored or b""))

        async with Requests[tuple[str, memoryview | None]]() as requests:
            for key in keys:
                size = self._remote.sizes.get(key, 0)
                requests.start(get(key, size), size)
                while requests.full:
                    await take_oldest()
            while requests:
                await take_oldest()

    async def _take_segment(self, body: memoryview) -> None:
        first, *frames = layout.frames_in(body)
        header = layout.decode_header(self._remote.bucket.name, first)
        if header.log_id != self._last.log_id:
            raise layout.damaged(self._remote.bucket.name, "it has segments of two jobs")
        if header.parts is not None:
            await self._fetch(header.parts.keys, lambda part: self._take_frames(list(layout.frames_in(part))))
        await self._take_frames(frames)

    async def _take_frames(self, frames: list[memoryview]) -> None:
        self._frames += frames
        self._frame_bytes += sum(map(len, frames))
        if self._frame_bytes >= layout.PART_BYTES:
            await self._apply()

    async def _apply(self) -> None:
        frames, self._frames, self._frame_bytes = self._frames, [], 0
        await run_blocking(self._draft.apply, map(layout.decode_changes, frames))

    def _report(self, size: int) -> None:
        counters = self._counters
        counters.downloaded_bytes += size
        if (now := time.monotonic()) >= self._next_report:
            self._next_report = now + _BETWEEN_REPORTS_SECONDS
            share = 100 * counters.downloaded_bytes // counters.download_bytes
            self._log.info("has downloaded %d%% of %s bytes", share, f"{counters.download_bytes:,}")
