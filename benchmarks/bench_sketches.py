"""The sketches in a window, against the `process` functions that would do their work, and as the input grows."""

import asyncio
import os
import random
import statistics
import tempfile
import time

from datasketches import cpc_sketch
from ddsketch import DDSketch

from benchmarks.harness import MOST_GROWTH, in_turns, less_the_start, show, verdict
from flowlet import Checkpoints, EventTime, Flow, agg, windows
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.core.heap import tune_collector

RECORDS = int(os.environ.get("RECORDS", "100000"))
KEYS, WINDOW_MS = 50, 50_000


class PerWindow:
    """Keeps one summary for each key and window."""

    def __init__(self, create, add, result):
        self._create, self._add, self._result = create, add, result

    def on_record(self, record, ctx):
        summaries, end = ctx.map("windows"), record["at"] // WINDOW_MS * WINDOW_MS + WINDOW_MS
        if (summary := summaries.get(end)) is None:
            summary = self._create()
            ctx.set_timer(at_ms=end)
        self._add(summary, record)
        summaries[end] = summary

    def on_timer(self, timer, ctx):
        ctx.emit(self._result(ctx.map("windows").pop(timer.at_ms)))


class Cpc:
    """The library's sketch does not pickle."""

    def __init__(self, stored=None):
        self.sketch = cpc_sketch(12) if stored is None else cpc_sketch.deserialize(stored)

    def __reduce__(self):
        return Cpc, (self.sketch.serialize(),)


AGGREGATORS = {"Quantile": agg.Quantile(0.99, "ms"), "ApproxCountDistinct": agg.ApproxCountDistinct("user")}
FUNCTIONS = {
    "Quantile": {
        "a list": PerWindow(list, lambda own, r: own.append(r["ms"]), lambda own: sorted(own)[len(own) * 99 // 100]),
        "a DDSketch": PerWindow(DDSketch, lambda own, r: own.add(r["ms"]), lambda own: own.get_quantile_value(0.99)),
    },
    "ApproxCountDistinct": {
        "a set": PerWindow(set, lambda own, r: own.add(r["user"]), len),
        "a CPC sketch": PerWindow(
            Cpc, lambda own, r: own.sketch.update(r["user"]), lambda own: own.sketch.get_estimate()
        ),
    },
}


def timed(name, function, count):
    draw, flow, out = random.Random(0), Flow("sketches"), ListSink()
    records = [
        {"page": n % KEYS, "at": n, "ms": draw.lognormvariate(3, 1), "user": f"user {draw.randrange(10**6)}"}
        for n in range(count)
    ]
    keyed = flow.source(IterableSource(records), time=EventTime("at", unit="ms")).key_by("page")
    if function:
        keyed.process(FUNCTIONS[name][function]).sink(out)
    else:
        keyed.window(windows.Tumbling(WINDOW_MS / 1000)).aggregate(AGGREGATORS[name]).sink(out)
    tune_collector()
    with tempfile.TemporaryDirectory() as directory:
        started = time.process_time()
        asyncio.run(flow.run(checkpoints=Checkpoints(directory)))
        seconds = time.process_time() - started
    if len(out.items) != min(KEYS, count) * -(-count // WINDOW_MS):
        raise SystemExit(f"sketches: {name} gave {len(out.items)} results")
    return None, seconds


def cpu_seconds(name, function, count):
    return less_the_start(lambda each: timed(name, function, each), count)[1]


def main():
    rows = []
    for name, functions in FUNCTIONS.items():
        contestants = {function: (cpu_seconds, name, function, 10 * RECORDS) for function in (None, *functions)}
        measured = in_turns(contestants | {"a tenth": (cpu_seconds, name, None, RECORDS)})
        ours = [run.answer for run in measured.pop(None)]
        for other, runs in measured.items():
            ratio = statistics.median(own / run.answer for own, run in zip(ours, runs))
            against, most = (
                (f"process with {other}", 1) if other in functions else ("a tenth of the input", MOST_GROWTH)
            )
            cost = f"{statistics.median(ours) / (10 * RECORDS) * 1e6:.2f}"
            rows.append((name, cost, against, f"{ratio:.2f}", f"{most}: {verdict(ratio <= most)}"))
    title = f"Sketches in tumbling windows with checkpoints, over {10 * RECORDS:,} records"
    show(title, ("aggregator", "CPU us per record", "against", "times the CPU", "target"), rows)
