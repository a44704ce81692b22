"""What programs may rely on, because it worked when fastavro did all the parsing and checking."""

import copy
import json
from collections import namedtuple
from dataclasses import dataclass
from datetime import date
from enum import Enum
from uuid import UUID

import fastavro
import pytest

from flowlet.connectors.kafka import avro
from flowlet.state import codec
from tests.kafka.registry import Registry, array, enum, fixed, logical, mapping, record

Choice = namedtuple("Choice", "branch value")
Member = Enum("Member", {"SIZE": "L", "ROW": (1,), "FIELDS": {"x": 1}, "DAY": date(1970, 1, 2)})


@dataclass
class Order:
    it: object


@pytest.fixture
def registry():
    with Registry() as running:
        yield running


async def test_the_text_that_the_registry_gets(registry):
    schema = record("Größe", a=("double", 1e-7), b=(enum("Size", "L"), Member.SIZE), c=("string", UUID(int=0)))
    await avro.AvroEncoder(registry.url, schema)._open("t", "value")
    assert registry.answer("GET", ["schemas", "ids", "1"], None)[1]["schema"] == (
        '{"type":"record","name":"Größe","namespace":"shop","fields":[{"name":"a","type":"double","default":1e-7},'
        '{"name":"b","type":{"type":"enum","name":"Size","namespace":"shop","symbols":["L"]},"default":"L"},'
        '{"name":"c","type":"string","default":"00000000-0000-0000-0000-000000000000"}]}'
    )


@pytest.mark.parametrize(
    ("schema", "value", "data"),
    [
        (["int", "long"], Choice("long", 1), b"\2\2"),
        (["int", record("Choice", branch="string", value="int")], Choice("int", 1), b"\2\6int\2"),
        (array("int"), Member.ROW, b"\2\2\0"),
        (mapping("int"), Member.FIELDS, b"\2\2x\2\0"),
        (record("Place", x="int"), Member.FIELDS, b"\2"),
        (logical("int", "date"), Member.DAY, b"\2"),
    ],
)
async def test_named_tuples_and_enum_members(registry, schema, value, data):
    header = registry.add("s", record("Order", it=schema))
    assert await registry.encode("s", {"it": value}) == await registry.encode("s", Order(value)) == header + data


@pytest.mark.parametrize(
    ("union", "plain"),
    [
        ([enum("Size", "L"), "string"], "L"),
        ([record("Place", x="int"), mapping("int")], {"x": 1}),
        ([record("Place", x="int"), record("Spot", x="int", y=("int", 0))], {"x": 1}),
    ],
)
async def test_a_value_of_another_schema_goes_where_the_plain_one_does(registry, union, plain):
    registry.add("s", union)
    assert await registry.encode("s", avro.in_branch("bank.Other", plain)) == await registry.encode("s", plain)


async def test_a_date_may_have_text_as_its_default(registry):
    schema = record("Order", day=([logical("int", "date"), "null"], "1970-01-02"))
    header, empty = registry.add("s", schema), registry.add("empty", record("Order"))
    assert await registry.encode("s", {}) == header + b"\0\2"
    assert await registry.decode(empty, reader_schema=schema) == {"day": "1970-01-02"}


@pytest.mark.parametrize(
    ("prepare", "value", "text"),
    [(lambda member: member.name, Member.SIZE, b"SIZE"), (json.dumps, Order(1), b'{"it": 1}')],
)
async def test_a_users_logical_writer_gets_the_form_that_it_takes(registry, monkeypatch, prepare, value, text):
    monkeypatch.setitem(fastavro.write.LOGICAL_WRITERS, "string-mine", lambda given, schema: prepare(given))
    header = registry.add("s", record("Order", it=logical("string", "mine")))
    assert await registry.encode("s", Order(value)) == header + b"%c%b" % (2 * len(text), text)


@pytest.mark.parametrize("with_reader", [False, True])
@pytest.mark.parametrize("named", [record("It", x="int"), enum("It", "L"), fixed("It", 1)], ids=lambda it: it["type"])
async def test_a_users_logical_reader_gets_the_name_of_its_type(registry, monkeypatch, named, with_reader):
    monkeypatch.setitem(fastavro.read.LOGICAL_READERS, f"{named['type']}-mine", lambda _, writer, __: writer["name"])
    schema = record("Order", a={**named, "logicalType": "mine"}, b=["null", "It"])
    got = await registry.decode(registry.add("s", schema) + b"\0\2\0", reader_schema=schema if with_reader else None)
    assert got == {"a": "shop.It", "b": "shop.It"}


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda value: codec.decode(codec.dumps(value), "step")])
def test_a_value_with_a_branch_may_contain_itself(copied):
    parent = avro.in_branch("shop.Parent", {})
    parent["child"] = avro.in_branch("shop.Child", {"parent": parent})
    got = copied(parent)
    assert got["child"]["parent"] is got is not parent and avro.branch_of(got["child"]) == "shop.Child"
