"""Reads a stored checkpoint without a flow: what it holds, and whether it is whole."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from flowlet.core.errors import StateError
from flowlet.core.share import Share
from flowlet.runtime.exchanges import mismatch
from flowlet.state import codec
from flowlet.state.keyed import Slices
from flowlet.state.kinds import BroadcastTable
from flowlet.store import addresses
from flowlet.store.image import StoreImage
from flowlet.store.lmdb_file import damaged

from .manifest import Manifest, StoredStep, blobs_of, positions_in, read_manifest

Chunks = Iterator[tuple[bytes, bytes]]
Decode = Callable[[bytes, str], Any]


class Entry(NamedTuple):
    table: str
    # The end of the window or slice, for state that is filed by time.
    time_ms: int | None
    key: Any
    value: Any


class Replayed(NamedTuple):
    """What a journal comes to. Both its kept and its deleted keys hide what the disk has under them."""

    addresses: list[bytes]
    kept: dict[Any, Any]
    deleted: set[Any]
    # Whether it also holds values that were replaced, or keys that were deleted.
    outdated: bool


def journals(image: StoreImage, step: StoredStep) -> Iterator[tuple[bytes, Chunks]]:
    """Each of a step's journals, by the address of its chunks without their number."""
    return groupby(_section(image, step, addresses.JOURNAL), lambda chunk: chunk[0][:-8])


def replay(chunks: Chunks, step: str, decode: Decode = codec.decode) -> Replayed:
    read, written = [], 0
    kept: dict[Any, Any] = {}
    deleted: set[Any] = set()
    for address, data in chunks:
        read.append(address)
        keys, values = decode(data, step)
        written += len(keys)
        if values is None:
            deleted.update(keys)
            for key in keys:
                kept.pop(key, None)
        else:
            kept.update(zip(keys, values))
    return Replayed(read, kept, deleted, outdated=written > len(kept))


def stored_bytes(image: StoreImage, step: StoredStep) -> int:
    return sum(len(address) + len(value) for address, value in _section(image, step, b""))


def entries(image: StoreImage, name: str, step: StoredStep, *, broadcast: bool = True) -> Iterator[Entry]:
    """Only the journals are held in memory, and they fit in the job's cache."""
    in_memory: dict[tuple[int, int], dict[Any, Any]] = {}
    deleted: set[tuple[tuple[int, int], Any]] = set()
    for prefix, chunks in journals(image, step):
        table, journal = _table_of(prefix, step), replay(chunks, name)
        in_memory.setdefault(table, {}).update(journal.kept)
        deleted.update((table, key) for key in journal.deleted)

    def entry(table: tuple[int, int], key: Any, value: Any) -> Entry:
        table_name, kind = step["tables"][table[0]]
        return Entry(table_name, table[1] if kind == Slices.kind else None, key, value)

    for address, data in _section(image, step, addresses.COLD):
        table = _table_of(address, step)
        key, value = codec.decode(data, name)
        if key not in in_memory.get(table, ()) and (table, key) not in deleted:
            yield entry(table, key, value)
    for table, kept in in_memory.items():
        if broadcast or step["tables"][table[0]][1] != BroadcastTable.kind:
            yield from (entry(table, key, value) for key, value in kept.items())


def check_contents(image: StoreImage, manifest: Manifest) -> int:
    """Checks every entry, and that the manifest and the entries agree. Returns how many entries there are."""
    count = image.check()
    for number in blobs_of(manifest):
        image.require(addresses.blob(number))
    for name, step in manifest["steps"].items():
        if step["has_position"] and not any(_section(image, step, b"")):
            raise damaged(image.path, f"the entries of step {name!r} are missing")
        for end in step.get("outgoing", ()):
            for number in range(end["first"], end["next"]):
                image.require(addresses.packet(step["id"], end["peer"], number))
    return count


class Part(NamedTuple):
    image: StoreImage
    manifest: Manifest


class StoredJob:
    """A job's own store and those of its workers, if it has any, read as one."""

    def __init__(self, root: StoreImage, workers: Sequence[StoreImage]) -> None:
        self.root, self.images = root, [root, *workers]
        self._own = read_manifest(root)
        self.layout = self._own.get("layout")
        # The stores that hold its state, by worker.
        self.parts = [Part(image, read_manifest(image)) for image in workers or [root]]
        self.kinds = {name: step["kind"] for _, each in self.parts for name, step in each["steps"].items()}
        self.finished = all(each["finished"] for _, each in self.parts)
        self.draining = self.layout is not None and self.layout["draining"]
        for worker, (image, manifest) in enumerate(self.parts):
            expected = [worker, len(self.parts)]
            if manifest["store_id"] != self._own["store_id"] or manifest.get("worker", expected) != expected:
                raise StateError(f"{image.path} is not the store of this job's worker {worker}. Put the right one back")

    def having(self, name: str) -> list[Part]:
        return [part for part in self.parts if name in part.manifest["steps"]]

    def positions(self, name: str) -> Iterator[tuple[int, str, Any]]:
        """Each split with the worker that reads it. The others may have an outdated position of it."""
        share = Share(0, len(self.parts), self.layout["dealt"] if self.layout else {})
        for worker, (image, manifest) in enumerate(self.parts):
            if (step := manifest["steps"].get(name)) is not None and step["subtasks"]:
                for split, position in positions_in(image, name, step):
                    if "divided" not in step or share.owner(name, split) == worker:
                        yield worker, split, position

    def entries(self, name: str) -> Iterator[Entry]:
        """Every worker has all of the broadcast state, which comes once."""
        for rank, (image, manifest) in enumerate(self.having(name)):
            yield from entries(image, name, manifest["steps"][name], broadcast=not rank)

    def packet_sizes(self, name: str) -> list[int]:
        """Of those in an exchange that their receiver's checkpoint does not have."""
        sizes = []
        for sender, receiver, sent, taken in self._routes(name):
            image, manifest = self.parts[sender]
            for number in range(max(sent.start, taken), sent.stop):
                sizes.append(len(image.require(addresses.packet(manifest["steps"][name]["id"], receiver, number))))
        return sizes

    def check(self, *, of_one_moment: bool) -> int:
        """Checks every store, and that both ends of each exchange agree. Returns how many entries there are."""
        count = sum(check_contents(image, read_manifest(image)) for image in self.images)
        for name in self.kinds if of_one_moment else ():
            for sender, receiver, sent, taken in self._routes(name):
                if not sent.start <= taken <= sent.stop:
                    raise mismatch(name, receiver, sender) if taken < sent.start else mismatch(name, sender, receiver)
        return count

    def _routes(self, name: str) -> Iterator[tuple[int, int, range, int]]:
        """A sender, a receiver, the packets that the one keeps, and the number that the other has come to."""
        sent: dict[tuple[int, int], range] = {}
        taken: dict[tuple[int, int], int] = {}
        for worker, (_, manifest) in enumerate(self.parts):
            if (step := manifest["steps"].get(name)) is not None:
                sent |= {(worker, end["peer"]): range(end["first"], end["next"]) for end in step.get("outgoing", ())}
                taken |= {(end["peer"], worker): end["next"] for end in step.get("incoming", ())}
        return ((*route, sent.get(route, range(0)), taken.get(route, 0)) for route in sorted({*sent, *taken}))


def _section(image: StoreImage, step: StoredStep, section: bytes) -> Iterator[tuple[bytes, bytes]]:
    return image.scan(addresses.span_of(addresses.step(step["id"], section)))


def _table_of(address: bytes, step: StoredStep) -> tuple[int, int]:
    table_id, time = addresses.table_and_time(address)
    return table_id, time if step["tables"][table_id][1] == Slices.kind else 0
