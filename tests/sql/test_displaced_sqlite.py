"""SQLite itself goes on writing to a file that has been deleted or moved."""

import os
import shutil

import pytest

from flowlet import StepError
from flowlet.connectors.sql.sqlite_database import SqliteDatabase
from tests.helpers import until
from tests.sql.targets import published, write_all, writing

GONE = "was removed or moved while the job ran"


@pytest.mark.parametrize(
    ("journal", "accident"),
    [
        ("DELETE", lambda path: path.unlink()),
        ("WAL", lambda path: path.rename(path.with_name("old"))),
        ("WAL", lambda path: shutil.rmtree(path.parent)),
        ("WAL", lambda path: os.remove(f"{path}-wal")),
    ],
)
async def test_the_next_row_fails_the_job(sqlite, journal, accident):
    await sqlite.run(f"PRAGMA journal_mode = {journal}; CREATE TABLE t (n int)")
    job, source = writing(sqlite.sink())
    with pytest.raises(StepError, match=GONE):
        async with job:
            source.add({"n": 1})
            await until(lambda: published(job) == 1)
            accident(sqlite.address)
            source.add({"n": 2})
            source.end()
            await job.wait()
    assert published(job) == 1


async def test_a_commit_to_a_file_that_is_moved_meanwhile_fails_and_is_not_doubled(sqlite, tmp_path, monkeypatch):
    async def move_and_write(*arguments):
        sqlite.address.rename(tmp_path / "old")
        await write(*arguments)

    await sqlite.run("CREATE TABLE t (n int)")
    write = SqliteDatabase.write
    with monkeypatch.context() as patch, pytest.raises(StepError, match=GONE):
        patch.setattr(SqliteDatabase, "write", move_and_write)
        await write_all(sqlite.sink(), [{"n": 1}], tmp_path / "state")
    (tmp_path / "old").rename(sqlite.address)
    await write_all(sqlite.sink(), [{"n": 1}], tmp_path / "state")
    assert await sqlite.rows() == [(1,)]


@pytest.mark.parametrize("deleted", [False, True])
async def test_with_no_further_row_the_end_of_the_job_says_so(sqlite, deleted, caplog):
    await sqlite.run("PRAGMA journal_mode = WAL; CREATE TABLE t (n int)")
    job, source = writing(sqlite.sink())
    async with job:
        source.add({"n": 1})
        await until(lambda: published(job) == 1)
        assert await sqlite.rows() == [(1,)]
        if deleted:
            sqlite.address.unlink()
    assert (GONE in caplog.text) == deleted
