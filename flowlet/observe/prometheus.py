"""Metrics for Prometheus, through its own client library."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol
from weakref import WeakKeyDictionary

from flowlet.core.errors import FlowError, brief
from flowlet.core.extras import needs_extra

from .catalogue import readings
from .metrics import JobMetrics
from .observer import Observer
from .reporter import Report, Reporter

with needs_extra("prometheus", "Prometheus"):
    from prometheus_client import CollectorRegistry, Metric


class Measured(Protocol):
    def metrics(self, *, channels: bool = True) -> JobMetrics: ...


class JobCollector:
    """A collector of any number of jobs, for any thread. Of those that share a name, the last counts."""

    def __init__(self, *jobs: Measured) -> None:
        self.jobs = list(jobs)
        # The last figures of jobs that it has let go of.
        self.ended: dict[str, JobMetrics] = {}

    def describe(self) -> list[Metric]:
        """Nothing, or registering it would take a snapshot."""
        return []

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        present = [job.metrics(channels=False) for job in self.jobs.copy()]
        for metrics in (self.ended | {each.name: each for each in present}).values():
            for name, labels, value, metric, _ in readings(metrics):
                family_name, name = f"flowlet_{metric.name}", f"flowlet_{name}"
                if metric.kind == "counter":
                    family_name = family_name.removesuffix("_total")
                    name = f"{family_name}_total"
                if family_name not in families:
                    families[family_name] = Metric(family_name, _text(metric.meaning), metric.kind)
                # Two flows may use one name for different kinds, and a family has only one.
                if families[family_name].type == metric.kind:
                    families[family_name].add_sample(name, {k: _text(v) for k, v in labels.items()}, value)
        return families.values()


def _text(value: str) -> str:
    """A file's name may hold a lone surrogate, which would fail the whole scrape."""
    return value if value.isascii() else value.encode(errors="backslashreplace").decode()


# The jobs in one registry share a collector, since a scrape may name each family only once.
_collectors: WeakKeyDictionary[CollectorRegistry, JobCollector] = WeakKeyDictionary()
_collectors_lock = threading.Lock()


class Prometheus(Reporter):
    """Puts jobs in `registry` while they run. Without one it makes its own, which keeps their last figures too.

    Give the jobs in one registry different names, since only the last of those that share a name shows.
    """

    every = None

    def __init__(self, registry: CollectorRegistry | None = None) -> None:
        if not isinstance(registry, CollectorRegistry | None):
            raise FlowError(f"registry must be a prometheus_client.CollectorRegistry, not {brief(registry)}")
        self.registry = CollectorRegistry() if registry is None else registry
        self._own = registry is None

    async def report(self, report: Report) -> None:
        if self._own:
            _collectors[self.registry].ended[report.metrics.name] = report.metrics

    @contextmanager
    def _watch(self, observer: Observer) -> Iterator[None]:
        with _collectors_lock:
            if self.registry not in _collectors:
                _collectors[self.registry] = JobCollector()
                self.registry.register(_collectors[self.registry])
            collector = _collectors[self.registry]
            collector.jobs.append(observer)
        try:
            yield
        finally:
            with _collectors_lock:
                collector.jobs.remove(observer)
                if not collector.jobs and not collector.ended:
                    with suppress(KeyError):  # The host may have emptied its registry.
                        self.registry.unregister(_collectors.pop(self.registry))
