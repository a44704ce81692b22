import pytest

from flowlet import Checkpoints, Chunk, Flow, Job, Source, StepError
from flowlet.connectors.memory import IterableSource
from tests.helpers import Gated, crash, least_when_full, until

from .flows import collect, start, through


@pytest.mark.parametrize("size", [0, 1, 3000])
@pytest.mark.parametrize("form", [list, iter, lambda items: (n for n in items)], ids=["list", "iterator", "generator"])
async def test_an_iterable_is_read_in_order(form, size):
    assert await through(form(range(size)), lambda s: s) == list(range(size))


async def test_a_generator_that_raises_fails_its_step():
    with pytest.raises(StepError, match="'source-1' failed: ZeroDivisionError"):
        await through((1 / n for n in (2, 1, 0)), lambda s: s)


async def test_a_spent_generator_is_not_taken_for_an_empty_one():
    flow, stream = start(n for n in range(3))
    collect(stream)
    await flow.run()
    with pytest.raises(StepError, match="cannot repeat"):
        await flow.run()


async def checkpoint_partway(items, directory):
    flow, stream = start(items)
    stream.sink(sink := Gated())
    async with Job(flow, checkpoints=Checkpoints(directory), batch_size=4, capacity=8) as job:
        await until(lambda: sink.calls and job.metrics().steps["sink-1"].queued >= least_when_full(8, 4))
        await job.checkpoint()
        await crash(job)


@pytest.mark.parametrize("form", [list, iter])
async def test_an_iterable_resumes_by_position(form, tmp_path):
    await checkpoint_partway(form(range(100)), tmp_path)
    out = await through(form(range(100, 200)), lambda s: s, checkpoints=Checkpoints(tmp_path))
    read = sum(n < 100 for n in out)
    assert least_when_full(8, 4) <= read < 100
    assert out == [*range(read), *range(100 + read, 200)]


async def test_an_iterable_that_has_shrunk_below_the_checkpoint_is_refused(tmp_path):
    await checkpoint_partway(range(100), tmp_path)
    with pytest.raises(StepError, match="the iterable now has 2"):
        await through(range(2), lambda s: s, checkpoints=Checkpoints(tmp_path))


async def test_a_preloaded_source_is_read_before_the_others():
    flow, live = start(["live"] * 10)
    out = collect(live.union(flow.source(IterableSource(["rule"] * 500), preload=True)))
    await flow.run(batch_size=8)
    assert out == ["rule"] * 500 + ["live"] * 10


async def run_source(read):
    flow = Flow("test")
    collect(flow.source(type("Broken", (Source,), {"read": read})()))
    await flow.run()


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (None, "must yield Chunks, not NoneType"),
        ([1], "must yield Chunks, not list"),
        (Chunk("text"), "records must be a list, not str"),
        (Chunk([1, 2], timestamps=[1]), "2 records but 1 timestamps"),
        (Chunk([], watermark_ms=1.5), "watermark_ms must be an int"),
    ],
)
async def test_a_bad_chunk_fails_the_source(chunk, message):
    async def read(self, context):
        yield chunk

    with pytest.raises(StepError, match=f"'source-1'.*{message}"):
        await run_source(read)


async def test_read_must_be_a_generator():
    async def read(self, context):
        return [Chunk([1])]

    with pytest.raises(StepError, match="must be an async generator"):
        await run_source(read)
