"""What one run of a job knows of its store: the last manifest, and the changes that are not yet durable."""

from collections.abc import Collection

from flowlet.plan.planner import Plan
from flowlet.state.scope import Catalog
from flowlet.store.base import Store
from flowlet.store.changes import Changes

from .blobs import Blobs
from .fit import fit_to_plan
from .manifest import Manifest, blobs_of, read_manifest
from .options import Checkpoints


class CheckpointWriter:
    """Owns the last durable manifest, and the changes encoded since. They stay until a write succeeds.

    Making one fits the stored checkpoint to the plan, and raises StateError if it does not.
    """

    def __init__(self, store: Store, options: Checkpoints, plan: Plan, drop_state: Collection[str]) -> None:
        self.options = options
        self.store = store
        self.changes = Changes()
        self.manifest = manifest = read_manifest(store)
        self.blobs = Blobs(store, self.changes, blobs_of(manifest), manifest["next_blob"])
        self.plan = fit_to_plan(manifest, plan, drop_state, self.changes)
        self.catalogs = {name: self._catalog(name) for name in plan.steps}
        # Small values as last written, so that only those that change are written again.
        self._small_values: dict[bytes, bytes | None] = {}

    def get_small(self, address: bytes) -> bytes | None:
        value = self._small_values[address] = self.store.get(address)
        return value

    def put_small(self, address: bytes, value: bytes | None) -> None:
        if value != self._small_values.get(address):
            self._small_values[address] = value
            self.changes.delete(address) if value is None else self.changes.put(address, value)

    async def write(self, manifest: Manifest) -> None:
        """Makes the changes and their manifest durable, in one transaction."""
        await self.store.write(self.changes)
        self.changes.reset()
        self.manifest = manifest

    def _catalog(self, name: str) -> Catalog:
        stored = self.manifest["steps"].get(name)
        if stored is not None:
            return Catalog(name, stored["id"], [(table, kind) for table, kind in stored["tables"]])
        self.manifest["next_step_id"] += 1
        return Catalog(name, self.manifest["next_step_id"] - 1)
