"""What is particular to SQLite: affinities, a file, and its lock."""

import shutil
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest

from flowlet import Change, StepError
from flowlet.connectors.sql import SqliteSink, sink
from flowlet.connectors.sql.sqlite_database import SqliteDatabase
from tests.helpers import until
from tests.sql.targets import dead_letters, published, write_all, writing


async def test_each_affinity_takes_what_comes_back_the_same(sqlite):
    await sqlite.run(
        "CREATE TABLE t (id INTEGER PRIMARY KEY NOT NULL, i INT, r REAL, t VARCHAR, b BLOB, d DATETIME, a)"
    )
    noon = datetime(2024, 5, 6, 12, tzinfo=UTC)
    good = [
        {"i": True, "r": 1, "t": Decimal("1.10"), "b": b"\0", "d": noon, "a": {"k": [1]}},
        {"i": 2.0, "r": float("inf"), "t": UUID(int=1), "b": None, "d": 5, "a": b"x"},
    ]
    bad = [{"i": "1"}, {"r": float("nan")}, {"t": 1}, {"b": "a"}, {"a": 2**63}, {"a": object()}]
    assert len(await dead_letters(sqlite.sink("T"), good + bad)) == len(bad)
    assert await sqlite.rows() == [
        (1, 1, 1.0, "1.10", b"\0", "2024-05-06T12:00:00+00:00", '{"k":[1]}'),
        (2, 2, float("inf"), str(UUID(int=1)), None, 5, b"x"),
    ]


@pytest.mark.parametrize("kind", ["", "STRICT", "WITHOUT ROWID"])
async def test_wide_rows_are_upserted_into_each_kind_of_table(sqlite, kind):
    names = [f"c{number}" for number in range(300)]
    await sqlite.run(f"CREATE TABLE t (id INTEGER PRIMARY KEY, {' INT, '.join(names)} INT) {kind}")
    await write_all(sqlite.sink(key="id"), [{"id": n % 900} | dict.fromkeys(names, n) for n in range(1000)])
    assert await sqlite.rows("SELECT count(*), max(c299) FROM t") == [(900, 999)]


async def test_deletes_search_the_whole_of_a_key_s_index(sqlite, monkeypatch):
    await sqlite.run("CREATE TABLE t (shop TEXT, item INT, n INT, PRIMARY KEY (shop, item))")
    query, plans = SqliteDatabase.query, []

    async def explaining(self, sql, *parameters):
        if sql.startswith("DELETE"):
            plans.extend(step for *_, step in await query(self, f"EXPLAIN QUERY PLAN {sql}", *parameters))
        return await query(self, sql, *parameters)

    monkeypatch.setattr(SqliteDatabase, "query", explaining)
    await write_all(sqlite.sink(key=["shop", "item"]), [Change(("a", item), 1, None) for item in range(120)])
    assert sum("(shop=? AND item=?)" in step for step in plans) == 120


async def test_a_file_that_is_missing_or_no_database_fails_the_start(tmp_path):
    with pytest.raises(StepError, match=r"absent\.db cannot be opened"):
        await write_all(SqliteSink(tmp_path / "absent.db", "t"), [])
    (tmp_path / "notes").write_text("These are notes. " * 20)
    with pytest.raises(StepError, match="notes: file is not a database"):
        await write_all(SqliteSink(tmp_path / "notes", "t"), [])
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


async def test_a_file_that_is_replaced_fails_the_job(sqlite, tmp_path):
    await sqlite.run("CREATE TABLE t (n int)")
    job, source = writing(sqlite.sink())
    with pytest.raises(StepError, match="was replaced"):
        async with job:
            shutil.copy(sqlite.address, tmp_path / "copy").replace(sqlite.address)
            source.add({"n": 1})
            await job.wait()


async def test_a_lock_that_the_event_loop_holds_shows_in_the_status_and_is_waited_out(sqlite, tmp_path, monkeypatch):
    monkeypatch.setattr(sink, "_NORMAL_WAIT_SECONDS", 0)
    await sqlite.run("CREATE TABLE t (n int)")
    job, source = writing(sqlite.sink(), tmp_path / "state")
    async with job:
        async with sqlite.locked():
            source.add({"n": 1})
            await until(lambda: job.status == "unhealthy")
            assert "database is locked" in job.problems["out"]
        await until(lambda: published(job) == 1)
        assert job.status == "running"
    assert await sqlite.rows() == [(1,)]


async def test_a_stop_interrupts_an_endless_statement(sqlite, tmp_path):
    await sqlite.run(
        "CREATE TABLE t (n int); CREATE TRIGGER endless AFTER INSERT ON t BEGIN "
        "SELECT count(*) FROM (WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x FROM c) SELECT x FROM c); END"
    )
    job, source = writing(sqlite.sink(), tmp_path / "state")
    async with job:
        source.add({"n": 1})
        await until(sqlite.address.with_name(sqlite.address.name + "-journal").exists)
        await job.stop(timeout=0.05)
    await sqlite.run("DROP TRIGGER endless")
    job, _ = writing(sqlite.sink(), tmp_path / "state", source)
    async with job:
        await until(lambda: published(job) == 1)
    assert await sqlite.rows() == [(1,)]


def test_it_needs_no_extra():
    script = "import sys; sys.modules['asyncpg'] = None; import flowlet.connectors.sql as s; s.SqliteSink('a', 't')"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
