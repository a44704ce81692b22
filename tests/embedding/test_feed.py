import asyncio
import gc

import pytest

from flowlet import Checkpoints, FlowError, Job, StepError
from flowlet.connectors.app import Feed, FeedOverflow
from flowlet.connectors.memory import IterableSource
from tests.checkpoints.parts import piped
from tests.embedding.parts import Service, failing_on
from tests.helpers import Scripted, rounds, until_still

NUMBERS = list(range(1000))


def feeding(feed):
    return piped(IterableSource(NUMBERS), feed)


async def read(subscription):
    return [record async for record in subscription]


async def test_every_subscriber_that_keeps_up_gets_every_record_even_from_batches_above_its_buffer():
    feed = Feed(buffer=3)
    readers = [asyncio.create_task(read(feed.subscribe())) for _ in range(300)]
    await feeding(feed).run()
    assert await asyncio.gather(*readers) == [NUMBERS] * 300


async def test_a_subscriber_gets_only_what_follows_its_subscription():
    service = Service(None)
    early = service.feed.subscribe()
    async with service.job:
        await service.inbox.send("a", durable=False)
        assert await anext(early) == "a"
        late = service.feed.subscribe()
        await service.inbox.send("b", durable=False)
    assert (await read(late), await read(service.feed.subscribe())) == (["b"], [])


async def test_by_default_a_slow_subscriber_loses_the_oldest_and_stalls_nothing():
    feed = Feed()
    slow = feed.subscribe(buffer=10)
    await feeding(feed).run()
    assert (await read(slow), slow.dropped) == (NUMBERS[-10:], 990)


async def test_a_subscriber_that_is_disconnected_reads_what_fitted_and_is_then_told():
    feed = Feed(buffer=10, when_full="disconnect")
    slow = feed.subscribe()
    await feeding(feed).run()
    assert [await anext(slow) for _ in range(10)] == NUMBERS[:10]
    with pytest.raises(FeedOverflow, match="10 records behind"):
        await anext(slow)


async def test_a_blocking_subscriber_holds_up_the_job_and_loses_nothing():
    feed = Feed()
    slow = feed.subscribe(buffer=5, when_full="block")
    async with Job(feeding(feed), batch_size=4, capacity=8) as job:
        await until_still(lambda: job.status)
        assert job.status == "running"
        assert await read(slow) == NUMBERS


@pytest.mark.parametrize("leave", [lambda held: held[0].close(), list.clear], ids=["closed", "dropped"])
async def test_a_blocking_subscriber_that_goes_away_frees_the_job(leave):
    feed = Feed()
    held = [feed.subscribe(buffer=1, when_full="block")]
    async with Job(feeding(feed), batch_size=4) as job:
        await rounds(100)
        leave(held)
        await job.wait()
    assert job.status == "finished"


async def test_subscribers_that_go_away_leave_nothing():
    feed = Feed()
    async with Job(piped(Scripted(), feed)):
        reader = asyncio.create_task(read(feed.subscribe()))
        async with feed.subscribe() as closed:
            feed.subscribe()
            await rounds(1)
            assert feed.subscribers == 2
        reader.cancel()
        await asyncio.wait([reader])
        del reader
        await rounds(1)
        gc.collect()
        assert (feed.subscribers, await read(closed)) == (0, [])


async def test_subscriptions_end_when_the_job_fails():
    service = Service(None, failing_on("bad"))
    reader = asyncio.create_task(read(service.feed.subscribe()))
    with pytest.raises(StepError):
        async with service.job:
            await service.inbox.send("bad", durable=False)
            assert await reader == []


async def test_subscriptions_end_when_the_job_never_opens_the_feed(tmp_path):
    class Unreachable(Scripted):
        async def open(self, context):
            raise OSError("refused")

    feed = Feed()
    waiting = feed.subscribe()
    with pytest.raises(StepError):
        await piped(Unreachable(), feed).run()
    assert await read(waiting) == []

    for expected in NUMBERS, []:  # The second job has already finished.
        feed = Feed()
        waiting = feed.subscribe()
        await feeding(feed).run(checkpoints=Checkpoints(tmp_path))
        assert await read(waiting) == expected


async def test_a_feed_of_two_jobs_lasts_until_both_have_ended():
    feed, source = Feed(), Scripted()
    reader = asyncio.create_task(read(feed.subscribe()))
    async with Job(piped(source, feed)) as job:
        await feeding(feed).run()
        source.add("last")
        source.end()
        await job.wait()
    assert await reader == [*NUMBERS, "last"]


@pytest.mark.parametrize("options", [{"buffer": 0}, {"buffer": 1.5}, {"when_full": "drop"}, {"when_full": ""}])
def test_bad_options_are_refused(options):
    for make in Feed, Feed().subscribe:
        with pytest.raises(FlowError, match=next(iter(options))):
            make(**options)


async def test_a_keyed_subscriber_gets_only_its_key_and_a_record_without_one_fails_nothing(caplog):
    feed = Feed(key="user")
    ann, bob, everyone = feed.subscribe(key="ann"), feed.subscribe(key="bob", buffer=1), feed.subscribe()
    records = [{"user": "ann"}, {"user": "bob", "n": 1}, {}, {"user": []}, {"user": None}, {"user": "bob", "n": 2}]
    await feed.write(records)
    assert [await anext(ann), await anext(bob), bob.dropped] == [records[0], records[5], 1]
    assert [await anext(everyone) for _ in records] == records
    assert (len(ann._records), len(everyone._records), caplog.text.count("has no key")) == (0, 0, 1)
    ann.close()
    del bob, everyone
    assert (feed.subscribers, len(feed._audiences)) == (0, 0)


def test_a_key_needs_a_keyed_feed():
    with pytest.raises(FlowError, match=r"use Feed\(key=\)"):
        Feed().subscribe(key="ann")
    with pytest.raises(FlowError, match="no such key"):
        Feed(key="user").subscribe(key=[])
