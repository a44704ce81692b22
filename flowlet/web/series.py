"""Figures over time, as columns: one list for each figure, beside `time_ms`.

Records are per second. Points are a second apart for three minutes, and 30 s apart for the hour before that.
"""

import asyncio
import platform
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from importlib.metadata import version
from itertools import pairwise
from typing import Any

from flowlet.job.control import JobControl
from flowlet.observe.metrics import JobMetrics
from flowlet.observe.process import process_facts
from flowlet.observe.rates import rates

from .figures import LIVE, Json, greatest_lag, job_rates, pick

_POINTS_AT_A_STRETCH = 20
_VERSION = version("flowlet-dataflow")


async def job_series(job: JobControl, seconds: float) -> Json:
    def point(earlier: JobMetrics, later: JobMetrics) -> Json:
        return job_rates(job.plan, earlier, later) | {"watermark_lag_seconds": greatest_lag(later)}

    return await _columns(job, seconds, point)


async def step_series(job: JobControl, name: str, seconds: float) -> Json:
    def point(earlier: JobMetrics, later: JobMetrics) -> Json:
        step = later.steps[name]
        between = rates(earlier, replace(later, steps={name: step}))[name]
        return {
            **pick(between, "records_in", "records_out", "late", "failed", "busy", "backpressured"),
            **pick(step, "fill", "watermark_lag_seconds", "state_bytes", "backlog"),
        }

    return await _columns(job, seconds, point)


async def process(jobs: Iterable[JobControl], seconds: float) -> Json:
    """Jobs do the sampling, so it is the process of the one that has been running longest, which may be shared."""

    def point(earlier: JobMetrics, later: JobMetrics) -> Json:
        passed = later.uptime_seconds - earlier.uptime_seconds
        return {
            "cpu": (later.process.cpu_seconds - earlier.process.cpu_seconds) / passed if passed > 0 else None,
            **pick(later.process, "memory_bytes", "loop_lag_seconds"),
            "gc_pause_seconds": later.process.recent_gc_pause_seconds,
        }

    running = [job for job in jobs if job.status in LIVE]
    longest = max(running, key=lambda job: len(job.history().samples), default=None)
    return {
        **(process_facts() if longest is None else longest.process())._asdict(),
        "python": platform.python_version(),
        "flowlet": _VERSION,
        "series": {"time_ms": []} if longest is None else await _columns(longest, seconds, point),
    }


async def _columns(job: JobControl, seconds: float, point: Callable[[JobMetrics, JobMetrics], Json]) -> Json:
    samples = job.history().samples
    wanted = [pair for pair in pairwise(samples) if samples[-1].uptime_seconds - pair[1].uptime_seconds <= seconds]
    columns: defaultdict[str, list[Any]] = defaultdict(list, time_ms=[])
    for number, (earlier, later) in enumerate(wanted, 1):
        for name, value in {"time_ms": later.time_ms, **point(earlier, later)}.items():
            columns[name].append(round(value, 4) if isinstance(value, float) else value)
        if number % _POINTS_AT_A_STRETCH == 0:
            await asyncio.sleep(0)  # The loop is the job's too.
    return dict(columns)
