"""What one run of a job knows of its store: the last manifest, and the changes that are not yet durable."""

from collections.abc import Collection
from weakref import WeakKeyDictionary

from flowlet.core.batch import Batch
from flowlet.core.errors import StateError
from flowlet.core.frame import batch_from_stored
from flowlet.delivery.outbox import EncodedBatch
from flowlet.plan.planner import Plan
from flowlet.state import codec
from flowlet.state.scope import Catalog
from flowlet.store import addresses
from flowlet.store.base import Changes, Store

from .fit import judge
from .manifest import Manifest, StoredBatch, blobs_of, encode_manifest, needs_its_workers, only_a_part, read_manifest
from .options import Checkpoints
from .verdicts import refuse


class Blobs:
    """Numbers the stored batches. One that is still the same object as at the last checkpoint is not stored again."""

    def __init__(self, store: Store, changes: Changes, existing: set[int], next_number: int) -> None:
        self.next_number = next_number
        self._store = store
        self._changes = changes
        self._existing = existing
        self._numbers: WeakKeyDictionary[Batch, int] = WeakKeyDictionary()

    def put_batch(self, batch: Batch, step: str) -> StoredBatch:
        if batch not in self._numbers:
            self._numbers[batch] = self._put(codec.encode(batch.to_stored(), step, "records"))
        return StoredBatch(blob=self._numbers[batch], records=len(batch))

    def put_output(self, batch: EncodedBatch) -> StoredBatch:
        return StoredBatch(blob=batch.store_once(self._put), records=batch.records)

    def get_batch(self, stored: StoredBatch, step: str) -> Batch:
        batch = batch_from_stored(codec.decode(self._store.require(addresses.blob(stored["blob"])), step))
        self._numbers[batch] = stored["blob"]
        return batch

    def get_output(self, stored: StoredBatch) -> EncodedBatch:
        return EncodedBatch(self._store.require(addresses.blob(stored["blob"])), stored["records"], stored["blob"])

    def keep_only(self, numbers: set[int]) -> None:
        for number in self._existing - numbers:
            self._changes.delete(addresses.blob(number))
        self._existing = numbers
        self._numbers = WeakKeyDictionary({batch: kept for batch, kept in self._numbers.items() if kept in numbers})

    def _put(self, data: bytes) -> int:
        self._changes.put(addresses.blob(self.next_number), data)
        self._existing.add(self.next_number)
        self.next_number += 1
        return self.next_number - 1


class CheckpointWriter:
    """Owns the last durable manifest, and the changes encoded since. They stay until a write succeeds.

    Making one fits the stored checkpoint to the plan, and raises StateError if that cannot be done. What that
    changes becomes durable with the first checkpoint, all at once.
    """

    def __init__(
        self, store: Store, options: Checkpoints, plan: Plan, drop_state: Collection[str], rewind_ms: int | None = None
    ) -> None:
        self.options = options
        self.store = store
        self.changes = Changes()
        manifest = read_manifest(store)
        if layout := manifest.get("layout"):
            raise StateError(needs_its_workers(layout))
        if manifest.get("worker") not in (None, [plan.graph.share.worker, plan.graph.share.workers]):
            raise StateError(only_a_part(manifest, store.path.parent))
        self.blobs = Blobs(store, self.changes, blobs_of(manifest), manifest["next_blob"])
        self.fit = fit = judge(manifest, store, plan, drop_state, rewind_ms)
        refuse(fit.refusals)
        self.plan, self.manifest = fit.plan, fit.manifest
        for name in manifest["steps"].keys() - self.manifest["steps"].keys():
            self.changes.clear(addresses.span_of(addresses.step(manifest["steps"][name]["id"])))
        self.catalogs = {name: self._catalog(name) for name in plan.steps}
        # Small values as last written, so that only those that change are written again.
        self._small_values: dict[bytes, bytes | None] = {}
        self._packets: dict[tuple[str, int], range] = {}

    def get_small(self, address: bytes) -> bytes | None:
        value = self._small_values[address] = self.store.get(address)
        return value

    def put_small(self, address: bytes, value: bytes | None) -> None:
        if value != self._small_values.get(address):
            self._small_values[address] = value
            self.changes.delete(address) if value is None else self.changes.put(address, value)

    def get_packets(self, step: str, peer: int, numbers: range) -> list[bytes]:
        self._packets[step, peer] = numbers
        return [self.store.require(addresses.packet(self.catalogs[step].step_id, peer, each)) for each in numbers]

    def put_packets(self, step: str, peer: int, first: int, packets: list[bytes]) -> None:
        """Puts those that are new, and deletes those before the first."""
        step_id, stored = self.catalogs[step].step_id, self._packets.get((step, peer), range(0))
        for number in range(stored.start, min(first, stored.stop)):
            self.changes.delete(addresses.packet(step_id, peer, number))
        for number in range(max(first, stored.stop), first + len(packets)):
            self.changes.put(addresses.packet(step_id, peer, number), packets[number - first])
        self._packets[step, peer] = range(first, first + len(packets))

    async def write(self, manifest: Manifest) -> None:
        """Makes the changes and their manifest durable, in one transaction."""
        self.blobs.keep_only(blobs_of(manifest))
        self.changes.put(addresses.MANIFEST, encode_manifest(manifest))
        await self.store.write(self.changes)
        self.changes.reset()
        self.manifest = manifest

    def _catalog(self, name: str) -> Catalog:
        stored = self.manifest["steps"].get(name)
        if stored is not None:
            return Catalog(name, stored["id"], [(table, kind) for table, kind in stored["tables"]])
        self.manifest["next_step_id"] += 1
        return Catalog(name, self.manifest["next_step_id"] - 1)
