"""Reporters for `Job(flow, reporters=[...])`, and the types of metrics."""

from typing import TYPE_CHECKING

from flowlet.observe.catalogue import Reading
from flowlet.observe.instruments import Counter, Gauge, Histogram, Meter
from flowlet.observe.metrics import JobMetrics
from flowlet.observe.reporter import Report, Reporter
from flowlet.observe.senders import Graphite, Logging, StatsD

__all__ = [
    "Counter",
    "Gauge",
    "Graphite",
    "Histogram",
    "JobMetrics",
    "Logging",
    "Meter",
    "Prometheus",
    "Reading",
    "Report",
    "Reporter",
    "StatsD",
]

if TYPE_CHECKING:
    from flowlet.observe.prometheus import Prometheus
else:

    def __getattr__(name: str) -> object:
        """Only those who ask for Prometheus need its extra."""
        if name != "Prometheus":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from flowlet.observe.prometheus import Prometheus

        return Prometheus
