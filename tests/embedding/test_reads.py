import asyncio
from datetime import UTC, datetime
from itertools import count
from random import Random

import pytest

from flowlet import Checkpoints, EventTime, Flow, FlowError, Job, JobError, Restart, Sink, agg, windows
from flowlet.connectors.app import Inbox
from flowlet.connectors.memory import IterableSource
from flowlet.job.job import supervisor_of
from flowlet.job.peer_tables import PeerRows, PeerTables
from flowlet.operators.tables import window_rows
from tests.embedding.shop import Gate, Shop, order
from tests.helpers import crash, rounds


async def linger(record):
    await rounds(hash(record["id"]) % 7)
    return record


class Lingering:
    async def on_record(self, record, ctx):
        ctx.emit(await linger(record))


WAYS = {
    "straight": lambda stream: stream,
    "unchained": lambda stream: stream.map(dict, chain="never", parallelism=3).rebalance().map(dict),
    "unordered calls": lambda stream: stream.map_async(linger, concurrency=4, ordered=False),
    "async process": lambda stream: stream.key_by("id").process(Lingering()),
    "a diamond": lambda s: (
        s.filter(lambda r: r["id"] % 2).map_async(linger).union(s.filter(lambda r: r["id"] % 2 == 0))
    ),
}


@pytest.mark.parametrize("way", WAYS)
async def test_a_fresh_read_has_every_send_although_the_job_never_rests(way):
    shop, ids = Shop(None, WAYS[way], capacity=16, batch_size=4), count()

    async def flood():
        while True:
            await shop.inbox.send(order(next(ids), "flood"), durable=False)

    async def check(user):
        for sent in range(1, 21):
            await shop.inbox.send(order(next(ids), user), durable=False)
            if sent % 2:
                assert await shop.total(user) == sent
            else:
                assert {key: total async for key, total in shop.totals.items(fresh=True)}[user] == sent

    async with shop.job:
        floods = [asyncio.create_task(flood()) for _ in range(20)]
        await asyncio.gather(*map(check, "abc"))
        for task in floods:
            task.cancel()


async def test_a_fresh_read_waits_for_recovered_records_and_through_a_restart(tmp_path):
    gate, failures = Gate(), [OSError()]

    def flaky(record):
        if failures:
            raise failures.pop()
        return record

    shop = Shop(tmp_path, lambda stream: gate(stream).map(flaky), restart=Restart(1, backoff=0))
    async with shop.job:
        await shop.inbox.send(order(1))
        await crash(shop.job)
    async with shop.job:
        reading = asyncio.create_task(shop.total())
        await rounds()
        assert (reading.done(), await shop.totals.get("ann")) == (False, None)
        gate.open.set()
        assert (await reading, failures) == (1, [])


async def test_a_fresh_read_does_not_wait_for_a_branch_that_no_send_takes_to_its_table():
    flow, inbox, gate = Flow("branches"), Inbox(), Gate()
    sent = flow.source(inbox)
    gate(sent).for_each(bool)
    other = flow.source(IterableSource("x")).map_async(gate.call)
    counts = sent.union(other).key_by(str).aggregate(agg.Count())
    async with Job(flow) as job:
        await inbox.send("a", durable=False)
        assert await job.table(counts).get("a", fresh=True) == 1
        gate.open.set()


@pytest.mark.parametrize("read", ["get", "items", "watch", "windows"])
@pytest.mark.parametrize("shared", [False, True])
async def test_a_view_is_refused_on_another_loop(tmp_path, read, shared):
    shop = Shop(tmp_path, shared=shared)

    async def elsewhere():
        reading = getattr(shop.seconds, read)(*[] if read == "items" else ["ann"])
        await (anext(reading) if read in ("items", "watch") else reading)

    async with shop.job:
        with pytest.raises(JobError, match="only on the job's event loop"):
            await asyncio.to_thread(asyncio.run, elsewhere())


async def test_windows_are_in_time_order_and_chosen_by_their_start(tmp_path):
    shop = Shop(tmp_path)
    async with shop.job:
        await shop.inbox.send_many(order(ts, user, ts=ts) for ts, user in [(1, "ann"), (2, "ann"), (1500, "bob")])
        assert await shop.seconds.windows("ann", fresh=True) == [(0, 2)]
        await shop.inbox.send_many(order(ts, ts=ts) for ts in (2000, 3000, 4000))
        assert await shop.seconds.windows("ann", fresh=True) == [(0, 2), (2000, 1), (3000, 1)]
        assert await shop.seconds.windows("ann", 1, datetime.fromtimestamp(3, UTC)) == [(2000, 1)]
        assert await shop.seconds.windows("eve") == []
        with pytest.raises(FlowError, match="start must be a datetime with a tzinfo"):
            await shop.seconds.windows("ann", datetime(2026, 1, 1))
        with pytest.raises(FlowError, match="'totals' has no windows"):
            await shop.totals.windows("ann")


@pytest.mark.parametrize("seed", range(4))
async def test_windows_agree_with_items_while_rows_spill_and_expire(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(window_rows, "_TOLERATED_STALE", 0)
    random, flow, inbox = Random(seed), Flow("windows"), Inbox()
    keys = ["a", "ab", 1, ("a", 1), None, *("k" * length for length in (185, 192, 197, 300))]
    keyed = flow.source(inbox, time=EventTime(1, unit="ms")).key_by(0)
    window = keyed.window(windows.Session(0.05) if seed % 2 else windows.Tumbling(0.05))
    table = window.table(agg.Count(), keep=8, name="rows", parallelism=1 + seed // 2)
    async with Job(flow, checkpoints=Checkpoints(tmp_path, cache_bytes=30_000)) as job:
        view = job.table(table)
        for start in range(0, 16_000, 2000):
            await inbox.send_many((random.choice(keys), ts) for ts in range(start, start + 2000, 7))
            rows = [row async for row in view.items(fresh=True)]
            await job.checkpoint()  # It spills.
            for key in keys:
                assert await view.windows(key) == sorted((at, value) for (own, at), value in rows if own == key) != []
        assert any(each.entries.on_disk for each in supervisor_of(job).tables.operators("rows"))


async def test_a_fresh_read_of_a_job_that_has_ended_fails_only_with_records_on_their_way(tmp_path):
    gate = Gate()
    shop = Shop(tmp_path, gate)
    async with shop.job:
        await shop.inbox.send(order(1))
        await shop.job.stop(timeout=0)
    with pytest.raises(JobError, match="records in flight"):
        await shop.total()
    gate.open.set()
    for _ in range(2):  # The second start finds that the job has finished.
        async with shop.job:
            await shop.job.stop(drain=True)
        assert (shop.job.status, await shop.total()) == ("finished", 1)


def test_an_index_of_starts_whose_reader_has_gone_does_not_grow_for_ever():
    index = window_rows.Starts()
    index.begin()
    index.add([("ann", start) for start in range(5000)])
    assert not index.of("ann")


@pytest.mark.parametrize("key", ["ann", ("ann", "tea")])
async def test_the_last_rows_of_workers_have_no_windows_unless_their_keys_say_so(key):
    class Ended(PeerTables):
        has_last_values = True

        async def reach(self, index):
            return None

        def last_rows(self, name, index):
            return {key: None}

    (tables := Ended("job")).open()
    with pytest.raises(FlowError, match="'totals' has no windows"):
        await PeerRows(tables, "totals", 1).windows("ann", range(10))


async def test_a_fresh_read_gets_past_a_sink_that_is_always_writing():
    class Picky(Sink):
        async def write(self, records):
            await rounds(20)
            if "bad" in records:
                raise OSError

    flow, inbox = Flow("picky"), Inbox()
    flow.source(inbox).sink(Picky(), on_error="dead_letter")
    letters = flow.dead_letters.key_by("record").aggregate(agg.Count())

    async def flood():
        while True:
            await inbox.send("good", durable=False)

    async with Job(flow, capacity=16, batch_size=4) as job:
        flooding = asyncio.gather(*(flood() for _ in range(10)), return_exceptions=True)
        await inbox.send("bad", durable=False)
        assert await job.table(letters).get("bad", fresh=True) == 1
    await flooding
