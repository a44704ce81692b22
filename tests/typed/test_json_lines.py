import math
import random

import msgspec
import pytest

from flowlet import Flow, FlowError
from flowlet.connectors.files import JsonLinesSource
from tests.typed.kinds import AsStruct, each_kind, line, order, read


async def read_bytes(tmp_path, data, kind):
    (path := tmp_path / "in.jsonl").write_bytes(data)
    return await read(JsonLinesSource(path, type=kind))


@each_kind
@pytest.mark.parametrize("more", ["", ',"skipped":[1,{"é":2}]'])
async def test_lines_become_records(tmp_path, kind, more):
    data = b"\n".join(line(n, more) for n in range(300))
    assert await read_bytes(tmp_path, data, kind) == ([order(kind, n) for n in range(300)], [])


@each_kind
async def test_real_files(tmp_path, kind):
    data = b"\xef\xbb\xbf%b\r\n\r\n \n\xef\xbb\xbf%b\r\n%b" % (line(1), line(2**70), line(3, ',"rate":-Infinity'))
    expected = [order(kind, 1), order(kind, 2**70), order(kind, 3, rate=-math.inf)]
    assert await read_bytes(tmp_path, data, kind) == (expected, [])


@each_kind
async def test_a_misfit_names_file_line_and_field_and_keeps_its_bytes(tmp_path, kind):
    bad = line('"x"')
    records, failures = await read_bytes(tmp_path, b"\r\n".join([line(1), bad, b"null", line(4)]), kind)
    assert records == [order(kind, 1), order(kind, 4)]
    assert [raw for raw, _ in failures] == [bad, b"null"]
    assert f"in.jsonl, line 2: does not fit {kind.__name__}: " in failures[0][1]
    assert "`$.n`" in failures[0][1]


@each_kind
@pytest.mark.parametrize("arrays", [False, True])
async def test_it_refuses_the_lines_that_the_untyped_source_refuses(tmp_path, kind, arrays):
    faults = [
        line(1) + b" " + line(2),
        line(1) + b",null," + line(2),
        line(1).replace(b",", b",\n", 1),
        line(1).replace(b",", b"\n", 1),
        line(1).replace(b":", b":\n", 1),
        line(1, ',"skipped":"?"').replace(b"?", b"\xff"),
        line(1, ',"skipped":' + '{"":' * 200 + "0" + "}" * 200),
        line("1" * 5000),
        b"",
    ]
    if arrays:
        faults += [line(1, ',"skipped":[1\n2]'), line(1, ',"skipped":' + "[" * 200 + "]" * 200)]
    chance = random.Random(1)
    lines = [chance.choice(faults) if chance.random() < 0.03 else line(n) for n in range(1500)] + faults
    values, expected = await read_bytes(tmp_path, b"\n".join(lines), None)
    assert await read_bytes(tmp_path, b"\n".join(lines), kind) == ([order(kind, v["n"]) for v in values], expected)


def test_a_misspelt_field_and_a_wrong_class_are_refused():
    flow = Flow("typed")
    with pytest.raises(FlowError, match="did you mean 'price'"):
        flow.source(JsonLinesSource("in.jsonl", type=AsStruct)).key_by("prise")
    with pytest.raises(FlowError, match="JsonLinesSource's type=Bad cannot be decoded"):
        JsonLinesSource("in.jsonl", type=msgspec.defstruct("Bad", [("x", complex)]))
