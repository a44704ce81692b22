"""Checkpoints that add an inbox's records to the last one, and store no state."""

import asyncio
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel, PrivateAttr

from flowlet import CheckpointError, Checkpoints, ConnectorError, Flow, Job, Restart, StepError, agg, windows
from flowlet.checkpoint import extension
from flowlet.connectors.app import Inbox
from flowlet.connectors.files import JsonLinesSink
from flowlet.connectors.memory import ListSink
from tests.checkpoints.parts import at_rest
from tests.embedding.parts import around_writes
from tests.embedding.shop import Shop, order
from tests.helpers import crash, read_json_lines, until

RARELY = {"interval": 3600}


@pytest.fixture(autouse=True)
def however_slow_the_machine(monkeypatch):
    monkeypatch.setattr(extension, "_LONGEST_SECONDS", 3600)


async def was_extended(shop, *ids):
    results = []
    for each in ids:
        await at_rest(shop.job)
        before = shop.job._supervisor.run._writer.manifest
        await shop.inbox.send(order(each))
        # Only a cut describes the steps anew.
        results.append(shop.job._supervisor.run._writer.manifest["steps"]["totals"] is before["steps"]["totals"])
    return results


def double(record):
    record["amount"] *= 2
    return record


@pytest.mark.parametrize("remote", [False, True])
async def test_records_are_stored_as_they_were_sent_and_count_once_after_a_crash(tmp_path, remote):
    keeping = RARELY | ({"remote": (tmp_path / "remote").as_uri()} if remote else {})
    shop = Shop(tmp_path / "state", lambda stream: stream.map(double), keeping=keeping)
    async with shop.job:
        assert await shop.ask(0) == 2
        assert await was_extended(shop, 1, 2, 1, 3) == [True] * 4
        assert shop.job.metrics().checkpoints.last.in_flight_records == 4
        await crash(shop.job)
    shop = Shop(tmp_path / ("empty" if remote else "state"), lambda stream: stream.map(double), keeping=keeping)
    async with shop.job:
        assert (await shop.total(), await shop.ask(2)) == (8, 6)
        await at_rest(shop.job)  # The answer does not wait for the other branches.
        assert (await shop.job.checkpoint()).in_flight_records == 0


async def test_output_waits_for_a_whole_checkpoint_and_is_written_once(tmp_path, monkeypatch):
    monkeypatch.setattr(extension, "_MOST_BATCHES", 3)
    flow, inbox, out = Flow("output"), Inbox(), tmp_path / "out.jsonl"
    flow.source(inbox).sink(JsonLinesSink(out))
    job = Job(flow, checkpoints=Checkpoints(tmp_path / "state", **RARELY))
    async with job:
        await job.checkpoint()
        for number in range(6):
            await inbox.send(number)
            await at_rest(job)
            assert number > 2 or read_json_lines(out) == []
        await until(lambda: read_json_lines(out)[:3] == [0, 1, 2])
        await crash(job)
    async with job:
        pass
    assert read_json_lines(out) == list(range(6))


async def test_sends_do_not_put_off_the_periodic_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(extension, "_MOST_BATCHES", 10**9)
    monkeypatch.setattr(extension, "_MOST_RECORDS", 10**9)
    monkeypatch.setattr(extension, "_MOST_BYTES", 10**12)
    flow, inbox, out = Flow("output"), Inbox(), tmp_path / "out.jsonl"
    flow.source(inbox).sink(JsonLinesSink(out))
    async with asyncio.timeout(60), Job(flow, checkpoints=Checkpoints(tmp_path / "state", interval=0.05)) as job:
        await job.checkpoint()
        while not out.read_bytes():
            await inbox.send(1)


async def test_a_whole_checkpoint_follows_the_last_send_long_before_the_interval(tmp_path, monkeypatch):
    monkeypatch.setattr(extension, "_LONGEST_SECONDS", 0.3)
    flow, inbox, out = Flow("output"), Inbox(), tmp_path / "out.jsonl"
    flow.source(inbox).sink(JsonLinesSink(out))
    async with Job(flow, checkpoints=Checkpoints(tmp_path / "state", **RARELY)) as job:
        await job.checkpoint()
        await inbox.send(1)
        await at_rest(job)
        await inbox.send(2)
        await until(lambda: 1 in read_json_lines(out))


async def test_a_record_that_was_not_kept_and_a_failed_write_each_take_a_whole_checkpoint(tmp_path, monkeypatch):
    failures = [CheckpointError("the disk is full")]

    async def failing_once(write):
        if failures:
            raise failures.pop()
        await write()

    shop = Shop(tmp_path, keeping=RARELY)
    async with shop.job:
        await shop.ask(0)
        await shop.inbox.send(order(1), durable=False)
        assert await was_extended(shop, 2, 3) == [False, True]
        with around_writes(monkeypatch, failing_once):
            assert await was_extended(shop, 4, 5) == [False, True]
        await crash(shop.job)
    async with shop.job:
        assert await shop.total() == 6


async def test_forgetting_the_ids_after_a_crash_keeps_the_confirmed_records(tmp_path):
    shop = Shop(tmp_path, keeping=RARELY)
    async with shop.job:
        await shop.ask(0)
        assert await was_extended(shop, 1, 2) == [True, True]
        await crash(shop.job)
    shop = Shop(tmp_path, keeping=RARELY, drop_state=["orders"])
    async with shop.job:
        assert (await shop.total(), await shop.ask(0)) == (3, 4)


def on_the_clock(stream):
    stream.key_by("user").window(windows.Tumbling(60), time="processing").table(agg.Count())
    return stream


@pytest.mark.parametrize("through", [on_the_clock, lambda stream: stream.filter(callable).union(stream)])
async def test_a_flow_in_which_timing_matters_gets_whole_checkpoints(tmp_path, through):
    shop = Shop(tmp_path, through, keeping=RARELY)
    async with shop.job:
        await shop.ask(0)
        assert await was_extended(shop, 1, 2) == [False, False]


async def test_a_step_whose_state_has_expired_still_gets_whole_checkpoints(tmp_path):
    def expiring(stream):
        return stream.key_by("user").stateful_map(lambda _, record: (True, record), ttl=0.01, name="seen")

    shop = Shop(tmp_path, expiring, keeping=RARELY)
    async with shop.job:
        await shop.ask(0)
        await until(lambda: shop.keys("seen") == 0)
        await shop.job.checkpoint()
        assert await was_extended(shop, 1) == [False]


async def test_a_restart_keeps_confirmed_records_and_gets_the_waiting_ones_as_they_were_sent(tmp_path):
    failures = [OSError()]

    def flaky(record):
        double(record)
        if record["id"] == 3 and failures:
            raise failures.pop()
        return record

    shop = Shop(tmp_path, lambda s: s.map(flaky), inbox=Inbox(), keeping=RARELY, restart=Restart(1, backoff=0))
    async with shop.job:
        await shop.ask(0)
        assert await was_extended(shop, 1, 2) == [True, True]
        await shop.inbox.send(order(3))
        assert (await shop.total(), failures) == (8, [])


async def test_a_bad_record_fails_every_start_until_dead_letters_are_added_as_the_log_says(tmp_path, caplog):
    def service(on_error):
        flow, inbox, sink = Flow("bad", on_error), Inbox(), ListSink()
        flow.source(inbox).key_by(str).stateful_map(lambda _, text: (None, int(text))).sink(sink)
        if on_error == "dead_letter":
            flow.dead_letters.map(lambda letter: letter.record).sink(sink := ListSink(), name="letters")
        return Job(flow, checkpoints=Checkpoints(tmp_path)), inbox, sink

    job, inbox, _ = service("fail")
    async with job:
        job._supervisor.run.execution.tasks[0].head.accepting = False
        await inbox.send("bad")
        await crash(job)
    with pytest.raises(StepError):
        async with job:
            await job.wait()
    assert 'on_error="dead_letter"' in caplog.text
    job, inbox, letters = service("dead_letter")
    async with job:
        await inbox.send("1")
    assert letters.items == ["bad"]


class Event(BaseModel):
    amount: Decimal
    at: datetime
    tags: list[str] | None = None


class WithSecret(Event):
    _seen: list = PrivateAttr(default_factory=list)


async def test_a_model_is_copied_whole_and_one_of_a_local_class_is_refused(tmp_path, monkeypatch):
    class Local(BaseModel):
        amount: int

    flow, inbox, sink = Flow("models"), Inbox(), ListSink()
    flow.source(inbox).sink(sink)
    at = datetime(2026, 1, 1, tzinfo=UTC)
    sent = [Event(amount=1, at="2026-01-01T00:00+02:00"), Event(amount=1, at=at, tags=[]), WithSecret(amount=1, at=at)]
    async with Job(flow, checkpoints=Checkpoints(tmp_path)):
        for event in sent:
            await inbox.send(event)
        with pytest.raises(ConnectorError, match="does not pickle"):
            await inbox.send(Local(amount=1))
        with monkeypatch.context() as patch, pytest.raises(ConnectorError, match="does not pickle"):
            patch.setitem(globals(), "Event", Local)  # As after a reload.
            await inbox.send(sent[0])
    flat, nested, secret = sink.items
    assert (sink.items, flat.model_fields_set) == (sent, {"amount", "at"})
    flat.tags = ["changed"]
    assert (sent[0].tags, sent[0].model_fields_set) == (None, {"amount", "at"})
    assert (nested.tags is sent[1].tags, secret._seen is sent[2]._seen) == (False, False)
