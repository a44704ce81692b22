"""Reading tables from the supervisor's process, on real workers."""

import asyncio
import os
import signal
import sys
from contextlib import aclosing

import orjson
import pytest

from flowlet import Checkpoints, FlowError, JobError, Restart, StepError
from flowlet.cluster import Cluster, tables
from flowlet.core.keys import key_group, worker_of_group
from flowlet.job import readers

JOB = """
import gc, os
from flowlet import *
from flowlet.connectors.files import JsonLinesSource

class Tell(agg.Aggregator):
    "A row is computed when it is read, in the worker that owns it."
    def create(self):
        return None
    def add(self, accumulator, record):
        return record[1]
    def result(self, asked):
        if asked == "left behind":
            gc.collect()
            return sum(type(each).__name__ in ("_Cursor", "Watcher") for each in gc.get_objects())
        return os.getpid() if asked == "pid" else (lambda: None) if asked == "lambda" else 1 / asked

flow = Flow("tables")
lines = flow.source(JsonLinesSource({path!r}, follow={follow}, **{options}))
rows = lines.filter(lambda line: len(line) == 2).key_by(0).aggregate(agg.Last(), name="lines", parallelism=3)
rows.map_values(1, name="rows", parallelism=3)
lines.filter(lambda line: len(line) == 3).key_by(0).aggregate(Tell(), name="told")
"""


def key_of(worker, prefix):
    keys = (f"{prefix}{number}" for number in range(100))
    return next(key for key in keys if worker_of_group(key_group(key), 2) == worker)


class Scene:
    def __init__(self, folder):
        self.folder = folder

    def cluster(self, workers=2, follow=True, **options):
        self.add()
        polling = {"poll_interval": 0.01} if follow else {}
        text = JOB.format(path=str(self.folder / "in.jsonl"), follow=follow, options=polling)
        (self.folder / "tables_job.py").write_text(text)
        return Cluster(str(self.folder / "tables_job.py"), workers, **options)

    def add(self, *lines):
        with (self.folder / "in.jsonl").open("ab") as file:
            file.write(b"".join(orjson.dumps(line) + b"\n" for line in lines))


@pytest.fixture
def scene(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield Scene(tmp_path)
    sys.modules.pop("tables_job", None)


async def reaches(view, key, wanted):
    async with aclosing(view.watch(key)) as values:
        async for value in values:
            if wanted(value) if callable(wanted) else value == wanted:
                return value
    raise AssertionError("the watch has ended")


async def mirror(watch, seen, wanted=None):
    while seen != wanted and (row := await anext(watch, None)):
        seen.update([row]) if row[1] is not None else seen.pop(row[0])


async def test_reads_listings_and_watches_outlast_a_worker_and_end_with_the_job(scene, tmp_path):
    checkpoints = Checkpoints(tmp_path / "state", interval=0.02, cache_bytes=200_000)
    cluster = scene.cluster(checkpoints=checkpoints, restart=Restart(5, backoff=0.001))
    rows, told, pid_key = cluster.table("rows"), cluster.table("told"), key_of(0, "pid")
    with pytest.raises(JobError, match="has not been started"):
        await rows.get(1)
    with pytest.raises(FlowError, match="choose from"):
        cluster.table("nothing")
    expected = {key: f"{key:0500}" for key in range(3000)}
    scene.add(*expected.items(), [pid_key, "pid", 0])
    seen, everything = {}, rows.watch()
    early = asyncio.create_task(mirror(everything, seen, expected))
    async with asyncio.timeout(120), cluster:
        await early
        assert [await rows.get(key) for key in (*range(50), -1)] == [*list(expected.values())[:50], None]
        await cluster.checkpoint()

        own = next(key for key in expected if not worker_of_group(key_group(key), 2))
        one, listing = rows.watch(own), rows.items()
        assert await anext(one) == expected[own]
        listed = [await anext(listing)]
        os.kill(pid := await reaches(told, pid_key, bool), signal.SIGKILL)
        assert await told.get(pid_key) not in (pid, None)
        listed += [row async for row in listing]
        assert sorted(listed) == sorted(expected.items())

        # Neither watch has noticed the restart yet, and the new process never showed them this row.
        scene.add([own, "passed over"], [own, None])
        del expected[own]
        await reaches(rows, own, None)
        assert await anext(one) is None
        await mirror(everything, seen, expected)
        # It comes behind the rows that are repeated after a restart, which the closed store could not give.
        scene.add([mark := key_of(0, "mark"), "mark"])
        expected[mark] = "mark"
        await mirror(everything, seen, expected)

        scene.add([own, "not read"], [own, "newest"], ["last", "words"])
        expected |= {own: "newest", "last": "words"}
        await reaches(rows, own, "newest")
        await reaches(rows, "last", "words")
        assert await anext(one) == "newest"
    await mirror(everything, seen)
    assert (seen, [value async for value in one]) == (expected, [])
    with pytest.raises(JobError, match=r"no longer had all of it in memory.*flowlet state dump"):
        await rows.get(own)


async def test_readers_leave_nothing_behind_and_the_last_values_stay(scene):
    cluster, probes = scene.cluster(), [key_of(worker, "probe") for worker in (0, 1)]
    rows, expected = cluster.table("rows"), {key: [key] for key in range(2000)}
    scene.add(*expected.items(), *[[key, "left behind", 0] for key in probes], ["odd", "lambda", 0], ["bad", 1, 0])
    async with asyncio.timeout(120), cluster:
        told = cluster.table("told")
        await reaches(told, "bad", 1)
        async with aclosing(rows.watch()) as watch:
            await mirror(watch, {}, expected)
            assert all([await told.get(key) for key in probes])
            waiting = asyncio.create_task(reaches(rows, "absent", "never"))
        async for _ in rows.items():
            break
        waiting.cancel()
        while any([await told.get(key) for key in probes]):
            await asyncio.sleep(0.002)
        with pytest.raises(StepError, match="does not pickle"):
            await reaches(told, "odd", bool)
        listing = rows.items()
        listed = [await anext(listing)]
    assert sorted(listed + [row async for row in listing]) == sorted(expected.items())
    (await rows.get(7)).clear()
    assert (await rows.get(7), await rows.get(-1), [value async for value in rows.watch(7)]) == ([7], None, [[7]])
    assert dict([row async for row in rows.watch()]) == expected
    with pytest.raises(JobError, match="no view of it was made before the end"):
        await cluster.table("lines").get(7)


async def test_a_table_that_is_too_large_is_not_kept(scene, monkeypatch):
    monkeypatch.setattr(tables, "_KEPT_BYTES", 10 * readers.size_of((0, None)))
    cluster = scene.cluster(workers=1, follow=False)
    scene.add(*[[key, key] for key in range(20)])
    rows = cluster.table("rows")
    async with cluster:
        await cluster.wait()
    with pytest.raises(JobError, match="because it is larger than"):
        await rows.get(1)


async def test_a_failure_ends_a_watch_and_refuses_a_read(scene):
    cluster = scene.cluster()
    rows = cluster.table("rows")
    async with asyncio.timeout(120), cluster:
        watch = rows.watch("key")
        assert await anext(watch) is None
        scene.add(5)
        assert [value async for value in watch] == []
        with pytest.raises(StepError):
            await cluster.wait()
    with pytest.raises(JobError, match="has failed"):
        await rows.get("key")
