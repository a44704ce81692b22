"""The program around a job holds on to its inboxes, subscriptions and views while the job restarts."""

import asyncio

import pytest

from flowlet import Checkpoints, Flow, Job, Restart, StepError
from flowlet.connectors.app import Inbox, InboxClosed, InboxUnconfirmed
from flowlet.connectors.memory import ListSink
from tests.checkpoints.parts import piped
from tests.embedding.parts import Service, around_writes, failing_on, recovered_counts
from tests.helpers import Gated, Scripted, crash, until

AT_ONCE = Restart(3, backoff=0)


async def test_inbox_feed_and_view_go_on_across_a_restart(tmp_path):
    service = Service(tmp_path, failing_on("b"), restart=Restart(1, backoff=0.05))
    fed, watched = service.feed.subscribe(), service.view.watch("c")
    async with service.job:
        assert await anext(watched) is None
        await service.inbox.send("a")
        failing = service.send("b")
        await until(lambda: service.job.metrics().restarts)
        await asyncio.gather(failing, service.send("c"), service.view.get("a"))
        assert await anext(watched) == 1
    assert await service.counts() == {"a": 1, "b": 1, "c": 1}
    assert list(dict.fromkeys([record async for record in fed])) == ["a", "b", "c"]


@pytest.mark.parametrize("written", [False, True])
async def test_a_restart_in_the_middle_of_a_senders_checkpoint_counts_its_record_once(tmp_path, monkeypatch, written):
    def changing(record):
        record.append("seen")
        return tuple(record)

    async def cut_short(write):
        if written:
            await write()
        raise OSError("the run fails before it hears of the write")

    service = Service(tmp_path, changing, restart=Restart(9, backoff=0.02))
    async with service.job:
        with around_writes(monkeypatch, cut_short):
            send = service.send(["a"])
            await until(lambda: service.job.metrics().restarts)
        await send
    assert await service.counts() == {("a", "seen"): 1}


async def test_a_record_whose_checkpoint_also_ended_the_stream_is_confirmed_by_the_restart(tmp_path, monkeypatch):
    async def cut_short(write):
        await write()
        raise OSError("the run fails before it hears of the write")

    service = Service(tmp_path, restart=Restart(9, backoff=0.02))
    async with service.job:
        with around_writes(monkeypatch, cut_short):
            send = service.send("a")
            await asyncio.sleep(0)
            await service.inbox.close()
            await until(lambda: service.job.metrics().restarts)
        await asyncio.gather(send, service.job.wait())
    assert (service.job.status, await service.counts()) == ("finished", {"a": 1})


async def test_a_close_during_a_restart_still_ends_the_stream(tmp_path):
    service = Service(tmp_path, failing_on("a"), restart=Restart(1, backoff=0.05))
    async with service.job:
        send = service.send("a")
        await until(lambda: service.job.metrics().restarts)
        await service.inbox.close()
        await asyncio.gather(send, service.job.wait())
    assert (service.job.status, await service.counts()) == ("finished", {"a": 1})


async def test_a_stop_during_a_restart_answers_every_sender(tmp_path):
    service = Service(tmp_path, failing_on("a"), restart=Restart(1, backoff=3600))
    async with service.job:
        await service.inbox.send("a", durable=False)
        await until(lambda: service.job.status == "restarting")
        waiting = service.send("b")
        await asyncio.sleep(0)
    with pytest.raises(InboxClosed, match="not accepted"):
        await waiting


async def test_a_sender_whose_record_was_taken_by_a_job_that_then_failed_is_told_so(tmp_path, monkeypatch):
    service = Service(tmp_path, failing_on("a", times=9), restart=AT_ONCE)
    async with service.job:
        with around_writes(monkeypatch, lambda write: asyncio.Event().wait()):
            with pytest.raises(InboxUnconfirmed, match="network is down"):
                await service.inbox.send("a")
            with pytest.raises(StepError):
                await service.job.wait()
    assert await recovered_counts(tmp_path) == {}


async def test_an_inbox_goes_on_while_stored_records_pass_through_an_older_layout(tmp_path):
    def job(inbox, sink, parallelism):
        flow = Flow("rescaled")
        flow.source(inbox).map(str, parallelism=parallelism).sink(sink)
        return Job(flow, checkpoints=Checkpoints(tmp_path))

    inbox, sink = Inbox(), Gated()
    async with job(inbox, sink, 1) as first:
        await inbox.send(1)
        await crash(first)
    sink.gate.set()
    async with job(inbox, sink, 2):
        await inbox.send(2)
    assert sink.items == ["1", "2"]


async def test_a_connector_hears_each_status_around_its_opens_and_closes(tmp_path):
    heard, source = [], Scripted()

    class Listener(ListSink):
        def on_status(self, status, failure):
            heard.append(status)

        async def open(self):
            heard.append("open")

        async def close(self):
            heard.append("close")

    flow = Flow("heard")
    flow.source(source).map(failing_on("a")).sink(sink := Listener())
    async with Job(flow, checkpoints=Checkpoints(tmp_path), restart=AT_ONCE):
        source.add("a")
        await until(lambda: sink.items)
    assert " ".join(heard) == "starting open running close restarting open running stopping close stopped"


async def test_a_connector_that_fails_to_follow_does_not_keep_the_job_from_stopping(caplog):
    class Clumsy(ListSink):
        def on_status(self, status, failure):
            if status != "starting":
                raise OSError("oops")

    async with Job(piped(Scripted(), Clumsy())) as job:
        pass
    assert job.status == "stopped"
    assert "on_status(stopping) failed" in caplog.text
