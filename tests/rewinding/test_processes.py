"""Real kills, and real workers."""

import os
import signal

import orjson
import pytest

from flowlet import Checkpoints, Job, StateError, StepError
from flowlet.cluster import Cluster
from tests.checkpoints.killing import live
from tests.checkpoints.parts import finish
from tests.helpers import crash, read_json_lines, until
from tests.rewinding import job as program
from tests.rewinding.parts import counts, events, second, warnings_in

TARGET = "tests.rewinding.job:flow"
soak = pytest.mark.soak


class Scene:
    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch, self._seen = folder, monkeypatch, 0
        monkeypatch.setenv("REWINDING_FOLDER", str(folder))
        (folder / "in").mkdir()
        self.add(0, 55)

    def add(self, start, stop):
        for event in events(start, stop):
            with (self.folder / f"in/{event[1] % 2}.jsonl").open("ab") as file:
                file.write(orjson.dumps(event) + b"\n")

    def job(self, workers, shape="", remote=None, **options):
        self._monkeypatch.setenv("REWINDING_SHAPE", shape)
        options["checkpoints"] = Checkpoints(self.folder / "state", interval=0.05, remote=remote)
        return Cluster(TARGET, workers, **options) if workers else Job(program.flow, **options)

    def killed(self, point, workers, *flags, shape=""):
        with self._monkeypatch.context() as patches:
            patches.setenv("REWINDING_KILLED", point)
            patches.setenv("REWINDING_SHAPE", shape)
            flags += ("--workers", workers) if workers else ()
            assert live("flowlet", "run", TARGET, "--state", self.folder / "state", "--interval", 0.05, *flags)[0]

    def news(self):
        rows = read_json_lines(self.folder / "out.jsonl")[self._seen :]
        self._seen += len(rows)
        return sorted(map(tuple, rows))

    async def written(self, count):
        out = self.folder / "out.jsonl"
        await until(lambda: out.exists() and out.read_text().count("\n") >= self._seen + count)

    async def gives(self, expected, job):
        async with job:
            await self.written(len(expected))
        assert self.news() == expected

    async def crash_in_flight(self, job, start, stop):
        """Worker 0 has stored packets that worker 1 has not taken."""
        os.kill(frozen := int(next(self.folder.glob("state/workers/*/1/pid")).read_text()), signal.SIGSTOP)
        read = job.metrics().workers[0].records_read
        self.add(start, stop)
        await until(lambda: job.metrics().workers[0].records_read > read)
        await job._supervisor.workers.ask(0, "checkpoint")
        job._supervisor.abort()
        os.kill(frozen, signal.SIGKILL)
        await crash(job)


@pytest.fixture
def scene(tmp_path, monkeypatch):
    return Scene(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("workers", "point", "counts_already"),
    [
        (0, "before the checkpoint", False),
        (0, "after the checkpoint", True),
        pytest.param(2, "between the workers", True, marks=soak),
        pytest.param(2, "before the note", False, marks=soak),
        pytest.param(2, "after the note", True, marks=soak),
    ],
)
async def test_a_killed_rewind_counts_wholly_or_not_at_all(scene, workers, point, counts_already):
    await finish(scene.job(workers))
    assert scene.news() == counts(0, 55)
    scene.killed(point, workers, "--rewind-to", "1970-01-01T00:00:20Z")
    await finish(scene.job(workers))
    assert scene.news() == (counts(20, 55) if counts_already else [])
    await finish(scene.job(min(workers, 1), rewind_to=second(20)))
    assert scene.news() == ([] if counts_already else counts(20, 55))


@soak
@pytest.mark.parametrize("point", ["before the checkpoint", "after the checkpoint"])
async def test_a_killed_start_drops_once_and_moves_a_source_once(scene, point):
    await scene.gives(counts(0, 50), scene.job(0, "following"))
    scene.killed(point, 0, "--drop-state", "in", "--drop-state", "tens", shape="following")
    await scene.gives(counts(0, 50), scene.job(0, "following", drop_state=["in", "tens"]))
    for start, shape in [(55, "following, then"), (65, "following")]:
        scene.add(start, start + 10)
        scene.killed(point, 0, shape=shape)
        await scene.gives(counts(start - 5, start + 5), scene.job(0, shape))


@soak
@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 3), (2, 1)])
async def test_a_rewind_may_come_with_another_number_of_workers_and_a_remote(scene, before, after):
    remote = (scene.folder / "remote").as_uri()
    async with scene.job(before, "following", remote) as job:
        await scene.written(10)
        await job.stop(drain=True)
    assert scene.news() == counts(0, 55)
    await scene.gives(counts(20, 50), scene.job(after, "following", remote, rewind_to=second(20)))
    scene.add(55, 65)
    await scene.gives(counts(50, 60), scene.job(2, "following", remote, rewind_to=second(20)))


@soak
async def test_a_worker_that_owes_a_rewind_fixes_its_positions_before_it_is_merged(scene):
    await finish(scene.job(2, "topic"))
    scene.killed("between the workers", 2, "--rewind-to", "1970-01-01T00:00:20Z", shape="topic")
    await finish(scene.job(1, "topic"))
    assert scene.news() == counts(20, 55)


async def test_workers_are_rewound(scene):
    await finish(scene.job(2))
    await finish(scene.job(2, rewind_to=second(20)))
    assert scene.news() == sorted(counts(0, 55) + counts(20, 55))


@soak
async def test_a_source_is_replaced_even_if_what_is_in_flight_cannot_be_finished_first(scene, caplog):
    async with scene.job(2, "following") as job:
        await scene.written(10)
        await scene.crash_in_flight(job, 55, 59)
    scene.news()
    scene.add(59, 65)
    async with scene.job(2, "following, replaced", drop_state=["in"]) as job:
        await scene.written(2)
        await job.checkpoint()
        await scene.crash_in_flight(job, 65, 69)
    assert [start for _, start, _ in scene.news()] == [50, 50]
    async with scene.job(2, "following, replaced", drop_state=["in"]):
        pass
    assert sum("the workers keep the watermarks" in each for each in warnings_in(caplog)) == 1


@soak
async def test_a_rewind_that_one_worker_refuses_counts_in_none(scene):
    await finish(scene.job(2))
    scene.news()
    with pytest.raises(StepError, match="expired"):
        await finish(scene.job(2, "expired", rewind_to=second(20)))
    await finish(scene.job(2))
    assert scene.news() == []


@soak
@pytest.mark.parametrize("how", [{"rewind_to": second(0)}, {"drop_state": ["in", "tens"]}], ids=min)
async def test_no_old_watermark_comes_through_an_exchange_after_a_crash(scene, caplog, how):
    async with scene.job(2, "following") as job:
        await scene.written(10)
        await scene.crash_in_flight(job, 55, 59)
    assert scene.news() == counts(0, 50)
    scene.add(59, 65)
    await scene.gives(counts(0, 60), scene.job(2, "following", **how))
    assert not [each for each in warnings_in(caplog) if "late" in each]


@soak
async def test_a_divided_source_goes_into_a_concat_and_comes_out(scene):
    async with scene.job(2, "following") as job:
        await scene.written(10)
        await scene.crash_in_flight(job, 55, 59)
    with pytest.raises(StateError, match="stop cleanly first"):
        await finish(scene.job(2, "following, then"))
    await scene.gives(counts(0, 50), scene.job(2, "following"))
    for start, shape in [(59, "following, then"), (69, "following")]:
        scene.add(start, start + 10)
        scene.killed("between the workers", 2, shape=shape)
        await scene.gives(counts(start - 9, start + 1), scene.job(2, shape))


@soak
@pytest.mark.parametrize(("before", "after"), [("lists", "lists, then, more"), ("lists, then", "lists, more")])
async def test_divided_splits_keep_their_watermarks(scene, before, after):
    await scene.gives(counts(0, 10), scene.job(2, before))
    await scene.gives([*counts(10, 40), ("c", 10, 1)], scene.job(2, after))


@soak
@pytest.mark.parametrize(
    ("before", "gave", "after", "gives"),
    [
        ("both", counts(0, 40), "middle", []),
        ("both", counts(0, 40), "middle and live", counts(40, 60)),
        ("later", counts(100, 120), "old and later", counts(0, 20)),
    ],
)
async def test_workers_that_do_not_read_a_source_follow_its_move(scene, before, gave, after, gives):
    await scene.gives(gave, scene.job(2, f"moved {before}"))
    async with scene.job(2, f"moved {after}", drop_state=["tens"] if gives else []):
        await scene.written(len(gives))
    assert scene.news() == gives
