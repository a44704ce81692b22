import asyncio
from dataclasses import dataclass
from random import Random

import pytest

from flowlet import ConnectorError, Flow, FlowError, Job, Restart
from flowlet.connectors.app import Inbox, InboxFull
from flowlet.connectors.memory import Concat, IterableSource, ListSink
from flowlet.job.job import supervisor_of
from flowlet.state.timers import TimerQueue, TimerTable
from flowlet.testing import Harness
from flowlet.testing.clock import VirtualClock
from tests.checkpoints.parts import at_rest
from tests.embedding.parts import Service
from tests.embedding.shop import Gate, Shop, order
from tests.helpers import Gated, crash, rounds, until


async def test_a_repeated_id_counts_once_at_once_and_after_a_crash(tmp_path):
    shop = Shop(tmp_path)
    async with shop.job:
        await asyncio.gather(*(shop.inbox.send(order(number % 3)) for number in range(30)))
        await shop.inbox.send(order(0, amount=100))
        assert await shop.total() == 3
        await crash(shop.job)
    async with shop.job:
        await shop.inbox.send_many([order(2), order(3), order(3)])
        assert await shop.total() == 4


async def test_a_repeat_does_not_move_event_time(tmp_path):
    shop = Shop(tmp_path)
    async with shop.job:
        await shop.inbox.send_many([order("a", ts=10), order("a", ts=99_000), order("b", ts=20)])
        await shop.inbox.send(order("c", ts=1000))
        assert await shop.seconds.windows("ann", fresh=True) == [(0, 2)]


@pytest.mark.parametrize(
    ("record", "problem"),
    [({"user": "ann"}, "'id' is not a field"), (order(None), "id is None"), (order([1]), "cannot be a key")],
)
async def test_a_record_without_a_usable_id_is_refused_with_all_its_neighbours(tmp_path, record, problem):
    shop = Shop(tmp_path)
    async with shop.job:
        with pytest.raises(ConnectorError, match=f"not accepted.*{problem}"):
            await shop.inbox.send_many([order(1), record])
        await shop.inbox.send(order(2))
        assert await shop.total() == 1


async def test_ids_are_forgotten_after_remember_also_by_an_idle_job(tmp_path):
    flow, inbox = Flow("ids"), Inbox(id=0, remember=60)
    flow.source(inbox, name="inbox").sink(ListSink(), name="out")
    async with Harness(flow) as h:
        await h.send("inbox", *[(number, "first") for number in range(1000)])
        await h.advance(59)
        await h.send("inbox", (1, "repeat"), ("new", "first"))
        await h.restart()
        await h.advance(1)
        await until(lambda: h.job.metrics().steps["inbox"].state_keys == 2)  # One id, and its timer.
        await h.send("inbox", (1, "again"), ("new", "repeat"))
        assert h.take("out")[1000:] == [("new", "first"), (1, "again")]


async def test_a_repeat_in_flight_is_still_dropped_after_an_outage_longer_than_remember(tmp_path):
    def service_at(now_ms):
        service = Service(tmp_path, inbox=Inbox(id=lambda record: record, remember=1))
        supervisor_of(service.job).environment.put_under_test(VirtualClock(now_ms))
        return service

    async with (first := service_at(0)).job:
        await first.inbox.send("a")
        await at_rest(first.job)
        supervisor_of(first.job).run.execution.tasks[0].head.accepting = False
        await first.inbox.send("a")
        assert (await first.job.checkpoint()).in_flight_records == 1
        await crash(first.job)
    async with (second := service_at(10**6)).job:
        assert await second.view.get("a", fresh=True) == 1
        await second.inbox.send("a")
        assert await second.view.get("a", fresh=True) == 2


async def test_ids_and_answers_spill_and_come_back_from_the_remote(tmp_path):
    keeping = {"cache_bytes": 20_000, "remote": (tmp_path / "remote").as_uri()}
    shop = Shop(tmp_path / "one", keeping=keeping)
    async with shop.job:
        for start in range(0, 3000, 500):
            await shop.inbox.send_many(map(order, range(start, start + 500)))
        operators = supervisor_of(shop.job).run.execution.operators
        states = [operators[step][0].context.state for step in ("orders", "replies")]
        await until(lambda: all(any(table.on_disk for table in state.tables.values()) for state in states))
        assert await shop.ask(7) == 8
    shop = Shop(tmp_path / "two", keeping=keeping)
    async with shop.job:
        await shop.inbox.send_many(map(order, range(3001)))
        assert (await shop.ask(7), await shop.ask(2999), await shop.total()) == (8, 3000, 3001)


async def test_ids_can_be_added_to_an_inbox_and_taken_away(tmp_path):
    for inbox, total in ((Inbox(), 2), (Inbox(id="id"), 3), (Inbox(), 5)):
        shop = Shop(tmp_path, inbox=inbox)
        async with shop.job:
            await shop.inbox.send_many([order(1), order(1)])
            assert await shop.total() == total


async def test_ids_work_behind_a_backfill_and_with_parallelism():
    flow, inbox, sink = Flow("ids"), Inbox(id=lambda record: record), ListSink()
    flow.source(Concat(IterableSource("aa"), inbox), parallelism=2).map(str.upper).sink(sink)
    async with Job(flow):
        await inbox.send_many(["b", "b", "c"], durable=False)
    assert sorted(sink.items) == ["A", "A", "B", "C"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("mode", ["unaligned", "aligned"])
async def test_retries_through_crashes_and_restarts_count_once_and_get_the_same_answer(tmp_path, seed, mode):
    random, answers = Random(seed), {}

    def flaky(record):
        if random.random() < 0.01:
            raise OSError
        return record

    async def client(shop, ids):
        for each in ids:
            answer = await shop.ask(each)
            assert answers.setdefault(each, answer) == answer

    for life in range(4):
        keeping = {"mode": mode, "interval": 0.002, "cache_bytes": random.choice([2000, 1 << 20])}
        shop = Shop(tmp_path, lambda s: s.map(flaky), keeping=keeping, restart=Restart(999, backoff=0), batch_size=4)
        async with shop.job:
            asking = asyncio.gather(
                *(client(shop, random.sample(range(60), 60)) for _ in range(6)), return_exceptions=True
            )
            if life < 3:
                await rounds(random.randrange(20, 300))
                await crash(shop.job)
            assert all(isinstance(each, ConnectorError | None) for each in await asking)
    assert sorted(answers.values()) == list(range(1, 61))


async def test_send_many_takes_one_checkpoint_however_small_the_channels(tmp_path):
    gate = Gate()
    shop = Shop(tmp_path, gate, capacity=8, batch_size=4)
    async with shop.job:
        await shop.inbox.send_many(order(number) for number in range(500))
        await shop.inbox.send_many([])
        assert shop.checkpoints == 1
        await crash(shop.job)
    gate.open.set()
    async with shop.job:
        assert await shop.total() == 500


async def test_send_many_without_credit_accepts_none(tmp_path):
    service = Service(tmp_path, sink=(sink := Gated()), capacity=8, batch_size=4)
    async with service.job:
        accepted = await service.fill()
        with pytest.raises(InboxFull):
            await service.inbox.send_many(["a", "b"], timeout=0.01)
        sink.gate.set()
    assert sink.items == accepted


@dataclass
class One:
    id: int


@pytest.mark.parametrize("records", ["ab", {"id": 1}, One(1), 5])
async def test_send_many_refuses_one_record(records):
    with pytest.raises(FlowError, match="for one record, use send"):
        await Inbox().send_many(records)


def test_remember_must_be_a_time():
    with pytest.raises(FlowError, match="remember must be at least a millisecond"):
        Inbox(id="id", remember=0)


async def test_spilled_timers_stay_on_disk_until_one_is_due(tmp_path, monkeypatch):
    shop, clock = Shop(tmp_path, inbox=Inbox(id="id", remember=10), keeping={"cache_bytes": 1}), VirtualClock()
    supervisor_of(shop.job).environment.put_under_test(clock)
    async with shop.job:
        await shop.inbox.send_many(order(f"{number:0100}") for number in range(3000))
        await shop.total()
        await shop.job.checkpoint()
        operators = supervisor_of(shop.job).run.execution.operators
        queues = [operators[step][0].context.state.table("expiries", TimerQueue) for step in ("orders", "replies")]
        await until(lambda: all(each.on_disk and not each.resident_entries for each in queues))
        with monkeypatch.context() as patch:
            patch.delattr(TimerTable, "_page_in")
            await shop.ask("a")
        await clock.advance(11_000, rounds)
        await until(lambda: shop.keys("orders") == shop.keys("replies") == 0)
