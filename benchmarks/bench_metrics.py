"""What metrics cost: a job that is sampled, reported and scraped, against the same job with its measuring removed.

The counters that are always on have no switch, so the bare job has them patched out: the timing of chained steps
and of coroutines, and the booking of turns and waits. It keeps the counts of records, two additions a batch,
and the stopwatch readings that size its slices.

A difference of a percent is less than the noise between two runs. So the last column measures the cost within
one run: the CPU time of sampling, reporting and scraping, plus the number of bookings times the cost of one.

REPORT_EVERY is the reporters' interval in seconds, and EVENTS sizes the input.
"""

import asyncio
import logging
import os
import socket
import socketserver
import threading
import time
import timeit
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median
from unittest.mock import patch

from prometheus_client import generate_latest

from benchmarks import flows
from benchmarks.bids import bids_file
from benchmarks.harness import in_turns, show, speed_ratio, verdict
from flowlet import Flow, Job
from flowlet.connectors.files import JsonLinesSource
from flowlet.core.clock import Clock
from flowlet.core.counters import Counters, timed
from flowlet.job import run
from flowlet.metrics import Graphite, Logging, Prometheus, StatsD
from flowlet.observe.observer import Observer
from flowlet.observe.reporting import _ReportLoop
from flowlet.operators.asynchronous import workers
from flowlet.runtime.chained import Chained

EVENTS = int(os.environ.get("EVENTS", "5000000"))
# Ten times as often as reporters' default, unless it is set.
EVERY_SECONDS = int(os.environ.get("REPORT_EVERY", "1"))
MOST_COST = 0.03


def lookups(path):
    """Each record suspends a coroutine, for as short a time as can be. It is the worst case for timing calls."""

    async def look_up(bid):
        await asyncio.sleep(0)
        return bid["auction"], bid["price"]

    flow = Flow("lookups")
    return flows.run(flow, flow.source(JsonLinesSource(path)).map_async(look_up), flows.PairTotals(None))


# With the share of the events that each is given.
WORKLOADS = {"etl": (flows.etl, 1), "keyed": (flows.keyed, 1), "tumbling": (flows.tumbling, 1), "async": (lookups, 0.1)}


class Unsampled(Clock):
    """A job samples itself only on the plain Clock."""


def bare(workload, path):
    def job(*arguments, **options):
        made = Job(*arguments, **options)
        made._supervisor.environment.clock = Unsampled()
        return made

    def receive(chained, batch):
        chained._counters.records_in += len(batch)
        chained._operator.process(batch, 0)

    with ExitStack() as stack:
        stack.enter_context(patch.object(flows, "Job", job))
        stack.enter_context(patch.object(Chained, "receive", receive))
        for method in ("hold", "set_stalled", "begin_call", "end_call"):
            stack.enter_context(patch.object(Counters, method, lambda *_: None))
        for module in (run, workers):
            stack.enter_context(patch.object(module, "timed", lambda work, *_, **__: work))
        stack.enter_context(patch.multiple(workers, _TIMED_PER_SECOND=0, _STRIDE=1 << 29))
        return workload(path)[0]


class Scraped(Prometheus):
    every = EVERY_SECONDS

    async def report(self, report):
        generate_latest(self.registry)


def watched(workload, path, statsd_port, graphite_port):
    logger = logging.getLogger("flowlet.metrics")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.FileHandler(os.devnull))
    reporters = [
        StatsD("127.0.0.1", statsd_port, every=EVERY_SECONDS),
        Graphite("127.0.0.1", graphite_port, every=EVERY_SECONDS),
        Logging(every=EVERY_SECONDS),
        Scraped(),
    ]
    with patch.object(flows, "Job", partial(Job, reporters=reporters)):
        return workload(path)[0]


class CpuClock(Clock):
    stopwatch = staticmethod(time.thread_time)


def accounted(*arguments):
    """The share of a watched job's time that goes on metrics, when it has a core to itself."""
    bookings, periodic = 0, Counters()
    hold, book_wait, on_probe, serve = Counters.hold, Counters.book_wait, Observer._on_probe, _ReportLoop.run

    def counted(method):
        def count(counters, *values):
            nonlocal bookings
            bookings += 1
            method(counters, *values)

        return count

    def probe(observer, due):
        started = time.thread_time()
        on_probe(observer, due)
        periodic.hold(time.thread_time() - started)

    async def report(courier, last):
        await timed(serve(courier, last), periodic, CpuClock())

    each, cpu, wall = seconds_per_booking(), time.process_time(), time.perf_counter()
    with (
        patch.multiple(Counters, hold=counted(hold), book_wait=counted(book_wait)),
        patch.object(Observer, "_on_probe", probe),
        patch.object(_ReportLoop, "run", report),
    ):
        watched(*arguments)
    # Reports come by the wall clock, so a job that shares its core would be charged for the others' time too.
    return periodic.loop_seconds / (time.perf_counter() - wall) + bookings * each / (time.process_time() - cpu)


def seconds_per_booking(count=100_000):
    """Of the dearest kind: that of a timed call which never suspends."""
    counters, clock = Counters(), Clock()

    async def call():
        pass

    return (
        timeit.timeit(lambda: next(timed(call(), counters, clock), None), timer=time.thread_time, number=count) / count
    )


@contextmanager
def servers():
    """In this process, so that their CPU time is not the job's. Nobody reads the datagrams."""

    class Discard(socketserver.StreamRequestHandler):
        def handle(self):
            self.rfile.read()

    with socket.socket(type=socket.SOCK_DGRAM) as statsd, socketserver.TCPServer(("127.0.0.1", 0), Discard) as graphite:
        statsd.bind(("127.0.0.1", 0))
        threading.Thread(target=graphite.serve_forever, daemon=True).start()
        yield statsd.getsockname()[1], graphite.server_address[1]
        graphite.shutdown()


def compare(name, ports):
    workload, share = WORKLOADS[name]
    events = int(EVENTS * share)
    job = workload, bids_file(events)
    measured = in_turns({"bare": (bare, *job), "watched": (watched, *job, *ports), "cost": (accounted, *job, *ports)})
    if any(ours.answer != theirs.answer for ours, theirs in zip(measured["watched"], measured["bare"])):
        raise SystemExit(f"{name}: the watched job's totals differ from the bare one's")
    speeds = (events / median(one.cpu_seconds for one in measured[each]) / 1000 for each in ("bare", "watched"))
    difference = speed_ratio(measured["bare"], measured["watched"]) - 1
    cost = median(one.answer for one in measured["cost"])
    return (
        name,
        *(f"{speed:.0f}" for speed in speeds),
        f"{difference:+.1%}: {verdict(difference < MOST_COST)}",
        f"{cost:.1%}: {verdict(cost < MOST_COST)}",
    )


def main():
    with servers() as ports:
        show(
            f"Metrics, with four reporters every {EVERY_SECONDS} s; thousands of events per CPU second; "
            f"the target is under {MOST_COST:.0%}",
            ("workload", "bare", "watched", "cost, between runs", "cost, within one run"),
            [compare(name, ports) for name in WORKLOADS],
        )
