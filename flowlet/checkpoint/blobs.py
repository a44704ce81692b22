"""Batches in the store: those in flight, and pending output."""

from weakref import WeakKeyDictionary

from flowlet.core.batch import Batch
from flowlet.delivery.outbox import EncodedBatch
from flowlet.state import codec
from flowlet.store import addresses
from flowlet.store.base import Store
from flowlet.store.changes import Changes

from .manifest import StoredBatch


class Blobs:
    """Numbers the stored batches. One that is still the same object as at the last checkpoint is not stored again."""

    def __init__(self, store: Store, changes: Changes, existing: set[int], next_number: int) -> None:
        self.next_number = next_number
        self._store = store
        self._changes = changes
        self._existing = existing
        self._numbers: WeakKeyDictionary[Batch | EncodedBatch, int] = WeakKeyDictionary()

    def put(self, batch: Batch | EncodedBatch, step: str) -> StoredBatch:
        if batch not in self._numbers:
            data = codec.encode(batch.to_stored(), step, "records") if isinstance(batch, Batch) else batch.data
            self._changes.put(addresses.blob(self.next_number), data)
            self._existing.add(self.next_number)
            self._numbers[batch] = self.next_number
            self.next_number += 1
        return StoredBatch(blob=self._numbers[batch], records=len(batch) if isinstance(batch, Batch) else batch.records)

    def get_batch(self, stored: StoredBatch, step: str) -> Batch:
        batch = Batch.from_stored(codec.decode(self._store.require(addresses.blob(stored["blob"])), step))
        self._numbers[batch] = stored["blob"]
        return batch

    def get_output(self, stored: StoredBatch) -> EncodedBatch:
        batch = EncodedBatch(self._store.require(addresses.blob(stored["blob"])), stored["records"])
        self._numbers[batch] = stored["blob"]
        return batch

    def keep_only(self, numbers: set[int]) -> None:
        for number in self._existing - numbers:
            self._changes.delete(addresses.blob(number))
        self._existing = numbers
        self._numbers = WeakKeyDictionary({batch: kept for batch, kept in self._numbers.items() if kept in numbers})
