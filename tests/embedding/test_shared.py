"""Each Shop stands for a process. The lock and the socket are real, and test_servers.py has real processes."""

import asyncio
import re
import shutil
import socket
import stat
from contextlib import nullcontext

import httpx
import pytest

from flowlet import Checkpoints, ConnectorError, Flow, FlowError, Job, JobError, StateError, StepError
from flowlet.cluster import Cluster
from flowlet.connectors.app import Inbox, InboxClosed, InboxFull, InboxUnconfirmed
from flowlet.connectors.memory import Concat, IterableSource, ListSink
from flowlet.core import sockets
from flowlet.job.job import control_of
from flowlet.job.sharing import link, mirror, service, shared_job
from flowlet.observe.process import ProcessFacts
from flowlet.web import dashboard
from tests.embedding.parts import around_writes, leaving_nothing
from tests.embedding.shop import Gate, Shop, order, sharing
from tests.helpers import rounds, until
from tests.web.parts import client_of


def runs(shop):
    return control_of(shop.job).link.ends_here


def relay_of(shop, key):
    return [each for each in shop.feed._audiences.get(key, ()) if each not in shop.feed._subscriptions]


@pytest.mark.parametrize("folder", ["state", "long" * 60])
async def test_every_call_of_a_follower_reaches_the_job(tmp_path, folder):
    async with leaving_nothing(tmp_path), sharing(tmp_path / folder) as (first, second):
        assert (runs(first), runs(second), second.job.status) == (True, False, "running")
        await first.inbox.send(order(1))
        await second.inbox.send(order(1))
        await second.inbox.send_many([order(2, "bob"), order(3, ts=1000)], durable=False)
        assert [await second.ask(4, ts=1000), await first.ask(4), await second.total()] == [3, 3, 3]
        assert {key: total async for key, total in second.totals.items(fresh=True)} == {"ann": 3, "bob": 1}
        assert await second.seconds.windows("ann") == [(0, 1)]
        assert (await second.job.checkpoint()).id == first.job.metrics().checkpoints.last.id
        await second.job.savepoint(tmp_path / "savepoint")
        with pytest.raises(ConnectorError, match="id is None"):
            await second.inbox.send(order(None))
        assert stat.S_IMODE((tmp_path / folder / "shared").stat().st_mode) == 0o700
    shutil.copytree(tmp_path / folder, tmp_path / "copy")
    shop = Shop(tmp_path / "restored", from_savepoint=tmp_path / "savepoint")
    async with shop.job:
        assert await shop.total() == 3


@pytest.mark.parametrize("has_ids", [True, False])
async def test_senders_go_through_one_hand_over_after_another_without_an_error(tmp_path, has_ids):
    def make(directory, **options):
        return Shop(directory, inbox=Inbox(id="id" if has_ids else None), **options)

    async def sender(user):
        sent = 0
        while not done:
            await last.inbox.send(order((user, sent), user))
            sent += 1
            assert await last.total(user) == sent

    async with sharing(tmp_path, 4, make) as (*others, last):
        done, senders = False, asyncio.gather(*map(sender, "abcdefgh"))
        while not runs(last):
            await asyncio.sleep(0.02)
            for shop in filter(runs, others):
                await shop.job.stop()
        done = True
        await senders


@pytest.mark.parametrize(("id", "remember", "safe"), [("id", 60, True), (None, 60, False), ("id", 0.01, False)])
async def test_a_lost_reply_is_made_good_only_while_its_id_is_remembered(tmp_path, monkeypatch, id, remember, safe):
    async def cut_the_connection(write):
        await write()
        control_of(second.job).link.connection.caller._wire.reading.cancel()

    def make(directory, **options):
        return Shop(directory, inbox=Inbox(id=id, remember=remember), **options)

    async with sharing(tmp_path, 2, make) as (first, second):
        with around_writes(monkeypatch, cut_the_connection):
            sending = asyncio.create_task(second.inbox.send(order(1)))
            await until(lambda: first.checkpoints == 1)
        with nullcontext() if safe else pytest.raises(InboxUnconfirmed, match=r"has gone|reply was lost"):
            await sending
        assert await second.total() == 1


async def test_a_busy_job_is_full_and_a_cancelled_sender_leaves_its_line(tmp_path):
    gate = Gate()
    async with sharing(tmp_path, through=gate, capacity=8, batch_size=4) as (first, second):
        await second.inbox.send_many(map(order, range(500)))
        with pytest.raises(InboxFull):
            await second.inbox.send(order("full"), timeout=0.01)
        waiting, line = asyncio.create_task(second.inbox.send(order("gone"))), first.inbox._intake._line
        await until(lambda: len(line) == 1)
        waiting.cancel()
        await until(lambda: len(line) == 0)
        gate.open.set()
        assert await second.total() == 500


async def test_sends_that_travel_together_fail_and_are_cancelled_one_by_one(tmp_path):
    async with sharing(tmp_path) as (_, second):
        users = ["ann", "cancelled", "bad", "bob"]
        sends = [asyncio.create_task(second.inbox.send(order(None if user == "bad" else user, user))) for user in users]
        await asyncio.sleep(0)
        sends[1].cancel()
        outcomes = await asyncio.gather(*sends, return_exceptions=True)
        assert list(map(type, outcomes)) == [type(None), asyncio.CancelledError, ConnectorError, type(None)]
        sending = asyncio.create_task(second.inbox.send(order("last")))
        await asyncio.sleep(0)
        await second.inbox.close()
        await sending
        assert (await second.total("ann"), await second.total("bob"), await second.total("bad")) == (2, 1, None)


async def test_a_job_that_is_not_shared_is_waited_for_and_calls_are_refused_meanwhile(tmp_path, monkeypatch):
    old, new = Shop(tmp_path), Shop(tmp_path, shared=True)
    async with old.job, new.job:
        assert new.job.status == "starting"
        with pytest.raises(InboxClosed, match=r"not accepted.*within 0.05 s.*as a shared job"):
            await new.inbox.send(order(1), timeout=0.05)
        monkeypatch.setattr(link, "PATIENCE_SECONDS", 0.05)
        with pytest.raises(JobError, match="could not be reached"):
            await new.total()
        monkeypatch.undo()
        sending = asyncio.create_task(new.inbox.send(order(1)))
        await old.job.stop()
        await sending
        assert await new.total() == 1


async def test_a_second_job_that_is_not_shared_is_told_of_shared(tmp_path):
    async with sharing(tmp_path, 1):
        with pytest.raises(StateError, match="shared=True"):
            await Shop(tmp_path).job.__aenter__()


async def test_another_version_of_the_protocol_is_named_and_gets_no_call(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "VERSION", 99)
    async with sharing(tmp_path) as (first, second):
        with pytest.raises(InboxClosed, match="version 99 of the protocol"):
            await second.inbox.send(order(1), timeout=0.01)
        await first.job.stop()
        assert await second.ask(2) == 1


async def test_a_newer_flow_waits_with_its_new_steps_until_it_takes_over(tmp_path):
    old, new, extra = Shop(tmp_path, shared=True), Shop(None), Inbox()
    new.flow.source(extra, name="extra").sink(sink := ListSink(), name="extra out")
    job = Job(new.flow, checkpoints=Checkpoints(tmp_path), shared=True)
    async with old.job, job:
        await new.inbox.send(order(1))
        with pytest.raises(InboxClosed, match="no inbox 'extra'"):
            await extra.send(1)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(dashboard(job)), base_url="http://localhost") as web:
            assert (await web.get("/api/jobs/shop")).status_code == 200
        await old.job.stop()
        await extra.send(2)
        assert await job.table("totals").get("ann") == 1
    assert sink.items == [2]


async def test_a_process_whose_job_fails_follows_the_next_and_fails_with_the_last(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_job, "_SUCCESSOR_SECONDS", 0.15)

    def through(stream):
        return stream.map(lambda record: record if record["id"] != "bad" else 1 / 0)

    async with sharing(tmp_path, through=through) as (first, second):
        await first.inbox.send(order("bad"), durable=False)
        await until(lambda: runs(second))
        assert (await first.ask(1), first.job.status) == (1, "running")
        await first.inbox.send(order("bad"), durable=False)
        for shop in (first, second):
            with pytest.raises(StepError, match="ZeroDivisionError"):
                await shop.job.wait()
        with pytest.raises(InboxClosed, match="has failed"):
            await first.inbox.send(order(2))


async def test_a_first_start_that_fails_is_raised_and_frees_the_directory(tmp_path):
    async with leaving_nothing(tmp_path):
        with pytest.raises(StateError, match="must_exist"):
            await Shop(tmp_path, keeping={"must_exist": True}, shared=True).job.__aenter__()


@pytest.mark.parametrize("ending", ["close", "drain"])
async def test_a_follower_can_finish_the_job_for_all(tmp_path, ending):
    async with sharing(tmp_path, 3) as shops:
        await shops[1].inbox.send(order(1))
        await (shops[1].inbox.close() if ending == "close" else shops[1].job.stop(drain=True))
        for shop in (shops[0], shops[2]):
            await shop.job.wait()
            assert (shop.job.status, await shop.seconds.windows("ann")) == ("finished", [(0, 1)])


async def test_a_follower_that_stops_waits_for_its_sends_and_leaves_the_job_running(tmp_path):
    async with sharing(tmp_path) as (first, second):
        sending = asyncio.create_task(second.inbox.send(order(1)))
        while not control_of(second.job).link.calls:
            await asyncio.sleep(0)
        await second.job.stop()
        await sending
        with pytest.raises(InboxClosed, match="has stopped"):
            await second.inbox.send(order(2))
        with pytest.raises(JobError, match="stopped"):
            await second.total()
        async with second.job:
            assert (await second.total(), runs(first)) == (1, True)


async def test_a_followers_dashboard_shows_the_job_and_cannot_stop_one_process(tmp_path):
    async with sharing(tmp_path) as (first, second):
        await second.inbox.send_many(map(order, range(5)))
        for _ in range(25):
            control_of(first.job).runner.observer.sample()
        await asyncio.sleep(0.11)  # For so long the figures are reused.
        transport = httpx.ASGITransport(dashboard(second.job, token="t" * 16))
        headers = {"Authorization": f"Bearer {'t' * 16}"}
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=headers) as web:
            job = (await web.get("/api/jobs/shop")).json()
            assert (job["status"], job["steps"][0]["records_in"], job["actions"]) == ("running", 5, ["checkpoint"])
            assert len((await web.get("/api/jobs/shop/series")).json()["time_ms"]) >= 25
            assert len((await web.get("/api/jobs/shop/checkpoints")).json()["checkpoints"]) == 1
            assert re.search(r'records_in_total.*step="orders".* 5.0', (await web.get("/metrics")).text)
            assert (await web.post("/api/jobs/shop/checkpoint")).json()["id"] == 2
            assert "is shared" in (await web.post("/api/jobs/shop/stop")).json()["error"]
        assert second.job.metrics().steps["orders"].records_in == 5


async def test_a_follower_is_sent_each_part_of_the_history_once_and_shows_the_runners_process(tmp_path, monkeypatch):
    sent, news = [], mirror.Publisher.news

    def noting(publisher, after):
        sent.extend((answer := news(publisher, after)).entries)
        return answer

    monkeypatch.setattr(mirror.Publisher, "news", noting)
    monkeypatch.setattr(mirror, "process_facts", lambda: ProcessFacts(4242, 1, 1))
    async with sharing(tmp_path) as (first, second):
        client, runner = client_of(dashboard(second.job)), control_of(first.job).runner
        for _ in range(3):
            await first.job.checkpoint()
            samples = [runner.observer.sample() for _ in range(15)]
            answers = await asyncio.gather(client.get("/api/process"), client.get("/api/process"))
        mirrored = control_of(second.job).history()
        assert mirrored.timeline == runner.history().timeline and len(mirrored.checkpoints) >= 3
        assert samples[-1].uptime_seconds in [each.uptime_seconds for each in mirrored.samples]
    assert [answer.json()["pid"] for answer in answers] == [4242] * 2
    assert len(sent) == len(set(sent)) > 45


async def test_an_inbox_behind_a_backfill_is_shared_too(tmp_path):
    class Backfilled:
        def __init__(self, directory, **options):
            self.inbox, self.sink, flow = Inbox(), ListSink(), Flow("backfilled")
            flow.source(Concat(IterableSource("a"), self.inbox)).sink(self.sink)
            self.job = Job(flow, checkpoints=Checkpoints(directory), **options)

    async with sharing(tmp_path, 2, Backfilled) as (first, second):
        await second.inbox.send("b")
    assert (first.sink.items, second.sink.items) == (["a", "b"], [])


def test_shared_needs_a_directory_and_one_process(tmp_path):
    with pytest.raises(FlowError, match="add checkpoints"):
        Shop(None, shared=True)
    with pytest.raises(FlowError, match="either shared or the workers"):
        Cluster("job.py", checkpoints=Checkpoints(tmp_path), shared=True)


async def test_a_lost_reply_is_not_made_good_at_a_flow_that_has_no_ids(tmp_path, monkeypatch):
    async def crash_after(write):
        await write()
        control_of(new.job).link.connection.caller._wire.reading.cancel()
        control_of(old.job).abort()

    old, new = Shop(tmp_path, shared=True), Shop(tmp_path, inbox=Inbox(), shared=True)
    async with old.job, new.job:
        with around_writes(monkeypatch, crash_after):
            sending = asyncio.create_task(new.inbox.send(order(1)))
            await old.job.wait()
        with pytest.raises(InboxUnconfirmed):
            await sending
        assert await new.total() == 1


@pytest.mark.parametrize("delay", range(4))
async def test_a_connection_that_comes_as_the_job_leaves_is_not_dropped_unclosed(tmp_path, delay):
    with sockets.listen(path := str(tmp_path / "s")) as listener, socket.socket(socket.AF_UNIX) as caller:
        accepting = asyncio.create_task(sockets.accept(listener))
        await rounds(1)
        caller.connect(path)
        await rounds(delay)
        accepting.cancel()
        await asyncio.wait([accepting])
        (listener.accept()[0] if accepting.cancelled() else accepting.result()).close()
