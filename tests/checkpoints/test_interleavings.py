"""Many short lives of one job, each with other options and another order of turns."""

import asyncio
from collections import Counter
from contextlib import suppress
from random import Random

import pytest

from flowlet import EventTime, Flow, JobError, agg, windows
from flowlet.connectors.memory import IterableSource
from flowlet.runtime.scheduler import Scheduler
from tests.checkpoints.parts import Marked, job_in
from tests.helpers import crash


def build(random, records, sink):
    def width():
        return random.randint(1, 3)

    flow, time = Flow("test"), EventTime(1, unit="s", delay=5)
    left, right = (flow.source(IterableSource(records[side::2]), time=time) for side in range(2))
    (
        left.rebalance()
        .map(tuple, parallelism=width())
        .union(right)
        .key_by(0)
        .stateful_map(lambda seen, record: ((seen or 0) + 1, (record[0], (seen or 0) + 1)), parallelism=width())
        .key_by(0)
        .window(windows.Tumbling(20))
        .aggregate(agg.Fields(count=agg.Count(), numbers=agg.Sum(1)), parallelism=width())
        .map(lambda r: (r.key, r.start_ms // 1000, r.value["count"], r.value["numbers"]))
        .sink(sink, parallelism=width())
    )
    return flow


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.soak) for n in range(4, 100))])
async def test_output_is_exact_through_crashes_stops_and_changes_of_layout(tmp_path, seed):
    class Shuffled(Scheduler):
        def _choose(self):
            self._queue.rotate(random.randrange(len(self._queue)))
            return self._queue.popleft()

    random, sink, status = Random(seed), Marked(), None
    records = [(random.randrange(30), n // 5 + random.randrange(5)) for n in range(1000)]
    while status != "finished":
        job = job_in(
            tmp_path,
            build(random, records, sink),
            mode=random.choice(["unaligned", "unaligned", "aligned"]),
            batch_size=random.choice([1, 7, 50]),
            capacity=random.choice([1, 10, 100]),
            chaining=random.random() < 0.7,
            cache_bytes=random.choice([1, 1 << 30]),
        )
        job._supervisor.environment.scheduler = Shuffled
        async with job:
            for _ in range(3):
                for _ in range(random.randrange(40)):
                    await asyncio.sleep(0)
                with suppress(JobError):  # An earlier life has finished it, and crashed before it could say so.
                    await job.checkpoint()
            await (crash(job) if random.random() < 0.7 else job.stop(timeout=random.choice([0, 100])))
        status = job.status

    counts = Counter((key, second // 20 * 20) for key, second in records)
    assert sorted(item[:3] for item in sink.items) == sorted((*window, count) for window, count in counts.items())
    totals = Counter(key for key, _ in records).values()
    assert sum(item[3] for item in sink.items) == sum(total * (total + 1) // 2 for total in totals)
