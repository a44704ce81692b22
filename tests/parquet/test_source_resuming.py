"""Positions, the order of files, memory, and following."""

import asyncio
import os
import random
import shutil

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flowlet import Checkpoints, ConnectorError, EventTime, Flow, Job, agg, windows
from flowlet.cluster import Cluster
from flowlet.connectors.memory import ListSink
from flowlet.connectors.parquet import ParquetSource, reader, scan
from flowlet.testing import check_source
from tests.helpers import read_json_lines, until
from tests.parquet.sources import Context, chunks_of, rows_in, rows_of, write


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr("flowlet.connectors.parquet.source._DISK_POLL_SECONDS", 0.001)
    monkeypatch.setattr("flowlet.connectors.parquet.source._PAUSE_PER_LISTING", 1)


@pytest.mark.parametrize("follow", [False, True])
async def test_it_keeps_the_contract(tmp_path, follow):
    def add(records):
        for part in filter(None, (records[::2], records[1::2])):
            pl.DataFrame(part).write_parquet(tmp_path / f"{part[0]['n']}.parquet", row_group_size=1000)

    await check_source(
        lambda: ParquetSource(tmp_path, follow=follow),
        add=add,
        guarantee="exactly_once",
        bounded=not follow,
        broken=lambda: ParquetSource(tmp_path / "missing" / "a.parquet", follow=follow),
    )


async def test_the_contract_notices_frames_that_come_again(tmp_path):
    class Forgetful(ParquetSource):
        async def open(self, context):
            context.positions.clear()
            await super().open(context)

    with pytest.raises(AssertionError, match="records are doubled"):
        await check_source(
            lambda: Forgetful(tmp_path),
            add=lambda records: pl.DataFrame(records).write_parquet(tmp_path / str(records[0]["n"])),
            guarantee="exactly_once",
            bounded=True,
        )


@pytest.mark.parametrize("seed", range(4))
async def test_it_resumes_after_any_chunk(tmp_path, seed):
    chance = random.Random(seed)
    rows = [{"n": n, "text": "x" * chance.randrange(9), "list": [n] * (n % 3)} for n in range(1500)]
    table = pa.Table.from_pylist(rows)
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema) as writer:
        cuts = sorted(chance.choices(range(0, 1500, 64), k=3 * seed))
        for start, end in zip([0, *cuts], [*cuts, 1500]):
            writer.write_table(table[start:end])
    found, positions = [], {}
    while more := await rows_of(ParquetSource(tmp_path), run := Context(positions, chance.randint(1, 3)), most=2):
        found, positions = found + more, run.positions
    assert found == rows
    count, finished, fingerprint, version = stored = positions["a.parquet"]
    assert (type(stored), count, finished, type(fingerprint), type(version)) == (tuple, 1500, True, int, str)
    assert pa.ipc.read_schema(pa.py_buffer(positions["//schema"])).names == ["n", "text", "list"]


async def test_a_position_holds_only_in_the_same_content(tmp_path):
    path, begun, ended = write(tmp_path / "in" / "a.parquet", n=range(200)), Context(limit=2), Context()
    await rows_of(ParquetSource(path.parent), begun, most=1)
    await rows_of(ParquetSource(path.parent), ended)
    shutil.copytree(path.parent, tmp_path / "copy", copy_function=shutil.copy)
    assert await rows_of(ParquetSource(tmp_path / "copy"), Context(begun.positions)) == [
        {"n": n} for n in range(64, 200)
    ]

    write(path, n=range(199, -1, -1))
    for context in (begun, ended):
        with pytest.raises(ConnectorError, match=r"a\.parquet has been changed or replaced"):
            await ParquetSource(path.parent).open(context)
    path.unlink()
    assert await rows_of(ParquetSource(path.parent), ended) == []
    with pytest.raises(ConnectorError, match=r"a\.parquet was read up to row 64 and is no longer in"):
        await ParquetSource(path.parent).open(begun)


async def test_a_file_that_is_overwritten_while_it_is_read_is_noticed(tmp_path):
    path = write(tmp_path / "a.parquet", n=range(200))
    with pytest.raises(ConnectorError, match=r"a\.parquet has been changed or replaced"):
        await chunks_of(ParquetSource(path), Context(limit=1), each=lambda _: path.write_bytes(b"other"))


async def test_frames_are_full_and_in_one_piece_and_the_backlog_falls(tmp_path):
    table = pa.table({"n": range(150_000), "text": ["a", "b"] * 75_000})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=7000)
    chunks = await chunks_of(ParquetSource(path), context := Context(limit=2000))
    assert [(len(each.frame), each.frame.n_chunks("all")) for each in chunks] == [(64_000, [1, 1])] * 2 + [
        (22_000, [1, 1])
    ]
    size = path.stat().st_size
    assert context.backlogs == [{"a.parquet": size * left // 150} for left in (150, 86, 22)] + [{}]


@pytest.mark.parametrize("shape", ["one row group", "wide", "large texts", "one large text, repeated"])
async def test_memory_is_a_small_part_of_the_file(tmp_path, shape):
    """Each has 96 MB."""
    if shape == "one row group":
        table = pa.table({"n": pa.repeat(7, 12_000_000)})
    elif shape == "wide":
        table = pa.table({str(n): pa.repeat(n, 60_000) for n in range(200)})
    else:
        table = pa.table({"text": [str(n * (shape == "large texts")).ljust(100_000) for n in range(960)]})
    pq.write_table(table, tmp_path / "a", row_group_size=len(table), write_batch_size=8 if len(table) < 1000 else 1024)
    rows, before, peaks, source, context = (
        len(table),
        pa.total_allocated_bytes(),
        [],
        ParquetSource(tmp_path),
        Context(),
    )
    await source.open(context)
    async for chunk in source.read(context):
        rows -= len(chunk.frame)
        peaks.append(pa.total_allocated_bytes() - before)
    assert rows == 0 and max(peaks) < 48e6


async def test_the_file_that_is_furthest_behind_is_read_next(tmp_path):
    write(tmp_path / "dense", at=range(256))
    write(tmp_path / "sparse", at=range(0, 384, 3))
    context = Context(limit=2)

    def move(chunk):
        context.watermarks[chunk.split] = chunk.frame["at"][-1]

    chunks = await chunks_of(ParquetSource(tmp_path), context, each=move)
    assert [chunk.split for chunk in chunks] == ["dense", "sparse", "dense", "dense", "sparse", "dense"]


async def test_many_files_by_turns_need_few_handles_and_little_work_twice(tmp_path, monkeypatch):
    for number in range(40):
        write(tmp_path / f"{number:02}", at=range(number, 40 * 640, 40))
    context, handles, skipped, start = Context(limit=1), [], [], reader.Reader.start
    monkeypatch.setattr(reader.Reader, "start", lambda self, row, names: (start(self, row, names), skipped.append(row)))

    def move(chunk):
        context.watermarks[chunk.split] = chunk.frame["at"][-1]
        handles.append(len(os.listdir("/dev/fd")))

    rows = rows_in(await chunks_of(ParquetSource(tmp_path), context, each=move))
    assert sorted(row["at"] for row in rows) == list(range(40 * 640))
    assert max(handles) - handles[0] < 20 and 0 < sum(skipped) < 2 * len(rows)


async def test_following_waits_for_a_file_to_be_whole_and_forgets_one_that_has_gone(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(scan, "_ABANDONED_SECONDS", 0)
    whole, folder = write(tmp_path / "whole", n=[1]).read_bytes(), tmp_path / "in"
    context, chunks = Context(), []
    reading = asyncio.create_task(chunks_of(ParquetSource(folder, follow=True), context, each=chunks.append))
    await until(lambda: context.backlogs)
    write(folder / "b", n=[2])
    (folder / "a").write_bytes(whole[:-3])
    await until(lambda: chunks and "a is cut short" in caplog.text)
    with (folder / "a").open("ab") as file:
        file.write(whole[-3:])
    await until(lambda: len(chunks) == 2)
    assert rows_in(chunks) == [{"n": 2}, {"n": 1}]
    (folder / "b").unlink()
    await until(lambda: "b" not in context.positions)
    write(folder / "c", n=["three"])
    with pytest.raises(ConnectorError, match="c has 'n' as String"):
        await reading


async def test_a_followed_folder_is_preloaded_and_its_windows_stay_open_for_the_next_file(tmp_path):
    write(tmp_path / "a", at=[1, 2, 11])
    flow, results = Flow("lake"), ListSink()
    stream = flow.source(ParquetSource(tmp_path, follow=True), time=EventTime("at", unit="s"), preload=True)
    stream.window(windows.Tumbling(10)).aggregate(agg.Sum("at")).map("value").sink(results)
    async with Job(flow):
        await until(lambda: results.items)
        write(tmp_path / "b", at=[12, 21])
        await until(lambda: len(results.items) > 1)
    assert results.items == [3, 23]


FLOW = """
from flowlet import Flow
from flowlet.connectors.files import JsonLinesSink
from flowlet.connectors.parquet import ParquetSource

flow = Flow("lake")
flow.source(ParquetSource({lake!r}, follow=True)).map("n").sink(JsonLinesSink({out!r}))
"""


async def test_two_workers_and_then_one_read_each_file_once(tmp_path):
    lake, out, files = tmp_path / "lake", tmp_path / "out.jsonl", []
    (tmp_path / "lake_job.py").write_text(FLOW.format(lake=str(lake), out=str(out)))

    def add():
        for _ in range(3):
            files.append(write(lake / f"{len(files)}.parquet", n=range(100 * len(files), 100 * len(files) + 100)))

    for workers in (2, 1):
        add()
        checkpoints = Checkpoints(tmp_path / "state", interval=0.02)
        async with Cluster(f"{tmp_path / 'lake_job.py'}:flow", workers=workers, checkpoints=checkpoints):
            add()
            await until(lambda: out.read_text().count("\n") >= 100 * len(files))
    assert sorted(read_json_lines(out)) == list(range(1200))


SLOW_FLOW = """
import asyncio
from flowlet import Flow
from flowlet.connectors.files import JsonLinesSink
from flowlet.connectors.parquet import ParquetSource

async def slowly(row):
    await asyncio.sleep(0.001)
    return row["n"]

flow = Flow("lake")
flow.source(ParquetSource({lake!r})).map_async(slowly, concurrency=2).sink(JsonLinesSink({out!r}))
"""


@pytest.mark.soak
async def test_the_number_of_workers_changes_in_the_middle_of_files(tmp_path):
    lake, out, job, count = tmp_path / "lake", tmp_path / "out.jsonl", tmp_path / "slow_job.py", 0
    for number in range(3):
        write(lake / f"{number}.parquet", n=range(number, 1800, 3))
    for workers in (2, 3, 1):
        job.write_text(SLOW_FLOW.format(lake=str(lake), out=str(out), concurrency=1000 if workers == 1 else 1))
        checkpoints = Checkpoints(tmp_path / "state", interval=0.02)
        narrow = {"capacity": 2, "batch_size": 2} if workers > 1 else {}
        async with Cluster(f"{job}:flow", workers=workers, checkpoints=checkpoints, **narrow) as cluster:
            await until(lambda count=count: out.exists() and out.read_text().count("\n") >= min(count + 1, 1800))
            if workers == 1:
                await cluster.wait()
        count = out.read_text().count("\n")
    assert sorted(read_json_lines(out)) == list(range(1800))
