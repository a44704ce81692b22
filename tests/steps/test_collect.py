"""collect runs a part of a flow, and leaves no trace."""

import asyncio
from contextlib import asynccontextmanager
from itertools import count

import pytest

from flowlet import Chunk, Flow, FlowError, IngestionTime, Job, JobError, SideOutput, Source, StepError, agg, windows
from flowlet.connectors.app import Inbox
from flowlet.connectors.files import JsonLinesSink
from flowlet.connectors.memory import Concat, IterableSource, ListSink
from tests.helpers import Scripted, read_json_lines, until
from tests.process.flows import function


class Endless(Source):
    """Like a broker's, it commits as it goes if the job takes no checkpoints."""

    def __init__(self):
        self.calls = []

    async def open(self, context):
        self.calls.append("open")

    async def read(self, context):
        for n in count():
            yield Chunk([n], n)
            if not context.checkpointing:
                await self.commit(context.positions)

    async def commit(self, positions):
        self.calls.append("commit")

    async def close(self):
        self.calls.append("close")


async def test_only_what_is_upstream_runs_and_the_flow_stays_as_it_was(tmp_path):
    flow, calls, other = Flow("test"), [], Scripted()

    @asynccontextmanager
    async def factor():
        calls.append("entered")
        yield 10
        calls.append("left")

    resource = flow.resource(factor)
    numbers = flow.source(IterableSource([1, 2, 3]))
    tens = numbers.map(lambda n: n * resource.value)
    tens.union(flow.source(other)).sink(JsonLinesSink(tmp_path / "out"))
    numbers.for_each(calls.append)
    names = [node.name for node in flow._graph.nodes]
    assert await tens.collect() == await tens.collect(5) == [10, 20, 30]
    assert await tens.collect(0) == []
    assert calls == ["entered", "left"] * 2 and other.context is None and not list(tmp_path.iterdir())
    assert names == [node.name for node in flow._graph.nodes]
    other.end()
    await flow.run()
    assert read_json_lines(tmp_path / "out") == [10, 20, 30]


@pytest.mark.parametrize("wrap", [lambda source: source, lambda source: Concat(IterableSource([]), source)])
async def test_a_limit_ends_an_endless_source_which_commits_nothing(wrap, caplog):
    async def stuck_from_three(n):
        await (asyncio.Future() if n >= 3 else asyncio.sleep(0))
        return n

    tasks, source = asyncio.all_tasks(), Endless()
    assert await Flow("test").source(wrap(source)).map_async(stuck_from_three).collect(limit=3) == [0, 1, 2]
    assert source.calls == ["open", "close"] and asyncio.all_tasks() == tasks and not caplog.records


async def test_a_cancelled_collect_closes_its_source():
    stream = Flow("test").source(source := Endless()).filter(lambda n: n < 1)
    task = asyncio.create_task(stream.collect())
    await until(lambda: source.calls)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert source.calls == ["open", "close"] and await stream.collect(1) == [0]


async def test_it_raises_the_failure_of_the_job():
    with pytest.raises(StepError, match="'parse'") as caught:
        await Flow("test").source(IterableSource(["1", "x"])).map(int, name="parse").collect()
    assert caught.value.record == "x"


async def test_dead_letters_are_made_only_for_those_who_collect_them():
    flow, written = Flow("test", on_error="dead_letter"), []
    numbers = flow.source(IterableSource(["1", "x"])).map(int)
    numbers.for_each(written.append)
    assert await numbers.collect() == [1]
    flow.dead_letters.for_each(written.append)
    assert await numbers.collect() == [1]
    assert await flow.dead_letters.map("record").collect() == ["x"] and not written
    assert await Flow("without sources").dead_letters.collect() == []


async def test_side_outputs_branches_and_tables_need_no_other_consumer():
    side = SideOutput("side")
    keyed = Flow("test").source(IterableSource([1, 2, 1])).key_by(int)
    processed = keyed.process(function(lambda n, ctx: ctx.emit(n, to=side if n > 1 else None)))
    assert (await processed.collect(), await processed.side_output(side).collect()) == ([1, 1], [2])
    assert await keyed.split(str, ["1", "2"])["2"].collect() == [2]
    assert {each.key: each.new for each in await keyed.aggregate(agg.Count()).changes().collect()} == {1: 2, 2: 1}


async def test_a_source_is_read_by_a_job_or_a_collect_but_not_by_both():
    flow, source = Flow("test"), Scripted()
    (stream := flow.source(source, name="in")).sink(sink := ListSink())
    async with Job(flow):
        with pytest.raises(JobError, match="step 'in', because a job or another collect is reading its Scripted"):
            await stream.collect(1)
        source.add(1)
        await until(lambda: sink.items)
    source.context, task = None, asyncio.create_task(stream.collect(2))
    await until(lambda: source.context)
    with pytest.raises(StepError, match="a collect is reading this source"):
        await flow.run()
    source.add(2)
    assert await task == [1, 2]


async def test_mistakes_are_named():
    for source in (Inbox(), Concat(IterableSource([1]), Inbox())):
        with pytest.raises(FlowError, match="step 'in', because it would lose the records that are sent to its Inbox"):
            await Flow("test").source(source, name="in").collect(1)
    stream = Flow("test").source(IterableSource([]), time=IngestionTime())
    for limit in (-1, 1.5, True):
        with pytest.raises(FlowError, match="collect's limit must be a whole number of at least 0"):
            await stream.collect(limit)
    with pytest.raises(FlowError, match="a window that has no aggregate"):
        await stream.window(windows.Tumbling(1)).late.collect()
