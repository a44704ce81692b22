import csv
import io
import tracemalloc
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowlet import ConnectorError, Flow, FlowError, StepError
from flowlet.connectors.files import CsvSource, line_file
from flowlet.connectors.memory import ListSink
from tests.files.parts import assert_resumes_after_each_chunk, chunks_from, problems_of, read, records_of, run_source

CLEAN = 'id,name\n1,Zoë\n2,"two\nlines"\n3,"a,b;c"\n'
RECORDS = [{"id": "1", "name": "Zoë"}, {"id": "2", "name": "two\nlines"}, {"id": "3", "name": "a,b;c"}]


def saved(separator=",", end="\n", top="", between="", before="", after="", quoting=csv.QUOTE_MINIMAL):
    rows = []
    for cells in [["id", "name"], *(record.values() for record in RECORDS)]:
        csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting).writerow(cells)
        rows.append(before + text.getvalue().removesuffix("\r\n") + after + end)
    return top + between.join(rows)


@pytest.fixture
def source(tmp_path):
    def make(content, **options):
        (tmp_path / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return CsvSource(tmp_path / "in.csv", **options)

    return make


SAVED = {
    "BOM": "\ufeff" + saved(quoting=csv.QUOTE_ALL),
    "CRLF": saved(end="\r\n"),
    "CR": saved(end="\r"),
    "CR CR LF": saved(end="\r\r\n"),
    "no last line break": CLEAN[:-1],
    "semicolon": saved(";"),
    "tab": saved("\t"),
    "pipe": saved("|"),
    "sep line": saved(";", "\r\n", top="\ufeffsep=;\r\n"),
    "sep line with a rare separator": saved("~", top='"sep=~"\n'),
    "empty rows": saved(top="\n \n", between="\n,,,\n , \n") + "\n\n",
    "title": saved(top="Orders\n"),
    "title and a gap": saved(top="Orders\n\n"),
    "padded titles": saved(";", top="Orders;\nby day, in 2024;\n;\n"),
    "title with a comma over semicolons": saved(";", top="Orders, 2024\n"),
    "title with quotes": saved(top='"Best" orders\n'),
    "unused columns": saved(before=",", after=",,"),
    "spaces around the names": CLEAN.replace("id,name", " id ,name "),
    "a space after each separator": 'id, name\n1, Zoë\n2, "two\nlines"\n3, "a,b;c"\n',
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
async def test_a_file_as_people_save_it_gives_the_clean_records(source, content):
    await assert_resumes_after_each_chunk(lambda: source(content), RECORDS)
    assert await read(source(content, columns=["id", "name"])) == RECORDS


AMBIGUOUS = [
    ("a,b;c\n1,2;3\n", "line 1 can be split at ',' or at ';': pass separator=", {"separator": ";"}, ["a,b", "c"]),
    ("People,\nname,city\nZoë,Rome\n", "line 1 may be a title.*header_line=2", {"header_line": 2}, ["name", "city"]),
    ("People\nname,city\nZoë,Rome\n", "may be a title.*columns=", {"columns": ["city"]}, ["city"]),
    ("Day,2024\n\na,b,c\n1,2,3\n", "line 1 may be a title.*header_line=3", {"header_line": 3}, ["a", "b", "c"]),
    (
        "Orders, May\n\nwho,city\nZoë,Rome\n",
        "line 1 may be a title.*header_line=3",
        {"header_line": 3},
        ["who", "city"],
    ),
    ("Report,Sales\nDay,2024-01-01\n\nid,n\n1,2\n", "may be a title.*header_line=4", {"header_line": 4}, ["id", "n"]),
    ("# By me,v1\n# Units,kg\nid,n\n1,2\n", "may be a title.*header_line=3", {"header_line": 3}, ["id", "n"]),
    ("Day,2024,\na,b,c\n1,2,3\n", "line 2 has a value in column 3.*header_line=", {"header_line": 2}, ["a", "b", "c"]),
    ("People\n\nname\nZoë\n", "title or the header of the only column", {"header_line": 3}, ["name"]),
    ("1,2\n3,4\n", "only numbers.*header_line=0", {"header_line": 0, "columns": ["a", "b"]}, ["a", "b"]),
    (
        "Who,,What,\na,b,c,d\n1,2,3,4\n",
        "line 2 has a value in column 2.*header_line=",
        {"header_line": 2},
        list("abcd"),
    ),
    (",a,b\n0,1,2\n", "column 1, which has no name.*columns=", {"columns": ["b", "a"]}, ["b", "a"]),
    ("a,\n1,2\n3,4\n", "names missing", {"columns": ["a"]}, ["a"]),
    ("a,b, a\n1,2,3\n", "duplicate column 'a'.*columns=", {"columns": ["b"]}, ["b"]),
    ("\n" * 100 + "a,b\n1,2\n", "100 rows with no header: pass header_line=", {"header_line": 101}, ["a", "b"]),
]


@pytest.mark.parametrize(("content", "message", "option", "names"), AMBIGUOUS)
async def test_a_doubtful_file_is_refused_with_the_option_that_reads_it(source, content, message, option, names):
    with pytest.raises(ConnectorError, match=f"in.csv.*{message}"):
        await read(source(content))
    assert list((await read(source(content, **option)))[0]) == names


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", []),
        ("\ufeff\n,,\n", []),
        ("a,b\n", []),
        ("a,b\n\nx,y\nz,w\n", [{"a": "x", "b": "y"}, {"a": "z", "b": "w"}]),
        ("a,b\n\nx,n/a\n\nz,1\n", [{"a": "x", "b": "n/a"}, {"a": "z", "b": "1"}]),
        ("#,b\n1,x\n2,y\n", [{"#": "1", "b": "x"}, {"#": "2", "b": "y"}]),
        ("# Exported: today\n# By: me\na,b\nx,y\n", [{"a": "x", "b": "y"}]),
        ("a\n007\n\nx;y\nz\nw\n", [{"a": "007"}, {"a": "x;y"}, {"a": "z"}, {"a": "w"}]),
        ("a;b\n1,5;2,5\n3,5;4,5\n", [{"a": "1,5", "b": "2,5"}, {"a": "3,5", "b": "4,5"}]),
        ('a,b\n x ,5" disk\n', [{"a": " x ", "b": '5" disk'}]),
        ('a,"b\r\nc"\r\n1,"\r\n"\r\n', [{"a": "1", "b\r\nc": "\r\n"}]),
        ("a,A\n\x0c1,\u2028x\n", [{"a": "\x0c1", "A": "\u2028x"}]),
    ],
)
async def test_cells_stay_the_text_that_they_are(source, content, expected):
    assert await read(source(content)) == expected


@pytest.mark.parametrize("header", ["\ufeffa,b", '\ufeff"a","b"', "a ,b "])
async def test_the_header_of_a_joined_file_is_no_record(source, header):
    chunks = await chunks_from(source(f"{header}\n1,2\n{header}\n3,4\n"))
    assert records_of(chunks) == [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]
    [problem] = problems_of(chunks)
    assert "line 3 repeats the header" in problem


async def test_named_columns_are_found_in_any_case_and_spacing_and_keep_the_given_spelling(source):
    content = "Total\n ID ,Unit\u00a0 Price,Note,total\n1,2.5,x,3\n"
    types = {"id": int, "unit price": float}
    assert await read(source(content, types=types)) == [{"id": 1, "unit price": 2.5, "Note": "x", "total": "3"}]
    assert await read(source(content, columns=["total"])) == [{"total": "3"}]
    with pytest.raises(ConnectorError, match="but not 'cost'"):
        await read(source(content, types={"cost": float}))
    with pytest.raises(ConnectorError, match="duplicate column 'id'"):
        await read(source("ID,Id\n1,2\n", types={"id": int}))


@pytest.mark.parametrize(
    ("kind", "decimal", "right", "refused"),
    [
        (int, None, {" -5 ": -5, "007": 7, "": None}, ["1,234", "1.234", "1_000", "1.2E+11", "5%", "(5)"]),
        (float, None, {"125": 125.0, "1e3": 1000.0}, ["1,500", "1.234", "1 234", "$5", "2_1"]),
        (int, None, {"1.0": 1, "-3.00": -3, "12,0": 12, "9007199254740993.0": 2**53 + 1}, ["1.5", "1.000", "1,000"]),
        (
            int,
            None,
            {"1\u00a0200": 1200, "1e+05": 100_000, "1.5e+07": 15_000_000},
            ["1e-1", "nan", "inf", "1e999999999", "12,50", "."],
        ),
        (int, ".", {"1.000": 1, "1,000.0": 1000}, ["1.001"]),
        (float, None, {"12,50": 12.5, "-0,125": -0.125, "1.234,5": 1234.5, "1,5E+3": 1500.0}, ["1,234", "1,2,3"]),
        (Decimal, None, {"12,50": Decimal("12.50"), "1234,567": Decimal("1234.567")}, ["-1,234", "1,234,567"]),
        (float, None, {"1.234": 1.234, "12.5": 12.5}, ["1,234.25", "\u2212", "(7)", "7-", "n/a", "#DIV/0!"]),
        (float, None, {"\u22127": -7.0, "\u22121\u00a0200,5": -1200.5}, ["\u22121.234", "\u2212-1"]),
        (int, ",", {"\u22121.234": -1234}, []),
        (float, ",", {"1,5": 1.5, "1.234": 1234.0, "-1\u00a0234,5": -1234.5}, ["1.5", "1,234.5", "12.34,5", "1,2,3"]),
        (Decimal, ".", {"1.234": Decimal("1.234"), "1,234.50": Decimal("1234.50")}, ["1,5", "1.234,5", "0,123"]),
        (int, ",", {"1.234.567": 1234567}, ["1,5", "1.234 567"]),
        (bool, None, {"FALSE": False, "yes": True, "0": False, "t": True, "1.0": True}, ["falsch", "2"]),
        (date, None, {"2 Jan 2024": date(2024, 1, 2), "2024/01/02 00:00": date(2024, 1, 2)}, ["2024-01-02 03:04"]),
        (datetime, None, {"2024-01-02 03:04:00.0 UTC": datetime(2024, 1, 2, 3, 4, tzinfo=UTC)}, ["2024-01-02+02:00"]),
        (date, None, {"2024-01-02": date(2024, 1, 2)}, ["01/02/2024", "2.1.2024", "45293", "2024-02-30"]),
        (datetime, None, {"2024-01-02 03:04": datetime(2024, 1, 2, 3, 4)}, ["1701011200000", "1/2/24 3:04"]),
        (time, None, {"03:04": time(3, 4), "3:04 PM": time(15, 4)}, ["03:04.5", "0304", "24:00", "25:00"]),
        (lambda text: datetime.strptime(text, "%d.%m.%Y"), None, {"2.1.2024": datetime(2024, 1, 2)}, ["1/2/2024"]),
    ],
)
async def test_a_typed_cell_is_right_or_refused(source, kind, decimal, right, refused):
    content = "key;value\n" + "".join(f"k;{cell}\n" for cell in [*refused, *right])
    chunks = await chunks_from(source(content, types={"value": kind}, decimal=decimal))
    assert [record["value"] for record in records_of(chunks)] == list(right.values())
    assert len(problems_of(chunks)) == len(refused)
    for line, (cell, problem) in enumerate(zip(refused, problems_of(chunks)), 2):
        assert f"in.csv, line {line}, column 'value': {cell!r}" in problem


async def test_no_column_has_both_a_decimal_comma_and_a_point_that_may_mark_thousands(source):
    content, types = "a|b\n1.234|1.234\n12,50|1\n1.234|2\n", {"a": float, "b": float}
    await assert_resumes_after_each_chunk(lambda: source(content, types=types), [{"a": 12.5, "b": 1.0}])
    with pytest.raises(ConnectorError, match=r"line 202.*decimal=','"):
        await read(source("a|b\n" + "1.234|1\n" * 200 + "12,50|1\n", types=types))


async def test_a_comma_in_a_comma_separated_number_needs_decimal(source):
    with pytest.raises(ConnectorError, match="decimal=','"):
        await read(source('a,b\n"12,50",x\n', types={"a": float}))


@pytest.mark.parametrize("kind", [int, float, Decimal, bool, date, datetime, lambda text: text[9]])
@pytest.mark.parametrize("spelling", ["NA", "\\N", "#N/A"])
async def test_nulls_are_read_as_empty_cells_and_an_error_names_them(source, kind, spelling):
    content = f"a,b,c\n {spelling},{spelling},{spelling}x\n"
    with pytest.raises(ConnectorError) as refusal:
        await read(source(content, types={"a": kind}))
    assert f"nulls=[{spelling!r}]" in str(refusal.value)
    assert await read(source(content, types={"a": kind}, nulls=[spelling])) == [
        {"a": None, "b": "", "c": f"{spelling}x"}
    ]


@pytest.mark.parametrize("above", ["\n", "# note\n", "# note\n# a note, with a comma\n"])
async def test_a_header_that_is_too_far_down_is_refused_whatever_on_error_is(source, above):
    content = above * 150 + "a,b\n1,2\n"
    with pytest.raises(ConnectorError, match="first of 100 rows with no header: pass header_line="):
        await chunks_from(source(content))
    assert await read(source(content, header_line=content.count("\n") - 1)) == [{"a": "1", "b": "2"}]


async def test_the_row_names_of_pandas_and_r_are_called_that(source):
    with pytest.raises(ConnectorError, match="index=False"):
        await read(source(",a\n0,1.0\n", types={"a": int}))
    assert await read(source('"","a"\n"1",NA\n', types={"a": int}, columns=["a"], nulls=["NA"])) == [{"a": None}]


async def test_a_row_of_nulls_is_a_record(source):
    assert await read(source("n\nNA\n-999\n1\n", types={"n": int}, nulls={"NA", "-999"})) == [{"n": None}] * 2 + [
        {"n": 1}
    ]


async def test_a_bad_row_follows_on_error_with_its_line_and_text(source):
    content = 'a,b\n"x\ny",1\nshort\nx,2,long\nx,two\n"x"y,3\na,b\nz,4\n'
    with pytest.raises(StepError, match=r"in\.csv, line 4 has 1 cells"):
        await run_source(source(content, types={"b": int}))
    flow, good, dead = Flow("rows"), ListSink(), ListSink()
    flow.source(source(content, types={"b": int}), on_error="dead_letter").sink(good)
    flow.dead_letters.sink(dead)
    await flow.run()
    assert good.items == [{"a": "x\ny", "b": 1}, {"a": "z", "b": 4}]
    assert [failure.record for failure in dead.items] == ["short", "x,2,long", "x,two", '"x"y,3', "a,b"]
    assert all(f"line {line}" in failure.error.message for line, failure in enumerate(dead.items, 4))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n1,2\n3,"open\n5,6\n', "line 3 opens a quote that is never closed"),
        ('a,b\n1,"open\n3,"x"\n5,6\n', "line 2 has text after a closing quote, or a quote that is not closed"),
        ('a,"b\n1,2\n', "line 1 is no header"),
        ('a,b\n1,"open\n' + "3,4\n" * 50_000, "line 2 has a cell of more than 131072 characters, or a quote"),
        ("a,b\n1,é\n".encode("cp1252"), "line 2 is not text in encoding='utf-8'"),
        (b"a,b\n" + b"1,2\n" * 200 + b"1,\xe9\n", "line 202 is not text in encoding='utf-8'"),
        ("a,b\n1,2\n".encode("utf-16"), "line 1 is not text in encoding='utf-8'.*'utf-16'"),
        ("a,b\n1,2\n".encode("utf-16-le"), "NUL bytes.*encoding='utf-16-le'"),
    ],
    ids=range(8),
)
async def test_what_would_cost_more_than_a_row_fails_whatever_on_error_is(source, content, message):
    with pytest.raises(ConnectorError, match=f"in.csv, .*{message}"):
        await chunks_from(source(content))
    assert csv.field_size_limit() == 131072


@pytest.mark.parametrize("block_bytes", [7, 50, 1 << 17])
@pytest.mark.parametrize("cell", ["x" * 48, '"' + "x\n" * 23 + '"'], ids=["one line", "many lines"])
async def test_the_limit_on_a_record_is_exact(source, monkeypatch, block_bytes, cell):
    monkeypatch.setattr(line_file, "_SPLIT_BLOCK_BYTES", block_bytes)
    content = f"a,b\r\n1,2\r\n3,{cell}\r\n5,6\r\n"
    assert len(await read(source(content, max_line_bytes=50))) == 3
    with pytest.raises(ConnectorError, match="line 3 is longer than 49 bytes"):
        await read(source(content, max_line_bytes=49))


async def test_an_endless_line_is_refused_without_being_held(source, tmp_path):
    endless = source("a,b\n1,", max_line_bytes=1 << 20)
    with (tmp_path / "in.csv").open("ab") as file:
        file.truncate(1 << 36)
    tracemalloc.start()
    try:
        with pytest.raises(ConnectorError, match=r"line 2 is longer.*max_line_bytes"):
            await read(endless)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


CELL = st.text('x,;"\r\né ', max_size=4)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.lists(st.tuples(CELL, CELL), max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.integers(1, 40),
    st.integers(1, 3),
)
async def test_any_blocks_and_resume_give_the_rows_that_were_written(
    tmp_path_factory, rows, end, encoding, block_bytes, limit
):
    path = tmp_path_factory.getbasetemp() / "blocks.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, lineterminator=end, quoting=csv.QUOTE_ALL).writerows([("a", "b"), *rows, ("ragged",)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(line_file, "_SPLIT_BLOCK_BYTES", block_bytes)
        expected = [{"a": a, "b": b} for a, b in rows if (a + b).strip()]
        await assert_resumes_after_each_chunk(lambda: CsvSource(path, encoding=encoding), expected, limit)
        [problem] = problems_of(await chunks_from(CsvSource(path, encoding=encoding)))
    assert f"line {len(path.read_text(encoding).splitlines())} has 1 cells" in problem


async def test_each_file_has_its_own_header_and_separator(tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n")
    (tmp_path / "2.csv").write_text("Second\n\nB;A\n4;3\n")
    assert await run_source(CsvSource(tmp_path, types={"a": int, "b": int})) == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]


async def test_another_separator_in_the_middle_of_a_file_is_refused(source):
    chunk = (await chunks_from(source(CLEAN), limit=1))[0]
    with pytest.raises(ConnectorError, match="begun with another separator"):
        await chunks_from(source(CLEAN, separator=";"), {chunk.split: chunk.position})


@pytest.mark.parametrize(
    "options",
    [
        {"separator": ";;"},
        {"columns": "a"},
        {"columns": ["a", "a"]},
        {"types": {"a": "int"}},
        {"types": {"a": int}, "columns": ["b"]},
        {"header_line": 0},
        {"decimal": "comma"},
        {"nulls": "NA"},
        {"nulls": [None]},
        {"encoding": "ansi-x"},
        {"poll_interval": 0},
    ],
)
def test_a_wrong_option_is_refused_by_name(options):
    with pytest.raises(FlowError, match=next(iter(options))):
        CsvSource("in.csv", **options)
