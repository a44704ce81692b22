"""The row path is the specification: frames give the same results, late records and dead letters."""

import math
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from random import Random

import polars as pl
import pytest

from flowlet import Checkpoints, EventTime, Flow, Job, JobError, agg, windows
from tests.checkpoints.parts import Marked, stored
from tests.frames.parts import Pieces, exactly
from tests.helpers import crash, rounds

START = datetime(2024, 3, 30, 20, tzinfo=UTC)
FLOATS = [0.25, -1.5, 1e6, 0.0, -0.0, math.inf, math.nan, None]
VALUES = {
    pl.Int64: [1, -7, 0, 2**62, 2**63 - 1, -(2**63), None],
    pl.Int8: [127, 126, -128, None],
    pl.UInt64: [2**64 - 1, 3],
    pl.Int128: [2**126, 5, None],
    pl.Float64: FLOATS,
    pl.Float32: [0.25, 2.0**24, 1.0, None],
    pl.Decimal(9, 2): [Decimal("9999999.99"), Decimal("-0.10"), None],
    pl.Decimal(38, 0): [Decimal(10**37 + 1), Decimal(1)],
    pl.Boolean: [True, False, None],
    pl.String: ["a", "b", None],
    pl.Null: [None],
}
KEYS = {
    pl.Int64: [1, 2, 3, -(2**63), None],
    pl.String: ["a", "", "é", None],
    pl.Categorical: ["x", "y"],
    pl.Float64: [0.0, -0.0, 1.5, math.nan, None],
    pl.Datetime("us"): [datetime(2024, 1, 1), None],
    pl.Date: [START.date(), None],
    pl.List(pl.Int64): [[1], None],
}


def times_in(random, seconds):
    """A column, and the options of EventTime that read it."""
    moments = [None if second is None else START + timedelta(seconds=second) for second in seconds]
    column = pl.Series(moments, dtype=pl.Datetime("us", "UTC"))
    return random.choice(
        [
            (column.dt.epoch("ms"), {"unit": "ms"}),
            (column.dt.epoch("ns"), {"unit": "ns"}),
            (column.dt.epoch("s").cast(pl.Int32), {"unit": "s"}),
            (column.dt.epoch("ms") / 1000, {"unit": "s"}),
            (column.dt.convert_time_zone("Asia/Tokyo").dt.cast_time_unit("ns"), {}),
            (column.dt.replace_time_zone(None), {"tz": random.choice(["UTC", "Europe/Paris"])}),
            (column.dt.to_string("%+"), {}),
        ]
    )


class Case:
    def __init__(self, seed):
        random = self.random = Random(seed)
        size, step = random.choice([5, 60, 400]), random.choice([0.05, 1, 1, 900])
        seconds = [step * (n - random.choice([0, 0, 1, 4, 40]) * random.random()) for n in range(size)]
        if random.random() < 0.3:
            seconds[random.randrange(size)] = None
        times, self.time_options = times_in(random, seconds)
        self.time_options["delay"] = step * random.choice([0, 3])

        def column(choices):
            dtype = random.choice(list(choices))
            return pl.Series(
                random.choices(random.sample(choices[dtype], k=len(choices[dtype]))[:4], k=size), dtype=dtype
            )

        texts = random.choices(["1", "2", "30", None, "x"], [9, 9, 9, 1, random.choice([0, 1])], k=size)
        columns = {"n": range(size), "at": times, "key": column(KEYS), "value": column(VALUES)}
        self.table = pl.DataFrame(columns | {"text": pl.Series(texts, dtype=pl.String)})
        self.table = self.table.with_columns(inner=pl.struct("value"))
        width = max(step, 0.1) * random.choice([1, 7, 30])
        assigners = [windows.Tumbling(width), windows.Sliding(3 * width, every=random.choice([1, 2]) * width)]
        self.assigner = random.choice(assigners + [windows.Tumbling(86_400, tz="Europe/Paris")] * (step > 1))
        parts = {kind.__name__: kind("value") for kind in (agg.Sum, agg.Min, agg.Max, agg.Mean)} | {"n": agg.Count()}
        self.aggregator = random.choice([*parts.values(), agg.Fields(**parts), agg.Sum("number")])
        self.keyed, self.parallelism = random.random() < 0.8, random.choice([1, 1, 3])
        self.functions = random.random() < 0.2

    def flow(self, source, sinks):
        flow = Flow("test", on_error="dead_letter")
        time = EventTime((lambda row: row["at"]) if self.functions else "at", **self.time_options)
        stream = flow.source(source, time=time)
        if self.functions:
            stream = stream.filter(lambda row: 12 // (row["n"] % 13), name="function")
        if self.keyed:
            stream = stream.key_by((lambda row: row["key"]) if self.functions else "key")
        if source.uses_frames:
            stream = stream.filter(pl.col("n") % 7 != 3).with_columns(number=pl.col("text").cast(int), name="parse")
        else:
            stream = stream.filter(lambda row: row["n"] % 7 != 3).map(with_number, name="parse")
        windowed = stream.window(self.assigner)
        results = windowed.aggregate(self.aggregator, parallelism=self.parallelism if self.keyed else 1)
        results.map(lambda result: (result.key, result.start_ms, result.end_ms, result.value)).sink(sinks[0])
        windowed.late.sink(sinks[1])
        flow.dead_letters.map(lambda failure: (failure.step, failure.record)).sink(sinks[2])
        return flow


def with_number(row):
    return row | {"number": row["text"] and int(row["text"])}


def contents(sinks):
    return [sorted(map(exactly, sink.items)) for sink in sinks]


async def compare(seed, directory):
    """Returns what the rows gave, and whether a checkpoint held records in flight."""
    case, expected, got = Case(seed), [Marked() for _ in range(3)], [Marked() for _ in range(3)]
    await case.flow(Pieces(case.table, as_rows=True), expected).run()
    random, in_flight = case.random, False
    sizes = random.choices([1, 2, 9, 70, 1000], k=3) if len(case.table) < 100 else random.choices([30, 1000], k=3)
    options = {"batch_size": random.choice([1, 1024]), "chaining": random.random() < 0.7}
    for is_last in [False] * random.choice([0, 1, 3]) + [True]:
        checkpoints = Checkpoints(directory, interval=None)
        async with Job(case.flow(Pieces(case.table, sizes), got), checkpoints=checkpoints, **options) as job:
            if is_last:
                await job.wait()
                break
            await rounds(random.randrange(40))
            with suppress(JobError):  # It may have finished in an earlier life.
                await job.checkpoint()
            await rounds(random.randrange(20))
            await crash(job)
        in_flight |= bool(stored(directory)[0]["channels"])
    assert contents(got) == contents(expected), seed
    return contents(expected), in_flight


@pytest.mark.parametrize(
    "seeds",
    [
        range(30),
        *(pytest.param(range(n, n + 1000), marks=pytest.mark.soak) for n in range(30, 4030, 1000)),
    ],
)
async def test_frames_of_any_size_and_crashes_anywhere_give_what_rows_give(seeds, tmp_path):
    outcomes = [await compare(seed, tmp_path / str(seed)) for seed in seeds]
    for kind in range(3):
        assert sum(bool(found[kind]) for found, _ in outcomes) > len(seeds) / 8
    assert sum(in_flight for _, in_flight in outcomes) > len(seeds) / 8
