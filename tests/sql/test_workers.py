"""PostgresSink in several workers."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from flowlet import Checkpoints
from flowlet.cluster import Cluster
from flowlet.connectors.sql import SqliteSink, postgres_database
from flowlet.connectors.sql.postgres_database import PostgresDatabase
from tests.helpers import crash, until
from tests.shares import in_worker
from tests.sql.targets import ON_ONE_SERVER, published, writing

pytestmark = ON_ONE_SERVER


@pytest.fixture(params=["postgres", pytest.param("pooled", marks=pytest.mark.soak)])
def db(request):
    return request.getfixturevalue(request.param)


@asynccontextmanager
async def workers(count, db, state, **options):
    """Their jobs and their sources. They start at once."""
    pairs = [writing(in_worker(each, db.sink(**options)), state / str(each)) for each in range(count)]
    async with AsyncExitStack() as running:
        await asyncio.gather(*(running.enter_async_context(job) for job, _ in pairs))
        yield zip(*pairs)


def test_sqlite_has_one_writer():
    assert not SqliteSink.divisible


async def test_they_create_their_tables_together_and_each_has_a_marker(db, tmp_path):
    await db.run("CREATE TABLE t (n int)")
    async with workers(4, db, tmp_path, refused_table="refused") as (_, sources):
        for number, source in enumerate(sources):
            source.add({"n": number})
        await until(lambda: all(source.context.positions for source in sources))
    assert await db.rows() == [(0,), (1,), (2,), (3,)]
    names = {f"writing/out{suffix}/t" for suffix in ("", "#1", "#2", "#3")}
    assert {name for (name,) in await db.rows("SELECT sink FROM flowlet_markers WHERE marker IS NOT NULL")} == names


async def test_an_open_transaction_neither_holds_up_another_worker_nor_is_ended_by_it(db, tmp_path, monkeypatch):
    reached, release, write = asyncio.Event(), asyncio.Event(), PostgresDatabase.write
    calls, ended, end = [], asyncio.Event(), PostgresDatabase.end_frozen_writers

    async def held(self, *arguments):
        calls.append(self)
        await write(self, *arguments)
        if not reached.is_set():
            reached.set()
            await release.wait()

    async def noted(self, name):
        await end(self, name)
        ended.set()

    monkeypatch.setattr(PostgresDatabase, "write", held)
    monkeypatch.setattr(PostgresDatabase, "end_frozen_writers", noted)
    monkeypatch.setattr(postgres_database, "_SAFEGUARDS", postgres_database._SAFEGUARDS.replace("4s", "200ms"))
    await db.run("CREATE TABLE t (id int PRIMARY KEY, n int)")
    async with workers(2, db, tmp_path, key="id") as (jobs, (slow, quick)):
        slow.add({"id": 0, "n": 0})
        await reached.wait()
        quick.add({"id": 1, "n": 1})
        await until(lambda: published(jobs[1]))
        quick.add({"id": 0, "n": 1})
        await ended.wait()
        release.set()
    assert (await db.rows(), calls.count(calls[0])) == ([(0, 1), (1, 1)], 1)


async def test_workers_that_upsert_the_same_rows_in_opposite_orders_deadlock_only_once(db, tmp_path, monkeypatch):
    failures, end = [], PostgresDatabase.end_frozen_writers

    async def counted(self, name):
        failures.append(self)
        await end(self, name)

    monkeypatch.setattr(PostgresDatabase, "end_frozen_writers", counted)
    monkeypatch.setattr(
        postgres_database, "_SAFEGUARDS", f"{postgres_database._SAFEGUARDS}SET LOCAL deadlock_timeout = '20ms';"
    )
    await db.run(
        """CREATE TABLE t (id int PRIMARY KEY, n int);
        CREATE FUNCTION slowly() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.03); RETURN NEW; END';
        CREATE TRIGGER slowly BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION slowly()"""
    )
    async with workers(2, db, tmp_path, key="id") as (jobs, sources):
        turn = turns_since = 0
        while turns_since < 3:
            turn, turns_since = turn + 1, turns_since + bool(failures)
            for source, ids in zip(sources, ([0, 1], [1, 0])):
                source.add(*({"id": each, "n": turn} for each in ids))
            await until(lambda turn=turn: all(published(job) == 2 * turn for job in jobs))
    assert (await db.rows(), len(failures)) == ([(0, turn), (1, turn)], 1)


@pytest.mark.soak
async def test_a_cluster_writes_each_row_once_across_a_crash_and_changes_of_size(postgres, tmp_path, monkeypatch):
    allowed, checkpoints = tmp_path / "allowed", Checkpoints(tmp_path / "state", interval=0.02)
    monkeypatch.setenv("STORING_ALLOWED", str(allowed))
    monkeypatch.setenv("STORING_DSN", postgres.address)
    await postgres.run("CREATE TABLE t (id int)")
    for count, size, end in [(100, 2, crash), (200, 1, Cluster.stop), (300, 2, Cluster.stop)]:
        allowed.write_text(str(count))
        async with Cluster("tests.sql.divided:flow", size, checkpoints=checkpoints) as job:
            while len(await postgres.rows()) < count:
                await asyncio.sleep(0.01)
            await end(job)
    assert await postgres.rows() == [(number,) for number in range(300)]
    markers = await postgres.rows("SELECT sink FROM flowlet_markers WHERE marker IS NOT NULL")
    assert set(markers) == {("storing/out/t",), ("storing/out#1/t",)}
