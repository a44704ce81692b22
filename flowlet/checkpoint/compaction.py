"""What a copy of a store leaves out: the values that a journal has replaced, and every trace of a deleted key."""

import io
import pickle
import sys
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from flowlet.core.clock import Clock
from flowlet.core.errors import StepError
from flowlet.core.keys import KEY_GROUPS
from flowlet.state import codec
from flowlet.state.keyed import KeyedState
from flowlet.state.scope import Catalog, StateScope
from flowlet.store import addresses
from flowlet.store.image import StoreImage
from flowlet.store.link import unlinking

from .inspection import Chunks, Decode, journals, replay
from .manifest import StoredStep, read_manifest

_CHUNK_BYTES = 64 << 10


class Compaction:
    """The changes that leave an image's state as it is, and nothing else. Making one blocks.

    A journal has to be loaded for that. Unless `may_import`, the user's modules are not: newer code than the job's
    would store values in a form that the job cannot load.
    """

    def __init__(self, image: StoreImage, *, may_import: bool = True) -> None:
        self.changes = unlinking(image)
        # The steps with a journal that cannot be loaded, which stays as it is.
        self.skipped: set[str] = set()
        manifest = read_manifest(image)
        # A migration that no checkpoint followed has left converted copies there.
        if any(image.scan(unused := addresses.steps_from(manifest["next_step_id"]))):
            self.changes.clear(unused)
        for name, step in manifest["steps"].items():
            for prefix, chunks in journals(image, step):
                try:
                    self._rewrite(image, name, step, prefix, chunks, codec.decode if may_import else _without_imports)
                except (codec.UnloadableError, StepError):
                    self.skipped.add(name)

    def _rewrite(
        self, image: StoreImage, name: str, step: StoredStep, prefix: bytes, chunks: Chunks, decode: Decode
    ) -> None:
        journal = replay(chunks, name, decode)
        encoded = list(_in_chunks(journal.kept, name)) if journal.outdated else []
        state = KeyedState(StateScope(Catalog(name, step["id"], step["tables"]), range(KEY_GROUPS), Clock(), None))
        disk = state.table_at(*addresses.table_and_time(prefix)).disk
        hidden = chain(journal.kept, journal.deleted) if any(image.scan(disk.span())) else ()
        replaced = journal.addresses if journal.outdated else []
        for address in chain(replaced, filter(image.has, map(disk.address, hidden))):
            self.changes.delete(address)
        for number, data in enumerate(encoded):
            self.changes.put(prefix + number.to_bytes(8), data)


def _in_chunks(entries: dict[Any, Any], step: str) -> Iterator[bytes]:
    keys, values, size = iter(entries), iter(entries.values()), 1
    while piece := list(islice(keys, size)):
        data = codec.encode((piece, list(islice(values, size))), step, "state")
        size = max(1, min(4 * size, size * _CHUNK_BYTES // len(data)))
        yield data


class _WithoutImports(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module not in sys.modules and module.partition(".")[0] not in (*sys.stdlib_module_names, "flowlet"):
            raise ImportError(module)
        return super().find_class(module, name)


def _without_imports(data: bytes, step: str) -> Any:
    try:
        return _WithoutImports(io.BytesIO(data)).load()
    except Exception as error:
        raise codec.UnloadableError(step) from error
