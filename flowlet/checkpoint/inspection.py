"""Reads a stored checkpoint without a flow: what it holds, and whether it is whole."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from flowlet.core.errors import StateError
from flowlet.state import codec
from flowlet.state.keyed import Slices
from flowlet.store import addresses
from flowlet.store.image import StoreImage
from flowlet.store.lmdb_file import RESTORE

from .manifest import Manifest, StoredStep, blobs_of


class Entry(NamedTuple):
    table: str
    # The end of the window or slice, for state that is filed by time.
    time_ms: int | None
    key: Any
    value: Any


def stored_bytes(image: StoreImage, step: StoredStep) -> int:
    return sum(len(address) + len(value) for address, value in _section(image, step, b""))


def positions(image: StoreImage, name: str, step: StoredStep) -> dict[str, Any]:
    return dict(codec.decode(data, name) for _, data in _section(image, step, addresses.POSITION))


def entries(image: StoreImage, name: str, step: StoredStep) -> Iterator[Entry]:
    """Only the journals are held in memory, and they fit in the job's cache."""
    in_memory: dict[tuple[int, int], dict[Any, Any]] = {}
    deleted: set[tuple[tuple[int, int], Any]] = set()
    for address, data in _section(image, step, addresses.JOURNAL):
        table = _table_of(address, step)
        keys, values = codec.decode(data, name)
        if values is None:
            deleted.update((table, key) for key in keys)
            for key in keys:
                in_memory.get(table, {}).pop(key, None)
        else:
            in_memory.setdefault(table, {}).update(zip(keys, values))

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
    """Checks every checksum, and that the manifest and the entries agree. Returns how many entries there are."""
    count = sum(1 for _ in image.scan())
    for number in blobs_of(manifest):
        image.require(addresses.blob(number))
    for name, step in manifest["steps"].items():
        if step["has_position"] and not any(_section(image, step, b"")):
            raise StateError(f"{image.path} is damaged: the entries of step {name!r} are missing. {RESTORE}")
    return count


def _section(image: StoreImage, step: StoredStep, section: bytes) -> Iterator[tuple[bytes, bytes]]:
    return image.scan(addresses.span_of(addresses.step(step["id"], section)))


def _table_of(address: bytes, step: StoredStep) -> tuple[int, int]:
    table_id, time = addresses.table_and_time(address)
    return table_id, time if step["tables"][table_id][1] == Slices.kind else 0
