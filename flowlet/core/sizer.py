"""The bytes of the records that pass one place, at next to no cost while they are small or alike."""

from typing import Any

from .footprint import footprint, spread
from .heap import Heap, SteadyHeap

CAPACITY_BYTES = 16 << 20

# How many objects of each level are measured, in a whole batch and in a probe of one record.
_EFFORT, _PROBE_EFFORT = 16_384, 128
_BATCHES_PER_PROBE = 8
_PROBES_PER_CAPACITY = 8
# After so many probes in a row have found small records, a batch counts for less. A leap of the heap is still seen.
_CALM_PROBES, _SMALL_BYTES, _CALM_SHARE = 16, 1024, 0.25
# How many records are measured at the start, after the heap has leapt, and after a surprise.
_FIRST_RECORDS, _RECORDS_PER_LEAP, _RECORDS_PER_SURPRISE = 300, 1024, 16_384
# Large records take long to measure, so these many bytes count as one more of them.
_BYTES_PER_RECORD = 8192
_SURPRISES_PER_CAPACITY = 32
# A leap is growth by so much, in the time that it takes to fill the channel twice. Slower growth is not its doing.
_LEAP_BYTES = 16 << 20
# Differences that are smaller mean nothing.
_SLACK_BYTES = 512
# After records that are made of more objects than this, it rests for a batch for every so many of those.
_INTRICATE_OBJECTS = 256
_OBJECTS_PER_REST = 32


class Sizer:
    """Takes records to be like the last ones that it measured, and checks that on a single one now and then.

    It measures whole batches at the start, when a probe disagrees, and when the heap has leapt. Once a batch has
    been much larger than expected it goes on doing so, because a probe seldom hits a rare large record.
    """

    def __init__(self, capacity: int, capacity_bytes: int = CAPACITY_BYTES, heap: Heap | None = None) -> None:
        self.capacity_bytes = capacity_bytes
        self._heap = heap or SteadyHeap()
        self._leap_records = 2 * capacity
        # The heap's size at the start of that time, and how many records are left of it.
        self._heap_was = self._leap_records_left = 0
        self._usual = self._largest_probe = 0.0
        self._to_measure: float = _FIRST_RECORDS
        self._probes = self._calm_probes = self._resting = 0
        # The last record, if it was large. What the next ones share with it, such as a model, costs them nothing.
        self._previous: list[Any] = []
        # What has passed since the last probe or measurement.
        self._batches = self._bytes = 0.0

    def bytes_per_record(self, records: list[Any]) -> float:
        heap = self._heap.size()
        if self._heap_was and heap > self._heap_was + _LEAP_BYTES:
            self._to_measure = max(self._to_measure, _RECORDS_PER_LEAP)
            self._leap_records_left = self._resting = 0
        if self._leap_records_left <= 0 or heap < self._heap_was:
            self._heap_was, self._leap_records_left = heap, self._leap_records
        self._leap_records_left -= len(records)
        if self._resting:
            self._resting -= 1
            return self._usual
        if self._to_measure <= 0:
            share = 1 if self._calm_probes < _CALM_PROBES else _CALM_SHARE
            self._batches += share
            self._bytes += share * self._usual * len(records)
            if self._batches < _BATCHES_PER_PROBE and self._bytes * _PROBES_PER_CAPACITY < self.capacity_bytes:
                return self._usual
            self._batches = self._bytes = 0.0
            if self._probe_agrees(records):
                self._calm_probes += self._usual < _SMALL_BYTES
                return self._usual
        return self._measure(records)

    def _probe_agrees(self, records: list[Any]) -> bool:
        self._probes += 1
        [index] = spread(1, len(records), self._probes)
        size, largest = self._footprint([records[index]], _PROBE_EFFORT, set()), self._largest_probe
        # Not against the usual size alone, which is less if the records share an object.
        self._largest_probe = max(size, 0.9 * largest)
        return self._usual / 4 - _SLACK_BYTES <= size <= 2 * max(largest, self._usual) + _SLACK_BYTES

    def _measure(self, records: list[Any]) -> float:
        seen: set[int] = set()
        shared = footprint(self._previous, _EFFORT, seen)
        count, size = len(records), self._footprint(records, _EFFORT, seen)
        notable = self.capacity_bytes / _SURPRISES_PER_CAPACITY
        self._previous = records[-1:] if max(shared, size / count) > notable else []
        self._to_measure -= count + size / _BYTES_PER_RECORD
        if size > 2 * self._usual * count + notable:
            self._to_measure = _RECORDS_PER_SURPRISE
        self._usual, self._calm_probes = size / count, 0
        return self._usual

    def _footprint(self, records: list[Any], effort: int, seen: set[int]) -> float:
        size = footprint(records, effort, seen)
        if len(seen) > _INTRICATE_OBJECTS * len(records):
            self._resting = len(seen) // _OBJECTS_PER_REST
        return size
