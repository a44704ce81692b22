"""The file of measurements, one JSON object on each line, and the medians that are drawn from it."""

import json
import os
import statistics
from pathlib import Path

from benchmarks.harness import CACHE

PATH = Path(os.environ.get("RESULTS", CACHE / "race.jsonl"))


def append(record):
    PATH.parent.mkdir(parents=True, exist_ok=True)
    with PATH.open("a") as file:
        print(json.dumps(record), file=file)


def speed(record, seconds="cpu_seconds"):
    return record["events"] / record[seconds]


class Results:
    """For each contestant and job, the last run that measured it counts."""

    def __init__(self):
        self.records = [json.loads(line) for line in PATH.read_text().splitlines()] if PATH.exists() else []

    def latest(self, kind, name, job):
        found = self._matching(kind=kind, contestant=name, job=job)
        return [record for record in found if record["run"] == found[-1]["run"]]

    def timings(self, name, job):
        return [record for record in self.latest("timing", name, job) if not record.get("failure")]

    def failure(self, name, job, kinds=("check", "timing")):
        records = [record for kind in kinds for record in self.latest(kind, name, job)]
        return next((record["failure"] for record in records if record.get("failure")), None)

    def median_speed(self, name, job):
        timings = self.timings(name, job)
        return statistics.median(map(speed, timings)) if timings else None

    def ratios(self, name, job, seconds="cpu_seconds", baseline="flowlet"):
        """How many times as fast as this contestant the baseline was, in each round that they shared."""
        same = {"kind": "timing", "contestant": baseline, "job": job, "failure": None}
        return [
            speed(ours, seconds) / speed(theirs, seconds)
            for theirs in self.timings(name, job)
            for ours in self._matching(**same, run=theirs["run"], round=theirs["round"])
        ]

    def _matching(self, **fields):
        return [record for record in self.records if all(record.get(name) == value for name, value in fields.items())]
