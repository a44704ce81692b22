"""When ParquetSink makes files, where it puts them, and which targets it refuses."""

import math
import shutil
import subprocess
import sys
from dataclasses import dataclass
from datetime import date

import polars as pl
import pytest

from flowlet import Checkpoints, FlowError, Job, StepError
from flowlet.connectors.memory import ListSink
from flowlet.connectors.parquet import ParquetSink, ParquetSource
from flowlet.remote.folder import Folder
from flowlet.store.base import RemoteFailure
from flowlet.testing import check_sink
from tests.helpers import crash, until
from tests.remote.conftest import minio, s3  # noqa: F401

from .lake import Batches, files, flow_of, numbers, query, table, write

AWKWARD = [
    "a/b",
    "..",
    "../../up",
    "a=b",
    "50%",
    "%2F",
    "é☃",
    "x y+z",
    "a\nb",
    "\\",
    "*?[a]",
    "",
    "NULL",
    None,
    "A",
    "a",
]


def rows(*span):
    return [{"n": n} for n in range(*span)]


def pieces(path):
    return sorted(path.glob("_flowlet/*/*/pieces/*"))


async def stage(job, source, path, records):
    before = set(pieces(path))
    source.add(*records)
    await until(lambda: set(pieces(path)) - before)
    await job.checkpoint()


def job_of(tmp_path, source, state="state", **options):
    sink = ParquetSink(tmp_path / "out", **options)
    return Job(flow_of(source, sink), checkpoints=Checkpoints(tmp_path / state, interval=0.01))


async def test_the_contract(tmp_path):
    (tmp_path / "file").touch()
    await check_sink(
        lambda: ParquetSink(tmp_path / "out", roll=0),
        read=lambda: [row for file in files(tmp_path / "out") for row in pl.read_parquet(file).to_dicts()],
        guarantee="exactly_once",
        broken=lambda: ParquetSink(tmp_path / "file"),
    )


async def test_many_checkpoints_give_one_file_at_a_stop(tmp_path):
    out, source = tmp_path / "out", Batches(ended=False)
    async with job_of(tmp_path, source, roll=math.inf) as job:
        for n in range(5):
            await stage(job, source, out, rows(n, n + 1))
        assert len(pieces(out)) == 5 and not files(out)
    assert len(files(out)) == 1 and table(out) == rows(5)
    assert [each.stat().st_size for each in (out / "_flowlet").rglob("*") if each.is_file()] == [0]
    (tmp_path / "usual").touch()
    assert files(out)[0].stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.parametrize("checkpointing", [True, False])
async def test_rows_come_out_by_age_though_no_more_follow(tmp_path, checkpointing):
    checkpoints = Checkpoints(tmp_path / "state", interval=0.01) if checkpointing else None
    flow = flow_of(Batches(rows(3), ended=False), ParquetSink(tmp_path / "out", roll=0.1))
    async with Job(flow, checkpoints=checkpoints):
        await until(lambda: numbers(tmp_path / "out") == [0, 1, 2])


async def test_files_come_out_by_size_and_a_large_batch_is_cut(tmp_path):
    source = Batches(pl.DataFrame({"n": range(10_000)}), ended=False)
    async with job_of(tmp_path, source, max_bytes=20_000):
        await until(lambda: len(numbers(tmp_path / "out")) == 10_000)
    parts = [pl.read_parquet(file)["n"] for file in files(tmp_path / "out")]
    assert max(map(len, parts)) <= 2500 and pl.concat(parts).to_list() == list(range(10_000))


async def test_runs_without_checkpoints_add_to_a_folder_and_leave_a_marker_alone(tmp_path):
    out, checkpoints = tmp_path / "out", Checkpoints(tmp_path / "state")
    await write(out, rows(2), checkpoints=checkpoints)
    await write(out, rows(2, 4))
    await write(out, rows(4, 6))
    await write(out, rows(2), checkpoints=checkpoints)
    assert table(out) == rows(6)


async def test_partition_values_come_back_the_same(tmp_path):
    records = [{"n": n, "c": each, "day": date(2024, 1, 2), "k": -n} for n, each in enumerate(AWKWARD)]
    unfit = [{"n": 0, "c": each} for each in ("x" * 254, "é" * 43, "__HIVE_DEFAULT_PARTITION__", 1.5)]
    refused = await write(tmp_path / "out", records + unfit, partition_by=["c", "day", "k"])
    assert len(refused) == 4 and all("the partition 'c'" in each for each in refused)
    assert table(tmp_path / "out") == records
    assert {len(file.relative_to(tmp_path / "out").parts) for file in files(tmp_path)} == {4}
    assert (tmp_path / "out/c=a%2Fb/day=2024-01-02/k=0").is_dir()


async def test_partition_values_come_back_from_an_object_store(s3):  # noqa: F811
    records = [{"n": n, "c": each} for n, each in enumerate(AWKWARD)]
    assert await write(s3, records, partition_by="c") == []
    assert query(s3, "SELECT c FROM rows ORDER BY n") == [(each,) for each in AWKWARD]
    assert pl.read_parquet(f"{s3}/", credential_provider=None).sort("n").to_dicts() == records


async def test_a_misspelt_partition_is_refused(tmp_path):
    assert await write(tmp_path, rows(1), partition_by="m") == ["there is no column 'm' to partition by"]


async def test_a_consumer_may_take_the_files_away(tmp_path):
    out, source = tmp_path / "out", Batches([{"n": 0, "c": "a"}], ended=False)
    async with job_of(tmp_path, source, partition_by="c"):
        await until(lambda: pieces(out))
    shutil.move(out / "c=a", tmp_path / "taken")
    source.add({"n": 1, "c": "a"})
    source.end()
    async with job_of(tmp_path, source, partition_by="c") as job:
        await job.wait()
    assert (numbers(tmp_path / "taken"), numbers(out)) == ([0], [1])


@pytest.mark.parametrize("rolled", [True, False])
@pytest.mark.parametrize(("state", "words"), [("older", "ahead of"), ("other", "another state"), ("state", "wiped")])
async def test_a_target_that_does_not_fit_the_state_is_refused(tmp_path, rolled, state, words):
    out, source = tmp_path / "out", Batches(ended=False)
    async with job_of(tmp_path, source) as job:
        await stage(job, source, out, rows(1))
    shutil.copytree(tmp_path / "state", tmp_path / "older")
    async with job_of(tmp_path, source) as job:
        await stage(job, source, out, rows(1, 2))
        if not rolled:
            await crash(job)
    if state == "state":
        shutil.rmtree(out)
    before = sorted(each for each in out.rglob("*") if each.is_file())
    with pytest.raises(StepError, match=f"marker.*{words}"):
        async with job_of(tmp_path, source, state):
            pass
    assert sorted(each for each in out.rglob("*") if each.is_file()) == before


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda first, last: first.unlink(), "1 is missing"),
        (lambda first, last: last.unlink(), "2 is missing"),
        (lambda first, last: shutil.rmtree(first.parents[3]), "1 is missing"),
        (lambda first, last: first.write_bytes(first.read_bytes()[:-1]), "1 is damaged"),
        (lambda first, last: last.write_bytes(last.read_bytes().replace(b"\1\0\0\0n", b"\1\0\0\0m")), "2 is damaged"),
    ],
)
async def test_a_piece_that_is_lost_is_named(tmp_path, harm, words):
    out, source = tmp_path / "out", Batches(ended=False)
    with pytest.raises(StepError, match=f"pieces/0+{words}"):
        async with job_of(tmp_path, source) as job:
            await stage(job, source, out, rows(1))
            await stage(job, source, out, rows(1, 2))
            harm(*pieces(out))
    assert not files(out)


async def test_an_outage_is_waited_out_though_its_writes_got_through(tmp_path, monkeypatch):
    create, failed, problems = Folder.create, set(), set()
    sink = ParquetSink(tmp_path)

    async def flaky(self, key, data):
        problems.add(sink.problem)
        created = await create(self, key, data)
        if key not in failed:
            failed.add(key)
            raise RemoteFailure("it does not answer")
        return created

    monkeypatch.setattr(Folder, "create", flaky)
    await flow_of(Batches(rows(3)), sink).run()
    assert table(tmp_path) == rows(3)
    assert problems == {None, "it does not answer"} and sink.problem is None


@dataclass
class Bid:
    channel: str
    price: float


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"path": "http://host/a"}, "no URL"),
        ({"path": 3}, "must be a path"),
        ({"roll": -1}, "roll"),
        ({"max_bytes": 0}, "max_bytes"),
        ({"type": int}, "type must be"),
        ({"partition_by": "a/b"}, "partition_by"),
        ({"partition_by": len}, "partition_by"),
        ({"partition_by": "_hidden"}, "partition_by"),
        ({"partition_by": "chanel", "type": Bid}, "did you mean 'channel'"),
        ({"partition_by": "price", "type": Bid}, "must be text"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(FlowError, match=words):
        ParquetSink(**{"path": "out"} | options)


def test_without_the_extra():
    code = "import sys; sys.modules['polars'] = None; import flowlet.connectors.parquet"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "`frames`, since polars is missing" in error


async def test_the_source_reads_what_the_sink_wrote(tmp_path):
    records = [{"n": n, "c": each} for n, each in enumerate([*AWKWARD, "007"])]
    await write(tmp_path, records, partition_by="c")
    await flow_of(ParquetSource(tmp_path), sink := ListSink()).run()
    assert sorted(sink.items, key=lambda row: row["n"]) == records


@pytest.mark.parametrize("roll", [0, math.inf])
async def test_a_copy_of_the_job_that_runs_beside_it_is_refused(tmp_path, roll):
    out, source, other = tmp_path / "out", Batches(ended=False), Batches(ended=False)
    async with job_of(tmp_path, source) as job:
        await job.checkpoint()
    shutil.copytree(tmp_path / "state", tmp_path / "copy")
    async with job_of(tmp_path, source, roll=roll):
        with pytest.raises(StepError, match="ahead of"):
            async with job_of(tmp_path, other, "copy") as copy:
                source.add({"n": 0})
                await until(lambda: pieces(out) if roll else files(out) and not pieces(out))
                other.add({"n": 1})
                other.end()
                await copy.wait()
    assert numbers(out) == [0]
