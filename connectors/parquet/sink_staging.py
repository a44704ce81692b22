"""Where committed rows wait, durably and unseen by readers, until a roll makes files of them.

The keys and their bytes are part of the stored format. They lie under `_flowlet/NAME/WORKER/`, which `ParquetSink.open`
names. N has 20 digits, and counts transactions from 1.

pieces/N        a line of JSON with the marker and the items' sizes, the items' IPC streams, and a CRC-32 of all that
rolls/N         a line of JSON with the `Roll` that begins at piece N, and then the columns as an IPC stream
done/N-MARKER   nothing: it says that the pieces up to N are in files, so any piece or roll up to N is void
drafts/         on a disk, files that are being written

The target's marker is that of the last piece after `done`, or else the percent-encoded one in `done`.

A start finishes a roll that a crash has cut short, and must write the same files. So these rules must never change:
how `_carry_out` cuts loads, the order in which `files_of` gives a load's files, and how `ParquetSink` names them.
"""

import json
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple
from urllib.parse import quote, unquote
from uuid import uuid4
from zlib import crc32

import anyio

from flowlet import ConnectorError, run_blocking

from ..objects import Bucket, RemoteFailure
from ..outages import Health, Outage
from ..typevars import R
from .sink_files import Item

_REQUESTS_AT_ONCE = 16
_BYTES_AT_ONCE = 16 << 20
_BYTES_ON_LOOP = 256 << 10
_CHECKSUM_BYTES = 4


class Target:
    """A bucket whose outages are waited out, once the sink has opened."""

    def __init__(self, bucket: Bucket, health: Health) -> None:
        self.name = bucket.name
        self._bucket, self._health = bucket, health
        self._patience = 0.0

    def wait_out_outages(self) -> None:
        self._patience = math.inf

    async def sizes(self, folder: str) -> dict[str, int]:
        return await self._persist(self._bucket.sizes, folder)

    async def get(self, key: str, size: int = 0) -> memoryview | None:
        return await self._persist(self._bucket.get, key, size)

    async def create(self, key: str, data: bytes) -> bool:
        return await self._persist(self._bucket.create, key, data)

    async def delete(self, keys: list[str]) -> None:
        await self._persist(self._bucket.delete, keys)

    async def _persist(self, request: Callable[..., Awaitable[R]], *arguments: Any) -> R:
        async def attempt() -> R:
            try:
                return await request(*arguments)
            except RemoteFailure as failure:
                raise Outage(str(failure)) from None

        return await self._health.persist(self.name, attempt, self._patience)


class Head(NamedTuple):
    """A piece's number, and its transaction's marker."""

    number: int
    marker: str | None


class Roll(NamedTuple):
    """All that decides which rows go into which file, apart from the pieces."""

    first: int
    last: int
    token: str
    max_bytes: int
    schema: bytes


class _Gone(Exception):
    """A piece is not there."""


class Staging:
    """Owns one worker's folder of pieces. Any number of copies of a job may use it at once, and stop anywhere.

    Each transaction is a piece with the next number. A roll is stored under its first piece's number before any
    file is written, so whoever carries it out writes the same files. An empty object in `done` then says how far the
    pieces are in files, and only after that is anything deleted. Nothing is ever overwritten.

    A slow copy can create a key again that has been deleted. So what was created counts only if `done`, when it is
    read afterwards, has not passed it.
    """

    def __init__(self, target: Target, folder: str) -> None:
        self.head = Head(0, None)
        self._target, self._folder = target, folder

    async def find_head(self) -> None:
        while True:
            last, done = max(await self._pieces(), default=0), await self._done()
            if last <= done.number:
                self.head = done
                return
            if (piece := await self._read(last)) is not None:
                self.head = Head(last, piece[0])
                return

    async def append(self, marker: str, items: list[Item], is_published: Callable[[str | None], bool]) -> None:
        piece = await _off_loop_if_large(sum(len(item.data) for item in items), _piece_of, marker, items)
        while not is_published(self.head.marker):
            number = self.head.number + 1
            created = await self._target.create(self._key("pieces", number), piece)
            if created and (await self._done()).number < number:
                self.head = Head(number, marker)
                return
            await self.find_head()

    async def waiting(self) -> AsyncIterator[list[Item]]:
        """The items of each piece that is there."""
        for number, size in sorted((await self._pieces()).items()):
            if (piece := await self._read(number, size)) is not None:
                yield piece[1]

    async def roll(
        self,
        max_bytes: int,
        schema: Callable[[], Awaitable[bytes]],
        write: Callable[[Roll, int, list[Item]], Awaitable[None]],
    ) -> None:
        """Has `write` make files of all pieces, in numbered loads of at most `max_bytes`, or of one item."""
        sizes = await self._pieces()
        last = max([self.head.number, *sizes])  # The listing alone would not show that the newest are lost.
        while (done := await self._done()).number < last:
            key = self._key("rolls", done.number + 1)
            if (stored := await self._target.get(key)) is None:
                header = {"last": last, "token": uuid4().hex[:12], "max_bytes": max_bytes}
                await self._target.create(key, _line(header) + await schema())
                stored = await self._target.get(key)
            if stored is None or await self._done() != done:
                continue
            fields, start = _header(stored)
            roll = Roll(done.number + 1, **fields, schema=bytes(stored[start:]))
            try:
                marker = await self._carry_out(roll, sizes, write)
            except _Gone as gone:
                if await self._done() == done:
                    raise ConnectorError(
                        f"{self._target.name}/{gone} is missing, and its rows are in no file: was it deleted? "
                        "Put it back, or give up the waiting rows by renaming the step and using drop_state"
                    ) from None
            else:
                await self._target.create(f"{self._key('done', roll.last)}-{quote(marker, safe='')}", b"")
        await self._clear_up_to(done.number)

    async def _carry_out(
        self, roll: Roll, sizes: dict[int, int], write: Callable[[Roll, int, list[Item]], Awaitable[None]]
    ) -> str:
        load: list[Item] = []
        loads = size = 0
        number, marker = roll.first, ""
        while number <= roll.last:
            ahead = range(number, min(number + _REQUESTS_AT_ONCE, roll.last + 1))
            totals = accumulate(sizes.get(each, _BYTES_AT_ONCE) for each in ahead)
            ahead = ahead[: max(1, sum(total <= _BYTES_AT_ONCE for total in totals))]
            for piece in await together(partial(self._read, each, sizes.get(each, 0)) for each in ahead):
                if piece is None:
                    raise _Gone(self._key("pieces", number))
                number, marker = number + 1, piece[0]
                for item in piece[1]:
                    if load and size + item.size > roll.max_bytes:
                        await write(roll, loads, load)
                        load, loads, size = [], loads + 1, 0
                    load.append(item)
                    size += item.size
        await write(roll, loads, load)
        return marker

    async def _clear_up_to(self, done: int) -> None:
        """The last object in `done` stays, for its number and its marker."""
        keys = []
        for key in await self._target.sizes(self._folder):
            kind, _, name = key.removeprefix(f"{self._folder}/").partition("/")
            if kind in ("pieces", "rolls", "done") and _number(name) <= done - (kind == "done"):
                keys.append(key)
        await self._target.delete(keys)

    async def _pieces(self) -> dict[int, int]:
        return {_number(key): size for key, size in (await self._target.sizes(f"{self._folder}/pieces")).items()}

    async def _done(self) -> Head:
        keys = await self._target.sizes(f"{self._folder}/done")
        heads = [Head(_number(key), unquote(key.rpartition("/")[2].partition("-")[2])) for key in keys]
        return max((head for head in heads if head.number), default=Head(0, None))

    async def _read(self, number: int, size: int = 0) -> tuple[str, list[Item]] | None:
        if (data := await self._target.get(key := self._key("pieces", number), size)) is None:
            return None
        if await _off_loop_if_large(len(data), _checksum, [data[:-_CHECKSUM_BYTES]]) != data[-_CHECKSUM_BYTES:]:
            raise ConnectorError(f"{self._target.name}/{key} is damaged")
        header, start = _header(data)
        items = []
        for length, item_size, partition_by in header["items"]:
            items.append(Item(data[start : (start := start + length)], item_size, tuple(partition_by)))
        return header["marker"], items

    def _key(self, kind: str, number: int) -> str:
        return f"{self._folder}/{kind}/{number:020}"


async def together(requests: Iterable[Callable[[], Awaitable[R]]]) -> list[R]:
    """Makes a few at a time, and gives their results in order."""
    numbered, results = enumerate(requests), {}

    async def work() -> None:
        for index, request in numbered:
            results[index] = await request()

    async with anyio.create_task_group() as group:
        for _ in range(_REQUESTS_AT_ONCE):
            group.start_soon(work)
    return [results[index] for index in range(len(results))]


def _number(key: str) -> int:
    """0 for what is not the sink's, such as a file manager's notes."""
    digits = key.rpartition("/")[2].partition("-")[0]
    return int(digits) if digits.isdecimal() else 0


async def _off_loop_if_large(size: int, fn: Callable[..., R], *arguments: Any) -> R:
    """A trickle's pieces are not worth a thread each."""
    return await run_blocking(fn, *arguments) if size > _BYTES_ON_LOOP else fn(*arguments)


def _piece_of(marker: str, items: list[Item]) -> bytes:
    header = {"marker": marker, "items": [(len(item.data), item.size, item.partition_by) for item in items]}
    parts = [_line(header), *(item.data for item in items)]
    return b"".join([*parts, _checksum(parts)])


def _checksum(parts: list[bytes | memoryview]) -> bytes:
    """LZ4's own covers neither the columns' names and types nor the counts of rows."""
    return reduce(lambda crc, part: crc32(part, crc), parts, 0).to_bytes(_CHECKSUM_BYTES)


def _line(header: dict[str, Any]) -> bytes:
    return json.dumps(header).encode() + b"\n"


def _header(data: memoryview) -> tuple[Any, int]:
    """Copies none of the rest, which would hold up the event loop."""
    line = re.match(rb".*\n", data)
    return json.loads(line[0] if line else b""), line.end() if line else 0
