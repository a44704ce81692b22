"""The bytes of the records, or of the results, that wait in an async step."""

from typing import Any

from flowlet.operators.base import Context

_MOST_UNMEASURED = 32


class Load:
    """It is never full with no more than `concurrency` items, so that the calls which were asked for can overlap."""

    def __init__(self, context: Context, concurrency: int) -> None:
        self.full = False
        self._sizer = context.new_sizer()
        self._concurrency = concurrency
        self._count = 0
        self._item_bytes = 0.0
        self._unmeasured: list[Any] = []
        self._measure_at = 1

    def add(self, item: Any) -> None:
        """Small items are measured several at a time, and count from then on."""
        self._unmeasured.append(item)
        if len(self._unmeasured) >= self._measure_at:
            items, self._unmeasured = self._unmeasured, []
            self.add_all(items)

    def add_all(self, items: list[Any]) -> None:
        if items:
            each = self._sizer.bytes_per_record(items)
            self._count += len(items)
            self._item_bytes += (each - self._item_bytes) * len(items) / self._count
            self._measure_at = min(_MOST_UNMEASURED, int(self._sizer.capacity_bytes / (8 * each + 1)))
            self._review()

    def remove(self, count: int) -> None:
        """Each is taken to be of average size."""
        if count > self._count:
            del self._unmeasured[: count - self._count]
        self._count = max(0, self._count - count)
        self._review()

    def _review(self) -> None:
        self.full = self._count > self._concurrency and self._count * self._item_bytes >= self._sizer.capacity_bytes
