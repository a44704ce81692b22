"""A copy of the job that freezes while it has the marker locked holds up its successor only for a while."""

import asyncio

import asyncpg
import pytest

from flowlet.connectors.sql import postgres_database
from flowlet.connectors.sql.postgres_database import PostgresDatabase
from tests.helpers import until
from tests.sql.targets import ON_ONE_SERVER, published, writing

pytestmark = ON_ONE_SERVER


@pytest.fixture(params=["postgres", pytest.param("pooled", marks=pytest.mark.soak)])
def db(request, monkeypatch):
    monkeypatch.setattr(postgres_database, "_FROZEN_SECONDS", 0.5)
    monkeypatch.setattr(postgres_database, "_SAFEGUARDS", postgres_database._SAFEGUARDS.replace("4s", "50ms"))
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("within_a_statement", [False, True])
async def test_a_frozen_transaction_is_ended(db, tmp_path, monkeypatch, within_a_statement):
    frozen, write = asyncio.Event(), PostgresDatabase.write

    async def freeze(self, *_):
        monkeypatch.setattr(PostgresDatabase, "write", write)
        if within_a_statement:
            await self._connection.prepare("SELECT 1", name="")
        frozen.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(PostgresDatabase, "write", freeze)
    await db.run("CREATE TABLE t (n int)")
    (old, old_source), (new, new_source) = (writing(db.sink(), tmp_path / name) for name in ("old", "new"))
    async with old, new:
        old_source.add({"n": 1})
        await frozen.wait()
        new_source.add({"n": 2})
        await until(lambda: published(new) == 1)
        await old._supervisor.abort_and_join()
    assert await db.rows() == [(2,)]


@pytest.mark.soak
async def test_a_slow_statement_and_another_program_s_transaction_are_left_alone(db, tmp_path):
    await db.run("CREATE TABLE t (n int)")
    job, source = writing(db.sink(), tmp_path)
    sleeper = await asyncpg.connect(db.dsn(), server_settings={"application_name": "flowlet"})
    async with job, db.connected() as other:
        for connection in (sleeper, other):
            await connection.execute("BEGIN; LOCK TABLE flowlet_markers IN ROW EXCLUSIVE MODE; LOCK t IN SHARE MODE")
        await other.prepare("SELECT 1")
        source.add({"n": 1})
        await sleeper.execute("SELECT pg_sleep(1); COMMIT")
        await other.execute("COMMIT")
        await until(lambda: published(job) == 1)
    await sleeper.close()
