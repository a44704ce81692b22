"""The workloads and Nexmark on several workers. Each worker loads this module, and the environment names its job."""

import asyncio
import json
import os
import pickle
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks import flows
from benchmarks.nexmark import queries
from flowlet import Checkpoints, Flow, Job
from flowlet.cluster import Cluster
from flowlet.connectors.files import JsonLinesSource

_VARIABLE = "BENCHMARK_JOB"


def slow_map(source, rows):
    def score(bid):
        return bid["auction"], sum(number * bid["price"] % 7 for number in range(3000))

    flow = Flow("slow")
    return flows.run(flow, flow.source(flows.JsonLinesSource(source)).rebalance().map(score), flows.PairTotals(rows))


def crossing(source, rows):
    flow = Flow("crossing")
    bids = flow.source(flows.JsonLinesSource(source)).key_by("bidder")
    return flows.run(flow, bids.filter(lambda bid: False), flows.PairTotals(rows))


def source_of(source):
    if isinstance(source, str):
        return JsonLinesSource(source)
    from flowlet.connectors.kafka import KafkaSource

    return KafkaSource(source["broker"], source["name"], bounded=True)


def build(job, source, keep_rows, folder):
    """Its sink is in every worker, and leaves its totals and rows in the folder."""
    with patch.object(flows, "run", lambda *parts: parts), patch.object(flows, "JsonLinesSource", source_of):
        make = {"slow_map": slow_map, "crossing": crossing}.get(job) or getattr(flows, job, None)
        rows = [] if keep_rows else None
        flow, stream, sink = (
            make(source, rows) if make else queries.job(job.replace("q6", "q6_on_workers"), source_of(source), rows)
        )

    async def close():
        Path(folder, f"{os.getpid()}.pickle").write_bytes(pickle.dumps((sink.count, sink.total, sink.rows or [])))

    sink.divisible, sink.close = True, close
    stream.sink(sink)
    return flow


def __getattr__(name):
    if name != "flow":
        raise AttributeError(name)
    return build(*json.loads(os.environ[_VARIABLE]))


def run(job, source, workers, rows=None, on_started=lambda: None, interval=1):
    """The totals, the seconds from the end of start-up to the job's end, and its metrics. None is a plain Job."""

    async def to_the_end():
        async with running:
            on_started()
            began = time.perf_counter()
            await running.wait()
            return time.perf_counter() - began

    with tempfile.TemporaryDirectory() as folder:
        settings, checkpoints = (
            (job, source, rows is not None, folder),
            Checkpoints(Path(folder, "state"), interval=interval),
        )
        os.environ[_VARIABLE] = json.dumps(settings)
        if workers is None:
            running = Job(build(*settings), checkpoints=checkpoints)
        else:
            running = Cluster(f"{__name__}:flow", workers, checkpoints=checkpoints)
        seconds = asyncio.run(to_the_end())
        counts, totals, kept = zip(*[pickle.loads(path.read_bytes()) for path in Path(folder).glob("*.pickle")])
    if rows is not None:
        rows += [row for each in kept for row in each]
    return (sum(counts), sum(totals)), seconds, running.metrics()
