import asyncio

import pytest

from flowlet import CheckpointError, Checkpoints, ConnectorError, Flow, FlowError, Job, Restart
from flowlet.connectors.app import Inbox, InboxClosed, InboxFull, InboxUnconfirmed, NoReply, Replies
from flowlet.embedding import intake
from flowlet.job.job import supervisor_of
from flowlet.testing.clock import VirtualClock
from tests.checkpoints.parts import at_rest
from tests.embedding.parts import around_writes, fill, leaving_nothing
from tests.embedding.shop import Gate, Shop, order
from tests.helpers import crash, rounds, until


async def test_a_question_and_its_answer_share_one_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(intake, "_SHARED_CHECKPOINT_SECONDS", 60)
    shop = Shop(tmp_path)
    async with leaving_nothing(tmp_path), shop.job:
        assert [await shop.ask(id) for id in "abc"] == [1, 2, 3]
        assert shop.checkpoints == 3


async def test_a_repeated_question_gets_the_same_answer_also_after_a_crash(tmp_path):
    shop = Shop(tmp_path)
    async with shop.job:
        await shop.inbox.send(order("sent"))
        assert await asyncio.gather(*(shop.ask(id) for id in "abab")) == [2, 3, 2, 3]
        await crash(shop.job)
    async with shop.job:
        assert [await shop.ask(id, amount=50) for id in ("b", "a", "sent")] == [3, 2, 1]
        assert await shop.total() == 3


async def test_only_the_first_of_several_answers_counts(tmp_path):
    shop = Shop(tmp_path, lambda stream: stream.flat_map(lambda record: [record, record]))
    async with shop.job:
        assert [await shop.ask(id) for id in "aab"] == [1, 1, 3]


@pytest.mark.parametrize("durable", [True, False])
async def test_without_ids_each_question_counts_and_no_answer_is_kept(tmp_path, durable):
    shop = Shop(tmp_path if durable else None, inbox=Inbox())
    async with shop.job:
        assert [await shop.ask("a") for _ in range(3)] == [1, 2, 3]
        assert shop.keys("replies") == 0


async def test_an_answer_goes_with_its_question(tmp_path):
    shop, clock = Shop(tmp_path, inbox=Inbox(id="id", remember=10)), VirtualClock()
    supervisor_of(shop.job).environment.put_under_test(clock)
    async with shop.job:
        await clock.advance(500, rounds)
        assert await shop.ask("a") == 1
        await clock.advance(10_000, rounds)  # Both have expired, and neither has been removed.
        assert [await shop.ask("a"), await shop.ask("a")] == [2, 2]
        await clock.advance(11_000, rounds)
        await until(lambda: shop.keys("orders") == shop.keys("replies") == 0)


async def test_no_reply_means_that_the_record_counts_and_its_answer_can_be_fetched_later(tmp_path):
    gate = Gate()
    shop = Shop(tmp_path, gate)
    async with shop.job:
        with pytest.raises(NoReply, match=r"the record counts.*within 0 s"):
            await shop.ask("a", timeout=0)
        await crash(shop.job)
    gate.open.set()
    async with shop.job:
        assert (await shop.total(), await shop.ask("a"), await shop.total()) == (1, 1, 1)


async def test_a_question_without_credit_is_not_accepted(tmp_path):
    gate = Gate()
    shop = Shop(tmp_path, gate, capacity=8, batch_size=4)
    async with shop.job:
        accepted = await fill(shop.job, shop.inbox, map(order, range(10**6)))
        with pytest.raises(InboxFull):
            await shop.ask("a", timeout=0.01)
        gate.open.set()
        assert await shop.total() == len(accepted)


async def test_an_answer_is_withheld_until_it_is_durable(tmp_path, monkeypatch):
    shop, failures = Shop(tmp_path, inbox=Inbox(id="id", confirm_timeout=0.05)), []

    async def failing(write):
        failures.append(1)
        raise CheckpointError("the disk is full")

    async with shop.job:
        with around_writes(monkeypatch, failing), pytest.raises(InboxUnconfirmed):
            await shop.ask("a")
        assert failures
        await shop.job.checkpoint()
        await rounds()
        assert await shop.ask("a") == 1


async def test_an_answer_that_a_restart_takes_back_is_never_given(tmp_path):
    amounts = iter([10, 20])

    def fail_once(record):
        if record["amount"] == 10:
            raise OSError
        return record

    def through(stream):
        priced = stream.map(lambda record: record | {"amount": next(amounts)})
        priced.key_by("id").stateful_map(lambda _, r: (None, r)).map(fail_once).for_each(bool)
        return priced

    shop = Shop(tmp_path, through, restart=Restart(5, backoff=0))
    async with shop.job:
        assert await shop.ask("a") == await shop.total() == 20


async def test_a_stop_answers_the_questions_that_it_can_and_tells_the_others(tmp_path):
    gate = Gate()
    shop = Shop(tmp_path, lambda stream: gate(stream).filter(lambda record: record["id"] != "lost"))
    async with leaving_nothing(tmp_path), shop.job:
        asking = asyncio.gather(shop.ask("a"), shop.ask("lost"), return_exceptions=True)
        await until(lambda: gate.arrived == 2)
        stopping = asyncio.create_task(shop.job.stop())
        await rounds()
        gate.open.set()
        await stopping
        answered, unanswered = await asking
    assert (answered, type(unanswered), "before the job ended" in str(unanswered)) == (1, NoReply, True)


async def test_a_cancelled_question_leaves_nothing(tmp_path):
    gate = Gate()
    shop = Shop(tmp_path, gate)
    async with shop.job:
        asking = asyncio.create_task(shop.ask("a"))
        await at_rest(shop.job)
        asking.cancel()
        await asyncio.wait([asking])
        gate.open.set()
        assert shop.replies._questions.waiting == {}


async def test_mistakes_with_replies_are_named(tmp_path):
    shop = Shop(tmp_path)
    async with shop.job:
        with pytest.raises(ConnectorError, match="no sink of a running job"):
            await shop.inbox.ask(order(1), Replies("id"))
        with pytest.raises(FlowError, match="ask needs the Replies"):
            await shop.inbox.ask(order(1), shop.feed)
        assert await shop.total() is None
    with pytest.raises(FlowError, match="remove parallelism"):
        Flow("x").source(Inbox()).sink(Replies("id"), parallelism=2)


async def test_an_answer_from_elsewhere_does_not_confirm_a_question_that_the_job_has_not_taken(tmp_path):
    flow, asked, other, replies, gate = Flow("two"), Inbox(id="id"), Inbox(), Replies("id"), Gate()
    gate(flow.source(asked)).union(flow.source(other)).sink(replies)
    async with Job(flow, checkpoints=Checkpoints(tmp_path), capacity=8, batch_size=4) as job:
        await fill(job, asked, map(order, range(10**6)))
        asking = asyncio.create_task(asked.ask(order("a"), replies, timeout=60))
        await rounds()
        await other.send(order("a"))
        await at_rest(job)
        await job.checkpoint()
        stopping = asyncio.create_task(job.stop())
        await rounds()
        gate.open.set()
        with pytest.raises(InboxClosed, match="not accepted"):
            await asking
        await stopping
