"""The workloads as flowlet programs, with Python functions and a checkpoint every second."""

import asyncio
import tempfile

import lmdb  # noqa: F401

import flowlet.job.supervisor  # noqa: F401 (a first start would import these, and imports are not timed)
from benchmarks.bids import DELAY_MS
from flowlet import Checkpoints, EventTime, Flow, Job, Sink, agg, windows
from flowlet.connectors.files import JsonLinesSource


class PairTotals(Sink):
    def __init__(self, rows):
        self.count = self.total = 0
        self.rows = rows

    async def write(self, records):
        self.count += len(records)
        self.total += sum([record[1] for record in records])
        if self.rows is not None:
            self.rows += records


class WindowTotals(PairTotals):
    async def write(self, records):
        self.count += len(records)
        self.total += sum([record.value for record in records])
        if self.rows is not None:
            self.rows += [(record.key, record.start_ms, record.end_ms, record.value) for record in records]


class Counted(PairTotals):
    async def write(self, records):
        self.count += len(records)
        if self.rows is not None:
            self.rows += records


def run(flow, stream, sink):
    async def to_the_end():
        async with job:
            await job.wait()

    stream.sink(sink)
    with tempfile.TemporaryDirectory() as directory:
        job = Job(flow, checkpoints=Checkpoints(directory, interval=1))
        asyncio.run(to_the_end())
    return (sink.count, sink.total), job.metrics().checkpoints.completed


def etl(path, rows=None):
    flow = Flow("etl")
    stream = (
        flow.source(JsonLinesSource(path))
        .filter(lambda bid: bid["price"] > 2000)
        .map(lambda bid: (bid["auction"], bid["price"] * 908 // 1000))
    )
    return run(flow, stream, PairTotals(rows))


def keyed(path, rows=None):
    def spend(spent, bid):
        spent = (spent or 0) + bid["price"]
        return spent, (bid["bidder"], spent)

    flow = Flow("keyed")
    stream = flow.source(JsonLinesSource(path)).key_by(lambda bid: bid["bidder"]).stateful_map(spend)
    return run(flow, stream, PairTotals(rows))


def windowed(path, rows, key, assigner, aggregator):
    flow = Flow("windowed")
    time = EventTime(lambda bid: bid["ts"], unit="ms", delay=DELAY_MS / 1000)
    stream = flow.source(JsonLinesSource(path), time=time).key_by(key).window(assigner).aggregate(aggregator)
    return run(flow, stream, WindowTotals(rows))


def tumbling(path, rows=None):
    return windowed(path, rows, lambda bid: bid["auction"], windows.Tumbling(10), agg.Sum(lambda bid: bid["price"]))


def sliding(path, rows=None):
    return windowed(path, rows, lambda bid: bid["auction"], windows.Sliding(10, every=2), agg.Count())


def session(path, rows=None):
    return windowed(path, rows, lambda bid: bid["bidder"], windows.Session(5), agg.Count())
