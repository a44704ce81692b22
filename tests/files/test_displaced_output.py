"""An output that is deleted or moved under a running job never counts as written in silence."""

import shutil
from types import SimpleNamespace

import pytest

from flowlet import Checkpoints, ConnectorError, Flow, Job, StepError
from flowlet.connectors.files import CsvSink, JsonLinesSink
from tests.helpers import Scripted, until

SINKS = {
    "json": lambda folder: JsonLinesSink(folder / "out.jsonl"),
    "parts": lambda folder: CsvSink(folder / "out.csv", max_bytes=6),
}


def newest(folder):
    return max(folder.iterdir())


def make_anew(folder):
    file = newest(folder)
    shutil.rmtree(folder)
    folder.mkdir()
    file.touch()


ACCIDENTS = {
    "deleted": lambda folder: newest(folder).unlink(),
    "moved": lambda folder: newest(folder).rename(folder / "old"),
    "folder deleted": shutil.rmtree,
    "folder moved": lambda folder: folder.rename(folder.with_name("old")),
    "made anew": make_anew,
}


def writing(sink, state=None):
    flow, source = Flow("displaced"), Scripted()
    flow.source(source).map(lambda n: {"n": n}).sink(sink, name="out")
    return Job(flow, checkpoints=state and Checkpoints(state, interval=0.01)), source


def published(job):
    return job.metrics().steps["out"].records_out


@pytest.mark.parametrize("accident", ACCIDENTS)
@pytest.mark.parametrize(("kind", "checkpoints"), [("json", False), ("parts", True)])
async def test_the_next_record_fails_the_job(tmp_path, kind, checkpoints, accident):
    job, source = writing(SINKS[kind](tmp_path / "out"), tmp_path / "state" if checkpoints else None)
    with pytest.raises(StepError, match=r"is gone|shortened or replaced"):
        async with job:
            source.add(1)
            await until(lambda: published(job) == 1)
            ACCIDENTS[accident](tmp_path / "out")
            source.add(2)
            await job.wait()
    assert published(job) == 1


@pytest.mark.parametrize("accident", ACCIDENTS)
@pytest.mark.parametrize("kind", SINKS)
async def test_a_commit_that_is_under_way_fails(tmp_path, kind, accident):
    def batches():
        yield [sink.encode({"n": 1})]
        ACCIDENTS[accident](tmp_path / "out")
        yield [sink.encode({"n": 2})]

    sink = SINKS[kind](tmp_path / "out")
    position = await sink.open(SimpleNamespace(position=None, checkpointing=False))
    with pytest.raises(ConnectorError, match="while it was being written"):
        await sink.commit(SimpleNamespace(position=position, batches=batches))
    await sink.close()


@pytest.mark.parametrize("kind", SINKS)
@pytest.mark.parametrize("accident", [None, "deleted", "folder moved"])
async def test_with_no_further_record_the_end_of_the_job_says_so(tmp_path, kind, accident, caplog):
    job, source = writing(SINKS[kind](tmp_path / "out"))
    async with job:
        source.add(1, 2)
        await until(lambda: published(job) == 2)
        if accident:
            ACCIDENTS[accident](tmp_path / "out")
    assert ("was removed or moved while the job ran" in caplog.text) == bool(accident)
