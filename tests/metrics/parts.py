"""Clocks, flows and reporters that the metrics tests share."""

from flowlet import EventTime, Flow, Job, agg, windows
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.core.clock import Clock
from flowlet.metrics import Reporter
from tests.helpers import Scripted

AWKWARD = "~a\nb|c,d:e#f;g h\"i'j\\k=é漢%41@"


class ByHand(Clock):
    """Its stopwatch moves only when told, so every figure of time is exact."""

    def __init__(self):
        self.seconds = 0.0

    def stopwatch(self):
        return self.seconds

    def costing(self, seconds):
        def work(record):
            self.seconds += seconds
            return record

        return work

    def job(self, flow, **options):
        job = Job(flow, **options)
        job._supervisor.environment.clock = self
        return job


class Keeping(Reporter):
    def __init__(self, every=None):
        self.every = every
        self.reports = []

    async def report(self, report):
        self.reports.append(report)


def numbers(count=5, name="numbers", step="double"):
    flow = Flow(name)
    flow.source(IterableSource(range(count)), name="in").map(lambda n: 2 * n, name=step).sink(ListSink(), name="out")
    return flow


def endless(name="endless"):
    flow, source = Flow(name), Scripted()
    flow.source(source, name="in").sink(ListSink(), name="out")
    return flow, source


def windowed(source, name="windowed"):
    """Records are their own timestamps."""
    flow = Flow(name)
    keyed = flow.source(source, time=EventTime(int, unit="ms"), name="in").key_by(lambda time: time % 10)
    return flow, keyed.window(windows.Tumbling(60)).aggregate(agg.Count(), name="count")
