"""flowlet against a plain loop, reading and parsing included."""

import os

from benchmarks import flows, plain
from benchmarks.bids import bids_file
from benchmarks.harness import in_turns, median, show, speed_ratio, verdict

EVENTS = int(os.environ.get("EVENTS", "5000000"))
CHECKED_EVENTS = 300_000
# The least share of the plain loop's speed.
TARGETS = {"etl": 0.6, "keyed": 0.4, "tumbling": 0.5, "sliding": 0.5, "session": 0.5}
MOST_MB = 100


def check_whole_rows(name):
    """A sum cannot see an event in the wrong window."""
    expected, got = [], []
    getattr(plain, name)(bids_file(CHECKED_EVENTS), expected)
    getattr(flows, name)(bids_file(CHECKED_EVENTS), got)
    if not expected or sorted(got) != sorted(expected):
        raise SystemExit(f"{name}: flowlet's rows differ from the plain loop's")


def race(name, target):
    check_whole_rows(name)
    path = bids_file(EVENTS)
    measured = in_turns({"plain": (getattr(plain, name), path), "flowlet": (getattr(flows, name), path)})
    ours, theirs = measured["flowlet"], measured["plain"]
    if any(a.answer[0] != b.answer for a, b in zip(ours, theirs)):
        raise SystemExit(f"{name}: flowlet's totals differ from the plain loop's")
    ratio, peak_mb = speed_ratio(ours, theirs), max(run.peak_mb for run in ours)
    return (
        name,
        f"{EVENTS / median(theirs, 'cpu_seconds') / 1000:.0f}",
        f"{EVENTS / median(ours, 'cpu_seconds') / 1000:.0f}",
        f"{ratio:.2f}",
        f"{speed_ratio(ours, theirs, 'wall_seconds'):.2f}",
        f"{peak_mb:.0f}",
        min(run.answer[1] for run in ours),
        f"{target}, {MOST_MB} MB: {verdict(ratio >= target and peak_mb < MOST_MB)}",
    )


def main():
    chosen = os.environ.get("WORKLOADS", ",".join(TARGETS)).split(",")
    show(
        f"{EVENTS:,} bids; speeds in thousands of events per CPU second",
        ("workload", "plain loop", "flowlet", "ratio", "by wall clock", "peak MB", "checkpoints", "target"),
        [race(name, TARGETS[name]) for name in chosen],
    )
