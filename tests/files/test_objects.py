"""The sources of lines and of Parquet, on MinIO."""

import asyncio
import gzip
import io
import lzma
import random

import obstore
import polars as pl
import pytest

from flowlet import ConnectorError, Flow, Job, JobStatus
from flowlet.connectors.files import CsvSource, JsonLinesSource, LinesSource, pages
from flowlet.connectors.memory import ListSink
from flowlet.connectors.parquet import ParquetSource
from flowlet.remote import bucket
from flowlet.testing import check_source
from tests.files.parts import assert_resumes_after_each_chunk, chunks_from, read
from tests.helpers import until
from tests.parquet.sources import Context, chunks_of, rows_of
from tests.remote.conftest import minio, s3  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def put(s3):
    store = obstore.store.from_url(s3)
    return lambda key, data: store.delete(key) if data is None else store.put(key, data)


@pytest.fixture
def small_pages(monkeypatch):
    """So that an object takes many requests."""
    monkeypatch.setattr(pages, "_PAGE_BYTES", 4096)
    monkeypatch.setattr(pages, "_MOST_PAGES", 4)


def parquet(**columns):
    pl.DataFrame(columns).write_parquet(buffer := io.BytesIO(), compression="uncompressed")
    return buffer.getvalue()


def long_lines():
    return [f"{n:099}" for n in range(4000)]


@pytest.mark.parametrize("seed", range(3))
def test_pages_give_the_bytes_that_were_asked_for(seed, monkeypatch):
    monkeypatch.setattr(pages, "_PAGE_BYTES", 7)
    chance, cache = random.Random(seed), pages.Pages()
    objects = [chance.randbytes(size) for size in (1, 14, 3000)]
    for _ in range(500):
        data = chance.choice(objects)
        end = chance.randint((start := chance.randrange(len(data))) + 1, len(data))
        found = cache.read(data, len(data), lambda start, end, data=data: memoryview(data)[start:end], start, end)
        assert found == data[start:end]


async def test_a_url_means_what_the_same_path_would(s3, put, tmp_path, caplog):
    for name in (
        "a.log",
        "b.txt",
        "d/c.log",
        "d/e/f.log",
        "d2/g.log",
        ".h.log",
        ".i/j.log",
        "k%20é l/m.log",
        "[n].log",
    ):
        put(name, name.encode())
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    for path in ("", "a.log", "d", "d/", "*.log", "**/*.log", "d/**", "d*/*", "{a,z}.log", ".*", "k%20é l", "[n].log"):
        assert await read(LinesSource(f"{s3}/{path}")) == await read(LinesSource(tmp_path / path)), path
    assert f"no file matches {s3}/z.log" in caplog.text
    with pytest.raises(ConnectorError, match=f"no object is at or under {s3}/a$"):
        await read(LinesSource(f"{s3}/a"))
    put("x.zip", b"PK")
    with pytest.raises(ConnectorError, match=f"{s3}/x.zip is a .zip archive"):
        await read(LinesSource(s3))


@pytest.mark.parametrize(("name", "pack"), [("a", bytes), ("a.gz", gzip.compress), ("a.xz", lzma.compress)])
async def test_it_resumes_inside_an_object(s3, put, name, pack):
    put(f"json/{name}", pack(b"1\nbad\n2\n3"))
    put(f"csv/{name}", pack("n;é\n1;a\n2;b\n".encode("utf-16")))
    await assert_resumes_after_each_chunk(lambda: JsonLinesSource(f"{s3}/json"), [1, 2, 3])
    rows = [{"n": "1", "é": "a"}, {"n": "2", "é": "b"}]
    await assert_resumes_after_each_chunk(lambda: CsvSource(f"{s3}/csv", encoding="utf-16"), rows)


@pytest.mark.parametrize("kind", [JsonLinesSource, ParquetSource])
async def test_it_keeps_the_contract(s3, put, kind):
    def add(records):
        for part in (records[::2], records[1::2]):
            text = pl.DataFrame(part).write_ndjson().encode()
            put(str(part[0]["n"]), text if kind is JsonLinesSource else parquet(n=[each["n"] for each in part]))

    await check_source(lambda: kind(s3), add=add, guarantee="exactly_once", bounded=True, broken=lambda: kind(s3 + "x"))


async def test_an_object_that_has_changed_under_a_position_fails_the_start(s3, put):
    put("a", b"1\n2\n")
    first = (await chunks_from(JsonLinesSource(s3), limit=1))[0]
    for data, problem in ((b"7\n2\n", f"{s3}/a has been shortened or replaced"), (None, "a was read up to byte 2")):
        put("a", data)
        with pytest.raises(ConnectorError, match=problem):
            await chunks_from(JsonLinesSource(s3), {"a": first.position})


@pytest.mark.parametrize("change", ["same size", "shorter", "removed"])
@pytest.mark.parametrize("kind", [LinesSource, ParquetSource])
async def test_an_object_that_changes_while_it_is_read_is_noticed(s3, put, small_pages, kind, change):
    data = (
        parquet(text=long_lines() * 8, n=range(32_000)) if kind is ParquetSource else "\n".join(long_lines()).encode()
    )
    put("a", parquet(text=["first"], n=[0]) if kind is ParquetSource else b"first")
    put("b", data)
    other = {"same size": data[::-1], "shorter": b"x", "removed": None}[change]
    with pytest.raises(ConnectorError, match=f"{s3}/b was replaced or removed"):
        await chunks_of(kind(s3), each=lambda _: put("b", other))


@pytest.mark.parametrize("ending", ["recovery", "stop"])
async def test_an_outage_is_shown_and_waited_out(s3, put, minio, small_pages, monkeypatch, ending):
    put("a.gz", gzip.compress("\n".join(long_lines()).encode(), compresslevel=0))
    flow, out, go = Flow("lines"), ListSink(), asyncio.Event()

    async def hold(line):
        await go.wait()

    lines = flow.source(LinesSource(s3), name="in")
    lines.sink(out)
    lines.for_each(hold)
    async with Job(flow, capacity=64, batch_size=64) as job:
        await until(lambda: out.items)
        with monkeypatch.context() as patch, minio.frozen():
            patch.setattr(bucket, "_PATIENCE_SECONDS", 0.01)
            patch.setattr(bucket, "_SLOWEST_BYTES_PER_SECOND", 1e9)
            go.set()
            await until(lambda: job.status is JobStatus.UNHEALTHY)
            assert job.problems == {"in": "cannot read from s3://flowlet: it does not answer"}
            if ending == "stop":
                await job.stop()
                return
        await job.wait()
    assert out.items == long_lines()


@pytest.mark.parametrize("kind", [LinesSource, ParquetSource])
@pytest.mark.parametrize("path", ["a", "*"])
async def test_a_wrong_login_fails_the_start_and_is_not_shown(s3, monkeypatch, kind, path):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-wrong-secret")
    with pytest.raises(ConnectorError, match=r"cannot .* s3://flowlet: .*Check the URL") as refusal:
        await chunks_of(kind(f"{s3}/{path}"))
    assert "wrong-secret" not in str(refusal.value)


async def test_a_lake_is_read_without_its_marks_and_followed(s3, put, monkeypatch):
    monkeypatch.setattr("flowlet.connectors.parquet.source._STORE_POLL_SECONDS", 0.001)
    put("city=New%20York/a.parquet", parquet(n=[1]))
    for name in ("_SUCCESS", "_staging/b.parquet", "city=Oslo_$folder$"):
        put(name, b"")
    assert await rows_of(ParquetSource(f"{s3}/**/*.parquet")) == [{"n": 1, "city": "New York"}]
    add = lambda _: put("city=Rio/c.parquet", parquet(n=[2]))  # noqa: E731
    chunks = await chunks_of(ParquetSource(s3, follow=True), most=2, each=add)
    assert chunks[1].frame.to_dicts() == [{"n": 2, "city": "Rio"}]


async def test_only_the_columns_in_use_are_fetched(s3, put, monkeypatch):
    put("a", data := parquet(n=range(2000), blob=[random.Random(n).randbytes(4000) for n in range(2000)]))
    fetched, get_range = [], bucket.Bucket.get_range

    def counting(self, key, version, start, end):
        fetched.append(end - start)
        return get_range(self, key, version, start, end)

    monkeypatch.setattr(bucket.Bucket, "get_range", counting)
    assert len(await rows_of(ParquetSource(s3), Context(columns={"n"}))) == 2000
    assert 0 < sum(fetched) < len(data) / 8


@pytest.fixture
def memory(monkeypatch):
    """Unlike MinIO, and like S3, it lists the objects under `day/` beside one called `day`."""
    store = obstore.store.MemoryStore()
    monkeypatch.setattr("flowlet.connectors.files.objects.open_bucket", lambda url, writing: bucket.Bucket(store, url))
    return store


@pytest.mark.parametrize("path", ["day", "day/"])
async def test_an_empty_object_that_marks_a_folder_does_not_hide_it(memory, path):
    memory.put("day", b"")
    assert await read(LinesSource("s3://logs/day")) == []
    memory.put("day/a", b"one")
    assert await read(LinesSource(f"s3://logs/{path}")) == ["one"]


async def test_a_followed_object_that_comes_after_the_start_is_read(memory, monkeypatch):
    monkeypatch.setattr("flowlet.connectors.parquet.source._STORE_POLL_SECONDS", 0.001)
    context = Context()
    reading = asyncio.create_task(rows_of(ParquetSource("s3://lake/in/a.parquet", follow=True), context, most=1))
    await until(lambda: context.backlogs)
    memory.put("in/a.parquet", parquet(n=[1]))
    await until(reading.done)
    assert reading.result() == [{"n": 1}] and "a.parquet" in context.positions
