"""Records in columns are written as JSON is everywhere else."""

import json
from dataclasses import dataclass

import pytest

from flowlet import ErrorInfo, Failure
from tests.sql.targets import Postgres, write_all


@dataclass(slots=True)
class Document:
    _id: int
    body: object = None


async def test_underscored_fields_wide_integers_and_deep_records_are_written(db):
    await db.run(f"CREATE TABLE t (_id int, body {'jsonb' if isinstance(db, Postgres) else 'text'})")
    deep = json.loads("[" * 200 + "]" * 200)
    await write_all(db.sink(), [Document(1, Document(2**64 + 1)), Document(2, deep)])
    rows = [(number, json.loads(body)) for number, body in await db.rows()]
    assert rows == [(1, {"_id": 2**64 + 1, "body": None}), (2, deep)]


async def test_the_values_of_a_frame_are_numbers_and_nulls(db):
    numpy, pandas = pytest.importorskip("numpy"), pytest.importorskip("pandas")
    await db.run("CREATE TABLE t (n numeric, ok boolean, a timestamp, b timestamptz, c text, d int)")
    values = [numpy.int64(3), numpy.bool_(True), pandas.NaT, pandas.NaT, pandas.NaT, pandas.NA]
    await write_all(db.sink(), [dict(zip(["n", "ok", *"abcd"], values))])
    assert await db.rows() == [(3, True, None, None, None, None)]


async def test_a_dead_letter_of_a_record_that_json_cannot_hold_is_written(db):
    await db.run("CREATE TABLE t (step text, record text)")
    await write_all(db.sink(columns=["step", "record"]), [Failure("out", 1j, ErrorInfo("TypeError", "", ""))])
    assert await db.rows() == [("out", "1j")]
