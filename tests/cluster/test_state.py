"""`flowlet state` on a job of two workers, and the ways to mistake one of its stores for the whole."""

import os
import re
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest

from flowlet import CheckpointError, Checkpoints, Job, StateError
from flowlet.api.target import load_flow
from flowlet.cluster import Cluster
from tests.cli.conftest import Project
from tests.cli.test_state import dumped, state

JOB = """
import asyncio, os
from flowlet import *

class Words(Source):
    "Each split gives all words once, and `a` gives them again when there is a file named `more`."
    divisible = True
    async def open(self, context):
        for split in filter(context.owns, "ab"):
            context.add_split(split)
            context.set_position(split, context.positions.get(split, 0))
    async def read(self, context):
        while True:
            for split in filter(context.owns, "ab"):
                if (done := context.positions[split]) < 1 + (split == "a" and os.path.exists("more")):
                    yield Chunk(list(range(40)), done + 1, split=split)
            await asyncio.sleep(0.01)

class Rules:
    def on_record(self, word, ctx):
        pass
    def on_broadcast(self, word, state):
        state["rule"] = True

flow = Flow("stored")
words = flow.source(Words(), name="in")
keyed = words.key_by(str, name="keys")
keyed.aggregate(agg.Count(), name="counts")
keyed.connect(words.broadcast()).process(Rules(), name="rules").for_each(print)
"""
WORDS = range(40)


def counts(place):
    return sorted((row["key"], row["value"]) for row in dumped(place, "counts"))


def each_counted(times):
    return sorted((str(word), times) for word in WORDS)


def refusal(*arguments):
    result = state(*arguments)
    assert result.exit_code == 1 and isinstance(result.exception, SystemExit)
    return result.stderr


def worker(directory, number):
    [folder] = directory.glob(f"workers/*/{number}")
    return folder


def live(job, project):
    """Leaves a stopped job that has counted each word three times, and notes what the commands said meanwhile."""

    def waiting_packets():
        job.info = state("info", job.directory).stdout
        return re.search(r"^keys to counts +[1-9]", job.info, re.MULTILINE)

    running = project.start("--workers", "2", "--state", "state", "--remote", job.remote, "--interval", "0.02")
    project.wait_until(lambda: len(list(job.directory.glob("workers/*/*/pid"))) == 2)
    project.wait_until(lambda: counts(job.directory) == each_counted(2))
    project.wait_until(lambda: not state("savepoint", job.directory, job.folder / "early").exit_code)
    job.in_use = [refusal(command, job.directory) for command in ("verify", "compact", "detach")]
    os.kill(frozen := int((worker(job.directory, 1) / "pid").read_text()), signal.SIGSTOP)
    shutil.copy(worker(job.directory, 1) / "state.mdb", job.folder / "older.mdb")
    (job.folder / "more").touch()
    project.wait_until(waiting_packets)
    job.in_flight = refusal("savepoint", job.directory, job.folder / "torn")
    os.kill(frozen, signal.SIGCONT)
    running.terminate()
    assert running.wait(60) == 0


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    job = SimpleNamespace(folder=folder, directory=folder / "state", remote=f"file://{folder}/remote")
    (folder / "job.py").write_text(JOB)
    # Under a name that no other test's module has.
    job.target, project = str(shutil.copy(folder / "job.py", folder / "stored_job.py")), Project(folder)
    try:
        live(job, project)
    finally:
        project.workers[-1].kill()
        project.workers[-1].wait()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", sys.path.copy())
        job.flow = load_flow(job.target)
        yield job
    del sys.modules["stored_job"]


@pytest.fixture
def copy(job, tmp_path):
    return shutil.copytree(job.directory, tmp_path / "copy")


@pytest.fixture
def detached(copy):
    assert state("detach", copy).exit_code == 0
    return copy


def test_beside_a_running_job_it_shows_the_exchanges_and_saves_only_what_is_whole(job):
    assert re.search(r"^counts +aggregate +2 ", job.info, re.MULTILINE) and "in 2 workers" in job.info
    assert len(re.findall(r"^[01] +\d+ .* UTC ", job.info, re.MULTILINE)) == 2
    assert all("is in use by" in each for each in job.in_use)
    assert "in flight" in job.in_flight and not (job.folder / "torn").exists()
    assert counts(job.folder / "early") == each_counted(2)


@pytest.mark.parametrize("place", ["directory", "remote"])
async def test_the_stores_show_as_one_job_and_make_one_savepoint(job, place, tmp_path):
    place, saved = getattr(job, place), tmp_path / "saved"
    assert counts(place) == each_counted(3)
    assert re.search(r"sound: checkpoints? .* in 2 workers", state("verify", place).stdout)
    positions = state("info", place).stdout.splitlines()[-2:]
    assert positions == ["position of in in a (worker 0): 2", "position of in in b (worker 1): 1"]
    assert [row["key"] for row in dumped(place, "rules")] == ["rule"]
    assert state("savepoint", place, saved).exit_code == 0
    assert (os.listdir(tmp_path), os.listdir(saved)) == (["saved"], ["state.mdb"])
    assert sorted(map(str, dumped(saved, "in"))) == sorted(map(str, dumped(place, "in")))
    async with Job(job.flow, checkpoints=Checkpoints(tmp_path / "new"), from_savepoint=saved) as alone:
        assert await alone.table("counts").get("7") == 3


def test_verify_finds_a_workers_store_that_is_damaged_older_another_or_missing(job, detached):
    store = worker(detached, 1) / "state.mdb"
    store.write_bytes(store.read_bytes().replace(b'"store_id"', b'"store_ie"'))
    assert f"{store} is damaged" in refusal("verify", detached)
    shutil.copy(job.folder / "older.mdb", store)
    assert "the store of worker 1 is behind" in refusal("verify", detached)
    shutil.copy(worker(detached, 0) / "state.mdb", store)
    assert "is not the store of this job's worker 1" in refusal("verify", detached)
    store.unlink()
    assert "lacks the store of worker 1" in refusal("info", detached)


def test_a_cache_without_the_workers_stores_points_to_the_remote(job, copy):
    shutil.rmtree(copy / "workers")
    assert all(f"Give its remote, {job.remote}" in refusal(command, copy) for command in ("info", "detach"))


async def test_a_detach_that_is_cut_short_lets_no_job_start_and_can_be_run_again(job, copy, monkeypatch):
    commands = sys.modules["flowlet.cli.state"]
    replace, steps = commands.replace_store, iter([True, False])
    with monkeypatch.context() as patch:
        patch.setattr(commands, "replace_store", lambda *given: replace(*given) if next(steps) else sys.exit(9))
        assert state("detach", copy).exit_code == 9
    with pytest.raises(StateError, match="flowlet state detach"):
        await Cluster(job.target, 2, checkpoints=Checkpoints(copy)).__aenter__()
    assert state("detach", copy).exit_code == 0
    assert "has no remote" in refusal("detach", copy)
    assert state("compact", copy).exit_code == 0
    async with Cluster(job.target, 2, checkpoints=Checkpoints(copy)) as cluster:
        assert sorted([row async for row in cluster.table("counts").items()]) == each_counted(3)


def test_compact_rewrites_every_store_of_a_remote(job, tmp_path):
    assert "is a cache of" in refusal("compact", job.directory)
    remote = shutil.copytree(job.folder / "remote", tmp_path / "remote")
    before = set(remote.rglob("bases/*"))
    assert state("compact", f"file://{remote}").exit_code == 0
    assert len({base.parent for base in set(remote.rglob("bases/*")) - before}) == 3
    assert counts(f"file://{remote}") == each_counted(3)


async def test_no_single_store_passes_for_the_job(job, detached, tmp_path):
    own, new = worker(detached, 0), tmp_path / "new"
    at_remote = f"{job.remote}/{own.relative_to(detached)}"
    whole, part = "flowlet state savepoint", "only the part of worker 0 of 2"
    for savepoint, way_out in [(detached, whole), (job.remote, whole), (own, part), (at_remote, part)]:
        with pytest.raises(StateError, match=way_out):
            await job.flow.run(checkpoints=Checkpoints(new), from_savepoint=savepoint)
        assert not (new / "state.mdb").exists()
    for directory, way_out in [(detached, whole), (own, part)]:
        with pytest.raises(CheckpointError, match=way_out):
            await Job(job.flow, checkpoints=Checkpoints(directory)).savepoint(tmp_path / "saved")
    for mistaken in (Job(job.flow, checkpoints=Checkpoints(own)), Cluster(job.target, checkpoints=Checkpoints(own))):
        with pytest.raises(StateError, match=part):
            await mistaken.__aenter__()
    assert part in refusal("savepoint", own, tmp_path / "saved") and part in refusal("detach", own)
    await Cluster(job.target, checkpoints=Checkpoints(detached)).savepoint(tmp_path / "saved")
    assert counts(tmp_path / "saved") == each_counted(3)
