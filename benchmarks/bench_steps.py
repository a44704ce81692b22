"""`distinct`, `in_time_order` and `stateful_flat_map` against the `process` functions that they replace.

At the default size the run on a tenth ends before its first checkpoint, and its state fits the CPU's cache. Both
count against the growth.
"""

import asyncio
import os
import statistics
import tempfile
import time
from heapq import heappop, heappush
from random import Random

from benchmarks.harness import MOST_GROWTH, in_turns, less_the_start, show, speed_ratio, verdict
from flowlet import Checkpoints, EventTime, Flow, Sink
from flowlet.connectors.memory import IterableSource
from flowlet.core.heap import tune_collector

RECORDS = int(os.environ.get("RECORDS", "300000"))
WITHIN_MS = 5000
# The number of keys, and the disorder as a share of the whole input.
SHAPES = {"1,000 keys": (1000, 0.001), "one hot key": (1, 0.001), "heavy disorder": (1000, 0.5), "both": (1, 0.5)}


class Once:
    def on_record(self, record, ctx):
        seen = ctx.value("seen")
        if seen.get() is None:
            seen.set(True)
            ctx.set_timer(ctx.timestamp_ms + WITHIN_MS)
            ctx.emit(record)

    def on_timer(self, timer, ctx):
        ctx.value("seen").clear()


class OncePerKey:
    def on_record(self, record, ctx):
        seen = ctx.map("seen")
        if record["id"] not in seen:
            seen[record["id"]] = True
            ctx.set_timer(ctx.timestamp_ms + WITHIN_MS, tag=record["id"])
            ctx.emit(record)

    def on_timer(self, timer, ctx):
        del ctx.map("seen")[timer.tag]


class Sorter:
    """A heap in one value is quicker than a `ctx.map`, though a checkpoint writes all of it."""

    def on_record(self, record, ctx):
        waiting = ctx.value("waiting")
        if (heap := waiting.get()) is None:
            waiting.set(heap := [])
        heappush(heap, (ctx.timestamp_ms, record["n"], record))
        ctx.set_timer(ctx.timestamp_ms)

    def on_timer(self, timer, ctx):
        heap = ctx.value("waiting").get()
        while heap and heap[0][0] <= timer.at_ms:
            ctx.emit(heappop(heap)[2])
        if not heap:
            ctx.value("waiting").clear()


def in_twos(held, record):
    return (record, ()) if held is None else (None, (record, held))


class InTwos:
    def on_record(self, record, ctx):
        state = ctx.value("held")
        if (held := state.get()) is None:
            state.set(record)
        else:
            state.clear()
            ctx.emit(record)
            ctx.emit(held)


STEPS = {
    "distinct": (lambda s: s.distinct("id", within=WITHIN_MS / 1000), lambda s: s.key_by("id").process(Once())),
    "distinct of whole records": (
        lambda s: s.distinct(within=WITHIN_MS / 1000),
        lambda s: s.key_by(lambda record: tuple(record.values())).process(Once()),
    ),
    "keyed distinct": (
        lambda s: s.key_by("key").distinct("id", within=WITHIN_MS / 1000),
        lambda s: s.key_by("key").process(OncePerKey()),
    ),
    "in_time_order": (lambda s: s.key_by("key").in_time_order(), lambda s: s.key_by("key").process(Sorter())),
    "stateful_flat_map": (
        lambda s: s.key_by("key").stateful_flat_map(in_twos),
        lambda s: s.key_by("key").process(InTwos()),
    ),
}


class Kept(Sink):
    def __init__(self):
        self.ids = []

    async def write(self, records):
        self.ids += [record["id"] for record in records]


def timed(step, by_hand, shape, size):
    """Every event comes twice, and none is late. Gives a digest of the job's output, and its CPU time."""
    (keys, disorder), random = SHAPES[shape], Random(1)
    delay_ms = int(size * disorder)
    ids = sorted(list(range(size // 2)) * 2, key=lambda each: 2 * each + random.random() * delay_ms)
    records = [{"id": each, "key": each % keys, "ts": 2 * each} for each in ids]
    if step == "in_time_order":
        records = [{**record, "n": n} for n, record in enumerate(records)]
    tune_collector()
    flow, kept = Flow("steps"), Kept()
    source = flow.source(IterableSource(records), time=EventTime("ts", unit="ms", delay=delay_ms / 1000))
    STEPS[step][by_hand](source).sink(kept)
    with tempfile.TemporaryDirectory() as directory:
        started = time.process_time()
        asyncio.run(flow.run(checkpoints=Checkpoints(directory, cache_bytes=1 << 32)))
        seconds = time.process_time() - started
    return hash(tuple(kept.ids)), seconds


def run(step, by_hand, shape, size):
    return less_the_start(lambda each: timed(step, by_hand, shape, each), size)


def main():
    rows = []
    for step, shape in ((step, shape) for step in STEPS for shape in SHAPES):
        if step.startswith("distinct") and SHAPES[shape][0] == 1:
            continue  # It does not look at the keys.
        sizes = {"step": (False, RECORDS), "process": (True, RECORDS), "a tenth": (False, RECORDS // 10)}
        sizes["process, a tenth"] = (True, RECORDS // 10)
        measured = in_turns({name: (run, step, by_hand, shape, size) for name, (by_hand, size) in sizes.items()})
        for each in (each for runs in measured.values() for each in runs):
            each.answer, each.cpu_seconds = each.answer
        if len({each.answer for each in measured["step"] + measured["process"]}) > 1:
            raise SystemExit(f"{step} with {shape}: the answers differ")
        cost = statistics.median(each.cpu_seconds for each in measured["step"]) / RECORDS
        share, growth = (speed_ratio(measured[name], measured["step"]) for name in ("process", "a tenth"))
        met = verdict(share <= 1 and growth <= MOST_GROWTH)
        growths = f"{growth:.1f} ({speed_ratio(measured['process, a tenth'], measured['process']):.1f})"
        rows.append((step, shape, f"{cost * 1e6:.1f}", f"{share:.2f}", growths, f"1 and {MOST_GROWTH}: {met}"))
    columns = ("step", "input", "CPU us per record", "against process", "against a tenth (process)", "targets")
    show(f"Steps with checkpoints, over {RECORDS:,} records", columns, rows)
