"""What records become in either database."""

import random
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from flowlet import Change, EventTime, Flow, FlowError, StepError, WindowResult, agg, windows
from flowlet.connectors.memory import IterableSource
from flowlet.connectors.sql import SqliteSink
from flowlet.connectors.sql.table import quote
from tests.sql.targets import Postgres, dead_letters, write_all


@dataclass
class Person:
    id: int
    name: str


class Pair(NamedTuple):
    name: str
    id: int


async def test_dicts_dataclasses_and_named_tuples_are_rows_and_absent_fields_get_defaults(db, tmp_path):
    await db.run("CREATE TABLE t (id int, name text DEFAULT 'nobody')")
    records = [{"id": 1, "name": "a"}, Person(2, "b"), Pair("c", 3), {"id": 4}, {"name": None, "id": 5}]
    await write_all(db.sink(), records, tmp_path / "state")
    assert await db.rows() == [(1, "a"), (2, "b"), (3, "c"), (4, "nobody"), (5, None)]


async def test_columns_picks_fields_and_names_those_of_a_plain_tuple(db):
    await db.run("CREATE TABLE t (id int, name text)")
    records = [{"id": 1, "name": "a", "other": 0}, ("b", 2), Person(3, "c"), {"id": 4}, ("too", "many", 5)]
    failures = await dead_letters(db.sink(columns=["name", "id"]), records)
    assert await db.rows() == [(1, "a"), (2, "b"), (3, "c")]
    assert "has no field 'name'" in failures[0].error.message
    assert "not one value for each of the columns" in failures[1].error.message


@pytest.mark.parametrize("name", ['say "hi"', "a.b", "Upper Case", "excluded", "x'); DROP TABLE t; --", "{p}$1?%é"])
async def test_names_and_values_stay_text(db, name):
    key, value = f"{name} key", name
    await db.run(
        f"CREATE TABLE {quote(name)} ({quote(key)} text PRIMARY KEY, {quote(value)} text CHECK ({quote(value)} <> ''))"
    )
    records = [{key: name, value: "old"}, Change("gone", None, name), Change("gone", name, None), {key: "k", value: ""}]
    options = {"key": key, "marker_table": f"{name} markers", "refused_table": f"{name} refused"}
    await write_all(db.sink(name, **options), [*records, {key: name, value: name}])
    assert await db.rows(f"SELECT * FROM {quote(name)}") == [(name, name)]
    assert await db.rows(f"SELECT action FROM {quote(name + ' refused')}") == [("write",)]


@pytest.mark.parametrize("key_type", ["int", "numeric"], ids=["exact keys", "keys that the database compares"])
async def test_upserts_and_deletes_have_the_effect_of_their_order(db, key_type):
    await db.run(f"CREATE TABLE t (k {key_type}, j text, a int DEFAULT -1, b int DEFAULT -2, UNIQUE (j, k))")
    chance, expected, records = random.Random(7), {}, []
    for number in range(3000 if key_type == "int" else 300):
        key = chance.randrange(len(records) // 20 + 1), chance.choice("xy")
        fields = chance.choice([None, {"a": number}, {"b": number}, {"b": number, "a": None}, {}])
        records.append(Change(key, None, fields))
        if fields is None:
            expected.pop(key, None)
        else:
            expected[key] = expected.get(key, {"a": -1, "b": -2}) | fields
    await write_all(db.sink(key=["k", "j"]), records)
    assert Counter(await db.rows()) == Counter((*key, row["a"], row["b"]) for key, row in expected.items())


async def test_a_table_is_mirrored_by_its_changes(db, tmp_path):
    await db.run("CREATE TABLE t (word text PRIMARY KEY, n int NOT NULL)")
    words = random.Random(1).choices("abcdefghij", k=2000)
    flow = Flow("odd")
    counts = flow.source(IterableSource(words)).key_by(str).aggregate(agg.Count())
    counts.filter(lambda row: row.value % 2).changes().sink(db.sink(key="word"))
    await flow.run(batch_size=64)
    assert await db.rows() == sorted((word, n) for word, n in Counter(words).items() if n % 2)


async def test_a_window_table_s_nested_key_fills_the_key_columns(db):
    await db.run("CREATE TABLE t (shop text, item int, start bigint, n int, PRIMARY KEY (shop, item, start))")
    flow = Flow("sales")
    sales = flow.source(IterableSource([("a", 1, 0), ("a", 1, 5), ("a", 1, 1000)]), time=EventTime(2, unit="ms"))
    table = sales.key_by(lambda sale: sale[:2]).window(windows.Tumbling(1)).table(agg.Fields(n=agg.Count()))
    table.changes().sink(db.sink(key=["shop", "item", "start"]))
    await flow.run()
    assert sorted(await db.rows()) == [("a", 1, 0, 2), ("a", 1, 1000, 1)]


async def test_a_retracted_result_deletes_its_row(db):
    await db.run("CREATE TABLE t (key text, start_ms bigint, value int, PRIMARY KEY (key, start_ms))")
    results = [WindowResult("a", 1, 5, 9), WindowResult("a", 1, 5, 9, retracted=True), WindowResult("a", 2, 3, 9)]
    await write_all(db.sink(key=["key", "start_ms"], columns=["value"]), results)
    assert await db.rows() == [("a", 3, 2)]


async def test_a_record_that_the_table_would_refuse_follows_on_error(db):
    await db.run(
        "CREATE TABLE t (id bigint UNIQUE, name text NOT NULL, twice bigint GENERATED ALWAYS AS (id * 2) STORED)"
    )
    bad = [
        ({"id": 1, "Name": "a"}, "no column 'Name'. Did you mean 'name'?"),
        ({"id": 1, "name": "a", 7: 7}, "no column 7"),
        ({"id": 1, "name": "a", "twice": 2}, "is generated"),
        ({"id": "1", "name": "a"}, "takes a whole number"),
        ({"id": 1.5, "name": "a"}, "takes a whole number"),
        ({"id": float("nan"), "name": "a"}, "takes a whole number"),
        ({"id": 2**63, "name": "a"}, "takes a number from"),
        ({"id": 1, "name": 5}, "takes text"),
        ({"id": 1, "name": None}, "is NOT NULL"),
        ({"id": 1}, "no value for the column 'name'"),
        ({"id": None, "name": "a"}, "is in the key"),
        ({"name": "a"}, "is in the key"),
        ({"id": 1, "name": "a\0b"}, "without NUL"),
        ({"id": 1, "name": "\ud800"}, "without lone surrogates"),
        ((1, "a"), "pass columns="),
        (None, "not NoneType"),
        (Change(None, "a", None), "is in the key"),
        (Change(1, None, {"id": 2, "name": "a"}), "differs from the change's key"),
    ]
    records = [{"id": 1, "name": "first"}, *(record for record, _ in bad), {"id": 2.0, "name": "last"}]
    failures = await dead_letters(db.sink(key="id"), records)
    assert len(failures) == len(bad)
    for failure, (_, complaint) in zip(failures, bad):
        assert complaint in failure.error.message
    assert await db.rows() == [(1, "first", 2), (2, "last", 4)]


async def test_a_change_needs_a_key(db):
    await db.run("CREATE TABLE t (id int, n int)")
    with pytest.raises(StepError, match="pass key= to the sink"):
        await write_all(db.sink(), [Change(1, None, 1)])


async def test_what_does_not_fit_the_table_fails_the_start_by_name(db):
    await db.run(
        "CREATE TABLE t (a int NOT NULL, b int, c int, UNIQUE (a, b)); CREATE INDEX plain ON t (a);"
        "CREATE UNIQUE INDEX part ON t (b) WHERE b > 0; CREATE UNIQUE INDEX expression ON t (c, abs(a));"
        "CREATE TABLE other (x int)"
    )
    for sink, complaint in [
        (db.sink("absent"), "has no table 'absent'"),
        (db.sink(key="d"), "has no column 'd'"),
        (db.sink(columns=["a", "d"]), "has no column 'd'"),
        (db.sink(columns=["b"]), "no value for the column 'a'"),
        *((db.sink(key=name), f'unique index on exactly \\("{name}"\\)') for name in "abc"),
        (db.sink(marker_table="other"), "column.*marker"),
        (db.sink(refused_table="other"), "column.*sink"),
    ]:
        with pytest.raises(StepError, match=complaint):
            await write_all(sink, [])


async def test_keys_that_differ_only_in_python_keep_their_order(db):
    key, one, same = ("numeric", "1.0", "1.00") if isinstance(db, Postgres) else ("text COLLATE NOCASE", "a", "A")
    await db.run(f"CREATE TABLE t (k {key} PRIMARY KEY, n int)")
    await write_all(db.sink(key="k"), [Change(one, None, 1), Change(same, 1, 2), Change(one, 2, 3)])
    assert await db.rows("SELECT n FROM t") == [(3,)]
    await write_all(db.sink(key="k"), [Change(one, None, 4), Change(same, 4, None)])
    assert await db.rows() == []


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"table": ""}, "table must be a name"),
        ({"table": "a\0b"}, "table must be a name"),
        ({"path": ":memory:"}, "database file"),
        ({"key": []}, "at least one column"),
        ({"key": len}, "must be a name"),
        ({"columns": ["a", "a"]}, "none twice"),
        ({"guarantee": "once"}, "guarantee must be"),
        ({"refused_table": "t"}, "different tables"),
        ({"take_over": 1}, "take_over must be"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, complaint):
    with pytest.raises(FlowError, match=complaint):
        SqliteSink(**{"path": "a.db", "table": "t", **options})
