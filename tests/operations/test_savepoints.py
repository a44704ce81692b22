import asyncio
import shutil

import pytest

from flowlet import (
    CheckpointError,
    Checkpoints,
    ConnectorError,
    FlowError,
    Job,
    MarkerError,
    Savepoints,
    StateError,
    StepError,
)
from flowlet.checkpoint.savepoints import periodic_savepoints, write_savepoint
from flowlet.connectors.files import JsonLinesSink
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.store.copies import replace_store
from flowlet.store.image import StoreImage, open_image
from flowlet.testing.clock import VirtualClock
from tests.checkpoints.parts import Marked, at_rest, counted, finish, job_in, numbered, piped, stored
from tests.helpers import Gated, Scripted, crash, read_json_lines, until


def from_savepoint(path, directory, flow, **options):
    return Job(flow, checkpoints=Checkpoints(directory), from_savepoint=path, **options)


async def test_a_savepoint_can_be_moved_and_started_with_another_layout(tmp_path):
    source, sink = Scripted(), ListSink()
    async with job_in(tmp_path / "old", counted(source, ListSink())) as job:
        source.add(*[(key, 1) for key in range(50)])
        await until(lambda: job.metrics().steps["window-1"].records_in == 50)
        await job.savepoint(tmp_path / "deep" / "saved")
    shutil.rmtree(tmp_path / "old")
    moved = (tmp_path / "deep" / "saved").rename(tmp_path / "moved")
    before = (moved / "state.mdb").read_bytes()
    source.add((0, 2))
    source.end()
    await finish(from_savepoint(moved, tmp_path / "new", counted(source, sink, parallelism=3), chaining=False))
    assert sorted(sink.items) == [(key, 0, 2 if key == 0 else 1) for key in range(50)]
    assert ([path.name for path in moved.iterdir()], (moved / "state.mdb").read_bytes()) == (["state.mdb"], before)


@pytest.mark.parametrize("mode", ["unaligned", "aligned", "at_least_once"])
async def test_a_savepoint_under_backpressure_waits_for_the_channels_while_checkpoints_go_on(tmp_path, mode):
    keys, sink = [number % 7 for number in range(5000)], Gated()
    async with job_in(tmp_path / "old", numbered(IterableSource(keys), sink), mode=mode) as job:
        await at_rest(job)
        saving = asyncio.create_task(job.savepoint(tmp_path / "saved"))
        await at_rest(job)
        if mode == "unaligned":
            assert (await job.checkpoint()).in_flight_records > 0
        read = job.metrics().steps["source-1"].records_out + job.metrics().steps["source-1"].queued
        assert not saving.done()
        sink.gate.set()
        await saving
        await job.wait()
    rest = ListSink()
    resumed = await finish(from_savepoint(tmp_path / "saved", tmp_path / "new", numbered(IterableSource(keys), rest)))
    assert resumed.metrics().checkpoints.restored_records == 0
    assert rest.items == sink.items[read:]


async def test_a_savepoint_behind_a_stuck_sink_times_out_and_reading_goes_on(tmp_path):
    sink = Gated()
    async with job_in(tmp_path / "state", piped(IterableSource(range(500)), sink)) as job:
        await at_rest(job)
        job._supervisor.run.saver._options = Checkpoints(tmp_path, timeout=0.01)
        with pytest.raises(CheckpointError, match="still in flight"):
            await job.savepoint(tmp_path / "saved")
        sink.gate.set()
        await job.wait()
    assert (sink.items, (tmp_path / "saved").exists()) == (list(range(500)), False)


async def test_a_savepoint_only_fills_an_empty_directory(tmp_path, caplog):
    source, sink = Scripted(), ListSink()
    flow = numbered(source, sink)
    async with job_in(tmp_path / "old", flow) as job:
        await job.savepoint(tmp_path / "saved")
    for expected in (1, 2):
        async with from_savepoint(tmp_path / "saved", tmp_path / "new", flow):
            source.add("a")
            await until(lambda: len(sink.items) == expected)  # noqa: B023
    assert sink.items == [("a", 1), ("a", 2)]
    assert "did not use the savepoint" in caplog.text


async def test_a_job_that_has_stopped_saves_its_last_checkpoint_unless_records_are_in_flight(tmp_path):
    sink = Gated()
    async with job_in(tmp_path / "state", piped(IterableSource(range(500)), sink)) as job:
        await at_rest(job)
        await job.stop(timeout=0)
    with pytest.raises(CheckpointError, match="records in flight"):
        await job.savepoint(tmp_path / "saved")
    sink.gate.set()
    await finish(job)
    await job.savepoint(tmp_path / "saved")
    assert stored(tmp_path / "saved")[0]["finished"]


async def test_a_savepoint_that_races_the_end_of_the_job_is_still_written(tmp_path):
    for rounds in range(0, 60, 6):
        async with job_in(tmp_path / f"state{rounds}", piped(IterableSource(range(30)), ListSink())) as job:
            for _ in range(rounds):
                await asyncio.sleep(0)
            await job.savepoint(tmp_path / f"saved{rounds}")
        assert stored(tmp_path / f"saved{rounds}")[0]["channels"] == []


async def test_bad_paths_are_named_and_the_job_goes_on(tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "file").touch()
    flow = piped(Scripted(), ListSink())
    async with job_in(tmp_path / "state", flow) as job:
        with pytest.raises(CheckpointError, match="already exists"):
            await job.savepoint(tmp_path / "taken")
        with pytest.raises(CheckpointError, match="cannot write a savepoint"):
            await job.savepoint(tmp_path / "taken" / "file" / "below")
        with pytest.raises(CheckpointError, match="name too long"):
            await job.savepoint(tmp_path / ("long" * 100))
        assert job.status == "running"
    with pytest.raises(StateError, match="taken is not a state directory or a savepoint"):
        await finish(from_savepoint(tmp_path / "taken", tmp_path / "new", flow))
    with pytest.raises(FlowError, match="add checkpoints="):
        Job(flow, from_savepoint=tmp_path)


async def test_periodic_savepoints_keep_the_newest_and_leave_other_folders_alone(tmp_path):
    (tmp_path / "kept" / "savepoint-mine").mkdir(parents=True)
    periodic = Savepoints(tmp_path / "kept", every=60, keep=2)
    job = job_in(tmp_path / "state", piped(Scripted(), ListSink()), savepoints=periodic)
    clock = job._supervisor.environment.clock = VirtualClock()
    async with job:
        for _ in range(4):
            await until(
                lambda: any(alarm.callback and alarm.at_ms == clock.now_ms() + 60_000 for alarm in clock._alarms)
            )
            await clock.advance(60_000, lambda: asyncio.sleep(0))
        newest = ["savepoint-19700101T000300.000000Z", "savepoint-19700101T000400.000000Z"]
        await until(lambda: [path.name for path in periodic_savepoints(tmp_path / "kept")] == newest)
    assert (tmp_path / "kept" / "savepoint-mine").is_dir()


async def going_back(tmp_path, sink, next_record):
    """Saves after "a", goes on with "b", and starts from the savepoint with `next_record` in its place."""
    source = Scripted()
    async with job_in(tmp_path / "old", piped(source, sink)) as job:
        source.add("a")
        await at_rest(job)
        await job.savepoint(tmp_path / "saved")
        source.add("b")
        await at_rest(job)
    source.chunks.pop()
    source.add(next_record)
    source.end()
    await finish(from_savepoint(tmp_path / "saved", tmp_path / "new", piped(source, sink)))


async def test_going_back_does_not_write_a_files_lines_twice(tmp_path):
    await going_back(tmp_path, JsonLinesSink(tmp_path / "out"), "b")
    assert read_json_lines(tmp_path / "out") == ["a", "b"]


async def test_going_back_with_other_output_is_refused_by_a_file(tmp_path):
    with pytest.raises(StepError) as raised:
        await going_back(tmp_path, JsonLinesSink(tmp_path / "out"), "c")
    assert isinstance(raised.value.__cause__, ConnectorError)
    assert read_json_lines(tmp_path / "out") == ["a", "b"]


async def test_going_back_is_refused_by_a_target_whose_marker_is_ahead(tmp_path):
    with pytest.raises(StepError, match="ahead") as raised:
        await going_back(tmp_path, Marked(), "b")
    assert isinstance(raised.value.__cause__, MarkerError)


async def test_a_crash_after_a_savepoint_resumes_from_the_directory(tmp_path):
    source, sink = Scripted(), Marked()
    async with job_in(tmp_path / "state", numbered(source, sink)) as job:
        source.add("a")
        await at_rest(job)
        await job.savepoint(tmp_path / "saved")
        await crash(job)
    source.add("a")
    source.end()
    await finish(job)
    assert sink.items == [("a", 1), ("a", 2)]


async def test_a_directory_that_has_lost_its_store_does_not_go_back_to_the_savepoint_it_began_with(tmp_path):
    flow = piped(Scripted(), ListSink())
    async with job_in(tmp_path / "old", flow) as job:
        await job.savepoint(tmp_path / "saved")
    async with from_savepoint(tmp_path / "saved", tmp_path / "new", flow):
        pass
    (tmp_path / "new" / "state.mdb").unlink()
    with pytest.raises(StateError, match="has been removed"):
        async with from_savepoint(tmp_path / "saved", tmp_path / "new", flow):
            pass


async def one_periodic_savepoint(tmp_path):
    periodic = Savepoints(tmp_path / "kept", every=60, keep=1)
    job = job_in(tmp_path / "state", piped(Scripted(), ListSink()), savepoints=periodic)
    clock = job._supervisor.environment.clock = VirtualClock()
    async with job:
        for due_ms in (60_000, 120_000):
            await until(lambda: any(alarm.callback and alarm.at_ms == due_ms for alarm in clock._alarms))  # noqa: B023
            await clock.advance(60_000 - clock.now_ms(), lambda: asyncio.sleep(0))
    return sorted(path.name for path in (tmp_path / "kept").iterdir())


async def test_the_newest_periodic_savepoint_is_kept_although_the_clock_was_once_ahead(tmp_path):
    (tmp_path / "kept" / "savepoint-20990101T000000.000000Z").mkdir(parents=True)
    assert await one_periodic_savepoint(tmp_path) == ["savepoint-19700101T000100.000000Z"]


async def test_copies_that_a_kill_cut_short_do_not_pile_up(tmp_path, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(shutil, "rmtree", lambda *_, **__: None)
        killed.setattr(StoreImage, "sealed_pages", lambda image: 1 / 0)
        await finish(job_in(tmp_path / "state", piped(IterableSource([]), ListSink())))
        copies = [
            (write_savepoint, tmp_path / "kept" / "savepoint-19700101T000000.000000Z"),
            (write_savepoint, tmp_path / "kept" / "mine"),
            (replace_store, tmp_path / "state"),
        ]
        for copy, path in copies:
            with open_image(tmp_path / "state") as image, pytest.raises(ZeroDivisionError):
                copy(image, path)
    for path in (tmp_path / "state").glob("state.mdb*"):
        path.unlink()
    draft_of_another_writer, _ = await one_periodic_savepoint(tmp_path)
    assert "mine" in draft_of_another_writer and not list((tmp_path / "state").glob(".*"))
