"""Real worker processes give what one process gives."""

import asyncio
import gzip
import os
import shutil
import signal
from collections import Counter
from contextlib import suppress

import pytest

from flowlet import (
    CheckpointError,
    Checkpoints,
    FencedError,
    FlowError,
    JobError,
    Restart,
    Savepoints,
    StateError,
    StepError,
)
from flowlet.cluster import Cluster
from tests.cluster import shop
from tests.helpers import crash, read_json_lines, until, write_json_lines
from tests.operations import format_1_killed

ALL = len(shop.ORDERS) + 1
COUNTED = sorted(
    ([item, n] for item, most in Counter(order["item"] for order in shop.ORDERS).items() for n in range(1, most + 1)),
    key=repr,
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shop.set_up(tmp_path, monkeypatch)
    allow(tmp_path, 0)
    return tmp_path


@pytest.fixture
async def expected(tmp_path_factory, monkeypatch):
    with monkeypatch.context() as patches:
        shop.set_up(alone := tmp_path_factory.mktemp("alone"), patches)
        await shop.from_files(alone).run()
    assert len({name for name, _ in shop.output(alone)}) == 13
    return shop.output(alone)


def allow(folder, count):
    (folder / "allowed").write_text(str(count))


def cluster(name, folder, workers, state="state", **options):
    stored = {key: options.pop(key) for key in ("remote", "savepoints", "cache_bytes", "interval") if key in options}
    checkpoints = state and Checkpoints(folder / state, **{"interval": 0.1} | stored)
    return Cluster(f"tests.cluster.shop:{name}_flow", workers, checkpoints=checkpoints, **options)


async def written(folder, count, name=None):
    def lines():
        text = (folder / "out.jsonl").read_text() if (folder / "out.jsonl").exists() else ""
        return text.count("\n" if name is None else f'["{name}"')

    await until(lambda: lines() >= count)


async def finish(job, end=Cluster.wait):
    async with job:
        await end(job)
    assert job.status == ("finished" if end is Cluster.wait else "stopped")


def pid_of(folder, worker):
    return int(next(folder.glob(f"state/workers/*/{worker}/pid")).read_text())


async def crash_with_records_for_worker_1(job, folder, count):
    os.kill(frozen := pid_of(folder, 1), signal.SIGSTOP)
    allow(folder, count)
    await until(lambda: job.metrics().workers[0].records_read == count // 2)
    await job._supervisor.workers.ask(0, "checkpoint")
    job._supervisor.abort()
    os.kill(frozen, signal.SIGKILL)
    await crash(job)


@pytest.mark.parametrize(("workers", "state"), [(3, "state"), pytest.param(2, None, marks=pytest.mark.soak)])
async def test_every_step_gives_the_results_of_one_worker(folder, expected, workers, state):
    await finish(cluster("from_files", folder, workers, state))
    assert shop.output(folder) == expected


@pytest.mark.soak
async def test_state_follows_the_keys_up_and_down_and_back_into_one_process(folder, expected):
    for workers, count, end in [(3, 300, Cluster.stop), (2, 600, crash), (1, 900, Cluster.stop)]:
        allow(folder, count)
        async with cluster("rationed", folder, workers, cache_bytes=20_000) as job:
            await written(folder, count, "numbered")
            await end(job)
    assert not list(folder.glob("state/workers/*"))
    allow(folder, ALL)
    await shop.rationed(folder).run(checkpoints=Checkpoints(folder / "state"))
    assert shop.output(folder) == expected


@pytest.mark.soak
async def test_a_savepoint_of_running_workers_starts_any_number(folder, expected):
    allow(folder, 500)
    periodic = Savepoints(folder / "periodic", every=0.2, keep=1)
    async with cluster("rationed", folder, 2, savepoints=periodic) as job:
        await written(folder, 500, "numbered")
        await job.savepoint(folder / "saved")
        assert (await job.checkpoint()).id > 1
        await until(lambda: list(folder.glob("periodic/savepoint-*")))
    assert [path.name for path in (folder / "saved").iterdir()] == ["state.mdb"]
    allow(folder, ALL)
    await finish(cluster("rationed", folder, 3, "other", from_savepoint=folder / "saved"))
    assert shop.output(folder) == expected
    (folder / "state").rename(folder / "aside")
    (folder / "out.jsonl").unlink()
    await finish(cluster("counts", folder, 1))
    with pytest.raises(CheckpointError, match="another job's store"):
        await job.savepoint(folder / "mistaken")


async def test_a_directory_of_format_1_is_divided(folder):
    (folder / "state").mkdir()
    (folder / "state/state.mdb").write_bytes(gzip.decompress((format_1_killed.FOLDER / "state.mdb.gz").read_bytes()))
    shutil.copy(format_1_killed.FOLDER / "published.txt", folder)
    async with cluster("of_format_1", folder, 3):
        last = f"async | {len(format_1_killed.ORDERS) - 1} | "
        await until(lambda: last in (folder / "published.txt").read_text())
    (folder / "end").touch()
    await finish(cluster("of_format_1", folder, 3))
    result = format_1_killed.Program(folder / "published.txt").result()
    assert result == (format_1_killed.FOLDER / "expected.txt").read_text().splitlines()


async def test_a_worker_restarts_alone_from_a_kill_and_from_an_error(folder):
    (folder / "poison").touch()
    allow(folder, 400)
    async with cluster("counts", folder, 2, restart=Restart(2, backoff=0.01)) as job:
        await written(folder, 400)
        killed, other = pid_of(folder, 0), pid_of(folder, 1)
        os.kill(killed, signal.SIGKILL)
        allow(folder, ALL)
        await job.wait()
    assert (pid_of(folder, 0) != killed, pid_of(folder, 1)) == (True, other)
    assert shop.output(folder) == COUNTED and not (folder / "poison").exists()


async def test_without_restarts_a_kill_or_an_error_fails_the_job(folder):
    with pytest.raises(JobError, match=r"worker 1 .*SIGKILL"):
        async with cluster("counts", folder, 2) as job:
            os.kill(pid_of(folder, 1), signal.SIGKILL)
            await job.wait()
    (folder / "poison").touch()
    allow(folder, ALL)
    with pytest.raises(StepError, match="poisoned") as raised:
        await finish(cluster("counts", folder, 2))
    assert raised.value.step == "count"
    with pytest.raises(StateError, match="belongs to 2 workers"):
        await shop.counts(folder).run(checkpoints=Checkpoints(folder / "state"))


@pytest.mark.soak
async def test_a_new_exchange_needs_a_clean_stop(folder):
    allow(folder, 400)
    async with cluster("counts", folder, 2) as job:
        await written(folder, 400)
        await crash_with_records_for_worker_1(job, folder, 800)
    (folder / "rebalanced").touch()
    with pytest.raises(StateError, match=r"in flight.*has a new step 'send orders to map-1'.*stop cleanly"):
        await finish(cluster("counts", folder, 2))
    (folder / "rebalanced").unlink()
    async with cluster("counts", folder, 2):
        await written(folder, 800)
    (folder / "rebalanced").touch()
    async with cluster("counts", folder, 2) as job:
        allow(folder, len(shop.ORDERS))
        await written(folder, len(shop.ORDERS))
        await job.stop(drain=True)
    assert job.status == "finished" and shop.output(folder) == COUNTED


@pytest.mark.soak
async def test_a_start_that_one_worker_refuses_changes_nothing_in_the_others(folder):
    allow(folder, 24)
    async with cluster("counts", folder, 2):
        await written(folder, 24)
    with pytest.raises(StepError, match="unexpected"):
        await finish(cluster("migrating", folder, 2))
    allow(folder, ALL)
    await finish(cluster("counts", folder, 2))
    assert shop.output(folder) == COUNTED


@pytest.mark.soak
async def test_dropping_every_step_reads_and_counts_again(folder):
    allow(folder, len(shop.ORDERS))
    for times, dropped in enumerate([(), ("orders", "key_by-1", "window", "map-1")], 1):
        async with cluster("sums", folder, 2, drop_state=dropped):
            await written(folder, times * 11 * 23)
    assert set(Counter(map(tuple, shop.output(folder))).values()) == {2}


async def test_partial_results_on_their_way_are_not_given_to_another_aggregator(folder):
    async with cluster("sums", folder, 2) as job:
        allow(folder, 150)
        await written(folder, 23)
        await job.checkpoint()
        await crash_with_records_for_worker_1(job, folder, 600)
    (folder / "counting").touch()
    with pytest.raises(StateError, match=r"the window that takes .* has changed"):
        await finish(cluster("sums", folder, 2, drop_state=["window"]))


@pytest.mark.soak
async def test_an_older_copy_of_the_jobs_own_store_costs_no_state(folder):
    await finish(cluster("counts", folder, 2), Cluster.stop)
    shutil.copy(folder / "state/state.mdb", folder / "older")
    (folder / "state/workers/mine").mkdir()
    await finish(cluster("counts", folder, 3), Cluster.stop)
    shutil.copy(folder / "older", folder / "state/state.mdb")
    with pytest.raises(StateError, match="has no store, but the job's own store names it"):
        await finish(cluster("counts", folder, 2))
    assert len(list(folder.glob("state/workers/*/*/state.mdb"))) == 3 and (folder / "state/workers/mine").exists()


async def test_a_remote_outlives_the_directory_and_fences_the_older_cluster(folder):
    remote = f"file://{folder}/remote"
    allow(folder, 400)
    async with cluster("counts", folder, 2, remote=remote) as older:
        await written(folder, 400)
        with suppress(StepError):  # The older one may still have the output file.
            await finish(cluster("counts", folder, 2, "elsewhere", remote=remote), Cluster.stop)
        allow(folder, 800)
        with pytest.raises(FencedError):
            await older.wait()
    allow(folder, ALL)
    await finish(cluster("counts", folder, 3, "a third", remote=remote))
    assert shop.output(folder) == COUNTED
    claims_only = [
        all(path.stat().st_size < 20 for path in generation.rglob("*") if path.is_file())
        for generation in (folder / "remote/workers").iterdir()
    ]
    assert sorted(claims_only) == [False, True]


async def test_an_older_copy_of_one_workers_store_is_refused(folder):
    for count in (300, 600):
        allow(folder, count)
        async with cluster("counts", folder, 2):
            await written(folder, count)
        [store] = folder.glob("state/workers/*/1/state.mdb")
        shutil.copy(store, folder / f"copy-{count}")
    shutil.copy(folder / "copy-300", store)
    with pytest.raises(StateError, match="the store of worker 1 is behind"):
        await asyncio.wait_for(finish(cluster("counts", folder, 2)), 60)
    assert len(read_json_lines(folder / "out.jsonl")) == 600


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("shop:with_an_inbox_flow", {}, "step 'requests'.*Inbox.*Run this flow as a Job"),
        ("shop:counts_flow", {"workers": 129}, "at most 128"),
        ("shop:counts_flow", {"workers": "auto", "ray": "auto"}, "on Ray, give a number"),
        ("shop:counts_flow", {"ray": "auto", "checkpoints": Checkpoints("state")}, "need a remote"),
        ("shop:counts_flow", {"drop_state": ["send count to out"]}, "cannot be given up"),
        ("shop:ORDERS", {}, "not a Flow"),
    ],
)
def test_what_cannot_run_is_refused_before_the_start(folder, target, options, message):
    with pytest.raises(FlowError, match=message):
        Cluster(f"tests.cluster.{target}", **{"workers": 2} | options)


def test_a_flow_itself_is_no_target(folder):
    with pytest.raises(FlowError, match="give its name"):
        Cluster(shop.counts(folder), 2)


async def crash_amid_the_second_file(folder):
    """Worker 0 finishes its file, and worker 1 is held up in the other."""
    write_json_lines(folder / "log-a.jsonl", ["a"])
    write_json_lines(folder / "log-b.jsonl", ["held"] * 200)
    async with cluster("logs", folder, 2, capacity=4, batch_size=2) as job:
        await written(folder, 1)
        await job.checkpoint()
        await crash(job)
    allow(folder, 1)


@pytest.mark.soak
async def test_a_worker_whose_source_had_ended_reads_new_files_at_the_next_start(folder):
    await crash_amid_the_second_file(folder)
    for name in "cdefgh":
        write_json_lines(folder / f"log-{name}.jsonl", [name])
    await finish(cluster("logs", folder, 2))
    assert shop.output(folder) == [*"acdefgh", *["held"] * 200]


@pytest.mark.soak
async def test_one_worker_is_a_way_out_when_a_source_refuses_to_be_divided(folder):
    await crash_amid_the_second_file(folder)
    (folder / "follow").touch()
    with pytest.raises(StepError, match="once with one worker"):
        await finish(cluster("logs", folder, 2))
    async with cluster("logs", folder, 1) as job:
        await written(folder, 201)
    await asyncio.gather(job.savepoint(folder / "one"), job.savepoint(folder / "two"))
    assert shop.output(folder) == ["a", *["held"] * 200]


async def test_a_worker_that_stops_first_does_not_look_lost_to_its_peers(folder):
    async with cluster("counts", folder, 2) as job:
        workers, [exchange, _] = job._supervisor.workers, job.metrics().exchanges
        await workers.ask(1, "stop", 60)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(workers.handles[1].call("fetch", f"send {exchange.name}", 0, 0, 0), 0.2)
        await crash(job)


async def test_ticks_that_take_all_of_an_exchanges_credit_do_not_keep_the_source_from_reading(folder):
    async with cluster("ticking", folder, 2, capacity_bytes=1) as job:
        await until(lambda: job.metrics().checkpoints.completed > 4)
        allow(folder, 4)
        await until(lambda: sum(worker.records_read for worker in job.metrics().workers) == 4)
        await crash(job)
