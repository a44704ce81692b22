"""Each file source and sink at one and ten times the size: time and memory must grow no faster than the input."""

import asyncio
import gzip
import os
import tempfile
from pathlib import Path

from benchmarks.harness import MOST_GROWTH, measure, show, verdict
from flowlet import Checkpoints, EventTime, Flow, Job, Sink
from flowlet.connectors.files import CsvSink, CsvSource, JsonLinesSink, JsonLinesSource, LinesSource
from flowlet.connectors.memory import IterableSource

RECORDS = int(os.environ.get("RECORDS", "30000"))
RECORDS_IN_A_SMALL_FILE = 100

JSON = ("", '{{"n":{0},"name":"Zoë {0}","price":12.5}}\n')
CSV = ("n,name,price\n", '{0},"Zoë, {0}",12.5\n')
# The source, its options, the file's header and line, and its suffix.
SOURCES = {
    "JSON Lines": (JsonLinesSource, {}, JSON, ""),
    "JSON Lines, gzip": (JsonLinesSource, {}, JSON, ".gz"),
    "lines": (LinesSource, {}, JSON, ""),
    "CSV": (CsvSource, {}, CSV, ""),
    "CSV, typed": (CsvSource, {"types": {"n": int, "price": float}}, CSV, ""),
    "CSV, UTF-16": (CsvSource, {"encoding": "utf-16"}, CSV, ""),
}
SINKS = {
    "JSON Lines sink": (JsonLinesSink, {}),
    "JSON Lines sink, rolling": (JsonLinesSink, {"max_bytes": 1 << 20}),
    "CSV sink": (CsvSink, {}),
    "CSV sink, rolling": (CsvSink, {"max_bytes": 1 << 20}),
}


class Counted(Sink):
    def __init__(self, expected):
        self.count = 0
        self.expected = expected
        self.complete = asyncio.Event()

    async def write(self, records):
        self.count += len(records)
        if self.count >= self.expected:
            self.complete.set()


def write_input(path, numbers, form, encoding="utf-8"):
    header, line = form
    data = (header + "".join(map(line.format, numbers))).encode(encoding)
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)


def read(kind, path, options, records, timed=False):
    flow, sink = Flow("read"), Counted(records)
    flow.source(kind(path, **options), time=EventTime("n", unit="ms") if timed else None).sink(sink)

    async def until_complete():
        async with Job(flow):
            await sink.complete.wait()

    asyncio.run(until_complete())
    return sink.count


def write(kind, folder, options, records):
    flow = Flow("write")
    rows = flow.source(IterableSource(range(records))).map(lambda n: {"n": n, "name": f"Zoë, {n}", "price": 12.5})
    rows.sink(kind(folder / "out", **options))
    asyncio.run(flow.run(checkpoints=Checkpoints(folder / "state")))
    lines = 0
    for path in folder.glob("out*"):
        with path.open("rb") as file:
            lines += sum(1 for _ in file) - (kind is CsvSink)
    return lines


def cases(folder, records):
    """Yields each name with its call, once the input is there."""
    for name, (kind, options, form, suffix) in SOURCES.items():
        write_input(path := folder / f"in{suffix}", range(records), form, options.get("encoding", "utf-8"))
        yield name, (read, kind, path, options, records)
    (small := folder / "small").mkdir()
    for first in range(0, records, RECORDS_IN_A_SMALL_FILE):
        write_input(small / f"{first:09}", range(first, min(records, first + RECORDS_IN_A_SMALL_FILE)), JSON)
    yield "small files", (read, JsonLinesSource, small, {}, records)
    yield "small files, event time", (read, JsonLinesSource, small, {}, records, True)
    yield "small files, followed", (read, JsonLinesSource, small, {"follow": True}, records)
    for name, (kind, options) in SINKS.items():
        yield name, (write, kind, folder / name, options, records)


def measure_all(records):
    with tempfile.TemporaryDirectory() as folder:
        measured = {name: measure(*call) for name, call in cases(Path(folder), records)}
    if wrong := [name for name, run in measured.items() if run.answer != records]:
        raise SystemExit(f"not exactly {records} records in: {', '.join(wrong)}")
    return measured


def main():
    small, large = measure_all(RECORDS), measure_all(10 * RECORDS)
    rows = []
    for name, one in small.items():
        ten = large[name]
        growth = ten.cpu_seconds / one.cpu_seconds
        met = growth <= MOST_GROWTH and ten.peak_mb <= 10 * one.peak_mb
        times = f"{one.cpu_seconds:.2f}", f"{ten.cpu_seconds:.2f}", f"{growth:.1f}"
        rows.append((name, *times, f"{one.peak_mb:.0f}", f"{ten.peak_mb:.0f}", verdict(met)))
    columns = ("", "CPU s", "at 10x", "growth", "peak MB", "at 10x", "linear")
    show(f"{RECORDS:,} and {10 * RECORDS:,} records; a small file has {RECORDS_IN_A_SMALL_FILE}", columns, rows)
