"""Calendar windows and `asof_join` against the `process` functions that they replace, and on ten times the input."""

import asyncio
import os
import tempfile
import time
from datetime import datetime, timedelta
from itertools import chain, product
from random import Random
from zoneinfo import ZoneInfo

from benchmarks.harness import (
    MOST_GROWTH,
    in_turns,
    less_the_start,
    median,
    require_same_answer,
    show,
    speed_ratio,
    verdict,
)
from flowlet import Checkpoints, EventTime, Flow, Sink, agg, windows
from flowlet.connectors.memory import IterableSource
from flowlet.core.heap import tune_collector

RECORDS = int(os.environ.get("RECORDS", "300000"))
ZONES = [ZoneInfo(name) for name in ("Europe/Paris", "America/Havana", "Asia/Kolkata", "Australia/Lord_Howe")]
# The number of keys, and by how many records one may be behind. With None it is half the input, which then all waits.
SHAPES = {
    "1,000 keys": (1000, 0),
    "one key": (1, 0),
    "1,000 keys, disorder": (1000, 5000),
    "one key, disorder": (1, 5000),
    "1,000 keys, shuffled": (1000, None),
}
STEP_MS = 60_000


class Digest(Sink):
    total = 0

    async def write(self, records):
        self.total += sum(map(hash, records))


def zone_of(key):
    return ZONES[key % len(ZONES)]


class DailySums:
    def __init__(self, zone_of):
        self._zone_of = zone_of

    def on_record(self, record, ctx):
        local = datetime.fromtimestamp(record["at"] / 1000, self._zone_of(ctx.key))
        end = int((local.replace(hour=0, minute=0, second=0, microsecond=0, fold=0) + timedelta(1)).timestamp() * 1000)
        sums = ctx.map("sums")
        if (total := sums.get(end)) is None:
            ctx.set_timer(end)
        sums[end] = (total or 0) + record["value"]

    def on_timer(self, timer, ctx):
        ctx.emit((ctx.key, timer.at_ms, ctx.map("sums").pop(timer.at_ms)))


class Asof:
    """Both sides wait under their time, and timers replay them in order. Their times never tie."""

    def on_record(self, record, ctx):
        ctx.map("waiting")[record["at"]] = record, True
        ctx.set_timer(record["at"] + 1)

    def on_other(self, record, ctx):
        ctx.map("waiting")[record["at"]] = record, False
        ctx.set_timer(record["at"] + 1)

    def on_timer(self, timer, ctx):
        record, is_left = ctx.map("waiting").pop(timer.at_ms - 1)
        if is_left:
            ctx.emit((record, ctx.value("version").get()))
        else:
            ctx.value("version").set(record)


def days(tz, by_hand):
    def build(source, records, built_in):
        if not built_in:
            return source(records).process(DailySums(by_hand))
        sums = source(records).window(windows.Calendar("day", tz)).aggregate(agg.Sum("value"))
        return sums.map(lambda result: (result.key, result.end_ms, result.value))

    return build


def asof(source, records, built_in):
    left, right = source(records[::2]), source(records[1::2])
    pairs = left.asof_join(right) if built_in else left.connect(right).process(Asof())
    return pairs.map(lambda pair: (pair[0]["value"], pair[1]["value"] if pair[1] else -1))


STEPS = {
    "Calendar, one zone": days(ZONES[0], lambda key: ZONES[0]),
    "Calendar, each key's zone": days(zone_of, zone_of),
    "asof_join": asof,
}


def timed(step, shape, size, built_in):
    (keys, disorder), random = SHAPES[shape], Random(0)
    behind = size // 2 if disorder is None else disorder
    ranks = sorted(range(size), key=lambda rank: rank + random.randint(0, behind))
    records = [{"key": random.randrange(keys), "at": 1_700_000_000_000 + n * STEP_MS, "value": n} for n in ranks]
    flow, digest, event_time = Flow("bench"), Digest(), EventTime("at", unit="ms", delay=behind * STEP_MS / 1000)

    def source(records):
        return flow.source(IterableSource(records), time=event_time).key_by("key")

    STEPS[step](source, records, built_in).sink(digest)
    tune_collector()
    with tempfile.TemporaryDirectory() as directory:
        started = time.process_time()
        asyncio.run(flow.run(checkpoints=Checkpoints(directory, interval=0.1, cache_bytes=1 << 32)))
        return digest.total, time.process_time() - started


def run(step, shape, size, built_in):
    return less_the_start(lambda each: timed(step, shape, each, built_in), size)


def main():
    rows = []
    for step, shape in product(STEPS, SHAPES):
        cases = product((RECORDS, RECORDS // 10), (True, False))
        measured = in_turns({case: (run, step, shape, *case) for case in cases})
        for each in chain(*measured.values()):
            each.answer, each.cpu_seconds = each.answer
        ours, theirs, small_ours, small_theirs = measured.values()
        require_same_answer(f"{step}, {shape}", {"step": ours, "process": theirs})
        speed, growth = speed_ratio(ours, theirs), speed_ratio(small_ours, ours)
        figures = median(ours, "cpu_seconds") / RECORDS * 1e6, speed, growth, speed_ratio(small_theirs, theirs)
        met = verdict(speed >= 1 and growth <= MOST_GROWTH)
        rows.append((step, shape, *(f"{figure:.1f}" for figure in figures), met))
    columns = "CPU us each", "times process's speed", "CPU against a tenth", "process's", f"targets 1, {MOST_GROWTH}"
    show(f"{RECORDS:,} records, with ten checkpoints a second", ("step", "input", *columns), rows)
