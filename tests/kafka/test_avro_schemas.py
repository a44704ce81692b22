"""Schemas as a registry holds them. Apache Avro's Java parser, 1.11 or 1.12, accepts these with its settings."""

from datetime import UTC, datetime
from decimal import Decimal

import fastavro
import pytest
from fastavro.read import SchemaResolutionError

from flowlet import ConnectorError, FlowError
from flowlet.connectors.kafka.avro import AvroDecoder, AvroEncoder
from tests.kafka.flows import ON_ONE_BROKER, read_all, write_all
from tests.kafka.registry import Registry, array, enum, fixed, logical, mapping, record

pytestmark = ON_ONE_BROKER

PLACE, HERE = record("Place", x="int"), {"x": 1}
WITHOUT_NAMESPACE = {**PLACE, "namespace": ""}
# A field's type, perhaps with its default, and then a value's bytes and the value.
FIELDS = {
    "a null default for a string": (("string", None), b"\2a", "a"),
    "a text default for an int": (("int", "1"), b"\2", 1),
    "a whole default for a double": (({"type": "double"}, 1), bytes(8), 0.0),
    "a null default for an array": ((array("int"), None), b"\0", []),
    "a null default for a record": ((PLACE, None), b"\2", HERE),
    "a null default for an enum": ((enum("Size", "L"), None), b"\0", "L"),
    "a default of the second branch": ((["null", "string"], "a"), b"\0", None),
    "a default of no branch": ((["null", "int"], "null"), b"\2\2", 1),
    "symbols beyond ASCII": (enum("Größe", "groß"), b"\0", "groß"),
    "a name in an object": (record("Two", a=PLACE, b={"type": "Place"}), b"\2\2", {"a": HERE, "b": HERE}),
    "a name before its definition": (record("Two", a="Place", b=PLACE), b"\2\2", {"a": HERE, "b": HERE}),
    "a definition that is repeated": (record("Two", a=PLACE, b=PLACE), b"\2\2", {"a": HERE, "b": HERE}),
    "a name without a namespace": (record("Two", a=WITHOUT_NAMESPACE, b="Place"), b"\2\2", {"a": HERE, "b": HERE}),
    "a name with a leading dot": (record("Two", a=WITHOUT_NAMESPACE, b=".Place"), b"\2\2", {"a": HERE, "b": HERE}),
    "a decimal without a precision": (logical("bytes", "decimal"), b"\2a", b"a"),
    "a precision as text": (logical("bytes", "decimal", precision="5"), b"\2a", b"a"),
    "a scale beyond the precision": (logical("bytes", "decimal", precision=2, scale=3), b"\2a", b"a"),
    "a precision beyond the size": (fixed("Sum", 1, logicalType="decimal", precision=9), b"a", b"a"),
    "a decimal string": (logical("string", "decimal", precision=-1), b"\2a", "a"),
    "a short duration": (fixed("Span", 1, logicalType="duration"), b"a", b"a"),
    "a logical type that is no name": (logical("int", {"a": 1}), b"\2", 1),
}
SHOP, BUYER = record("Shop", at="Place"), record("Buyer", at="Place")
# The schemas that are referred to, each of which refers to all before it. Then the schema, the bytes and the value.
REFERRING = {
    "by another name": ([PLACE], record("Deal", at="Place"), b"\2", {"at": HERE}),
    "a type within": ([record("Shop", at=PLACE)], record("Deal", at="Place"), b"\2", {"at": HERE}),
    "a union of types": ([[PLACE, SHOP]], record("Deal", by="Shop"), b"\2", {"by": {"at": HERE}}),
    "without a namespace": ([WITHOUT_NAMESPACE], record("Deal", at="Place"), b"\2", {"at": HERE}),
    "nothing but a name": ([PLACE, SHOP], "shop.Shop", b"\2", {"at": HERE}),
    "a diamond": (
        [PLACE, SHOP, BUYER],
        record("Deal", shop="Shop", buyer="Buyer", at=["null", "Place"]),
        b"\2\2\2\2",
        {"shop": {"at": HERE}, "buyer": {"at": HERE}, "at": HERE},
    ),
    "a diamond in a union": ([PLACE, SHOP, BUYER], ["shop.Shop", "shop.Buyer", "shop.Place"], b"\2\2", {"at": HERE}),
    "an enum and a fixed": (
        [enum("Size", "L"), fixed("Tag", 1)],
        array(["shop.Size", "shop.Tag"]),
        b"\4\0\0\2a\0",
        ["L", b"a"],
    ),
}


@pytest.fixture
def registry():
    with Registry() as running:
        yield running


async def assert_read_and_written(registry, message, value, reader):
    assert await registry.decode(message) == await registry.decode(message, reader_schema=reader) == value
    assert await registry.encode("s", await registry.decode(message)) == message


@pytest.mark.parametrize("case", FIELDS)
async def test_what_the_registry_accepts_is_read_and_written(registry, case):
    field, data, value = FIELDS[case]
    schema = record("Order", it=field)
    await assert_read_and_written(registry, registry.add("s", schema) + data, {"it": value}, schema)


@pytest.mark.parametrize("case", REFERRING)
async def test_a_type_is_found_in_any_referenced_schema(registry, case):
    others, schema, data, value = REFERRING[case]
    references = []
    for number, other in enumerate(others):
        registry.add(f"part{number}", other, references)
        references.append((f"part{number}.avsc", f"part{number}", 1))
    # A reader has no references. This one defines the types in a branch that no value takes.
    definitions = mapping(record("Definitions", **{f"f{n}": other for n, other in enumerate(others)}))
    reader = [definitions, *(schema if isinstance(schema, list) else [schema])]
    await assert_read_and_written(registry, registry.add("s", schema, references) + data, value, reader)


async def test_a_null_default_and_a_reference_through_a_broker(kafka, registry):
    topic, order = await kafka.topic(), {"note": "a", "at": HERE}
    registry.add("place", record("Place", x=("int", None)))
    registry.add(f"{topic}-value", record("Order", note=("string", None), at="Place"), [("place.avsc", "place", 1)])
    await write_all(kafka.address, topic, [order], encode=AvroEncoder(registry.url))
    assert await read_all(kafka.address, topic, decode=AvroDecoder(registry.url)) == [order]


async def test_of_two_versions_of_a_referenced_type_the_first_counts_as_in_the_registry(registry):
    for version, (place, user) in enumerate([(record("Place", x="int"), SHOP), (record("Place", y="int"), BUYER)], 1):
        registry.add("place", place)
        registry.add(user["name"], user, [("shop.Place", "place", version)])
    references = [("shop.Shop", "Shop", 1), ("shop.Buyer", "Buyer", 1)]
    header = registry.add("s", record("Deal", shop="Shop", buyer="Buyer"), references)
    assert await registry.decode(header + b"\2\2") == {"shop": {"at": HERE}, "buyer": {"at": HERE}}


async def test_a_reference_is_in_the_context_of_its_subject(registry):
    registry.add("place", record("Place", y="int"))
    registry.add(":.north:place", PLACE)
    header = registry.add(":.north:s", SHOP, [("shop.Place", "place", 1)])
    assert await registry.encode(":.north:s", {"at": HERE}) == header + b"\2"


async def test_a_default_fills_in_on_both_sides_unless_it_is_invalid(registry):
    defaults = {
        "second": ((["double", "string"], "a"), "a"),
        "data": (("bytes", "\xff"), b"\xff"),
        "most": (("double", "Infinity"), float("inf")),
        "at": ((["null", record("Place", x=("int", 1))], {}), HERE),
    }
    full = record("Order", **{name: field for name, (field, _) in defaults.items()})
    expected, empty = {name: value for name, (_, value) in defaults.items()}, registry.add("empty", record("Order"))
    registry.add("full", full)
    assert await registry.decode(empty, reader_schema=full) == expected
    assert await registry.decode(await registry.encode("full", {})) == expected

    registry.add("invalid", invalid := record("Order", note=("string", None)))
    with pytest.raises(SchemaResolutionError, match=r"shop\.Order\.note, and it has no valid default"):
        await registry.decode(empty, reader_schema=invalid)
    with pytest.raises(ConnectorError, match="lacks 'note', and that has no valid default"):
        await registry.encode("invalid", {})


@pytest.mark.parametrize(
    ("writer", "data", "reader", "value"),
    [
        ("int", b"\2", ["null", "double"], 1.0),
        ("int", b"\2", ["double", "int"], 1),
        ("string", b"\2a", ["bytes", "string"], "a"),
        (["null", "string"], b"\2\2a", "bytes", b"a"),
        (mapping(array("bytes")), b"\2\2k\2\2a\0\0", mapping(array("string")), {"k": ["a"]}),
        (enum("Size", "L", "XL"), b"\2", enum("Size", "L", default="L"), "L"),
        (record("Old", a="int"), b"\2", {**record("New", a="int"), "aliases": ["Old"]}, {"a": 1}),
        (PLACE, b"\2", {**PLACE, "fields": [{"name": "y", "type": "int", "aliases": ["x"]}]}, {"y": 1}),
        (record("A", bad=logical("string", "uuid"), x="int"), b"\2?\2", record("A", x="int"), HERE),
        (logical("long", "timestamp-millis"), b"\0", ["null", "long"], datetime(1970, 1, 1, tzinfo=UTC)),
        (record("A", a=PLACE, b="Place"), b"\2\2", record("A", b=["null", PLACE]), {"b": HERE}),
    ],
)
async def test_resolution(registry, writer, data, reader, value):
    got = await registry.decode(registry.add("s", writer) + data, reader_schema=reader)
    assert (got, type(got)) == (value, type(value))


@pytest.mark.parametrize(
    ("writer", "data", "reader"),
    [
        ("long", b"\2", "int"),
        (["int", "null"], b"\2", "int"),
        (enum("Size", "L", "XL"), b"\2", enum("Size", "L")),
        (fixed("Tag", 1), b"a", fixed("Tag", 2)),
        (PLACE, b"\2", ["null", record("Other", x="int")]),
    ],
)
async def test_a_value_that_the_reader_cannot_hold_is_refused(registry, writer, data, reader):
    with pytest.raises(SchemaResolutionError):
        await registry.decode(registry.add("s", writer) + data, reader_schema=reader)


async def test_a_schema_that_fastavro_has_parsed_serves_as_the_reader(registry):
    fastavro.parse_schema(PLACE, named := {})
    reader = fastavro.parse_schema(SHOP, named)
    assert await registry.decode(registry.add("s", record("Shop", at=PLACE)) + b"\2", reader_schema=reader) == {
        "at": HERE
    }


async def test_a_decimal_with_more_digits_than_its_precision_is_not_rounded(registry):
    options = {"logicalType": "decimal", "precision": 4, "scale": 2}
    schema = record("Sums", a={"type": "bytes", **options}, b=fixed("Sum", 2, **options))
    message, exact = registry.add("s", schema) + b"\4\x7f\xff\x7f\xff", dict.fromkeys("ab", Decimal("327.67"))
    assert await registry.decode(message) == await registry.decode(message, reader_schema=schema) == exact


@pytest.mark.parametrize(
    ("schema", "data", "value"),
    [
        ({"type": "bytes", "connect.name": "Raw"}, b"\2a", b"\2a"),
        (logical("bytes", "decimal", precision=4), b"\2\5", Decimal(517)),
    ],
)
async def test_a_message_of_bytes_has_no_length_whatever_its_properties(registry, schema, data, value):
    await assert_read_and_written(registry, registry.add("s", schema) + data, value, schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ("float", [3.0, float("inf")], [1e39, 10**400, True]),
        (fixed("Sum", 2, logicalType="decimal", precision=4), [Decimal("-0"), Decimal(-9999)], [Decimal("1e5")]),
        (
            logical("bytes", "decimal", precision=40, scale=2),
            [Decimal("1.500"), Decimal("-1.28"), Decimal("9" * 38 + ".99")],
            [Decimal("0.001"), Decimal("NaN"), Decimal("1e38"), 1.5],
        ),
        (logical("long", "timestamp-micros"), [datetime.max.replace(tzinfo=UTC)], [1.5, 2**63]),
        (mapping("null"), [{"a": None}], [{1: None}, {"a": 0}, []]),
        (array("boolean"), [[True]], [[1], "", {}]),
    ],
)
async def test_a_value_comes_back_as_it_was_or_is_refused(registry, schema, good, bad):
    registry.add("s", record("Order", it=schema))
    for value in good:
        assert await registry.decode(await registry.encode("s", {"it": value})) == {"it": value}
    for value in bad:
        with pytest.raises(ConnectorError, match=r"shop\.Order\.it is <"):
            await registry.encode("s", {"it": value})


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        (record("Two", a=PLACE, b=record("Place", y="int")), "shop.Place is defined in two ways"),
        ({**PLACE, "fields": PLACE["fields"] * 2}, "different names"),
        (fixed("Tag", -1), "size"),
        ({"type": PLACE}, "is not the name of a type"),
    ],
)
def test_a_schema_with_no_clear_meaning_is_refused(schema, complaint):
    with pytest.raises(FlowError, match=complaint):
        AvroEncoder("http://127.0.0.1", schema)
