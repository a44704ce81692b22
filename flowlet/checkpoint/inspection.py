"""Reads a stored checkpoint without a flow: what it holds, and whether it is whole."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from flowlet.state import codec
from flowlet.state.keyed import Slices
from flowlet.store import addresses
from flowlet.store.image import StoreImage
from flowlet.store.lmdb_file import damaged

from .manifest import Manifest, StoredStep, blobs_of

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


def positions(image: StoreImage, name: str, step: StoredStep) -> dict[str, Any]:
    return dict(codec.decode(data, name) for _, data in _section(image, step, addresses.POSITION))


def entries(image: StoreImage, name: str, step: StoredStep) -> Iterator[Entry]:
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
        yield from (entry(table, key, value) for key, value in kept.items())


def check_contents(image: StoreImage, manifest: Manifest) -> int:
    """Checks every entry, and that the manifest and the entries agree. Returns how many entries there are."""
    count = image.check()
    for number in blobs_of(manifest):
        image.require(addresses.blob(number))
    for name, step in manifest["steps"].items():
        if step["has_position"] and not any(_section(image, step, b"")):
            raise damaged(image.path, f"the entries of step {name!r} are missing")
    return count


def _section(image: StoreImage, step: StoredStep, section: bytes) -> Iterator[tuple[bytes, bytes]]:
    return image.scan(addresses.span_of(addresses.step(step["id"], section)))


def _table_of(address: bytes, step: StoredStep) -> tuple[int, int]:
    table_id, time = addresses.table_and_time(address)
    return table_id, time if step["tables"][table_id][1] == Slices.kind else 0
