"""Parquet files that are half read, frames in flight, and rows that wait in the targets of two ParquetSinks.

One sink has pieces behind files that are done. The other was killed halfway through a roll.
"""

from datetime import UTC, datetime

import polars as pl

from flowlet import EventTime, agg, windows
from flowlet.connectors.parquet import ParquetSink, ParquetSource

from .parts import AGES, Base, die, settle, stall
from .records import spelt

ROWS = 400
SIZES = {"batch_size": 8, "capacity": 16, "capacity_bytes": 1000}
# A file in the place of this partition's folder stops the roll.
BLOCKED = "rolling/shop=late"


def write_inputs(folder, *days):
    for day in days:
        numbers = {"first": range(4), "second": range(4, ROWS)}[day]
        (path := folder / f"in/day={day}/rows.parquet").parent.mkdir(parents=True)
        columns = {
            "n": numbers,
            "at": [datetime.fromtimestamp(number, UTC) for number in numbers],
            "shop": ["late" if number > 20 and number % 7 == 0 else "abc"[number % 3] for number in numbers],
            "unread": [number / 4 for number in numbers],
        }
        pl.DataFrame(columns).write_parquet(path, row_group_size=20)


class Program(Base):
    def __init__(self, folder, follow=False):
        super().__init__(folder)
        rows = self.flow.source(ParquetSource(folder / "in", follow=follow), time=EventTime("at", delay=5), name="rows")
        chosen = rows.select(pl.col("n"), pl.col("shop"), pl.col("day"), pl.col("at"), name="chosen")
        figures = agg.Fields(count=agg.Count(), sum=agg.Sum("n"), mean=agg.Mean("n"), most=agg.Max("n"))
        tens = chosen.key_by("shop", name="shops").window(windows.Tumbling(10)).aggregate(figures, name="tens")
        self.publish({"tens": tens})
        self.waiting = ParquetSink(folder / "waiting", partition_by="shop", roll=AGES)
        chosen.sink(self.waiting, name="waiting")
        # It gets nothing of the first file, and so has yet to fix its columns.
        later = chosen.filter(pl.col("day") == "second", name="later")
        later.sink(ParquetSink(folder / "rolling", partition_by="shop", roll=AGES, max_bytes=600), name="rolling")

    async def leave(self):
        write_inputs(self.folder, "first")
        async with Program(self.folder, follow=True).job() as job:
            await settle(job)
        write_inputs(self.folder, "second")
        (blocked := self.folder / BLOCKED).parent.mkdir(exist_ok=True)
        blocked.touch()
        self.gate.passes = 0
        async with self.job(SIZES) as job:
            for stage in range(4):
                self.gate.passes = 8
                await settle(job)
                if stage == 2:
                    stall(self.waiting)
                await job.checkpoint()
                await settle(job)
            blocked.unlink()
            die()

    async def never_stop(self):
        write_inputs(self.folder, "first", "second")
        return await super().never_stop()

    def result(self):
        lines = super().result()
        for sink in ("waiting", "rolling"):
            for path in (self.folder / sink).rglob("*.parquet"):
                rows = pl.read_parquet(path, hive_partitioning=False).rows(named=True)
                lines += [f"{sink} | {path.parent.name} | {spelt(row)}" for row in rows]
        return sorted(lines)
