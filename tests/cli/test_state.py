import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date

import orjson
import pytest
from click.testing import CliRunner

from flowlet import Checkpoints, Flow, Job
from flowlet.cli import main
from flowlet.connectors.memory import IterableSource, ListSink
from tests.checkpoints.parts import at_rest, counted, finish, job_in, numbered, piped
from tests.helpers import Gated, Scripted


def state(*arguments):
    """In a thread, since some commands run an event loop of their own."""
    runner = CliRunner()
    runner.mix_stderr = False  # Before 8.2, click keeps stderr apart only when it is asked to.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(runner.invoke, main, ["state", *map(str, arguments)]).result()


def dumped(directory, step):
    return [orjson.loads(line) for line in state("dump", directory, step).stdout.splitlines()]


@dataclass
class Visit:
    day: date
    pages: dict


async def test_info_shows_the_checkpoint_its_records_in_flight_and_positions(tmp_path):
    async with job_in(tmp_path, numbered(IterableSource(range(500)), Gated(), name="seen")) as job:
        await at_rest(job)
        await job.stop(timeout=0)
    lines = state("info", tmp_path).stdout.splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines[5:9]}
    position = int(lines[-1].removeprefix("position of source-1: "))
    assert (lines[0], lines[1].split()[:2]) == ("flow test", ["checkpoint", "1"])
    assert sum(int(row[3]) for row in rows.values()) == position > 0
    assert (rows["seen"][0], int(rows["seen"][2]) > 0, rows["sink-1"][2]) == ("stateful_map", True, "0")


@pytest.mark.parametrize("cache_bytes", [1 << 20, 2000])
async def test_dump_gives_the_live_state_wherever_it_lies(tmp_path, cache_bytes):
    def last_unless_none(_, record):
        return record[1], None

    source, flow = Scripted(), Flow("test")
    flow.source(source).key_by(0).stateful_map(last_unless_none, name="last", parallelism=2).sink(ListSink())
    async with job_in(tmp_path, flow, cache_bytes=cache_bytes) as job:
        for records in ([(key, "old") for key in range(100)], [(0, None), (1, "new"), (100, "added")]):
            source.add(*records)
            await at_rest(job)
            await job.checkpoint()
    expected = dict.fromkeys(range(2, 100), "old") | {1: "new", 100: "added"}
    assert sorted((row["key"], row["value"]) for row in dumped(tmp_path, "last")) == sorted(expected.items())
    assert dumped(tmp_path, "source-1") == [{"split": "", "position": 2}]
    assert "choose from 'source-1'" in state("dump", tmp_path, "nope").stderr


async def test_dump_shows_a_windows_end_and_values_that_json_lacks(tmp_path):
    source = Scripted()
    async with job_in(tmp_path / "windows", counted(source, ListSink())) as job:
        source.add(("a", 3), ("a", 4))
        await at_rest(job)
    assert dumped(tmp_path / "windows", "window-1") == [{"table": "windows", "time_ms": 10_000, "key": "a", "value": 2}]
    value = [Visit(date(2024, 5, 1), {1: b"x"}), float("nan"), 2**70]
    await finish(job_in(tmp_path / "odd", numbered(IterableSource([1]), ListSink(), lambda *_: (value, None))))
    shown = [{"day": "2024-05-01", "pages": [[1, "b'x'"]]}, "nan", str(2**70)]
    assert dumped(tmp_path / "odd", "stateful_map-1")[0]["value"] == shown


async def test_compact_gives_space_back_and_keeps_the_state(tmp_path):
    def grow_then_shrink(held, key):
        return ("x" * 50_000 if held is None else "small"), held

    source, sink = Scripted(), ListSink()
    async with job_in(tmp_path, numbered(source, sink, grow_then_shrink), cache_bytes=1000) as job:
        for _ in range(2):
            source.add(*range(40))
            await at_rest(job)
            await job.checkpoint()
    assert state("compact", tmp_path).exit_code == 0
    assert (tmp_path / "state.mdb").stat().st_size < 100_000
    assert "is sound" in state("verify", tmp_path).stdout
    source.add(7)
    source.end()
    await finish(job)
    assert sink.items[-1] == "small"


async def test_savepoint_copies_a_stopped_directory(tmp_path):
    source, sink = Scripted(), ListSink()
    async with job_in(tmp_path / "old", numbered(source, sink)) as job:
        source.add("a")
        await at_rest(job)
    assert state("savepoint", tmp_path / "old", tmp_path / "saved").exit_code == 0
    assert "is sound" in state("verify", tmp_path / "saved").stdout
    assert os.listdir(tmp_path / "saved") == ["state.mdb"]
    assert "already exists" in state("savepoint", tmp_path / "old", tmp_path / "saved").stderr
    source.add("a")
    source.end()
    await finish(
        Job(numbered(source, sink), checkpoints=Checkpoints(tmp_path / "new"), from_savepoint=tmp_path / "saved")
    )
    assert sink.items == [("a", 1), ("a", 2)]


@pytest.mark.parametrize("damage", ["value", "page", "truncated", "emptied"])
async def test_verify_finds_damage(tmp_path, damage):
    await finish(job_in(tmp_path, numbered(IterableSource(["a needle"]), ListSink())))
    assert state("compact", tmp_path).exit_code == 0
    data = bytearray((tmp_path / "state.mdb").read_bytes())
    at = data.index(b"a needle")
    if damage == "value":
        data[at] ^= 1
    elif damage == "page":
        data[at // 4096 * 4096 : at // 4096 * 4096 + 24] = b"\xff" * 24
    (tmp_path / "state.mdb").write_bytes({"truncated": data[:-4096], "emptied": b""}.get(damage, data))
    result = state("verify", tmp_path)
    assert (result.exit_code, "is damaged" in result.stderr) == (1, True)


async def test_a_folder_without_a_store_is_named_and_left_alone(tmp_path):
    for command in ("info", "verify", "compact"):
        assert "is not a state directory" in state(command, tmp_path).stderr
    assert os.listdir(tmp_path) == []
    await finish(job_in(tmp_path, piped(IterableSource([]), ListSink())))
    assert ", finished" in state("info", tmp_path).stdout


def test_a_running_worker_can_be_read_and_saved_and_a_standby_takes_over_when_it_dies(project):
    project.write("""
        from dataclasses import dataclass
        @dataclass
        class Seen:
            times: int
        def count(seen, word):
            return Seen(seen.times + 1 if seen else 1), word
        flow.source(Quiet("a", "a")).key_by(len).stateful_map(count, name="count").sink(JsonLinesSink("out"))
    """)
    periodic = ["--savepoints", "kept", "--savepoint-every", "0.05", "--keep-savepoints", "1"]
    leader = project.start("--state", "state", "--interval", "0.01", *periodic)
    project.wait_until(lambda: (project.folder / "out").exists() and (project.folder / "out").read_text())
    project.wait_until(lambda: list(project.folder.glob("kept/savepoint-*")))
    shown = project.run("state", "dump", "state", "count", "--flow", "job.py").stdout
    assert orjson.loads(shown)["value"] == {"times": 2}
    assert "pass --flow" in project.run("state", "dump", "state", "count", python=["-P"]).stderr
    assert f"in use by process {leader.pid}" in state("compact", project.folder / "state").stderr
    assert state("savepoint", project.folder / "state", project.folder / "saved").exit_code == 0

    standby = project.start("--state", "state", "--lock-timeout", "inf")
    project.wait_until(lambda: "standby" in project.log)
    leader.send_signal(signal.SIGKILL)
    leader.wait()
    (project.folder / "end").touch()
    assert (standby.wait(60), "resumed from checkpoint" in project.log) == (0, True)
    restored = project.run("run", "job.py", "--state", "new", "--from-savepoint", "saved", "--restarts", "1")
    assert (restored.returncode, "filled" in restored.stderr) == (0, True)
    assert (project.folder / "out").read_text() == '"a"\n"a"\n'
