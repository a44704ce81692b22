"""Files of each kind that are half read, and the sinks for files and for SQLite with unconfirmed output."""

import bz2
import csv
import gzip
import lzma
import sqlite3
import sys
from contextlib import closing
from datetime import date
from decimal import Decimal

import lz4.frame

from flowlet import agg
from flowlet.connectors.files import CsvSink, CsvSource, JsonLinesSink, JsonLinesSource, LinesSource
from flowlet.connectors.memory import Concat, IterableSource
from flowlet.connectors.sql import SqliteSink

from .parts import Base, die, lines_in, settle, stall

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LINES = 60
PACKERS = {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstd, "lz4": lz4.frame}
TYPES = {"amount": float, "weight": float}
TABLES = """
    create table log (line text, day text, amount text, raw blob);
    create table slots (slot integer primary key, value integer);
"""


def numbered(first, last):
    return "".join(f'{{"n": {number}, "text": "zoë"}}\n' for number in range(first, last)).encode()


def write_inputs(folder):
    # Only the first row shows that the points are decimal ones.
    rows = "".join(f"{number};{number},5;{number}.{250 if number else 5}\n" for number in range(LINES))
    files = {
        "plain/a.jsonl": numbered(0, 2),
        "plain/deeper/b.jsonl": numbered(2, LINES),
        "semicolons.csv": f"n;amount;weight\n{rows}".encode(),
        "bars.csv": f"n|amount|weight\n{rows.replace(';', '|')}".encode(),
        "wide.txt": numbered(0, LINES).decode().encode("utf-16"),
        "first.jsonl": numbered(0, 2),
        "backfill.jsonl": numbered(0, LINES),
        # In two members, so that there is a place within it at which decoding can start.
        **{
            f"packed.jsonl.{end}": each.compress(numbered(0, 3)) + each.compress(numbered(3, LINES))
            for end, each in PACKERS.items()
        },
    }
    for name, data in files.items():
        (path := folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    with closing(sqlite3.connect(folder / "out.db")) as database:
        database.executescript(TABLES)


def log_row(line):
    return {"line": line, "day": date(2024, 1, 1 + len(line) % 28), "amount": Decimal(len(line)) / 4, "raw": b"\0"}


class Program(Base):
    def __init__(self, folder):
        super().__init__(folder)
        inputs = folder / "in"
        sources = {
            "plain": JsonLinesSource(inputs / "plain/**/*.jsonl"),
            "semicolons": CsvSource(inputs / "semicolons.csv", types=TYPES),
            "bars": CsvSource(inputs / "bars.csv", types=TYPES),
            "wide": LinesSource(inputs / "wide.txt", encoding="utf-16"),
            **{end: JsonLinesSource(inputs / f"packed.jsonl.{end}") for end in PACKERS},
            "after the seam": Concat(JsonLinesSource(inputs / "first.jsonl"), IterableSource(range(LINES))),
            "before the seam": Concat(JsonLinesSource(inputs / "backfill.jsonl"), IterableSource(range(3))),
        }
        streams = {name: self.flow.source(source, name=name) for name, source in sources.items()}
        lines = self.publish(streams)
        self.sinks = {
            "parts": JsonLinesSink(folder / "parts/out.jsonl", max_bytes=1000),
            "csv": CsvSink(folder / "out.csv", separator=";", encoding="utf-16"),
            "log": SqliteSink(folder / "out.db", "log"),
            "slots": SqliteSink(folder / "out.db", "slots", key="slot"),
        }
        lines.sink(self.sinks["parts"], name="parts")
        lines.map(lambda line: {"line": line, "size": len(line)}, name="cells").sink(self.sinks["csv"], name="csv")
        lines.map(log_row, name="log rows").sink(self.sinks["log"], name="log")
        # Each line makes a slot's row, and the next deletes it. Some slots are met only before the kill.
        slots = lines.key_by(lambda line: sum(line.encode()) % 499, name="slot").aggregate(agg.Count(), name="counts")
        slots.filter(lambda row: row.value % 2, name="odd").changes().sink(self.sinks["slots"], name="slots")

    async def leave(self):
        write_inputs(self.folder)
        self.gate.passes = 0
        async with self.job() as job:
            for stage in range(3):
                self.gate.passes = 70
                await settle(job)
                for sink in (self.sink, *self.sinks.values()) if stage == 1 else ():
                    stall(sink)
                await job.checkpoint()
                await settle(job)
            die()

    async def never_stop(self):
        write_inputs(self.folder)
        return await super().never_stop()

    def result(self):
        parts = [line for path in (self.folder / "parts").iterdir() for line in lines_in(path)]
        with (self.folder / "out.csv").open(encoding="utf-16", newline="") as file:
            cells = list(csv.reader(file, delimiter=";"))
        with closing(sqlite3.connect(self.folder / "out.db")) as database:
            rows = {table: database.execute(f"select * from {table}").fetchall() for table in ("log", "slots")}
        found = {"out": super().result(), "parts": parts, "csv": cells, **rows}
        return sorted(f"{sink} | {record}" for sink, records in found.items() for record in records)
