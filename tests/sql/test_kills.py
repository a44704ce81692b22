"""Exactly once through SIGKILLs of the worker and crashes of the server and of PgBouncer."""

import asyncio

import orjson
import pytest

from tests.checkpoints.killing import worker
from tests.sql.targets import Postgres
from tests.sql.worker import KEYS

REFUSED_EVERY = 499


async def until_more_events(db, process):
    before = await db.rows("SELECT count(*) FROM events")
    while await db.rows("SELECT count(*) FROM events") == before:
        assert process.poll() is None
        await asyncio.sleep(0.01)


@pytest.mark.parametrize(("rounds", "crashes"), [(1, 1), pytest.param(40, 20, marks=pytest.mark.soak)])
async def test_each_row_is_written_once_whatever_is_killed(db, request, tmp_path, rounds, crashes):
    await db.run(
        f"CREATE TABLE events (n bigint CHECK (n % {REFUSED_EVERY} <> 0));"
        "CREATE TABLE totals (k int PRIMARY KEY, total bigint)"
    )
    with worker("tests.sql.worker", db.address, tmp_path, rounds, rounds) as process:
        assert await asyncio.to_thread(process.stdout.readline) == "survivor\n"
        for _ in range(crashes if isinstance(db, Postgres) else 0):
            await until_more_events(db, process)
            await until_more_events(db, process)
            request.getfixturevalue("server").crash()
            request.getfixturevalue("server").start()
            if db.address != db.dsn():
                await until_more_events(db, process)
                request.getfixturevalue("pooler").start()
        await until_more_events(db, process)
        (tmp_path / "enough").touch()
        count = int(await asyncio.to_thread(process.stdout.read))
        assert process.wait() == 0

    assert await db.rows("SELECT n FROM events ORDER BY n") == [(n,) for n in range(count) if n % REFUSED_EVERY]
    refused = [orjson.loads(record)["n"] for (record,) in await db.rows("SELECT record FROM refused")]
    assert sorted(refused) == list(range(0, count, REFUSED_EVERY))
    totals = [(key, sum(range(key, count, KEYS))) for key in range(KEYS)]
    assert await db.rows("SELECT * FROM totals ORDER BY k") == [row for row in totals if row[1] % 3]
