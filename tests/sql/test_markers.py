"""A state that does not fit the table's marker writes nothing, unless it is told to take over."""

import asyncio
import re
import shutil

import pytest

from flowlet import MarkerError, Restart, StepError
from tests.helpers import Scripted, crash, until
from tests.sql.targets import published, write_all, writing


@pytest.fixture
async def table(db):
    await db.run("CREATE TABLE t (n int)")


async def live(sink, state, *numbers):
    """One run that reads these numbers, of which the state may have seen the first few, and then stops."""
    job, source = writing(sink, state)
    for number in numbers:
        source.add({"n": number})
    async with job:
        await until(lambda: source.context.positions.get("") == len(numbers))


async def refusal(db, state, complaint, **options):
    """The marker that the error says to take over."""
    with pytest.raises(StepError, match=complaint) as caught:
        await live(db.sink(**options), state)
    assert isinstance(caught.value.__cause__, MarkerError)
    return re.search(r"take_over='(.*)'", str(caught.value))[1]


async def test_a_wiped_state_takes_over_only_the_marker_that_it_names(db, table, tmp_path):
    await live(db.sink(), tmp_path / "first", 1)
    marker = await refusal(db, tmp_path / "second", "another state directory")
    await live(db.sink(take_over=marker), tmp_path / "second", 2)
    await live(db.sink(take_over=marker), tmp_path / "second", 2, 3)
    await refusal(db, tmp_path / "third", "another state directory", take_over=marker)
    await live(db.sink(take_over=True), tmp_path / "third", 4)
    assert await db.rows() == [(1,), (2,), (3,), (4,)]


async def test_an_older_state_and_a_lost_marker_are_refused(db, table, tmp_path):
    await live(db.sink(), tmp_path / "state", 1)
    shutil.copytree(tmp_path / "state", tmp_path / "older")
    await live(db.sink(), tmp_path / "state", 1, 2)
    await refusal(db, tmp_path / "older", "ahead of the job's state")
    await db.run("DROP TABLE flowlet_markers")
    assert await refusal(db, tmp_path / "state", "has no marker") == "none"
    await live(db.sink(take_over="none"), tmp_path / "state", 1, 2, 3)
    assert await db.rows() == [(1,), (2,), (3,)]


async def test_runs_with_other_guarantees_leave_the_marker_usable(db, table, tmp_path):
    await live(db.sink(guarantee="at_least_once"), tmp_path / "state", 1)
    await live(db.sink(), tmp_path / "state", 1, 2)
    await live(db.sink(guarantee="at_least_once"), tmp_path / "state", 1, 2, 3)
    await write_all(db.sink(), [{"n": 0}])
    await live(db.sink(), tmp_path / "state", 1, 2, 3, 4)
    assert await db.rows() == [(number,) for number in range(5)]


async def test_two_copies_of_a_job_write_each_row_once_and_one_is_fenced(db, table, tmp_path):
    job, source = writing(db.sink(), tmp_path / "one")
    async with job, db.locked():
        source.add({"n": 1})
        await until(lambda: job.metrics().steps["out"].records_in)
        await job.checkpoint()
        await crash(job)
    shutil.copytree(tmp_path / "one", tmp_path / "two")

    sources = [Scripted(*source.chunks), Scripted(*source.chunks)]
    jobs = [
        writing(db.sink(), tmp_path / name, each, restart=Restart(5))[0] for name, each in zip(["one", "two"], sources)
    ]

    async def run(job):
        async with job:
            await job.wait()

    async with db.locked():  # Both have the same stored row, and wait to write it.
        outcomes = asyncio.gather(*map(run, jobs), return_exceptions=True)
        await until(lambda: all(job.status == "running" for job in jobs))
    await until(lambda: all(map(published, jobs)))
    for each in sources:
        each.add({"n": 2})
        each.end()
    [failure] = filter(None, await outcomes)
    assert "this job is fenced" in str(failure)
    assert await db.rows() == [(1,), (2,)]
