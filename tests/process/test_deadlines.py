"""When state that was written out of order, or read, expires."""

import pytest

from flowlet import TTL
from flowlet.testing import Harness

from .flows import mapping, plain_or_async, processing, remains

TEN_SECONDS = TTL(10, time="event")


def keeping(ttl):
    def on_record(record, ctx):
        value, items, entries = ctx.value("s", ttl), ctx.list("s", ttl), ctx.map("s", ttl)
        if record[2] == "write":
            value.set(record[1])
            items.append(record[1])
            entries["k"] = record[1]
        elif record[2] == "clear":
            for state in (value, items, entries):
                state.clear()
        else:
            ctx.emit((value.get(), list(items), entries.get("k")))

    return processing(on_record)


async def seen_at(harness, *watermarks):
    for watermark in watermarks:
        await harness.watermark("in", watermark)
        await harness.send("in", ("a", watermark, "read"))
    return harness.take("out")


async def test_a_write_out_of_order_does_not_move_a_deadline_back():
    async with Harness(keeping(TEN_SECONDS), watermarks="manual") as h:
        await h.send("in", ("a", 50_000, "write"), ("a", 20_000, "write"))
        assert await seen_at(h, 59_999, 60_000) == [(20_000, [50_000, 20_000], 20_000), (None, [], None)]


async def test_nor_does_one_in_stateful_map():
    async with Harness(mapping(lambda state, record: (record[1], state), TEN_SECONDS), watermarks="manual") as h:
        await h.send("in", *[(key, time) for time in (50_000, 20_000) for key in "ab"])
        for key, watermark in (("a", 59_999), ("b", 60_000)):
            await h.watermark("in", watermark)
            await h.send("in", (key, watermark))
        assert h.take("out")[4:] == [20_000, None]


async def test_cleared_state_starts_afresh():
    async with Harness(keeping(TEN_SECONDS), watermarks="manual") as h:
        await h.send("in", ("a", 50_000, "write"), ("a", 50_000, "clear"), ("a", 20_000, "write"))
        assert await seen_at(h, 29_999, 30_000) == [(20_000, [20_000], 20_000), (None, [], None)]


@pytest.mark.parametrize(("time", "left"), [("event", (0, [0, 0], 0)), ("processing", (None, [0, 0], None))])
async def test_a_shorter_ttl_brings_a_deadline_forward_only_in_processing_time(time, left):
    async with Harness(keeping(TTL(10, time=time)), watermarks="manual") as h:
        await h.send("in", ("a", 0, "write"))
        await h.restart(keeping(TTL(1, time=time)))
        await h.send("in", ("a", 0, "write"))
        await h.advance(5)
        assert await seen_at(h, 5000) == [left]


@plain_or_async
async def test_a_read_renews_all_of_a_list_even_if_its_front_is_popped(wrap):
    def on_record(record, ctx):
        items = ctx.list("s", TTL(10, refresh="read"))
        {"fill": lambda: items.extend(range(5)), "read": lambda: items[2], "pop": items.popleft}.get(record[2], int)()
        ctx.emit(len(items))

    async with Harness(processing(wrap(on_record))) as h:
        for action, pause in (("fill", 6), ("read", 1), ("pop", 5), ("pop", 3.999), ("count", 0.001), ("count", 0)):
            await h.send("in", ("a", 0, action))
            await h.advance(pause)
        assert h.take("out") == [5, 5, 4, 3, 3, 0]
        assert remains(h) == []
