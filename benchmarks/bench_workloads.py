"""An embedded job against a plain loop, reading and parsing included: on dicts, on Structs and on frames.

Unlike in the race, the collector keeps Python's own settings. WORKLOADS chooses among the five, and EVENTS sizes the
input. All five take about ten minutes.
"""

import os

from benchmarks import flows, frames, plain, typed
from benchmarks.bids import bids_file
from benchmarks.harness import in_turns, median, show, speed_ratio, verdict
from benchmarks.race.answers import difference
from benchmarks.race.contestants import WORKLOADS

EVENTS = int(os.environ.get("EVENTS", "5000000"))
CHECKED_EVENTS = 150_000
# The least multiple of the speed of the plain loop on dicts.
TARGETS = {
    "dicts": dict(zip(WORKLOADS, (0.85, 0.65, 0.85, 0.75, 0.85))),
    "Structs": dict(zip(WORKLOADS, (1.5, 0.8, 1.2, 1.2, 0.9))),
    "frames": dict(zip(frames.WORKLOADS, (5, 4, 4))),
}
PLAIN = "plain loop"


def contestants(name, events):
    path = bids_file(events)
    found = {
        PLAIN: (getattr(plain, name), path),
        "dicts": (getattr(flows, name), path),
        "Structs": (typed.run, name, path),
        "plain loop on Structs": (typed.run_plain, name, path),
    }
    if name in frames.WORKLOADS:
        path = frames.parquet_file(events)
        found |= {"frames": (frames.run, name, path), "Polars alone": (frames.run_polars, name, path)}
    return found


def check_whole_rows(name):
    """A sum cannot see an event in the wrong window."""
    for title, (run, *arguments) in contestants(name, CHECKED_EVENTS).items():
        if run is not frames.run_polars:
            run(*arguments, rows := [])
            if problem := difference(name, str(bids_file(CHECKED_EVENTS)), rows, in_order=True):
                raise SystemExit(f"{name}, {title}: {problem}")


def race(name):
    check_whole_rows(name)
    measured = in_turns(contestants(name, EVENTS))
    theirs = measured[PLAIN]
    for title, runs in measured.items():
        ours = title in TARGETS
        if any((run.answer[0] if ours else run.answer) != theirs[0].answer for run in runs):
            raise SystemExit(f"{name}, {title}: the totals differ from the plain loop's")
        ratio = speed_ratio(runs, theirs)
        ratios = [other.cpu_seconds / run.cpu_seconds for run, other in zip(runs, theirs)]
        yield (
            name,
            title,
            f"{EVENTS / median(runs, 'cpu_seconds') / 1000:,.0f}",
            f"{ratio:.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
            f"{speed_ratio(runs, theirs, 'wall_seconds'):.2f}",
            f"{max(run.peak_mb for run in runs):.0f}",
            min(run.answer[1] for run in runs) if ours else "",
            f"{TARGETS[title][name]}: {verdict(ratio >= TARGETS[title][name])}" if ours else "",
        )


def main():
    chosen = os.environ.get("WORKLOADS", ",".join(WORKLOADS)).split(",")
    show(
        f"{EVENTS:,} bids; speeds in thousands of events per CPU second, and as multiples of the plain loop's",
        ("workload", "contestant", "speed", "ratio (range)", "by wall clock", "peak MB", "checkpoints", "target"),
        [row for name in chosen for row in race(name)],
    )
