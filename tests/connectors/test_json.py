"""The one reader and the one writer of JSON, and that each connector without a server uses them."""

import csv
import json
import os
import re
import subprocess
import sys
from collections import deque, namedtuple
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from types import MappingProxyType

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowlet import Flow, Job
from flowlet.connectors.decoding import decode_each
from flowlet.connectors.files import CsvSink, JsonLinesSink, JsonLinesSource
from flowlet.connectors.json import dumps, loads
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.connectors.payloads import key_bytes
from flowlet.connectors.socket import SocketSink, SocketSource
from tests.connectors.line_server import HOST, LineServer
from tests.files.parts import chunks_from, problems_of, read, records_of, run_sink
from tests.helpers import until

WIDE = [2**64, 2**64 + 1, 2**64 + 2, 19741297998870231901, -(2**63) - 1, 10**400 + 1, 10**4300 - 1]
Pair = namedtuple("Pair", "z a")


@dataclass
class Document:
    _id: object
    name: object = "n"


@dataclass(slots=True)
class Slotted:
    _id: object
    name: object = "n"


@dataclass
class BelowSlots(Slotted):
    kind: str = field(default="k", init=False)


@dataclass
class Annotated:
    z: object
    a: object

    def __post_init__(self):
        self.note, self._cache = "kept", object()


class Size(Enum):
    HUGE = 2**70


def nested(levels, opening="[", closing="]"):
    return f"{opening * levels}1{closing * levels}".encode()


texts = st.text('NaN"\\[\n\0é😀', max_size=4)
json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | texts | st.integers(-(2**70), 2**70),
    lambda parts: st.lists(parts, max_size=3) | st.dictionaries(texts, parts, max_size=3),
    max_leaves=8,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(json_values, st.booleans())
def test_what_python_writes_is_read_and_written_again_with_null_for_nan(value, ascii_only):
    text = json.dumps(value, ensure_ascii=ascii_only)
    assert repr(loads(text.encode())) == repr(loads(text)) == repr(value)
    assert repr(json.loads(dumps(value))) == repr(json.loads(text, parse_constant=lambda _: None))


@pytest.mark.parametrize("beside", ["0", "[0]", "NaN"])
async def test_wide_integers_are_exact_from_file_to_file(tmp_path, beside):
    (tmp_path / "in").write_text("".join(f'{{"id":{number},"x":{beside}}}\n' for number in WIDE))
    records = await read(JsonLinesSource(tmp_path / "in"))
    assert [record["id"] for record in records] == WIDE
    await run_sink(JsonLinesSink(tmp_path / "out"), records)
    assert (tmp_path / "out").read_text() == (tmp_path / "in").read_text().replace("NaN", "null")


async def test_nan_and_the_infinities_are_floats_and_the_same_words_in_text_stay_text(tmp_path):
    records = [{"x": float("nan"), "NaN": "Infinity"}, [float("inf"), float("-inf")], float("nan"), "NaN"]
    (tmp_path / "in").write_text("".join(json.dumps(record) + "\n" for record in records))
    assert repr(await read(JsonLinesSource(tmp_path / "in"))) == repr(records)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (nested(201), "more than 200 levels"),
        (nested(201, '{"a":', "}"), "more than 200 levels"),
        (b"[" * 201 + b"]" * 201, "more than 200 levels"),
        (b"[NaN,%b]" % nested(200), "more than 200 levels"),
        (b"[" * 1_000_000, "more than 200 levels"),
        (b"1" * 4301, "4,301 digits, and the limit is 4,300"),
        (b"[NaN,-%b]" % (b"1" * 1_000_000), "1,000,000 digits"),
        (b"[NaN,1e999]", "too large for a float"),
        (b'"\\ud800"', "\\ud800 is a lone surrogate"),
        (b'[NaN,{"\\uDC00":1}]', "\\udc00 is a lone surrogate"),
        (b'[NaN,"\xed\xa0\x80"]', "not UTF-8"),
        (b"-NaN", "not one JSON value"),
    ],
    ids=lambda each: str(each[:12]),
)
async def test_a_line_past_a_limit_is_refused_alone_and_as_its_bytes(tmp_path, line, cause):
    (tmp_path / "in").write_bytes(b"1\n%b\n2\n" % line)
    chunks = await chunks_from(JsonLinesSource(tmp_path / "in"))
    assert records_of(chunks) == [1, 2]
    assert [record for chunk in chunks for record, _ in chunk.failures] == [line]
    [problem] = problems_of(chunks)
    assert "line 2: " in problem and cause in problem


async def test_lines_at_the_limit_and_brackets_that_are_no_levels_are_read(tmp_path):
    lines = [nested(200), nested(200, '{"a":', "}"), b'"%b"' % (b"[" * 999), b"[%b[]]" % (b"[]," * 999)]
    (tmp_path / "in").write_bytes(b"\n".join(lines))
    assert await read(JsonLinesSource(tmp_path / "in")) == list(map(loads, lines)) == list(map(json.loads, lines))


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="each orjson with a wheel for this Python has the fault")
def test_long_lists_and_deep_records_are_written_within_their_buffer():
    program = """
import json, random
from flowlet.connectors.json import dumps
below = random.Random(1).randrange
for _ in range(1000):
    deep = 1
    for _ in range(below(99)):
        deep = [{"a": deep}]
    for record in ([list(range(below(400))), deep], ["x" * below(300)] * below(300) + [1234567.891234567] * below(300)):
        assert json.loads(dumps(record)) == record
"""
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONMALLOC": "debug"})
    assert done.returncode == 0


def test_a_raised_recursion_limit_does_not_let_a_line_overflow_the_stack():
    program = r"""
import sys
from flowlet.connectors.decoding import decode_each, load_plain_items, loads
sys.setrecursionlimit(10**7)
deep = b'[NaN, "\\\\", "]\\"]", ' + b"[" * 900_000
print(load_plain_items(b"[" * 900_000), decode_each(loads, [deep, b'["\\"%b"]' % (b"[" * 300)])[1])
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed == "None {0: LimitError('nested more than 200 levels deep, which is the limit')}\n"


def test_the_limit_holds_for_any_decoder_however_its_values_share_parts():
    def doubling(data):
        value = Document(sys)
        for _ in range(int(data)):
            value = (value, value)
        return value

    values, errors = decode_each(doubling, [b"201", b"x", None, b"200"])
    assert [(index, type(error).__name__) for index, error in errors.items()] == [(0, "LimitError"), (1, "ValueError")]
    assert [type(value) for value in values] == [type(None)] * 3 + [tuple]


@pytest.mark.parametrize("decode", [loads, orjson.loads, json.loads])
async def test_a_socket_reads_and_writes_as_a_file_does(decode):
    lines = [b'{"id":%d}' % WIDE[1], nested(200), nested(201), b"[NaN]"]
    async with LineServer() as origin, LineServer() as target:
        flow, failures = Flow("sockets"), ListSink()
        source = SocketSource(HOST, origin.port, decode=decode, reconnect=False)
        flow.source(source, on_error="dead_letter").sink(SocketSink(HOST, target.port))
        flow.dead_letters.sink(failures)
        async with Job(flow) as job:
            (writer := await origin.connection(0)).write(b"\n".join(lines) + b"\n")
            writer.write_eof()
            await job.wait()
        await until(lambda: len(target.lines) == 3)
    assert target.lines == [lines[0].decode(), lines[1].decode(), "[null]"]
    assert [failure.record for failure in failures.items] == [lines[2]]


@pytest.mark.parametrize(
    ("value", "written"),
    [
        (Document(1), '{"_id":1,"name":"n"}'),
        ({"in": [Slotted(Document(2, 3))]}, '{"in":[{"_id":{"_id":2,"name":3},"name":"n"}]}'),
        (BelowSlots(1), '{"_id":1,"name":"n","kind":"k"}'),
        (Annotated(1, 2), '{"z":1,"a":2,"note":"kept"}'),
        (Pair(Slotted(2**64), {2**65}), f'{{"z":{{"_id":{2**64},"name":"n"}},"a":[{2**65}]}}'),
        ({2**64: Size.HUGE, 1: (True, 1e20)}, f'{{"{2**64}":{2**70},"1":[true,1e+20]}}'),
        (MappingProxyType({"a": deque([bytearray(b"x")])}), '{"a":["x"]}'),
        (type("Moment", (datetime,), {})(2024, 1, 2, tzinfo=UTC), '"2024-01-02T00:00:00+00:00"'),
    ],
)
async def test_nothing_is_left_out_of_a_line_or_a_cell(tmp_path, value, written):
    await run_sink(JsonLinesSink(tmp_path / "out"), [value])
    assert (tmp_path / "out").read_text() == written + "\n"
    await run_sink(CsvSink(tmp_path / "csv"), [Slotted([value])])
    with (tmp_path / "csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["_id", "name"], [f"[{written}]", "n"]]


async def test_a_bom_before_a_message_or_within_joined_files_is_dropped(tmp_path):
    (tmp_path / "in").write_bytes((line := '\ufeff{"a": "\ufeff"}\r\n'.encode()) * 2)
    assert [loads(line), *await read(JsonLinesSource(tmp_path / "in"))] == [{"a": "\ufeff"}] * 3


def test_the_numbers_of_numpy_are_written_as_numbers():
    numpy = pytest.importorskip("numpy")
    assert dumps([numpy.int64(3), numpy.float64(1.5), numpy.bool_(True), numpy.arange(2)]) == b"[3,1.5,true,[0,1]]"
    keys = {numpy.int64(1): 0, numpy.str_("a"): 0, Decimal("2.50"): 0}
    assert dumps([keys, numpy.longdouble(2)]) == b'[{"1":0,"a":0,"2.50":0},2.0]'
    with pytest.raises(TypeError, match="datetime64"):
        dumps(numpy.datetime64(1, "ns"))


async def test_the_missing_values_of_a_frame_are_null_and_empty_cells(tmp_path):
    numpy, pandas = pytest.importorskip("numpy"), pytest.importorskip("pandas")
    record = dict(zip("abcd", [pandas.NaT, pandas.NA, numpy.datetime64("NaT", "s"), numpy.float32("nan")]))
    assert dumps(record) == b'{"a":null,"b":null,"c":null,"d":null}'
    await run_sink(CsvSink(tmp_path / "out.csv"), [record])
    assert (tmp_path / "out.csv").read_text() == "a,b,c,d\n,,,nan\n"


@pytest.mark.parametrize("leaf", [1, 2**64])
def test_the_limit_of_nesting_in_writing_is_exact(leaf):
    for _ in range(254):
        leaf = [leaf]
    assert json.loads(dumps(leaf)) == leaf
    (circle := []).extend([circle, circle])
    for value in ([leaf], circle):
        with pytest.raises(TypeError, match="more than 254 levels"):
            dumps(value)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        # As the first release wrote them.
        (("é", 1.0, None, Decimal("1.10")), '["é",1.0,null,"1.10"]'),
        ({"z": 1, "a": Pair(1, 2)}, '{"a":{"a":2,"z":1},"z":1}'),
        (Annotated({"z": 1, "a": 2}, b"x"), '{"z":{"a":2,"z":1},"a":"x","note":"kept"}'),
        ((1e16, 1e-7), "[1e+16,1e-7]"),
        # It refused these, or gave different keys the same bytes.
        (("shop", 2**64 + 1), f'["shop",{2**64 + 1}]'),
        (Slotted(2**64), f'{{"_id":{2**64},"name":"n"}}'),
    ],
)
def test_the_bytes_of_a_message_s_key_are_fixed(key, expected):
    assert key_bytes(key) == expected.encode()


@pytest.mark.parametrize("sink", [JsonLinesSink, CsvSink])
async def test_a_dead_letter_is_written_whatever_its_record_and_its_error_hold(tmp_path, sink):
    def refuse(record):
        raise ValueError("about \udcff")

    deep = json.loads(nested(600))
    flow = Flow("letters")
    flow.source(IterableSource([{"a": "\ud800"}, 1j, 10**5000, deep, 2**64])).map(refuse, on_error="dead_letter").sink(
        ListSink()
    )
    flow.dead_letters.sink(sink(tmp_path / "out"))
    await flow.run()
    with (tmp_path / "out").open(newline="") as file:
        letters = list(csv.DictReader(file) if sink is CsvSink else map(json.loads, file))
    expected = ["{'a': '\\ud800'}", "1j", "<int>", nested(600).decode(), str(2**64)]
    # Newer Pythons have words of their own for an integer that is too long to print.
    assert [re.sub(r"^<int instance .*>$", "<int>", str(letter["record"])) for letter in letters] == expected
    assert all("udcff" in str(letter["error"]) for letter in letters)


async def test_the_shortest_line_that_is_too_deep_is_refused_among_short_ones(tmp_path):
    within, past = (b'{"":' * levels + b"{}" + b"}" * levels for levels in (199, 200))
    (tmp_path / "in").write_bytes(b"\n".join([*[b"{}"] * 500, past, within, b"{}"]))
    flow, out = Flow("test"), ListSink()
    flow.source(JsonLinesSource(tmp_path / "in"), on_error="skip").sink(out)
    await flow.run()
    assert out.items == [{}] * 500 + [json.loads(within), {}]
