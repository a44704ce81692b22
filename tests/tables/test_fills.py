"""A step that is added on top of a stored table starts from that table's rows."""

import asyncio
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from flowlet import Checkpoints, EventTime, Flow, Job, JobError, agg, windows
from flowlet.connectors.app import Inbox
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.core.clock import Clock
from flowlet.runtime.filler import Filler
from flowlet.runtime.listing import keys_in_memory
from flowlet.runtime.scheduler import Scheduler
from flowlet.state.scope import Catalog, StateScope
from flowlet.state.table import StateTable
from flowlet.store.base import Changes
from tests.helpers import Gated, crash, until

from .flows import contents

ROOT = Path(__file__).parents[2]
ROWS = {key: key * 3 for key in range(200)}


def start(parallelism=1, **options):
    flow, inbox = Flow("fills"), Inbox()
    keyed = flow.source(inbox, name="in", **options).key_by(0, name="by key")
    return flow, inbox, keyed.aggregate(agg.Last(1), name="base", parallelism=parallelism)


def changes_of(table, name="changes"):
    table.changes().sink(sink := ListSink(), name=name)
    return sink.items


@pytest.fixture
def job(tmp_path):
    def make(flow, cache_bytes=1 << 30, mode="unaligned", interval=10, **options):
        checkpoints = Checkpoints(tmp_path / "state", cache_bytes=cache_bytes, mode=mode, interval=interval)
        return Job(flow, checkpoints=checkpoints, **options)

    return make


async def store(job, inbox, rows=ROWS):
    async with job:
        await inbox.send_many(list(rows.items()))


async def test_each_kind_of_step_starts_from_the_rows_and_the_others_see_nothing(job):
    def build(parallelism):
        flow, inbox, base = start(parallelism)
        groups = base.group_by(lambda row: row.key % 2, name="parity")
        order = groups.aggregate(agg.Collect("key"), name="order")
        return flow, inbox, base, groups, changes_of(base), changes_of(order, "order changes")

    flow, inbox, *_ = build(2)
    await store(job(flow), inbox)
    flow, inbox, base, groups, base_changes, order_changes = build(3)
    small = base.filter(lambda row: row.value < 30, name="small", parallelism=2)
    text = small.map_values(str, name="text")
    text_changes, later_changes = changes_of(text, "text changes"), changes_of(base, "later")
    left, right = base.join(text, name="left"), text.join(base, how="outer", name="right")
    sizes = groups.aggregate(agg.Count(), name="sizes")
    async with job(flow) as running:
        assert await contents(running, text) == {key: str(3 * key) for key in range(10)}
        assert await contents(running, left) == {key: (3 * key, str(3 * key)) for key in range(10)}
        assert await contents(running, right) == {key: (str(v) if v < 30 else None, v) for key, v in ROWS.items()}
        assert await contents(running, sizes) == {0: 100, 1: 100}
    assert base_changes == order_changes == later_changes == []
    assert sorted((each.key, each.old, each.new) for each in text_changes) == [(k, None, str(3 * k)) for k in range(10)]


async def test_a_rebuilt_step_takes_its_old_rows_out_of_those_that_follow_it(job):
    def build(keep, modulus):
        flow, inbox, base = start()
        kept = base.filter(lambda row: row.key in keep, name="kept")
        sizes = kept.group_by(lambda row: row.key % modulus, name="groups").aggregate(agg.Count(), name="sizes")
        return (
            flow,
            inbox,
            changes_of(kept.map_values(abs, name="copy")),
            changes_of(sizes.map_values(abs, name="n"), "ns"),
        )

    flow, inbox, *_ = build(range(10), 5)
    await store(job(flow), inbox)
    flow, _, copy_changes, _ = build(range(1, 11), 5)
    async with job(flow, drop_state=["kept"]):
        pass
    assert [(each.key, each.old, each.new) for each in copy_changes] == [(0, 0, None), (10, None, 30)]
    flow, _, _, size_changes = build(range(1, 11), 2)
    async with job(flow, drop_state=["groups"]) as running:
        assert await contents(running, "n") == {0: 5, 1: 5}
    assert {each.key: each.new for each in size_changes} == {0: 5, 1: 5, 2: None, 3: None, 4: None}
    assert len(size_changes) == 5


async def test_a_converted_table_sends_its_rows_again(job):
    def build(**options):
        flow, inbox = Flow("fills"), Inbox()
        base = flow.source(inbox, name="in").key_by(0).aggregate(agg.Sum(1), name="base", **options)
        return flow, inbox, changes_of(base.map_values(abs, name="copy"))

    flow, inbox, _ = build()
    await store(job(flow), inbox, {"a": 1, "b": 200})
    flow, _, changes = build(migrate=lambda total: min(total, 100))
    async with job(flow):
        pass
    assert [(each.key, each.old, each.new) for each in changes] == [("b", 200, 100)]


async def test_rows_of_windows_come_on_time_with_the_watermark(job):
    def build():
        flow, inbox = Flow("fills"), Inbox()
        keyed = flow.source(inbox, name="in", time=EventTime(1, unit="s")).key_by(0, name="by key")
        return flow, inbox, keyed.window(windows.Tumbling(10)).table(agg.Count(), keep=100, name="tens")

    flow, inbox, _ = build()
    async with job(flow):
        await inbox.send_many([("a", 1), ("a", 2), ("a", 11), ("b", 12), ("a", 25)])
    flow, inbox, tens = build()
    copy = tens.map_values(abs, name="copy")
    counted = copy.changes().key_by(lambda _: 0, name="all").window(windows.Tumbling(10))
    counted.aggregate(agg.Count(), name="counted").sink(sink := ListSink())
    async with job(flow) as running:
        assert await contents(running, copy) == {("a", 0): 2, ("a", 10_000): 1, ("b", 10_000): 1}
        await inbox.send(("c", 45))
        await until(lambda: sink.items)
    assert (sink.items[0].start_ms, sink.items[0].value) == (20_000, 4)


@pytest.mark.parametrize("mode", ["unaligned", "aligned"])
async def test_recovered_records_wait_for_the_rows_of_a_new_lookup(job, mode):
    def build(grown):
        flow, asks, gate = Flow("fills"), Inbox(), asyncio.Event()
        base = flow.source(IterableSource(ROWS.items()), name="in").key_by(0, name="by key")
        table = base.aggregate(agg.Last(1), name="base")

        async def slow(key):
            await (asyncio.sleep(0) if grown else gate.wait())
            return key

        keyed = flow.source(asks, name="asks").map_async(slow, name="slow").key_by(int, name="by ask")
        if grown:
            first = keyed.lookup(table.map_values(abs, name="copy"), name="first")
            keyed = first.lookup(table, name="second")
        keyed.sink(sink := ListSink(), name="out")
        return flow, asks, sink.items

    flow, asks, _ = build(grown=False)
    async with job(flow) as running:
        await asks.send_many(list(ROWS))
        await until(lambda: running._supervisor.run.execution.readers["in"].ended)
        await running.checkpoint()
        await crash(running)
    flow, _, found = build(grown=True)
    async with job(flow, mode=mode, interval=0.001, capacity=4, batch_size=2):
        await until(lambda: len(found) == len(ROWS))
    assert found == [((key, value), value) for key, value in ROWS.items()]


async def test_a_lookup_of_a_tables_own_changes_does_not_hold_up_its_fill(job):
    flow, inbox, _ = start()
    await store(job(flow), inbox)
    flow, _, base = start()
    copy = base.map_values(abs, name="copy")
    copy.changes().lookup(copy, name="find").sink(sink := ListSink())
    async with job(flow, capacity=4, batch_size=2):
        await until(lambda: len(sink.items) == len(ROWS))


async def test_reads_wait_for_a_fill_and_a_stop_keeps_its_place(job):
    def build(sink):
        flow, _, base = start()
        base.map_values(abs, name="copy").changes().sink(sink, name="out")
        return flow

    flow, inbox, _ = start()
    await store(job(flow), inbox)
    async with job(build(stuck := Gated()), capacity=4, batch_size=2) as running:
        read = asyncio.create_task(running.table("copy").get(199))
        await until(lambda: stuck.calls)
        assert await running.table("base").get(199) == 597
        assert not read.done()
        await running.stop(timeout=0)
        with pytest.raises(JobError, match="ended before the table 'copy' had the rows"):
            await read
    (free := Gated()).gate.set()
    async with job(build(free)) as running:
        assert await running.table("copy").get(199, fresh=True) == 597
    assert sorted(change.key for change in free.items) == list(ROWS)


async def test_a_spilled_table_stays_on_disk_and_the_new_one_spills(job):
    rows = {key: "x" * 2000 + str(key) for key in range(3000)}
    flow, inbox, _ = start()
    async with job(flow, cache_bytes=1) as running:
        await inbox.send_many(list(rows.items()))
        [table] = running._supervisor.tables.operators("base")
        await running.table("base").get(0, fresh=True)
        await running.checkpoint()
        await until(lambda: not table.entries.resident_entries)
    flow, _, base = start()
    base.map_values(lambda text: text + ".", name="copy")
    async with job(flow, cache_bytes=1) as running:
        assert await running.table("copy").get(0)
        [table], [copy] = map(running._supervisor.tables.operators, ("base", "copy"))
        assert not table.entries.resident_entries
        assert copy.entries.on_disk
        assert await contents(running, "copy") == {key: text + "." for key, text in rows.items()}


def random_tables(random, tables):
    """`{name: (kind, number, inputs)}` after a few changes, and the steps whose function has changed."""
    tables, dropped = dict(tables), []
    for _ in range(random.randint(1, 3)):
        name = random.choice([*tables, f"t{len(tables)}", f"t{len(tables)}"])
        earlier = ["base", *[each for each in tables if int(each[1:]) < int(name[1:])]]
        kind, number, inputs = tables.get(name, (random.choice(["filter", "map", "group", "join"]), 2, None))
        if inputs and random.random() < 0.5:
            number += 1
            dropped.append(f"{name} by" if kind == "group" and random.random() < 0.7 else name)
            number -= kind == "group" and dropped[-1] == name
        else:
            inputs = random.choice(earlier), random.choice(earlier)
        tables[name] = kind, number, inputs
    return tables, dropped


def build_random(random, tables, rows):
    """The flow, and what each of its tables should hold."""
    flow, inbox, base = start(random.randint(1, 3))
    made, model = {"base": base}, {"base": rows}
    for name, (kind, n, (left, right)) in tables.items():
        table, ours, options = made[left], model[left], {"name": name, "parallelism": random.randint(1, 3)}
        if kind == "filter":
            made[name] = table.filter(lambda row, n=n: hash(row.value) % n, **options)
            model[name] = {key: value for key, value in ours.items() if hash(value) % n}
        elif kind == "map":
            made[name] = table.map_values(lambda value, n=n: hash(value) % 1000 + n, **options)
            model[name] = {key: hash(value) % 1000 + n for key, value in ours.items()}
        elif kind == "group":
            groups = table.group_by(lambda row, n=n: hash(row.value) % (5 * n), name=f"{name} by")
            made[name] = groups.aggregate(agg.Count(), **options)
            model[name] = dict(Counter(hash(value) % (5 * n) for value in ours.values()))
        else:
            made[name], theirs = table.join(made[right], how="outer", **options), model[right]
            model[name] = {key: (ours.get(key), theirs.get(key)) for key in {*ours, *theirs}}
    return flow, inbox, model


@pytest.mark.parametrize("seed", [*range(3), *[pytest.param(seed, marks=pytest.mark.soak) for seed in range(3, 150)]])
async def test_tables_equal_their_recomputation_through_changes_and_crashes(job, seed, monkeypatch):
    random, tables, rows, put, puts = Random(seed), {}, {}, Filler._put, []
    monkeypatch.setattr(Filler, "_put", lambda *arguments: (put(*arguments), puts.append(None)))
    for _ in range(4):
        tables, dropped = random_tables(random, tables)
        for attempt in reversed(range(random.randint(1, 3))):
            flow, inbox, _ = build_random(random, tables, rows)
            options = {"capacity": 4, "batch_size": 2, "cache_bytes": random.choice([1, 1 << 30])}
            async with job(
                flow, drop_state=dropped, mode=random.choice(["unaligned", "aligned"]), **options
            ) as running:
                execution, enough = running._supervisor.run.execution, len(puts) + random.randrange(30)
                if attempt:
                    while execution.unfilled and len(puts) < enough:
                        await asyncio.sleep(0)
                    await running.checkpoint()
                    await crash(running)
                    continue
                for name, wanted in build_random(random, tables, rows)[2].items():
                    assert await contents(running, name) == wanted, name
                more = {random.randrange(60): random.randrange(1000) for _ in range(30)}
                await inbox.send_many(list(more.items()))
                rows |= more
        async with job(build_random(random, tables, rows)[0]) as running:
            assert not running._supervisor.run.execution.unfilled
            await running.checkpoint()


async def test_a_key_is_listed_once_amid_its_first_checkpoint():
    table = StateTable(StateScope(Catalog("step", 0), range(128), Clock(), None), 0)
    table.put("key", 1)
    next(table.save(Changes()))
    assert await keys_in_memory(Scheduler(), [table]) == [["key"]]
