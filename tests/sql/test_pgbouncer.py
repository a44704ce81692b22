"""Through PgBouncer in transaction mode. `make soak` also runs all that the two databases share through it."""

import asyncio
from datetime import date

import asyncpg
import pytest

from flowlet import Change, StepError
from flowlet.connectors.sql import PostgresSink
from tests.helpers import until
from tests.sql import test_markers
from tests.sql.server import Relay
from tests.sql.targets import ON_ONE_SERVER, published, write_all, write_two_rows_and_lose_each_reply, writing

pytestmark = ON_ONE_SERVER

ONE_LASTING_SESSION = {"default_pool_size": 1, "server_reset_query_always": 0}


def plain_dsn(port):
    return f"postgresql://admin@127.0.0.1:{port}/postgres?sslmode=disable"


async def test_upserts_deletes_and_refusals_need_no_option(postgres, pooler, tmp_path):
    await postgres.run(
        "CREATE TYPE mood AS ENUM ('glad'); CREATE TABLE t (k int PRIMARY KEY CHECK (k <> 3), m mood, d date)"
    )
    sink = PostgresSink(plain_dsn(pooler.port), "t", schema=postgres.schema, key="k", refused_table="refused")
    rows = [{"k": k, "m": "glad", "d": date(2024, 1, k)} for k in (1, 2, 3)]
    await write_all(sink, [*rows, Change(1, 1, None)], tmp_path)
    assert await postgres.rows() == [(2, "glad", date(2024, 1, 2))]
    assert await postgres.rows("SELECT record::json ->> 'k' FROM refused") == [("3",)]


@pytest.mark.parametrize("ignored", ["", "search_path, options, app.note, work_mem"], ids=["refused", "ignored"])
async def test_settings_apply_though_pgbouncer_does_not_pass_them_on(postgres, pooler, ignored):
    pooler.start(ignore_startup_parameters=ignored)
    await postgres.run(
        "CREATE TABLE t (n int, note text DEFAULT current_setting('app.note'), "
        "memory text DEFAULT current_setting('work_mem'), name text DEFAULT current_setting('application_name'))"
    )
    dsn, note = postgres.dsn(port=pooler.port), "it's \\"
    settings = {"app.note": note, "options": "-c app.note=yields -c work_mem=3MB"}
    await write_all(PostgresSink(f"{dsn}&work_mem=1MB", "t", config={"server_settings": settings}), [{"n": 1}])
    await write_all(PostgresSink(f"{dsn}&options=-capp.note%3Da%5C%20b%20--work-mem%3D2MB", "t"), [{"n": 2}])
    assert await postgres.rows() == [(1, note, "1MB", "flowlet"), (2, "a b", "2MB", "flowlet")]


async def test_what_pgbouncer_ignores_and_no_transaction_can_set_is_left_out(postgres, pooler):
    pooler.start(pool_mode="session", ignore_startup_parameters="search_path, connect_timeout, log_disconnections")
    await postgres.run("CREATE TABLE t (n int)")
    dsn = postgres.dsn(port=pooler.port)
    await write_all(PostgresSink(f"{dsn}&connect_timeout=10&log_disconnections=on", "t"), [{"n": 1}])
    assert await postgres.rows() == [(1,)]
    with pytest.raises(StepError, match='unrecognized configuration parameter "serach_path"'):
        await write_all(PostgresSink(f"{plain_dsn(pooler.port)}&serach_path=shop", "t"), [])


async def test_sinks_share_a_session_with_others_and_leave_nothing_in_it(pooled, pooler):
    pooler.start(**ONE_LASTING_SESSION)
    await pooled.run("CREATE TABLE t (n int)")
    other = await asyncpg.connect(f"{plain_dsn(pooler.port)}&application_name=other", statement_cache_size=0)
    state = (
        "SELECT array(SELECT name || setting FROM pg_settings ORDER BY 1)::text, pg_backend_pid(), "
        "(SELECT count(*) FROM pg_prepared_statements), (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory')"
    )
    try:
        await other.execute("CREATE TEMPORARY TABLE t (n int)")  # A bare name would find it first.
        before = await other.fetchrow(state)
        await asyncio.gather(*(write_all(pooled.sink(), [{"n": n}]) for n in range(3)))
        assert await other.fetchrow(state) == before
    finally:
        await other.close()
    assert await pooled.rows() == [(0,), (1,), (2,)]


@pytest.mark.parametrize("side", ["client", "server"])
async def test_a_reply_to_commit_is_lost_on_either_side(postgres, pooler, tmp_path, side):
    await postgres.run("CREATE TABLE t (n int)")
    async with Relay(pooler.port if side == "client" else postgres.port).running() as relay:
        if side == "server":
            pooler.server_port = relay.port
            pooler.start()
        port = relay.port if side == "client" else pooler.port
        job, source = writing(PostgresSink(postgres.dsn(port=port), "t"), tmp_path)
        await write_two_rows_and_lose_each_reply(job, source, relay)
    assert await postgres.rows() == [(1,), (2,)]


async def until_a_sink_waits_for_a_lock(db):
    while not await db.rows("SELECT FROM pg_locks WHERE relation = 't'::regclass AND NOT granted"):
        await asyncio.sleep(0.002)


async def test_pgbouncer_is_killed_in_the_middle_of_a_transaction(pooled, pooler, tmp_path):
    await pooled.run("CREATE TABLE t (n int)")
    job, source = writing(pooled.sink(), tmp_path)
    async with job:
        async with pooled.locked():
            source.add({"n": 1})
            await until_a_sink_waits_for_a_lock(pooled)
            pooler.kill()
            await until(lambda: "cannot connect" in job.problems.get("out", ""))
        source.add({"n": 2})
        pooler.start()
        await until(lambda: published(job) == 2)
    assert await pooled.rows() == [(1,), (2,)]


async def test_a_statement_that_times_out_or_is_stopped_gives_its_session_back(pooled, pooler, tmp_path):
    pooler.start(**ONE_LASTING_SESSION)
    await pooled.run("CREATE TABLE t (n int)")
    job, source = writing(pooled.sink(config={"command_timeout": 1}), tmp_path)
    async with job, pooled.locked():
        source.add({"n": 1})
        await until(lambda: "no answer in time" in job.problems.get("out", ""))
        await job.stop(timeout=0.2)
    job, _ = writing(pooled.sink(), tmp_path, source)
    async with job:
        await until(lambda: published(job) == 1)
    assert await pooled.rows() == [(1,)]


async def test_a_second_copy_of_the_job_is_fenced(pooled, tmp_path):
    await pooled.run("CREATE TABLE t (n int)")
    await test_markers.test_two_copies_of_a_job_write_each_row_once_and_one_is_fenced(pooled, None, tmp_path)


async def test_statement_mode_fails_the_start(pooled, pooler):
    pooler.start(pool_mode="statement")
    await pooled.run("CREATE TABLE t (n int)")
    # Older releases of asyncpg drop the reason.
    with pytest.raises(StepError, match=r"not allowed in statement pooling mode|connection was closed"):
        await write_all(pooled.sink(), [])
