"""The workloads that run on columns, from Parquet: in flowlet, and in Polars' own streaming engine."""

import os

os.environ["POLARS_MAX_THREADS"] = "1"

import polars as pl

import flowlet.connectors.parquet.scan  # noqa: F401 (a first start would import pyarrow, and imports are not timed)
from benchmarks.bids import DELAY_MS, bids_file
from benchmarks.flows import PairTotals, WindowTotals
from benchmarks.flows import run as run_flow
from flowlet import EventTime, Flow, agg, windows
from flowlet.connectors.parquet import ParquetSource

WORKLOADS = ("etl", "tumbling", "sliding")
PRICE, TS = pl.col("price"), pl.col("ts")


class FrameTotals(PairTotals):
    uses_frames = True

    async def write_frame(self, frame):
        self.count += len(frame)
        self.total += frame["price"].sum()
        if self.rows is not None:
            self.rows += frame.rows()


def parquet_file(count):
    path = bids_file(count).with_suffix(".parquet")
    if not path.exists():
        pl.scan_ndjson(bids_file(count)).sink_parquet(draft := path.with_suffix(f".{os.getpid()}.draft"))
        draft.rename(path)
    return path


def in_euros(bids):
    return bids.filter(PRICE > 2000).select("auction", PRICE * 908 // 1000)


def job(name, source, rows=None):
    """The flow, its last stream, and the sink for that."""
    flow = Flow(name)
    if name == "etl":
        return flow, in_euros(flow.source(source)), FrameTotals(rows)
    keyed = flow.source(source, time=EventTime("ts", unit="ms", delay=DELAY_MS / 1000)).key_by("auction")
    if name == "tumbling":
        return flow, keyed.window(windows.Tumbling(10)).aggregate(agg.Sum("price")), WindowTotals(rows)
    return flow, keyed.window(windows.Sliding(10, every=2)).aggregate(agg.Count()), WindowTotals(rows)


def run(name, path, rows=None):
    return run_flow(*job(name, ParquetSource(path), rows))


def run_polars(name, path):
    """It takes no checkpoints, and has no watermarks: it sees all the input before it gives a window."""
    bids = pl.scan_parquet(path)
    if name == "etl":
        results = in_euros(bids)
    elif name == "tumbling":
        results = bids.group_by("auction", TS // 10_000).agg(PRICE.sum())
    else:
        slices = bids.group_by("auction", TS // 2000).agg(price=pl.len().cast(pl.Int64))
        in_windows = slices.with_columns(pl.int_ranges(TS, TS + 5)).explode("ts")
        results = in_windows.group_by("auction", "ts").agg(PRICE.sum())
    return results.select(pl.len(), PRICE.sum()).collect(engine="streaming").row(0)
