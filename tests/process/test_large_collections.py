"""What a call does to a list or a map costs the same however large that is."""

from itertools import islice

import pytest

from flowlet import TTL
from flowlet.state.kinds import NestedTable
from flowlet.state.table import StateTable
from flowlet.testing import Harness

from .flows import awaiting, emit_timer, plain_or_async, processing, remains

SIZE = 400
spilled_or_not = pytest.mark.parametrize("cache_bytes", [1, 1 << 28], ids=["spilled", "in memory"])


def running(wrap=lambda method: method):
    """Each record names the function that is to be called for it."""
    return processing(wrap(lambda record, ctx: CALLS[record[2]](ctx)))


CALLS = {}


async def call(harness, fn, time=0, key="a"):
    CALLS[id(fn)] = fn
    await harness.send("in", (key, time, id(fn)))
    return harness.take("out")


@pytest.fixture
def reads(monkeypatch):
    """Has an item for each entry that is looked up."""
    seen, peek, entries_of = [], StateTable.peek, NestedTable.entries_of
    monkeypatch.setattr(StateTable, "peek", lambda *args: seen.append(1) or peek(*args))
    monkeypatch.setattr(NestedTable, "entries_of", lambda *args: seen.extend(found := entries_of(*args)) or found)
    return seen


@plain_or_async
@spilled_or_not
@pytest.mark.parametrize("ttl", [None, TTL(60, time="event", refresh="read")], ids=["for ever", "ttl"])
async def test_the_oldest_is_found_and_dropped_at_once(wrap, cache_bytes, ttl, reads):
    def fill(ctx):
        ctx.map("m", ttl).update((-number, number) for number in range(SIZE))
        ctx.list("l", ttl).extend(range(SIZE))
        ctx.emit(next(iter(ctx.map("m", ttl))))

    def drop(ctx):
        entries, items = ctx.map("m", ttl), ctx.list("l", ttl)
        del entries[next(iter(entries))]
        for key, value in entries.items():
            if value > 2:
                break
            del entries[key]
        for item in items:
            if item > 2:
                break
            items.popleft()
        ctx.emit((entries.popitem(), len(entries), items[0], 4 in items, len(items)))

    async with Harness(running(wrap), cache_bytes=cache_bytes) as h:
        assert await call(h, fill) == [0]
        await h.restart()
        reads.clear()
        assert await call(h, drop, time=5) == [((-3, 3), SIZE - 4, 3, True, SIZE - 3)]
        assert len(reads) < SIZE * 0.75


@spilled_or_not
async def test_an_async_call_counts_a_map_without_reading_it_while_entries_expire(cache_bytes, reads):
    ttl = TTL(1, time="event")

    def fill(ctx):
        ctx.map("m", ttl).update((ctx.timestamp_ms + number, 0) for number in range(SIZE if ctx.timestamp_ms else 3))

    CALLS.update(fill=fill, wait=lambda ctx: None, count=lambda ctx: ctx.emit(len(ctx.map("m", ttl))))
    async with Harness(running(awaiting), cache_bytes=cache_bytes) as h:
        await h.send("in", ("a", 0, "fill"), ("a", 500, "fill"))
        await h.restart()
        reads.clear()
        # The calls of key "b" hold the sweep back.
        await h.send("in", *[("b", 600, "wait")] * 3, ("c", 1100, "wait"), ("a", 1100, "count"))
        assert h.take("out") == [SIZE]
        assert len(reads) < SIZE / 4


def clearing(state):
    state.clear()
    refill(state)


def refill(state):
    state.update(dict.fromkeys(range(500, 700))) if hasattr(state, "update") else state.extend(range(500, 700))


def thinning(state):
    for number in range(0, 150, 2):
        state.pop(149 - number, None) if hasattr(state, "pop") else state.popleft()


@plain_or_async
@pytest.mark.parametrize("kind", ["list", "map"])
async def test_a_loop_sees_what_there_was_when_it_began(wrap, kind):
    def loop(change):
        def body(ctx):
            state = getattr(ctx, kind)("s")
            state.update(dict.fromkeys(range(150))) if kind == "map" else state.extend(range(150))
            iterator = iter(state)
            seen = list(islice(iterator, 3))
            change(getattr(ctx, kind)("s", ttl=60))
            ctx.emit(seen + list(iterator))

        return body

    async with Harness(running(wrap)) as h:
        for change in (clearing, refill, thinning):
            assert await call(h, loop(change), key=change.__name__) == [list(range(150))]


@plain_or_async
async def test_an_iterator_that_is_emitted_outlives_its_call(wrap):
    def emitting(ctx):
        ctx.map("m").update(dict.fromkeys(range(100)))
        ctx.emit(key for key in ctx.map("m"))

    async with Harness(running(wrap)) as h:
        [keys] = await call(h, emitting)
        await call(h, lambda ctx: None, key="b")
        assert list(keys) == list(range(100))


@plain_or_async
@spilled_or_not
async def test_a_large_map_keeps_the_order_of_a_dict_and_leaves_nothing(wrap, cache_bytes):
    def churn(entries, start):
        for number in range(start, start + 150):
            entries[number * 31 % 173] = number
            entries.pop(number * 17 % 173, None)
        return list(entries.items())

    model = {}
    async with Harness(running(wrap), cache_bytes=cache_bytes) as h:
        for start in (0, 150, 300):
            got = await call(h, lambda ctx, start=start: ctx.emit(churn(ctx.map("m", ttl=10), start)))
            assert got == [churn(model, start)]
            await h.restart()
        await h.advance(10)
        await h.restart()
        assert remains(h) == []


async def test_a_failed_async_call_leaves_the_order_as_it_was():
    def failing(record, ctx):
        entries = ctx.map("m")
        entries.update(dict.fromkeys(range(record[1], record[1] + 200)))
        for key in list(islice(entries, 70)):
            del entries[key]
        ctx.emit(list(entries))
        assert record[1] != 200

    async with Harness(processing(awaiting(failing), on_error="skip")) as h:
        await h.send("in", ("a", 0), ("a", 200), ("a", 400))
        assert h.take("out")[-1] == [*range(140, 200), *range(400, 600)]


async def test_many_timers_of_one_key_and_time_fire_in_the_order_they_were_set():
    def setting(record, ctx):
        for tag in range(300, 0, -1):
            ctx.set_timer(10, tag=tag)

    async with Harness(processing(setting, emit_timer)) as h:
        await h.send("in", ("a", 0))
        await h.end()
        assert [tag for _, _, tag in h.take("out")] == list(range(300, 0, -1))
