"""Which files and columns ParquetSource reads, and what it makes of them."""

import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import TypedDict
from uuid import UUID

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flowlet import ConnectorError, FlowError
from flowlet.connectors.parquet import ParquetSource
from tests.parquet.sources import Context, chunks_of, rows_of, write

ROWS = [
    {
        "n": n,
        "text": ["é", "", None][n % 3],
        "price": Decimal(n) / 4,
        "ratio": n / 2,
        "day": date(2024, 1, 1 + n),
        "at": datetime(2024, 1, 1, n, tzinfo=UTC),
        "raw": bytes([n]),
        "tags": ["a"] * (n + 1),
        "who": {"id": n, "ok": n > 1},
        "who.id": -n,
    }
    for n in range(5)
]


def by_duckdb(rows, path, options=""):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        database.register("given", pa.Table.from_pylist(rows))
        database.execute(f"COPY given TO '{path}' (FORMAT parquet {options})")


WRITERS = {
    "duckdb": by_duckdb,
    "polars": lambda rows, path: pl.DataFrame(rows).write_parquet(path),
    "pandas": lambda rows, path: pd.DataFrame(rows).astype({"text": "category"}).to_parquet(path),
}


@pytest.mark.parametrize("writer", WRITERS)
async def test_values_come_back_as_they_were_written(tmp_path, writer):
    WRITERS[writer](ROWS, tmp_path / "a.parquet")
    assert await rows_of(ParquetSource(tmp_path / "a.parquet")) == ROWS
    for name in ("who", "who.id"):
        assert await rows_of(ParquetSource(tmp_path, columns=[name])) == [{name: row[name]} for row in ROWS]


async def test_a_far_time_of_sparks_does_not_wrap_around(tmp_path):
    rows = [{"until": datetime(9999, 12, 31)}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a", use_deprecated_int96_timestamps=True, store_schema=False)
    assert await rows_of(ParquetSource(tmp_path)) == rows


async def test_a_uuid_is_bytes_unless_a_field_says_what_it_is(tmp_path):
    duckdb.sql(f"COPY (SELECT '{UUID(int=7)}'::UUID AS id) TO '{tmp_path}/a' (FORMAT parquet)")
    [chunk] = await chunks_of(ParquetSource(tmp_path))
    assert (chunk.frame.dtypes, chunk.frame.item()) == ([pl.Binary], UUID(int=7).bytes)
    assert await rows_of(ParquetSource(tmp_path, type=TypedDict("Row", {"id": UUID}))) == [{"id": UUID(int=7)}]


async def test_the_files_of_several_writers_are_one_table(tmp_path):
    for name, writer in WRITERS.items():
        writer(ROWS, tmp_path / name)
    chunks = await chunks_of(ParquetSource(tmp_path, columns=["text", "tags", "n"]))
    assert [each.frame.dtypes for each in chunks] == [[pl.String, pl.List(str), pl.Int64]] * 3


@pytest.mark.parametrize(
    ("columns", "in_use", "read"),
    [
        (None, None, ["text", "a", "b", "day"]),
        (["b", "day", "a"], None, ["b", "day", "a"]),
        (None, {"b", "made later"}, ["b"]),
        (["a", "b"], {"b", "text"}, ["b"]),
        (None, {"day"}, ["day"]),
        (None, set(), ["a"]),
    ],
)
async def test_only_the_columns_in_use_are_read(tmp_path, columns, in_use, read):
    write(tmp_path / "day=1" / "a.parquet", text=["x", "y"], a=[1, 2], b=[3, 4])
    [chunk] = await chunks_of(ParquetSource(tmp_path, columns=columns), Context(columns=in_use))
    assert (chunk.frame.columns, len(chunk.frame)) == (read, 2)


@pytest.mark.parametrize("writer", ["duckdb", "pyarrow", "polars"])
async def test_partitions_are_text(tmp_path, writer):
    rows = [{"n": n, "code": code} for n, code in enumerate(["007", "7", "a/b=c", "50% é+", "true", None])]
    if writer == "duckdb":
        by_duckdb(rows, tmp_path / "t", ", PARTITION_BY code")
    elif writer == "pyarrow":
        pq.write_to_dataset(pa.Table.from_pylist(rows), tmp_path / "t", partition_cols=["code"])
    else:
        pl.DataFrame(rows).write_parquet(tmp_path / "t", partition_by="code")
    frames = [chunk.frame for chunk in await chunks_of(ParquetSource(tmp_path / "t"))]
    assert pl.concat(frames).sort("n").to_dicts() == rows


async def test_a_column_in_the_file_counts_before_its_folder(tmp_path):
    path = write(tmp_path / "run=9" / "t" / "year=2024" / "_id=07" / "a.parquet", year=[2024])
    for spelling in (path, path.parent, path.parents[2], path.parents[1] / "*" / "*.parquet", path.parent.as_uri()):
        assert await rows_of(ParquetSource(spelling)) == [{"year": 2024, "_id": "07"}]


async def test_hidden_files_are_passed_over_unless_they_are_named(tmp_path):
    for n, name in enumerate(["a.parquet", "b/c.parquet", "_staging/d.parquet", ".e/f.parquet", "b/_g.parquet"]):
        write(tmp_path / name, n=[n])
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".a.parquet.crc").write_text("crc")
    (tmp_path / "link.parquet").symlink_to("a.parquet")
    for path, found in {"": [0, 1], "**/*.parquet": [0, 1], "_staging": [2], "_s*/*": [2], "b/_g.parquet": [4]}.items():
        assert [row["n"] for row in await rows_of(ParquetSource(tmp_path / path))] == found


async def test_a_file_without_rows_ends_its_split(tmp_path):
    write(tmp_path / "a.parquet", n=pl.Series([], dtype=pl.Int64))
    [chunk] = await chunks_of(ParquetSource(tmp_path))
    assert (chunk.frame, chunk.finished) == (None, True)


@pytest.mark.parametrize(
    ("second", "problem"),
    [
        ({"n": ["1"], "m": [1]}, "has 'n' as String, but the first file has it as Int64"),
        ({"m": [1]}, "lacks the column 'n'"),
        ({"n": [1], "m": [1], "new": [1]}, "has a column 'new'"),
    ],
)
async def test_a_changed_schema_names_the_file_also_after_the_first_has_gone(tmp_path, second, problem):
    first, context = write(tmp_path / "b.parquet", n=[1], m=[1]), Context()
    await rows_of(ParquetSource(tmp_path), context)
    first.unlink()
    write(tmp_path / "a.parquet", **second)
    with pytest.raises(ConnectorError, match=f"schema has changed: .*a.parquet {problem}"):
        await rows_of(ParquetSource(tmp_path), context)
    assert await rows_of(ParquetSource(tmp_path), Context(context.positions, columns={"m"})) == [{"m": 1}]


async def test_a_column_of_only_none_takes_the_type_of_the_others(tmp_path):
    for name, value in zip("abc", (None, "x", None)):
        pd.DataFrame({"note": [value]}).to_parquet(tmp_path / name)
    assert [chunk.frame.dtypes for chunk in await chunks_of(ParquetSource(tmp_path))][1:] == [[pl.String]] * 2


@pytest.mark.parametrize("damage", ["empty", "cut", "text", "footer", "page", "checksum"])
async def test_a_damaged_file_is_named(tmp_path, damage):
    path, summed = tmp_path / "bad.parquet", damage == "checksum"
    options = {"compression": "none", "write_page_checksum": True} if summed else {"compression": "zstd"}
    pq.write_table(pa.table({"n": range(5000)}), path, **options)
    data = path.read_bytes()
    inside = data[:1000] + b"\xff" * 500 + data[1500:]
    damaged = {"empty": b"", "cut": data[:-9], "text": b"n\n1\n" * 9, "footer": data[:-300] + b"\xff" * 292 + data[-8:]}
    path.write_bytes((damaged | {"page": data[:4] + bytes(30) + data[34:], "checksum": inside})[damage])
    with pytest.raises(ConnectorError, match=r"bad\.parquet is (cut short|damaged)"):
        await rows_of(ParquetSource(tmp_path))


async def test_mistakes_fail_the_start(tmp_path):
    write(tmp_path / "a.parquet", price=[1])
    (tmp_path / "empty").mkdir()
    for source, problem in [
        (ParquetSource(tmp_path, columns=["prize"]), "a.parquet has no column 'prize': its columns are 'price'"),
        (ParquetSource(tmp_path / "b.parquet"), "b.parquet does not exist"),
        (ParquetSource(tmp_path / "empty"), "no file is in"),
        (ParquetSource(tmp_path / "no" / "*", follow=True), "no does not exist"),
    ]:
        with pytest.raises(ConnectorError, match=problem):
            await source.open(Context())


def test_wrong_arguments_are_refused(monkeypatch):
    for columns in ("price", [], ["a", "a"], [1]):
        with pytest.raises(FlowError, match="columns must be"):
            ParquetSource("a", columns=columns)
    with pytest.raises(FlowError, match="type must be"):
        ParquetSource("a", type=int)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"`frames`, since pyarrow is missing"):
        ParquetSource("a")
