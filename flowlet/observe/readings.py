"""A snapshot as a flat list of named, labelled numbers."""

from collections.abc import Iterator
from math import inf
from typing import Any, NamedTuple

from .catalogue import CATALOGUE, Metric, Scope, subjects
from .instruments import UserMetric
from .metrics import JobMetrics


class Reading(NamedTuple):
    """One number. A histogram has several, whose names end in `_bucket`, `_sum` and `_count`."""

    name: str
    labels: dict[str, str]
    value: float
    metric: Metric
    increase: float | None = None
    """In a Report: what a counter or histogram has gained since the last one that succeeded."""


def readings(metrics: JobMetrics) -> Iterator[Reading]:
    found: dict[Scope, list[tuple[dict[str, str], Any]]] = {}
    for metric in CATALOGUE:
        if metric.scope not in found:
            found[metric.scope] = list(subjects(metrics, metric.scope))
        for labels, subject in found[metric.scope]:
            if (value := metric._read(subject)) is not None:
                yield Reading(metric.name, labels, value, metric)
    for user in metrics.user:
        yield from user_readings(metrics.name, user)


def user_readings(job: str, user: UserMetric) -> Iterator[Reading]:
    labels = {"job_name": job} | user.labels
    # The prefix keeps them apart from flowlet's own, present and future.
    name, meaning = f"user_{user.name}", user.help or user.name
    metric = Metric(name, "counter" if user.kind == "meter" else user.kind, "", "user", meaning)
    if user.kind == "histogram":
        for bound, count in user.buckets:
            yield Reading(f"{name}_bucket", labels | {"le": "+Inf" if bound == inf else repr(bound)}, count, metric)
        yield Reading(f"{name}_sum", labels, user.value, metric)
        yield Reading(f"{name}_count", labels, user.buckets[-1][1], metric)
    else:
        yield Reading(name, labels, user.value, metric)
    if user.rate is not None:
        rate = Metric(f"{name}_per_second", "gauge", "", "user", meaning)
        yield Reading(rate.name, labels, user.rate, rate)
