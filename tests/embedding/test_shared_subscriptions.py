"""Watches and subscriptions in the processes of a shared job."""

import pytest

from flowlet.connectors.app import FeedOverflow
from flowlet.job.job import control_of
from tests.embedding.shop import order, sharing
from tests.embedding.test_shared import relay_of
from tests.helpers import crash, until


async def test_a_watch_and_a_subscription_outlast_the_process_that_ran_the_job(tmp_path):
    async with sharing(tmp_path, 3) as (first, *others):
        watches = [shop.totals.watch("ann") for shop in others]
        lossy = [shop.feed.subscribe(key="ann") for shop in others]
        lossless = others[0].feed.subscribe(when_full="block")
        for total in (1, 2):
            for shop in others:
                await shop.inbox.send(order((total, id(shop)), "bob"))
            await others[0].inbox.send(order(total))
            assert [await anext(each) for each in watches] == [total, total]
            assert [await anext(each) for each in lossy] == [order(total)] * 2
            await others[0].job.checkpoint()  # Or the records could come again.
            await crash(first.job)
        with pytest.raises(FeedOverflow, match="moved to another process"):
            _ = [record async for record in lossless]
    assert [[item async for item in each] for each in (*watches, *lossy)] == [[]] * 4


async def test_only_the_wanted_keys_cross_and_each_record_only_once(tmp_path):
    async with sharing(tmp_path) as (first, second):
        anns, bob = [second.feed.subscribe(key="ann") for _ in range(50)], second.feed.subscribe(key="bob")
        await second.inbox.send_many([order(1), order(2, "eve"), order(3, "bob")])
        assert ([await anext(each) for each in anns], await anext(bob)) == ([order(1)] * 50, order(3, "bob"))
        assert [len(relay_of(first, key)) for key in ("ann", "bob", "eve", None)] == [1, 1, 0, 0]
        async with second.feed.subscribe() as everything:
            await second.inbox.send_many([order(4, "eve"), order(5, "bob")])
            assert [(await anext(each))["id"] for each in (everything, everything, bob)] == [4, 5, 5]
        del anns
        await second.inbox.send_many([order(6), order(7, "bob")])
        assert (await anext(bob))["id"] == 7
        await until(lambda: list(first.feed._audiences) == ["bob"])


async def test_a_blocking_subscriber_in_a_follower_loses_nothing(tmp_path):
    async with sharing(tmp_path) as (first, second), second.feed.subscribe(buffer=10, when_full="block") as records:
        await second.inbox.send_many(map(order, range(20_000)))
        await until(lambda: first.feed._full)
        assert [(await anext(records))["id"] for _ in range(20_000)] == list(range(20_000))


async def test_a_subscriber_that_came_between_two_connections_is_told_of_the_gap(tmp_path):
    async with sharing(tmp_path) as (first, second):
        way = control_of(second.job).link
        way.connection.caller._wire.reading.cancel()
        await way.changes.until(lambda: way.connection is None)
        lossless = second.feed.subscribe(when_full="block")
        await first.inbox.send(order(1), durable=False)
        await second.inbox.send(order(2))
        with pytest.raises(FeedOverflow, match="subscribe again"):
            await anext(lossless)
