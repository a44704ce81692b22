import asyncio
import random
from contextlib import suppress
from datetime import timedelta
from itertools import count

import pytest

from flowlet import (
    CheckpointError,
    Checkpoints,
    ConnectorError,
    Flow,
    FlowError,
    Job,
    Restart,
    StepError,
    agg,
    windows,
)
from flowlet.connectors.app import Inbox, InboxClosed, InboxFull, InboxUnconfirmed
from flowlet.connectors.memory import ListSink
from tests.embedding.parts import Service, around_writes, failing_on, recovered_counts
from tests.helpers import Gated, Scripted, crash, rounds, until

SMALL = {"batch_size": 2, "capacity": 4}


@pytest.mark.parametrize("mode", ["unaligned", "aligned"])
async def test_a_record_acknowledged_behind_a_stuck_sink_survives_a_crash(tmp_path, mode):
    service = Service(tmp_path, sink=Gated(), mode=mode)
    async with service.job:
        for record in "abc":
            await service.inbox.send(record)
        await crash(service.job)
    sink = Gated()
    sink.gate.set()
    async with Service(tmp_path, sink=sink).job:
        pass
    assert sink.items == ["a", "b", "c"]


async def test_senders_share_checkpoints_and_keep_their_order(tmp_path):
    sink = ListSink()
    service = Service(tmp_path, sink=sink)
    async with service.job:
        await asyncio.gather(*map(service.send, range(500)))
        assert (await service.job.checkpoint()).id < 50
    assert sink.items == list(range(500))


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(4, 200))])
async def test_each_answer_to_a_sender_is_true_through_restarts_stops_and_crashes(tmp_path, seed):
    chance, numbers, answers = random.Random(seed), count(), {}

    async def sender(inbox):
        while True:
            record = next(numbers)
            try:
                await inbox.send(record, timeout=chance.choice([None, 0]))
                answers[record] = {1}
            except InboxFull:
                answers[record] = {0}
            except InboxClosed as error:
                answers[record] = {0, 1} if isinstance(error, InboxUnconfirmed) else {0}
                return

    for _ in range(3):
        first = next(numbers)
        step = failing_on(*chance.sample(range(first, first + 60), 3))
        mode = chance.choice(["unaligned", "aligned"])
        service = Service(tmp_path, step, mode=mode, restart=Restart(9, backoff=0), **SMALL)
        async with service.job:
            senders = [asyncio.create_task(sender(service.inbox)) for _ in range(8)]
            enough = len(answers) + chance.randrange(80)
            await until(lambda: len(answers) >= enough)  # noqa: B023 (awaited at once)
            await rounds(chance.randrange(20))
            await asyncio.gather(chance.choice([crash, Job.stop])(service.job), return_exceptions=True)
            await asyncio.gather(*senders)
    counts = await recovered_counts(tmp_path)
    assert counts.keys() <= answers.keys()
    assert [record for record, allowed in answers.items() if counts.get(record, 0) not in allowed] == []


async def test_a_record_refused_for_want_of_credit_is_not_counted(tmp_path):
    sink = Gated()
    service = Service(tmp_path, sink=sink, **SMALL)
    async with service.job:
        accepted = await service.fill()
        with pytest.raises(InboxFull, match="not accepted"):
            await service.inbox.send("refused", timeout=timedelta(milliseconds=1))
        patient = service.send("patient")
        sink.gate.set()
        await patient
    assert sink.items == [*accepted, "patient"]


async def test_the_timeout_does_not_cover_the_checkpoint(tmp_path, monkeypatch):
    async def slowly(write):
        await asyncio.sleep(0.05)
        await write()

    service = Service(tmp_path)
    async with service.job:
        with around_writes(monkeypatch, slowly):
            await service.inbox.send("a", timeout=0)
        await crash(service.job)
    assert await recovered_counts(tmp_path) == {"a": 1}


async def test_a_sender_cancelled_before_admission_leaves_nothing(tmp_path):
    sink = Gated()
    service = Service(tmp_path, sink=sink, **SMALL)
    async with service.job:
        accepted = await service.fill()
        gone = service.send("gone")
        await rounds(2)
        gone.cancel()
        sink.gate.set()
        await service.inbox.send("next")
    assert sink.items == [*accepted, "next"]


async def test_a_stop_refuses_waiting_senders_at_once_although_the_sink_is_stuck(tmp_path):
    sink = Gated()
    service = Service(tmp_path, sink=sink, **SMALL)
    async with service.job:
        accepted = await service.fill()
        waiting = service.send("waiting")
        await rounds(2)
        stop = asyncio.create_task(service.job.stop(timeout=3600))
        for send in waiting, service.send("later"):
            with pytest.raises(InboxClosed, match=r"not accepted.*stopping"):
                await send
        sink.gate.set()
        await stop
    assert sink.items == accepted


async def test_a_failure_reaches_waiting_and_later_senders_as_their_cause(tmp_path):
    class Breaking(Gated):
        async def write(self, records):
            await self.gate.wait()
            raise OSError("the network is down")

    sink = Breaking()
    service = Service(tmp_path, sink=sink, **SMALL)
    with pytest.raises(StepError) as failure:
        async with service.job:
            await service.fill()
            waiting = service.send("waiting")
            sink.gate.set()
            await asyncio.wait([waiting])
    for send in waiting, service.send("later"):
        with pytest.raises(InboxClosed, match=r"not accepted.*network is down") as refusal:
            await send
        assert refusal.value.__cause__ is failure.value


async def test_failing_checkpoints_give_senders_an_answer_and_then_heal(tmp_path, monkeypatch):
    async def full_disk(write):
        raise CheckpointError("the disk is full")

    service = Service(tmp_path, inbox=Inbox(confirm_timeout=0.05))
    async with service.job:
        with around_writes(monkeypatch, full_disk):
            with pytest.raises(InboxUnconfirmed, match="unknown whether"):
                await service.inbox.send("unconfirmed")
            with pytest.raises(InboxClosed, match="not accepted: no checkpoint has succeeded"):
                await service.inbox.send("refused")
        await until(lambda: service.job.status == "running")
        await rounds(5)
        with suppress(InboxUnconfirmed):  # On a slow disk.
            await service.inbox.send("healed")
    assert await service.counts() == {"unconfirmed": 1, "healed": 1}


async def test_an_inbox_refuses_records_before_and_after_its_job(tmp_path):
    service = Service(tmp_path)
    with pytest.raises(InboxClosed, match="has not been started"):
        await service.inbox.send("early")
    async with service.job:
        pass
    with pytest.raises(InboxClosed, match="has stopped"):
        await service.inbox.send("late")


async def test_close_ends_the_stream_after_the_sends_that_have_begun(tmp_path):
    flow, inbox, sink = Flow("closing"), Inbox(), ListSink()
    flow.source(inbox).window(windows.Tumbling(10**9), time="processing").aggregate(agg.Count()).sink(sink)
    async with Job(flow, checkpoints=Checkpoints(tmp_path), **SMALL) as job:
        sends = [asyncio.create_task(inbox.send(number)) for number in range(20)]
        await rounds(1)
        await inbox.close()
        with pytest.raises(InboxClosed, match="has been closed"):
            await inbox.send("late")
        await asyncio.gather(*sends, job.wait())
    assert (job.status, [result.value for result in sink.items]) == ("finished", [20])


async def test_neither_a_stop_nor_a_close_after_it_ends_the_stream(tmp_path):
    service = Service(tmp_path)
    for _ in range(2):
        async with service.job:
            await service.inbox.send("a")
        await service.inbox.close()
    assert (service.job.status, await service.counts()) == ("stopped", {"a": 2})


async def test_an_inbox_that_was_closed_stays_closed_while_other_sources_go_on(tmp_path):
    flow, inbox = Flow("two"), Inbox()
    flow.source(inbox).union(flow.source(Scripted())).sink(ListSink())
    job = Job(flow, checkpoints=Checkpoints(tmp_path))
    async with job:
        await inbox.close()
        await rounds(50)
    async with job:
        with pytest.raises(InboxClosed, match="has been closed"):
            await inbox.send("late")


async def test_without_checkpoints_a_send_must_say_that_it_is_not_durable():
    service = Service(None)
    async with service.job:
        with pytest.raises(ConnectorError, match="durable=False"):
            await service.inbox.send("a")
        await service.inbox.send("b", durable=False)
    assert await service.counts() == {"b": 1}


async def test_bad_sends_are_refused_and_the_job_goes_on(tmp_path):
    service = Service(tmp_path)
    async with service.job:
        with pytest.raises(ConnectorError, match="does not pickle"):
            await service.inbox.send(lambda: None)
        for timeout in -1, float("nan"), "1", True:
            with pytest.raises(FlowError, match="timeout"):
                await service.inbox.send("a", timeout=timeout)
        with pytest.raises(ConnectorError, match="run_coroutine_threadsafe"):
            await asyncio.to_thread(asyncio.run, service.inbox.send("a"))
        await service.inbox.send("b", timeout=float("inf"))
    assert await service.counts() == {"b": 1}


async def test_a_sender_may_change_its_record_afterwards(tmp_path):
    service, record = Service(tmp_path, tuple), [1]
    async with service.job:
        await service.inbox.send(record, durable=False)
        record.append(2)
    assert await service.counts() == {(1,): 1}


async def test_a_second_job_cannot_take_an_inbox_or_disturb_the_first(tmp_path):
    first = Service(tmp_path / "first")
    async with first.job:
        with pytest.raises(StepError, match="already the source of a running job"):
            await Service(tmp_path / "second", inbox=first.inbox).job.__aenter__()
        await first.inbox.send("a")
    assert await first.counts() == {"a": 1}
