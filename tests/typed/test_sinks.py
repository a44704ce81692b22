import sqlite3
from contextlib import closing
from datetime import timedelta

import msgspec
import pydantic
import pytest

from flowlet import Change, Flow, Job, StepError, agg, field
from flowlet.connectors.app import Feed
from flowlet.connectors.files import CsvSink, CsvSource, JsonLinesSink, JsonLinesSource
from flowlet.connectors.json import dumps, loads
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.connectors.payloads import key_bytes
from flowlet.connectors.socket import SocketSink
from flowlet.connectors.sql import SqliteSink
from flowlet.web import dashboard
from tests.files.parts import read, run_sink
from tests.sql.targets import ON_ONE_SERVER, write_all
from tests.typed.kinds import VALUES, each_kind, line, order
from tests.typed.test_state import StructKey
from tests.web.parts import client_of

FORMATS = pytest.mark.parametrize(("sink", "source"), [(JsonLinesSink, JsonLinesSource), (CsvSink, CsvSource)])


class Renamed(msgspec.Struct, rename="camel", frozen=True):
    shop_id: int
    note: str | msgspec.UnsetType = msgspec.UNSET


class Aliased(pydantic.BaseModel):
    shop_id: int = pydantic.Field(alias="shopId")
    secret: str = pydantic.Field("", exclude=True)


class Unusual(pydantic.BaseModel):
    link: pydantic.HttpUrl
    wait: timedelta


def rows_of(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


@each_kind
@FORMATS
async def test_what_a_file_sink_writes_is_read_back(tmp_path, kind, sink, source):
    records = [order(kind, 1, rate=0.5), order(kind, 2**70, rate=None)]
    await run_sink(sink(tmp_path / "out"), records)
    assert await read(source(tmp_path / "out", type=kind)) == records


@FORMATS
@pytest.mark.parametrize("record", [Renamed(1), Aliased(shopId=1), Unusual(link="http://a.example/", wait=5)])
async def test_a_librarys_own_names_and_types_are_read_back(tmp_path, sink, source, record):
    await run_sink(sink(tmp_path / "out"), [record])
    assert await read(source(tmp_path / "out", type=type(record))) == [record]


def test_records_inside_each_other_and_as_a_messages_key():
    holder = msgspec.defstruct("Holder", ["z", "a"])
    value = holder({"y": Aliased(shopId=1, secret="s"), "x": Renamed(2)}, msgspec.Raw(b"[\n1]"))
    assert dumps([2**70, value]) == b'[%d,{"z":{"y":{"shopId":1},"x":{"shopId":2}},"a":[ 1]}]' % 2**70
    assert key_bytes(holder({"y": 1, "x": 2}, 3)) == b'{"z":{"x":2,"y":1},"a":3}'
    assert SocketSink("127.0.0.1", 1).encode(Renamed(2)).strip() == b'{"shopId":2}'


@each_kind
async def test_a_dead_letter_has_the_records_fields(tmp_path, kind):
    flow = Flow("dead")
    flow.source(IterableSource([order(kind, 1)])).for_each(lambda _: 1 / 0, on_error="dead_letter")
    flow.dead_letters.sink(JsonLinesSink(tmp_path / "dead"))
    await flow.run()
    assert loads((tmp_path / "dead").read_bytes())["record"]["price"] == "1.50"


@each_kind
async def test_sql_rows(tmp_path, kind):
    rows_of(path := tmp_path / "db", "create table t (n integer, price text, at text, day text, id text, side, rate)")
    await run_sink(SqliteSink(path, "t"), [order(kind, 1)])
    assert rows_of(path, "select n, price, day, side, rate from t") == [(1, "1.50", "2024-05-01", "buy", None)]


async def test_sql_columns_have_the_names_of_attributes_and_a_key_fills_several(tmp_path):
    rows_of(
        path := tmp_path / "db", "create table t (shop_id integer, note text default 'none', n, unique (shop_id, note))"
    )
    await run_sink(SqliteSink(path, "t"), [Renamed(1), Aliased(shopId=2, secret="s")])
    await run_sink(SqliteSink(path, "t", key=["shop_id", "note"]), [Change(Renamed(3, "x"), None, 5)])
    assert rows_of(path, "select * from t") == [(1, "none", None), (2, "none", None), (3, "x", 5)]


async def test_encode_on_the_file_sinks(tmp_path):
    await run_sink(JsonLinesSink(tmp_path / "a", encode=lambda text: text), ["1", b"2\n"])
    assert (tmp_path / "a").read_bytes() == b"1\n2\n"
    await run_sink(CsvSink(tmp_path / "b", encode=lambda n: {"n": n}), [1, 2])
    assert (tmp_path / "b").read_bytes() == b"n\r\n1\r\n2\r\n"
    for bad in ("1\n2", None):
        with pytest.raises(StepError, match="must return one line"):
            await run_sink(JsonLinesSink(tmp_path / "c", encode=lambda text: text), [bad])


async def test_a_record_as_a_key_fills_the_columns_of_its_fields_in_any_order(tmp_path):
    rows_of(path := tmp_path / "db", "create table t (buyer, seller, n, unique (buyer, seller))")
    trade = msgspec.defstruct("Trade", ["seller", "buyer"], frozen=True)
    changes = [Change(trade("s", "b"), None, 1), Change(trade("t", "c"), None, 2), Change(trade("t", "c"), 2, None)]
    await run_sink(SqliteSink(path, "t", key=["buyer", "seller"]), changes)
    assert rows_of(path, "select * from t") == [("b", "s", 1)]


@ON_ONE_SERVER
@each_kind
async def test_postgres_rows(postgres, kind):
    await postgres.run(
        "create table t (n int primary key, price numeric, at timestamptz, day date, id uuid, side text, rate float8)"
    )
    await write_all(postgres.sink(key="n"), [order(kind, 1, rate=0.5), order(kind, 2), order(kind, 1, rate=2.5)])
    values = (VALUES | {"side": "buy"}).values()
    assert await postgres.rows() == [(1, *values, 2.5), (2, *values, None)]


@each_kind
async def test_a_feed_gives_the_records_themselves(kind):
    flow, feed, records = Flow("feed"), Feed(), [order(kind, 1), order(kind, 2)]
    flow.source(IterableSource(records)).sink(feed)
    async with feed.subscribe() as subscription:
        await flow.run()
        assert [(type(each), each) async for each in subscription] == [(type(each), each) for each in records]


@each_kind
async def test_the_dashboard_shows_a_typed_source_a_table_and_a_rejected_record(tmp_path, kind):
    (path := tmp_path / "in").write_bytes(b"\n".join([line(1), line(0), line('"two"')]))
    flow = Flow("shown")
    orders = flow.source(JsonLinesSource(path, type=kind), name="in", on_error="skip")
    orders.map(lambda each: 1 / field("n")(each), name="divide", on_error="skip").sink(ListSink())
    orders.key_by(lambda _: StructKey("a")).aggregate(agg.Last(), name="table").changes().sink(ListSink())
    job = Job(flow)
    async with job, client_of(dashboard(job)) as client:
        await job.wait()
        for route in ("", "/config", "/steps/in", "/steps/table"):
            assert (await client.get(f"/api/jobs/shown{route}")).status_code == 200
        rejects = {each["step"]: each for each in (await client.get("/api/jobs/shown/errors")).json()["dead_letters"]}
    assert f"does not fit {kind.__name__}" in rejects["in"]["error"]["message"]
    assert "Decimal('1.50')" in rejects["divide"]["record"]
