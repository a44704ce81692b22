"""The same job with one more sink, so slow that every queue before it fills."""

import asyncio
from typing import Any

from flowlet import Sink

from .job import flow, hourly

__all__ = ["flow"]

ROWS_PER_SECOND = 2000


class SlowSink(Sink[Any]):
    async def write(self, records: list[Any]) -> None:
        await asyncio.sleep(len(records) / ROWS_PER_SECOND)


hourly.sink(SlowSink(), name="slow")
