"""Which file is read next."""

import heapq
import math
from collections.abc import Iterable

from flowlet import SourceContext


class FileQueue:
    """With event time the split that is furthest behind, and without it the first that was given."""

    def __init__(self, splits: Iterable[str], context: SourceContext) -> None:
        self._context = context
        self._heap = [(-math.inf, place, split) for place, split in enumerate(splits)]

    def __bool__(self) -> bool:
        return bool(self._heap)

    def first(self) -> str:
        """Watermarks only rise, so the first entry is right once it is up to date."""
        while True:
            known, place, split = self._heap[0]
            watermark = self._context.watermark_ms(split)
            if watermark is None or watermark <= known:
                return split
            heapq.heapreplace(self._heap, (watermark, place, split))

    def remove_first(self) -> None:
        heapq.heappop(self._heap)
