"""Rows that only the database can refuse stop the job clearly, and there is a way on that loses nothing."""

import orjson
import pytest

from flowlet import Change, Restart, StepError
from tests.sql.targets import ON_ONE_SERVER, write_all

TABLES = """
CREATE TABLE parent (id int PRIMARY KEY);
INSERT INTO parent VALUES (1);
CREATE TABLE t (id int PRIMARY KEY, n int CONSTRAINT positive CHECK (n > 0), parent int REFERENCES parent {});
"""


def row(id, n=1, parent=1):
    return {"id": id, "n": n, "parent": parent}


async def test_the_error_names_the_row_and_refused_table_gets_the_job_going(db, tmp_path, caplog):
    await db.run(TABLES.format(""))
    records = [row(number) for number in range(1500)]
    bad = [row(2000, n=-1), row(2001, parent=9), row(3, n=2)]
    records[1200:1200], records[700:700] = bad[1:], bad[:1]
    with pytest.raises(StepError, match=r"refuses to write the row \{'id': 2000, 'n': -1.*positive.*refused_table="):
        await write_all(db.sink(), records, tmp_path / "state", restart=Restart(1, backoff=0))

    await write_all(db.sink(refused_table="refused"), records, tmp_path / "state")
    assert await db.rows() == [(number, 1, 1) for number in range(1500)]
    refused = await db.rows("SELECT record, lower(error), sink FROM refused")
    assert [orjson.loads(record) for record, *_ in refused] == bad
    assert all(cause in error for cause, (_, error, _) in zip(["positive", "foreign key", "unique"], refused))
    assert {sink for *_, sink in refused} == {"writing/out/t"}
    assert "refused row(s) in the table 'refused'" in caplog.text


@pytest.mark.parametrize("timing", ["", "DEFERRABLE INITIALLY DEFERRED"])
async def test_mending_the_data_gets_the_job_going(db, tmp_path, timing):
    await db.run(TABLES.format(timing))
    records = [row(1), row(2, parent=2), row(3)]
    with pytest.raises(StepError, match=r"(?i)foreign key.*kept in"):
        await write_all(db.sink(), records, tmp_path / "state")
    await db.run("INSERT INTO parent VALUES (2)")
    await write_all(db.sink(), records, tmp_path / "state")
    assert await db.rows() == [(1, 1, 1), (2, 1, 2), (3, 1, 1)]


@ON_ONE_SERVER
async def test_what_a_deferred_constraint_or_a_trigger_refuses_is_set_aside(postgres):
    await postgres.run(
        TABLES.format("DEFERRABLE INITIALLY DEFERRED")
        + "CREATE FUNCTION no() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE SQLSTATE 'U0013'; END $$;"
        "CREATE TRIGGER no AFTER INSERT ON t FOR EACH ROW WHEN (new.id = 13) EXECUTE FUNCTION no()"
    )
    await write_all(postgres.sink(refused_table="refused"), [row(1), row(2, parent=2), row(3)])
    await write_all(postgres.sink(refused_table="refused"), [row(13), row(14)])
    assert await postgres.rows("SELECT id FROM t") == [(1,), (3,), (14,)]
    assert await postgres.rows("SELECT record::json->>'id' FROM refused") == [("2",), ("13",)]


@ON_ONE_SERVER
async def test_what_row_security_or_a_type_s_parser_refuses_is_set_aside(postgres):
    user = postgres.schema
    await postgres.run(
        f"CREATE ROLE {user}; GRANT ALL ON SCHEMA {user} TO {user}; CREATE TABLE t (id int, q tsquery, a inet);"
        f"GRANT ALL ON t TO {user}; ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY low ON t USING (id < 9)"
    )
    sink = postgres.sink(refused_table="refused", config={"server_settings": {"role": user}})
    await write_all(sink, [{"id": 9}, {"id": 1, "q": "a &"}, {"id": 2, "a": "here"}, {"id": 3, "q": "a & b"}])
    assert await postgres.rows("SELECT id FROM t") == [(3,)]
    assert await postgres.rows("SELECT count(*) FROM refused") == [(3,)]


@ON_ONE_SERVER
async def test_stored_rows_meet_columns_whose_types_have_changed(postgres, tmp_path):
    await postgres.run("CREATE TABLE t (n int CONSTRAINT small CHECK (n < 5), day text)")
    records = [{"n": 7}, {"n": 1, "day": "soon"}]
    with pytest.raises(StepError, match="small"):
        await write_all(postgres.sink(), records, tmp_path)
    await postgres.run("DROP TABLE t; CREATE TABLE t (n numeric, day date)")
    await write_all(postgres.sink(refused_table="refused"), records, tmp_path)
    assert await postgres.rows() == [(7, None)]
    assert await postgres.rows("SELECT record FROM refused") == [('{"n": 1, "day": "soon"}',)]


async def test_a_key_turns_stored_duplicates_into_upserts(db, tmp_path):
    await db.run(TABLES.format(""))
    with pytest.raises(StepError, match=r"(?i)unique"):
        await write_all(db.sink(), [row(1), row(1, n=2)], tmp_path / "state")
    await write_all(db.sink(key="id"), [row(1), row(1, n=2)], tmp_path / "state")
    assert await db.rows() == [(1, 2, 1)]


async def test_a_refused_upsert_or_delete_leaves_the_row_as_it_was(db):
    await db.run(TABLES.format(""))
    await write_all(db.sink(key="id", refused_table="refused"), [row(1, n=5), row(1, n=-1)])
    await write_all(db.sink("parent", key="id", refused_table="refused"), [Change(1, 1, None), Change(2, None, 1)])
    assert (await db.rows(), await db.rows("SELECT * FROM parent")) == ([(1, 5, 1)], [(1,), (2,)])
    assert await db.rows("SELECT action FROM refused") == [("write",), ("delete",)]


async def test_rows_that_fit_only_in_their_order_are_not_refused(db):
    await db.run("CREATE TABLE t (id int PRIMARY KEY, seat int UNIQUE); INSERT INTO t VALUES (1, 1), (2, 2)")
    await write_all(db.sink(key="id"), [Change(1, 1, 3), Change(2, 2, 1), Change(1, 3, 2)])
    assert await db.rows() == [(1, 2), (2, 1)]


async def test_stored_rows_for_a_column_that_is_gone_are_set_aside(db, tmp_path):
    await db.run("CREATE TABLE t (id int, n int CHECK (n > 0))")
    records = [{"id": 1, "n": 0}]
    with pytest.raises(StepError, match="refuses"):
        await write_all(db.sink(), records, tmp_path / "state")
    await db.run("DROP TABLE t; CREATE TABLE t (id int)")
    await write_all(db.sink(refused_table="refused"), records, tmp_path / "state")
    assert await db.rows("SELECT record, error FROM refused") == [
        ('{"id": 1, "n": 0}', "the table no longer takes a value for the column 'n'")
    ]


async def test_a_rollback_rule_in_sqlite_cannot_split_a_transaction(sqlite):
    await sqlite.run("CREATE TABLE t (id int UNIQUE ON CONFLICT ROLLBACK); INSERT INTO t VALUES (1)")
    with pytest.raises(StepError, match="change the rule to ABORT"):
        await write_all(sqlite.sink(refused_table="refused"), [{"id": 1}, {"id": 2}])
    assert await sqlite.rows() == [(1,)]
