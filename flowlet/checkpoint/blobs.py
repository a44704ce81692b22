"""Batches in the store: those in flight, and pending output."""

from flowlet.core.batch import Batch
from flowlet.state import codec
from flowlet.store import addresses
from flowlet.store.base import Store
from flowlet.store.changes import Changes

from .manifest import StoredBatch


class Blobs:
    def __init__(self, store: Store, changes: Changes, existing: set[int], next_number: int) -> None:
        self.next_number = next_number
        self._store = store
        self._changes = changes
        self._existing = existing
        # By id(). Holding the batch keeps its id from being reused.
        self._unmoved: dict[int, tuple[Batch, int]] = {}

    def put(self, data: bytes) -> int:
        number = self.next_number
        self.next_number += 1
        self._existing.add(number)
        self._changes.put(addresses.blob(number), data)
        return number

    def get(self, number: int) -> bytes:
        return self._store.require(addresses.blob(number))

    def put_batch(self, batch: Batch, step: str) -> StoredBatch:
        """A batch that has not moved since the last checkpoint is not encoded again."""
        if id(batch) not in self._unmoved:
            self._unmoved[id(batch)] = batch, self.put(codec.encode(batch.to_stored(), step, "records"))
        return StoredBatch(blob=self._unmoved[id(batch)][1], records=len(batch))

    def get_batch(self, stored: StoredBatch, step: str) -> Batch:
        batch = Batch.from_stored(codec.decode(self.get(stored["blob"]), step))
        self._unmoved[id(batch)] = batch, stored["blob"]
        return batch

    def keep_only(self, numbers: set[int]) -> None:
        for number in self._existing - numbers:
            self._changes.delete(addresses.blob(number))
        self._existing = numbers
        self._unmoved = {key: entry for key, entry in self._unmoved.items() if entry[1] in numbers}
