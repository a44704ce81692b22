"""Values, lists and maps, and how long they live."""

from datetime import timedelta

import pytest

from flowlet import TTL, FlowError, StepError
from flowlet.testing import Harness

from .flows import emit_timer, mapping, plain_or_async, processing, remains

spilled_or_not = pytest.mark.parametrize("cache_bytes", [1, 1 << 28], ids=["spilled", "in memory"])


def count(state, record):
    return (state or 0) + 1, (state or 0) + 1


def counting(ttl):
    def on_record(record, ctx):
        seen = ctx.value("seen", ttl)
        seen.set(seen.get(0) + 1)
        ctx.emit(seen.get())

    return processing(on_record)


either_step = pytest.mark.parametrize("flow_with", [counting, lambda ttl: mapping(count, ttl)], ids=["process", "map"])


@plain_or_async
@spilled_or_not
async def test_one_change_to_a_huge_list_or_map_writes_little(cache_bytes, wrap):
    def on_record(record, ctx):
        for number in range(record[2]):
            ctx.list("log").append(f"{number:0100}")
            ctx.map("index")[number] = f"{record[1]:0100}"
        if not record[2]:
            ctx.emit((sum(1 for _ in ctx.list("log")), len(ctx.map("index")), int(ctx.map("index")[0])))

    async with Harness(processing(wrap(on_record)), cache_bytes=cache_bytes) as h:
        await h.send("in", ("a", 0, 3000))
        await h.job.checkpoint()
        # A small cache may have demanded checkpoints before that one.
        assert sum(record.info.state_bytes for record in h.job._supervisor.observer.checkpoints.recent) > 600_000
        await h.send("in", ("a", 7, 1), ("a", 8, 0))
        assert (await h.job.checkpoint()).state_bytes < 5000
        await h.restart()
        await h.send("in", ("a", 9, 0))
        assert h.take("out") == [(3001, 3000, 7)] * 2


@spilled_or_not
async def test_changes_in_place_are_saved(cache_bytes):
    def on_record(record, ctx):
        if ctx.value("s").get() is None:
            ctx.value("s").set([])
            ctx.list("s").append([])
        places = [ctx.value("s").get(), ctx.list("s")[-1], ctx.map("s").setdefault("k", [])]
        for place in places:
            place.append(record[1])
        ctx.emit([list(place) for place in places])

    async with Harness(processing(on_record), cache_bytes=cache_bytes) as h:
        for number in range(3):
            await h.send("in", ("a", number))
            await h.restart()
        assert h.take("out")[-1] == [[0, 1, 2]] * 3


@spilled_or_not
@pytest.mark.parametrize("time", ["processing", "event"])
async def test_nothing_remains_of_keys_that_are_gone(cache_bytes, time):
    def on_record(record, ctx):
        ttl = TTL(10, time=time)
        ctx.value("v", ttl).set(1)
        ctx.list("l", ttl).extend(range(35))
        ctx.map("m", ttl).update(a=1, b=2)
        ctx.set_timer(after=5, time=time, tag="t")

    async with Harness(processing(on_record, emit_timer), cache_bytes=cache_bytes) as h:
        await h.send("in", *((key, 0) for key in range(20)))
        await h.restart()
        assert remains(h)
        await h.advance(10)
        await h.watermark("in", 10_000)
        await h.restart()
        assert len(h.take("out")) == 20
        assert remains(h) == []


@either_step
@pytest.mark.parametrize(("refresh", "counts"), [("write", [1, 2, 3, 1]), ("never", [1, 2, 1, 1])])
async def test_state_lives_from_its_last_refresh(flow_with, refresh, counts):
    async with Harness(flow_with(TTL(timedelta(seconds=10), refresh=refresh))) as h:
        for pause in (6, 6, 10, 10):
            await h.send("in", ("a", 0))
            await h.advance(pause)
            await h.restart()
        assert h.take("out") == counts
        assert remains(h) == []


@either_step
async def test_event_time_expiry_falls_between_the_records_of_a_batch(flow_with):
    async with Harness(flow_with(TTL(0.1, time="event"))) as h:
        await h.send("in", ("a", 0), ("b", 99), ("a", 50), ("b", 199), ("a", 151))
        assert h.take("out") == [1, 1, 2, 2, 1]


@spilled_or_not
@either_step
async def test_a_key_set_again_in_the_checkpoint_that_sweeps_it_lives_its_own_time(flow_with, cache_bytes):
    async with Harness(flow_with(10), cache_bytes=cache_bytes) as h:
        await h.send("in", ("a", 0))
        await h.restart()
        await h.advance(10)
        await h.send("in", ("a", 0))
        await h.restart()
        await h.advance(9.999)
        await h.send("in", ("a", 0))
        assert h.take("out") == [1, 1, 2]


@either_step
async def test_adding_changing_and_removing_a_ttl_keeps_the_state(flow_with):
    async with Harness(flow_with(None)) as h:
        for ttl, pause in ((100, 50), (5, 4), (TTL(1, time="event"), 500), (5, 4), (None, 500), (5, 5)):
            await h.restart(flow_with(ttl))
            await h.send("in", ("a", 0))
            await h.advance(pause)
        await h.send("in", ("a", 0))
        assert h.take("out") == [1, 2, 3, 4, 5, 6, 1]


async def test_items_from_before_a_list_had_a_ttl_expire_with_the_next_one():
    def collecting(ttl):
        return processing(lambda r, ctx: (ctx.list("l", ttl).append(r[1]), ctx.emit(list(ctx.list("l", ttl)))))

    async with Harness(collecting(None)) as h:
        await h.send("in", ("a", 1))
        await h.restart(collecting(10))
        for number in (2, 3, 4):
            await h.send("in", ("a", number))
            await h.advance(6)
        assert h.take("out") == [[1], [1, 2], [1, 2, 3], [3, 4]]


def keep_and_emit(wrap):
    def on_record(record, ctx):
        ctx.map("m")["k"] = state = {"items": [record]}
        ctx.emit(wrap(state))

    return processing(on_record, on_error="skip")


@pytest.mark.parametrize(
    "flow",
    [
        mapping(lambda state, record: (state := [record], state)),
        mapping(lambda state, record: (state := {1}, {"seen": state}), ttl=1),
        keep_and_emit(lambda state: ("a", state)),
        keep_and_emit(dict),
        processing(lambda record, ctx: ctx.emit(ctx.list("l"))),
    ],
)
async def test_emitting_the_state_itself_is_reported(flow):
    with pytest.raises(StepError, match=r"'step'.*Emit (a copy|what that holds)"):
        async with Harness(flow) as h:
            await h.send("in", ("a", 0))


async def test_copies_and_cleared_state_may_be_emitted():
    def on_record(record, ctx):
        ctx.value("kept").set([record])
        ctx.value("given").set([record])
        ctx.emit((list(ctx.value("kept").get()), ctx.value("given").get()))
        ctx.value("given").clear()

    async with Harness(processing(on_record)) as h:
        await h.send("in", ["a", 0])
        assert h.take("out") == [([["a", 0]], [["a", 0]])]


@pytest.mark.parametrize("ttl", [0, -1, "5", True])
def test_a_bad_ttl_is_refused_with_the_steps_name(ttl):
    with pytest.raises(FlowError, match="step 'step': ttl must"):
        mapping(count, ttl)
