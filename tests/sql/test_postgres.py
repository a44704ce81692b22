"""What is particular to PostgreSQL: its types, logins, and network."""

import asyncio
import sys
import traceback
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import ip_address
from uuid import UUID

import pytest

from flowlet import Change, FlowError, StepError
from flowlet.connectors.sql import PostgresSink, postgres_database
from flowlet.connectors.sql.table import quote
from tests.helpers import until
from tests.java import free_ports
from tests.sql.targets import (
    ON_ONE_SERVER,
    dead_letters,
    published,
    write_all,
    write_two_rows_and_lose_each_reply,
    writing,
)

pytestmark = ON_ONE_SERVER

NOON = datetime(2024, 5, 6, 12, 0, 0, 7, UTC)
ID = UUID(int=5)
Mood = Enum("Mood", {"GLAD": "glad"})
# For each type: what it takes with what then comes back, and what it refuses.
TYPES = {
    "smallint": ([(-32768, -32768), (Decimal(7), 7)], [32768, True, float("inf")]),
    "integer": ([(2**31 - 1, 2**31 - 1)], [2**31, Decimal("NaN"), 10**5000]),
    "real": ([(0.5, 0.5), (float("inf"), float("inf")), (0, 0)], [1e39, 1e-60, "1"]),
    "double precision": ([(1, 1.0), (Decimal("0.25"), 0.25)], [10**400, Decimal("1e400")]),
    "numeric": ([(0.1, Decimal("0.1")), (10**30, 10**30), ("1.50", Decimal("1.5"))], ["x", Decimal("1e200000"), []]),
    "numeric(4,2)": ([(99.994, Decimal("99.99")), (Decimal("0.125"), Decimal("0.13"))], [99.995, float("inf")]),
    "boolean": ([(False, False)], [1, "true"]),
    "varchar(3)": ([("äöü", "äöü")], ["abcd", b"a"]),
    "char(3)": ([("ab", "ab ")], ["abcd"]),
    "name": ([("é" * 31, "é" * 31)], ["é" * 32]),
    '"char"': ([("a", b"a")], ["ab", "é"]),
    "bytea": ([(bytearray(b"\0\xff"), b"\0\xff")], ["a"]),
    "uuid": ([(ID, ID), (ID.hex, ID)], ["5", 5]),
    "json": ([({"a": [1]}, '{"a":[1]}'), ("\0", '"\\u0000"'), ([2**64], f"[{2**64}]")], [object(), 10**5000]),
    "jsonb": ([("\\u0000", '"\\\\u0000"'), ([ID], f'["{ID}"]')], [{"a": "\0"}, "\\\0"]),
    "timestamptz": (
        [(NOON, NOON), ("2024-05-06T14:00:00.000007+02:00", NOON), ("2024-05-06 02:00:00.000007 PM +02:00", NOON)],
        [NOON.replace(tzinfo=None), NOON.date(), 5, "0001-01-01T00:00+01:00"],
    ),
    "timestamp": ([(NOON.replace(tzinfo=None),) * 2, ("20240506", datetime(2024, 5, 6))], [NOON, "1701011200000"]),
    "date": ([(text, NOON.date()) for text in ("2024-05-06", "20240506", "6 May 2024")], [NOON, "May", "06/05/2024"]),
    "time": ([(one, time(13, 2)) for one in (time(13, 2), "13:02", "T1302", "1:02 PM")], [time(1, tzinfo=UTC), "99"]),
    "interval": ([(timedelta(microseconds=-1),) * 2, (timedelta(400, 5),) * 2], [5]),
    "mood": ([(Mood.GLAD, "glad")], ["mad"]),
    "code": ([("ab", "ab")], ["abc"]),
    "inet": ([("127.0.0.1", ip_address("127.0.0.1"))], [5]),
    "integer[]": ([([[1, None], [2, 3]],) * 2, ((), [])], [[1.5], 1]),
    "varchar(5)[]": ([(['"\\,{}', "NULL", "", None],) * 2], [["abcdef"], "a"]),
    "bytea[]": ([([b"\\\0"],) * 2], []),
    "timestamptz[]": ([([NOON],) * 2], []),
}


async def test_each_type_takes_what_it_can_hold_and_refuses_the_rest_before_it_is_stored(postgres):
    columns = ", ".join(f"{quote(name)} {name}" for name in TYPES)
    await postgres.run(
        f"CREATE TYPE mood AS ENUM ('glad'); CREATE DOMAIN code AS varchar(2); CREATE TABLE t (n int, {columns})"
    )
    good = [(name, *pair) for name, (pairs, _) in TYPES.items() for pair in [*pairs, (None, None)]]
    bad = [{name: value} for name, (_, values) in TYPES.items() for value in values]
    failures = await dead_letters(postgres.sink(), [{"n": n, each[0]: each[1]} for n, each in enumerate(good)] + bad)
    assert [list(failure.record) for failure in failures] == [list(record) for record in bad]
    assert all("does not fit the column" in failure.error.message for failure in failures)
    rows = [dict(zip(TYPES, row[1:])) for row in await postgres.rows()]
    assert [(name, row[name]) for (name, *_), row in zip(good, rows)] == [(name, back) for name, _, back in good]


@pytest.mark.parametrize(
    ("kind", "first", "last"),
    [
        ("date", date.min, date.max),
        ("timestamp", datetime.min, datetime.max),
        ("timestamptz", datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)),
    ],
)
async def test_the_first_and_the_last_moment_are_not_infinity(postgres, kind, first, last):
    """The server compares, since asyncpg reads infinity as these very values."""
    await postgres.run(
        f"CREATE DOMAIN own AS {kind}; CREATE TYPE span AS RANGE (subtype = {kind});"
        f"CREATE TABLE t (k {kind} PRIMARY KEY, n int, d own, a {kind}[], o own[], r span);"
        f"INSERT INTO t (k, n) VALUES ('-infinity', 0), ('{first}', 0), ('infinity', 0)"
    )
    elsewhere = {"server_settings": {"DateStyle": "SQL, DMY", "TimeZone": "Asia/Tokyo"}}
    for number, value in enumerate([first, last], 1):
        rest = {"d": value, "a": [value], "o": [value], "r": f"[{value},infinity)"}
        rows = [
            {"k": value.isoformat(), "n": number, **rest},
            {"k": first.replace(year=2000), "n": 5, **rest, "d": None},
        ]
        await write_all(postgres.sink(key="k", config=elsewhere), rows)
        same = " AND ".join(f"{each} = '{value}'" for each in ("k", "d", "a[1]", "o[1]", "lower(r)"))
        assert await postgres.rows(f"SELECT n FROM t WHERE {same} AND upper(r) = 'infinity'") == [(number,)]
    await write_all(postgres.sink(key="k"), [Change(first, 1, None), Change(last, 2, None)])
    assert await postgres.rows("SELECT isfinite(k), n FROM t ORDER BY k") == [(False, 0), (True, 5), (False, 0)]


async def test_a_key_that_the_column_rounds_is_found_again(postgres):
    await postgres.run("CREATE TABLE t (a real, b timestamptz(0), c char(3), n int, PRIMARY KEY (a, b, c) INCLUDE (n))")
    key = 0.1, NOON, "a"
    await write_all(postgres.sink(key=["a", "b", "c"]), [Change(key, None, 1), Change(key, 1, None)])
    assert await postgres.rows() == []


async def test_a_trigger_may_fill_a_required_column_of_a_partitioned_table(postgres):
    await postgres.run(
        "CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL) PARTITION BY RANGE (id);"
        "CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);"
        "CREATE FUNCTION fill() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN new.n = 7; RETURN new; END $$;"
        "CREATE TRIGGER fill BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION fill()"
    )
    await write_all(postgres.sink(key="id"), [{"id": 1}])
    assert await postgres.rows() == [(1, 7)]


async def test_the_table_and_its_marker_are_in_the_schema_that_is_named(postgres):
    await postgres.run('CREATE SCHEMA "My ""own"".x"; CREATE TABLE "My ""own"".x".t (n int); CREATE TABLE t (n int)')
    await write_all(postgres.sink(schema='My "own".x'), [{"n": 1}])
    assert await postgres.rows('SELECT n FROM "My ""own"".x".t, "My ""own"".x".flowlet_markers') == [(1,)]
    with pytest.raises(StepError, match="A schema's name goes in schema="):
        await write_all(postgres.sink("public.t"), [])
    with pytest.raises(StepError, match="no table 't' in the schema 'absent'"):
        await write_all(postgres.sink(schema="absent"), [])


async def test_a_wrong_address_or_login_fails_the_start_and_shows_no_password(postgres, caplog):
    user, [unused] = postgres.schema, free_ports(0)
    await postgres.run(
        f"CREATE USER {user} PASSWORD 'right/secret'; GRANT USAGE ON SCHEMA {user} TO {user}; CREATE TABLE t (n int)"
    )
    right = f"{user}:right%2Fsecret"

    async def assert_fails(dsn, complaint, **options):
        with pytest.raises(StepError, match=complaint) as caught:
            await write_all(PostgresSink(dsn, "t", **options), [])
        errors = traceback.TracebackException.from_exception(caught.value, limit=0)
        assert "secret" not in "".join(errors.format()) + caplog.text

    await assert_fails(postgres.dsn(right, unused), f"cannot connect to PostgreSQL at 127.0.0.1:{unused}/postgres")
    await assert_fails(postgres.dsn(f"{user}:wrong-secret"), f'password authentication failed for user "{user}"')
    await assert_fails(postgres.dsn().replace("/postgres?", "/absent?password=secret&"), '"absent" does not exist')
    await assert_fails(postgres.dsn(right), "does not allow this user to insert")
    await postgres.run(f"GRANT INSERT ON t TO {user}")
    await assert_fails(postgres.dsn(right), r"Have its owner run: CREATE TABLE .*flowlet_markers")

    await postgres.run(
        "CREATE TABLE flowlet_markers (sink TEXT PRIMARY KEY, marker TEXT);"
        f"GRANT SELECT, INSERT, UPDATE ON flowlet_markers TO {user}"
    )
    await write_all(PostgresSink(postgres.dsn(user), "t", config={"password": "right/secret"}), [{"n": 1}])
    assert await postgres.rows() == [(1,)]


@pytest.mark.parametrize(
    "dsn",
    [
        *(f"postgresql://me:1{sign}secret@127.0.0.1/db" for sign in "/?#@["),
        "postgresql://me:secret/db",
        "postgresql://127.0.0.1/db?password=a&secret",
        "host=127.0.0.1 password=secret",
        None,
    ],
)
def test_a_dsn_that_would_be_misread_is_refused_without_being_shown(dsn):
    with pytest.raises(FlowError, match="Percent-encode") as caught:
        PostgresSink(dsn, "t")
    assert "secret" not in str(caught.value)


def test_an_unknown_config_option_and_a_missing_asyncpg_are_named(monkeypatch):
    with pytest.raises(FlowError, match=r"config\['sslmode'\] is not an option"):
        PostgresSink("postgresql://127.0.0.1/db", "t", config={"sslmode": "require"})
    monkeypatch.setitem(sys.modules, "asyncpg", None)
    with pytest.raises(FlowError, match=r"pip install 'flowlet-dataflow\[postgres\]'"):
        PostgresSink("postgresql://127.0.0.1/db", "t")


async def test_sinks_that_start_together_share_one_marker_table(postgres):
    await postgres.run("CREATE TABLE t (n int)")
    await asyncio.gather(*(write_all(postgres.sink(), [{"n": n}]) for n in range(4)))
    assert await postgres.rows() == [(n,) for n in range(4)]


@pytest.mark.parametrize("checkpoints", [True, False])
async def test_a_lost_reply_to_commit_is_settled_by_the_marker(postgres, relay, tmp_path, checkpoints):
    await postgres.run("CREATE TABLE t (n int)")
    job, source = writing(PostgresSink(postgres.dsn(port=relay.port), "t"), tmp_path if checkpoints else None)
    await write_two_rows_and_lose_each_reply(job, source, relay)
    assert await postgres.rows() == [(1,), (2,)]


async def test_a_server_s_crash_shows_in_the_status_and_is_ridden_out(server, postgres, tmp_path):
    await postgres.run("CREATE TABLE t (n int)")
    job, source = writing(postgres.sink(), tmp_path)
    async with job:
        source.add({"n": 1})
        await until(lambda: published(job) == 1)
        server.crash()
        try:
            source.add({"n": 2})
            await until(lambda: job.status == "unhealthy" and "cannot connect" in job.problems["out"])
            source.add({"n": 3})
        finally:
            await asyncio.to_thread(server.start)
        await until(lambda: published(job) == 3)
        assert job.status == "running"
    assert await postgres.rows() == [(1,), (2,), (3,)]


async def test_a_silent_server_shows_in_the_status_and_holds_up_no_stop(postgres, relay, tmp_path, monkeypatch):
    monkeypatch.setattr(postgres_database, "_SILENCE_SECONDS", 0.05)
    await postgres.run("CREATE TABLE t (n int)")
    job, source = writing(PostgresSink(postgres.dsn(port=relay.port), "t"), tmp_path)
    async with job:
        relay.flowing.clear()
        source.add({"n": 1})
        await until(lambda: "has not answered" in job.problems.get("out", ""))
        await job.stop(timeout=0.05)

    job, _ = writing(PostgresSink(postgres.dsn(port=relay.port), "t", config={"command_timeout": 1}), tmp_path, source)
    relay.flowing.set()
    async with job:
        await until(lambda: published(job) == 1)
        relay.flowing.clear()
        source.add({"n": 2})
        await until(lambda: "no answer in time" in job.problems.get("out", ""))
        relay.flowing.set()
        await until(lambda: published(job) == 2)
    assert await postgres.rows() == [(1,), (2,)]
