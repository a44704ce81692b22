"""Orders at the price of their time, summed by local day: python -m tests.joins.priced FOLDER PHASE NTH."""

import asyncio
import os
import sys
from pathlib import Path

from flowlet import Checkpoints, EventTime, Flow, agg, windows
from flowlet.connectors.files import JsonLinesSink, JsonLinesSource
from tests.checkpoints.worker import Throttle, doom

VARIABLE = "PRICED_FOLDER"
ZONES = ["Pacific/Apia", "Australia/Lord_Howe", "America/Havana"]
DELAY_MS = 36_000_000


def zone_of(key):
    return ZONES[key % len(ZONES)]


def make(folder, parallelism=1, pause=0):
    flow, time = Flow("priced"), EventTime(1, unit="ms", delay=DELAY_MS / 1000)
    orders, prices = (flow.source(JsonLinesSource(folder / f"{name}-*.jsonl"), time=time) for name in ("in", "prices"))
    pairs = orders.key_by(0).asof_join(prices.key_by(0), tolerance=7200, parallelism=parallelism)
    priced = pairs.map(lambda pair: [*pair[0], pair[1] and pair[1][2]])
    priced.sink(JsonLinesSink(folder / "pairs.jsonl"))
    priced.sink(Throttle(pause))
    for name, tz in (("fixed", ZONES[0]), ("by key", zone_of)):
        days = priced.key_by(0).window(windows.Calendar("day", tz)).aggregate(agg.Sum(2), parallelism=parallelism)
        days.map(lambda r: [r.key, str(r.start.date()), r.value]).sink(JsonLinesSink(folder / f"{name}.jsonl"))
    return flow


def __getattr__(name):
    if name != "flow":
        raise AttributeError(name)
    return make(Path(os.environ[VARIABLE]))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    doom(sys.argv[2], int(sys.argv[3]))
    checkpoints = Checkpoints(folder / "state", interval=0.02, cache_bytes=20_000)
    asyncio.run(make(folder, 2, pause=0.005).run(checkpoints=checkpoints, batch_size=16, capacity=32))
