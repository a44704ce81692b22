"""What a source keeps when its listing changes, or fails."""

import asyncio
import errno
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flowlet import ConnectorError
from flowlet.connectors.parquet import ParquetSource
from tests.helpers import until
from tests.parquet.sources import Context, chunks_of, rows_in, rows_of, write
from tests.parquet.test_source_resuming import quick_looks  # noqa: F401


async def test_a_followed_folder_that_is_missing_at_a_start_is_not_forgotten(tmp_path):
    write(tmp_path / "lake" / "a", n=[1])
    await chunks_of(ParquetSource(tmp_path / "lake", follow=True), context := Context(), most=1)
    (tmp_path / "lake").rename(tmp_path / "away")
    with pytest.raises(ConnectorError, match="lake does not exist"):
        await ParquetSource(tmp_path / "lake", follow=True).open(context)
    assert "a" in context.positions


async def test_a_followed_file_that_was_removed_is_forgotten_at_a_start(tmp_path):
    path = write(tmp_path / "a", n=[1])
    await chunks_of(ParquetSource(path, follow=True), context := Context(), most=1)
    path.unlink()
    await ParquetSource(path, follow=True).open(context)
    assert "a" not in context.positions


async def test_files_do_not_come_again_after_a_listing_that_failed(tmp_path, monkeypatch):
    write(tmp_path / "a", n=[1])
    context, chunks = Context(), []
    reading = asyncio.create_task(chunks_of(ParquetSource(tmp_path, follow=True), context, 2, chunks.append))
    await until(lambda: chunks)

    def out_of_handles(path):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", out_of_handles)
        looks = len(context.backlogs)
        await until(lambda: len(context.backlogs) > looks + 2)
    write(tmp_path / "b", n=[2])
    assert rows_in(await reading) == [{"n": 1}, {"n": 2}]


async def test_a_worker_that_has_read_no_file_keeps_the_schema(tmp_path):
    write(tmp_path / "a", n=[1])
    context = Context()
    context.owns = lambda split: split != "a"
    assert await rows_of(ParquetSource(tmp_path), context) == []
    (tmp_path / "a").unlink()
    write(tmp_path / "b", n=["two"])
    with pytest.raises(ConnectorError, match="b has 'n' as String"):
        await rows_of(ParquetSource(tmp_path), context)


async def test_a_file_without_columns_and_rows_is_passed_over(tmp_path):
    write(tmp_path / "b", n=[1])
    for name in "ac":
        pq.write_table(pa.table({}), tmp_path / name)
    assert await rows_of(ParquetSource(tmp_path)) == [{"n": 1}]
