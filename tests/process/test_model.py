"""`process` gives what a naive loop over the records gives, however it is batched, stored, restarted or awaited."""

import asyncio
from collections import defaultdict
from copy import deepcopy
from itertools import count
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowlet import TTL, Flow, Timer
from flowlet.connectors.files import JsonLinesSink
from flowlet.operators.process import lists, maps
from flowlet.state import timelines
from flowlet.testing import Harness

from .flows import function, source

END = 2**62
TTLS = [None, *(TTL(0.02, time="event", refresh=refresh) for refresh in ("write", "read", "never"))]
SUBKEYS, TAGS = st.sampled_from(["b", "a", 3, (1, None)]), st.sampled_from([None, "x", "y"])
ACTIONS = st.one_of(
    st.tuples(st.sampled_from(["set", "grow", "clear", "append", "extend", "pop", "empty", "wipe", "show", "show"])),
    st.tuples(st.sampled_from(["put", "put", "nest", "delete"]), SUBKEYS),
    st.tuples(st.just("timer"), st.integers(-10, 30), TAGS),
    st.tuples(st.just("cancel"), st.sampled_from(["x", "y"])),
)
RECORDS = st.tuples(st.sampled_from("abc"), st.integers(-12, 8), st.lists(ACTIONS, min_size=1, max_size=4))
# Nothing; a restart with a parallelism; a crash; a checkpoint some rounds of the loop into the work, then a crash.
EVENTS = [None, 1, 2, 3, "crash", *(("cut", rounds) for rounds in (4, 7, 11, 16, 25))]
ROUNDS = st.tuples(st.lists(RECORDS, min_size=2, max_size=10), st.sampled_from(EVENTS))


def act(actions, ctx, ttl):
    value, items, entries = ctx.value("s", ttl), ctx.list("s", ttl), ctx.map("s", ttl)
    for action in actions:
        match action:
            case ("set",):
                value.set([ctx.timestamp_ms])
            case ("grow",):
                value.get([]).append(0)
            case ("clear",):
                value.clear()
            case ("append",):
                items.append([ctx.timestamp_ms])
            case ("extend",):
                items.extend(range(20))
            case ("pop",) if len(items):
                ctx.emit(("popped", items.popleft(), ctx.timestamp_ms))
            case ("empty",):
                items.clear()
            case ("wipe",):
                entries.clear()
            case ("put", subkey):
                entries[subkey] = [ctx.timestamp_ms]
            case ("nest", subkey):
                entries.get(subkey, []).append(0)
            case ("delete", subkey):
                entries.pop(subkey, None)
            case ("timer", offset, tag):
                ctx.set_timer(ctx.timestamp_ms + offset, tag=tag)
            case ("cancel", tag):
                ctx.cancel_timer(tag)
            case ("show",):
                seen = (len(entries), value.get(), list(items), list(entries.items()))
                ctx.emit((deepcopy(seen), ctx.watermark_ms, ctx.timestamp_ms))


def on_timer(timer, ctx, ttl):
    ctx.emit((timer.tag, timer.at_ms, ctx.timestamp_ms))
    act([("show",), ("timer", 15, "x") if timer.tag == "x" else ("cancel", "y")], ctx, ttl)


class Model:
    """A `ctx` over plain dicts. Every piece of state is `[content, deadline]`."""

    def __init__(self, ttl):
        self.ttl, self.output, self.ending = ttl, defaultdict(list), False
        self.state, self.timers, self.ranks, self.now = defaultdict(dict), {}, count(), -END

    def run(self, records, delay):
        for key, timestamp, actions in records:
            self.key, self.timestamp_ms = key, timestamp
            act(actions, self, self.ttl)
            self.fire(max(self.now, timestamp - delay))
        self.ending = True
        self.fire(END)
        return self.output

    def fire(self, watermark):
        while self.timers and (first := min(self.timers, key=self.timers.get)) and self.timers[first][0] <= watermark:
            self.key, self.timestamp_ms = first[0], self.timers.pop(first)[0]
            self.now = max(self.now, self.timestamp_ms)
            on_timer(Timer(self.key, self.timestamp_ms, "event", first[1]), self, self.ttl)
        self.now = watermark

    @property
    def watermark_ms(self):
        return END if self.ending else self.now

    def emit(self, value):
        self.output[self.key].append(value)

    def set_timer(self, at_ms, tag):
        if not self.ending:
            self.cancel_timer(tag)
            self.timers.setdefault((self.key, tag, None if tag else at_ms), (at_ms, next(self.ranks)))

    def cancel_timer(self, tag):
        self.timers.pop((self.key, tag, None), None)

    def value(self, name, ttl):
        return ModelValue(self, "value")

    def list(self, name, ttl):
        return ModelList(self, "list")

    def map(self, name, ttl):
        return ModelMap(self, "map")


class ModelMap:
    def __init__(self, model, kind):
        self.model, self.cells = model, model.state[model.key, kind]
        for subkey in [subkey for subkey, cell in self.cells.items() if cell[1] <= model.now]:
            del self.cells[subkey]

    def refresh(self, cell, reading=False):
        ttl = self.model.ttl
        if ttl is None:
            cell[1] = END + 1
        elif cell[1] == -END or ttl.refresh == "read" or (ttl.refresh == "write" and not reading):
            cell[1] = max(cell[1], max(self.model.timestamp_ms, self.model.now) + 20)
        return cell[0]

    def get(self, subkey, default=None):
        return self.refresh(self.cells[subkey], reading=True) if subkey in self.cells else default

    def __setitem__(self, subkey, content):
        cell = self.cells.setdefault(subkey, [None, -END])
        cell[0] = content
        self.refresh(cell)

    def pop(self, subkey, default):
        return self.cells.pop(subkey, [default])[0]

    def items(self):
        return [(subkey, ModelMap.get(self, subkey)) for subkey in self.cells]

    def clear(self):
        self.cells.clear()

    def __len__(self):
        return len(self.cells)


class ModelValue(ModelMap):
    def get(self, default=None):
        return super().get(None, default)

    def set(self, content):
        self[None] = content


class ModelList(ModelMap):
    def append(self, item):
        latest, rank = max((cell[1] for cell in self.cells.values()), default=-END), next(self.model.ranks)
        self[rank] = item
        self.cells[rank][1] = max(self.cells[rank][1], latest)

    def extend(self, items):
        for item in items:
            self.append(item)

    def popleft(self):
        return self.pop(next(iter(self.cells)), None)

    def __iter__(self):
        return (item for _, item in self.items())


def flow_of(ttl, delay, parallelism, awaiting):
    async def dawdle(ctx):
        for _ in range((ctx.timestamp_ms + ord(ctx.key)) % 4 * 3):
            await asyncio.sleep(0)

    async def await_record(record, ctx):
        act(record[2][:1], ctx, ttl)
        await dawdle(ctx)
        act(record[2][1:], ctx, ttl)

    async def await_timer(timer, ctx):
        await dawdle(ctx)
        on_timer(timer, ctx, ttl)

    plain = function(lambda record, ctx: act(record[2], ctx, ttl), on_timer=lambda t, ctx: on_timer(t, ctx, ttl))
    fn = function(await_record, on_timer=await_timer) if awaiting else plain
    options = {"concurrency": awaiting} if awaiting else {}
    flow = Flow("model")
    processed = source(flow, delay=delay / 1000).key_by(0).process(fn, name="step", parallelism=parallelism, **options)
    # What a later step sees of keys and time is part of the result.
    observer = function(lambda value, ctx: ctx.emit((ctx.key, value, ctx.timestamp_ms, ctx.watermark_ms)))
    processed.process(observer, name="observer").sink(JsonLinesSink("unused"), name="out")
    return flow


async def checkpoint_after(rounds, job):
    for _ in range(rounds):
        await asyncio.sleep(0)
    await job.checkpoint()


@pytest.mark.parametrize("awaiting", [0, 2], ids=["plain", "async"])
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    rounds=st.lists(ROUNDS, min_size=2, max_size=4),
    ttl=st.sampled_from(TTLS),
    delay=st.sampled_from([0, 6]),
    batch_size=st.sampled_from([1, 3, 1024]),
    capacity=st.sampled_from([1, 4, 8192]),
    cache_bytes=st.sampled_from([1, 1 << 26]),
    cramped=st.booleans(),
)
def test_process_agrees_with_a_naive_loop(awaiting, rounds, ttl, delay, batch_size, capacity, cache_bytes, cramped):
    clock = count(100, 3)
    rounds = [
        ([(key, next(clock) + skew, actions) for key, skew, actions in records], then) for records, then in rounds
    ]

    async def run():
        options = {"batch_size": batch_size, "capacity": capacity, "cache_bytes": cache_bytes}
        async with Harness(flow_of(ttl, delay, 1, awaiting), **options) as h:
            for records, then in rounds:
                match then:
                    case ("cut", wait):
                        await asyncio.gather(h.send("in", *records), checkpoint_after(wait, h.job))
                        await h.crash()
                    case "crash":
                        await h.send("in", *records)
                        await h.crash()
                    case _:
                        await h.send("in", *records)
                        if then:
                            await h.restart(flow_of(ttl, delay, then, awaiting))
            await h.end()
            return h.take("out")

    # A few entries then take the paths that are meant for thousands.
    with (
        patch.object(maps, "_LARGEST_MAP_SORTED", 0 if cramped else maps._LARGEST_MAP_SORTED),
        patch.object(lists, "_CHUNK", 3 if cramped else lists._CHUNK),
        patch.object(timelines, "_PAGE_SIZE", 2),
    ):
        output = asyncio.run(run())
    actual = defaultdict(list)
    for key, value, timestamp, watermark in output:
        actual[key].append(value)
        assert timestamp == value[-1]
        assert watermark < END
    assert actual == Model(ttl).run([record for records, _ in rounds for record in records], delay)
