"""State that the estimates have missed, such as rare large values. Only a checkpoint can tell how much there is."""

from math import inf

from flowlet.core.heap import Heap

# The heap moves by this much for many reasons.
_HEAP_NOISE_BYTES = 8 << 20
_LEAST_EXPECTED_BYTES = 1 << 20


class Unseen:
    """Guesses it in two ways: by how much the heap has grown, and by what recent checkpoints found for each record.

    The first notices a change at once. The second also covers values that reuse the memory of those that have left.
    The heap is known exactly only on Linux with glibc 2.33 or later. Elsewhere a burst may be noticed later.
    """

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        # The least that the heap and the known state have been since the last checkpoint, and the totals at that one.
        self._least_heap = self._least_known = inf
        self._records, self._missed = 0, 0.0
        # Sums over the intervals between checkpoints, in which each counts twice as much as the one before.
        self._recent_records = self._recent_missed = 0.0

    def guess(self, records: int, known_bytes: float, passing_bytes: float) -> float:
        """`passing_bytes` is growth of the heap that has another explanation."""
        heap = self._heap.in_use()
        self._least_heap, self._least_known = min(self._least_heap, heap), min(self._least_known, known_bytes)
        grown = heap - self._least_heap - (known_bytes - self._least_known) - passing_bytes - _HEAP_NOISE_BYTES
        expected = (records - self._records) * self._recent_missed / max(1, self._recent_records)
        return max(0, grown, expected if expected >= _LEAST_EXPECTED_BYTES else 0)

    def restart(self, records: int, missed_bytes: float) -> None:
        """After a checkpoint. Both are totals: the records that steps with state took, and the bytes missed."""
        self._recent_records = self._recent_records / 2 + records - self._records
        self._recent_missed = self._recent_missed / 2 + max(0, missed_bytes - self._missed)
        self._least_heap = self._least_known = inf
        self._records, self._missed = records, missed_bytes
