import asyncio
import io
import threading
from itertools import count

import pytest

from flowlet import Checkpoints, Flow, FlowError, Job, Restart, StepError
from flowlet.connectors.app import Feed, Inbox
from flowlet.connectors.memory import AsyncIterableSource, IterableSource, ListSink, PrintSink
from flowlet.testing import check_sink, check_source
from tests.helpers import Gated, until, until_still


def copying(source, sink, state=None, **options):
    flow = Flow("copying")
    flow.source(source, name="in").sink(sink, name="out")
    return Job(flow, checkpoints=state and Checkpoints(state, interval=None), **options)


async def finish(job):
    async with job:
        await job.wait()


async def each_of(queue):
    while True:
        yield await queue.get()


async def test_an_iterable_source_is_exactly_once():
    items = []
    await check_source(lambda: IterableSource(items), add=items.extend, guarantee="exactly_once", bounded=True)


async def test_a_list_sink_is_at_least_once():
    sink = ListSink()
    await check_sink(lambda: sink, read=lambda: sink.items, guarantee="at_least_once")


async def test_an_inbox_loses_only_what_no_checkpoint_has():
    inbox = Inbox()

    def add(records):
        return asyncio.gather(*(inbox.send(record, durable=False) for record in records))

    await check_source(lambda: inbox, add=add, guarantee="not_resumable")


async def test_a_feed_is_at_least_once_for_a_subscriber_that_stays():
    subscribers, seen = [], []

    async def follow(subscription):
        async for record in subscription:
            seen.append(record)

    def make():
        feed = Feed(when_full="block")
        subscribers.append(asyncio.create_task(follow(feed.subscribe())))
        return feed

    await check_sink(make, read=lambda: seen, guarantee="at_least_once")
    await asyncio.gather(*subscribers)


async def test_an_async_iterable_loses_only_what_no_checkpoint_has():
    queue = asyncio.Queue()

    def add(records):
        for record in records:
            queue.put_nowait(record)

    await check_source(
        lambda: AsyncIterableSource(lambda: each_of(queue)),
        add=add,
        guarantee="not_resumable",
        broken=lambda: AsyncIterableSource(lambda: asyncio.sleep(0)),
    )


async def test_items_that_are_ready_move_together_and_a_lone_one_does_not_wait():
    queue, sink = asyncio.Queue(), ListSink()
    source = AsyncIterableSource(each_of(queue))
    sizes, read = [], source.read

    async def measured(context):
        async for chunk in read(context):
            sizes.append(len(chunk.records))
            yield chunk

    source.read = measured
    async with copying(source, sink):
        queue.put_nowait("alone")
        await until(lambda: sink.items == ["alone"])
        for number in range(5000):
            queue.put_nowait(number)
        await until(lambda: len(sink.items) == 5001)
    assert sink.items[1:] == list(range(5000))
    assert len(sizes) < 500


async def test_an_endless_iterator_is_held_back_and_a_stop_loses_none_of_its_items(tmp_path):
    numbers, taken, closed = count(), [], []

    async def items():
        try:
            while True:
                await asyncio.sleep(0)
                taken.append(next(numbers))
                yield taken[-1]
        finally:
            closed.append(True)

    async with copying(AsyncIterableSource(items), Gated(), tmp_path, batch_size=8, capacity=8) as job:
        before = await until_still(lambda: len(taken))
        await job.stop(timeout=0)
    assert 0 < before < 50 and closed == [True]
    async with copying(AsyncIterableSource(items), sink := ListSink(), tmp_path):
        await until(lambda: len(sink.items) > before + 10)
    assert sink.items == list(range(len(sink.items)))


async def test_an_iterator_may_use_timeouts_and_its_end_finishes_the_job():
    async def items():
        for number in range(3):
            try:
                async with asyncio.timeout(0.001):
                    await asyncio.Event().wait()
            except TimeoutError:
                yield number

    await finish(job := copying(AsyncIterableSource(items), sink := ListSink()))
    assert (sink.items, job.status) == ([0, 1, 2], "finished")


async def test_after_an_error_a_function_is_called_again_and_a_closed_generator_is_refused(tmp_path):
    calls = []

    async def items():
        calls.append(True)
        if len(calls) % 2:
            raise OSError("the line is down")
        yield "again"

    restart = Restart(1, backoff=0)
    await finish(copying(AsyncIterableSource(items), sink := ListSink(), tmp_path / "a", restart=restart))
    assert sink.items == ["again"]
    with pytest.raises(StepError, match="give it the function that makes the generator"):
        await finish(copying(AsyncIterableSource(items()), ListSink(), tmp_path / "b", restart=restart))


def test_each_iterable_source_points_to_the_other():
    with pytest.raises(FlowError, match="use IterableSource"):
        AsyncIterableSource([1])
    with pytest.raises(FlowError, match="use AsyncIterableSource"):
        IterableSource(each_of(None))


async def test_print_sink_prints_a_line_for_each_record(capsys):
    await finish(copying(IterableSource([{"a": 1}, "two"]), PrintSink()))
    assert capsys.readouterr().out == "{'a': 1}\ntwo\n"


async def test_print_sink_is_at_least_once():
    file = io.StringIO()
    await check_sink(
        lambda: PrintSink("<{}>".format, file=file),
        read=lambda: [int(line.strip("<>")) for line in file.getvalue().splitlines()],
        record=int,
        guarantee="at_least_once",
    )


async def test_a_full_pipe_does_not_keep_a_printing_job_from_stopping():
    entered, room = threading.Event(), threading.Event()

    class Full(io.StringIO):
        def write(self, text):
            entered.set()
            room.wait()

    try:
        async with copying(IterableSource([1]), PrintSink(file=Full())) as job:
            await until(entered.is_set)
            await job.stop(timeout=0)
        assert job.status == "stopped"
    finally:
        room.set()
