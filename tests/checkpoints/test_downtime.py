"""Processing time that passes while a job is down."""

import asyncio
import sys
import time

import pytest

from flowlet import Checkpoints, Flow, IngestionTime, agg, windows
from flowlet.connectors.app import Inbox
from flowlet.runtime import catch_up
from tests.engine.flows import collect, counted, driven, own_time
from tests.helpers import Gated, Scripted, crash, until

from .killing import READY, worker
from .parts import job_in

HOUR_MS = 3_600_000


class CountUntilTheDeadline:
    def __init__(self, deadline_ms=1000):
        self._deadline_ms = deadline_ms

    def on_record(self, record, ctx):
        ctx.value("count").set(ctx.value("count").get(0) + 1)
        ctx.set_timer(self._deadline_ms, time="processing")

    def on_timer(self, timer, ctx):
        ctx.emit(ctx.value("count").get())
        ctx.value("count").clear()


def count_for_a_second(count, record):
    count = (count or 0) + 1
    return count, count


def in_seconds(stream, **options):
    return stream.window(windows.Tumbling(1), **options).aggregate(agg.Count()).map("value")


STEPS = {
    "timer": lambda stream: stream.key_by(lambda _: 0).process(CountUntilTheDeadline()),
    "window": lambda stream: in_seconds(stream, time="processing"),
    "ingestion time in mid-stream": lambda stream: in_seconds(stream.assign_time(IngestionTime())),
    "ttl": lambda stream: stream.key_by(lambda _: 0).stateful_map(count_for_a_second, ttl=1).filter(lambda n: n == 500),
    "ingestion time": in_seconds,
}


def behind_a_gate(step, gate):
    """Only the first record gets through a closed gate."""

    async def wait(record):
        if record:
            await gate.wait()
        return record

    flow, inbox = Flow("test"), Inbox()
    stream = flow.source(inbox, time=IngestionTime() if step == "ingestion time" else None)
    return flow, inbox, collect(STEPS[step](stream.map_async(wait)))


@pytest.mark.parametrize("crashes", [1, 2])
@pytest.mark.parametrize("step", STEPS)
async def test_recovered_records_go_before_what_fell_due_meanwhile(tmp_path, step, crashes):
    gate, checkpoints = asyncio.Event(), Checkpoints(tmp_path, interval=None)
    for life in range(crashes):
        flow, inbox, _ = behind_a_gate(step, gate)
        async with driven(flow, life * HOUR_MS, checkpoints=checkpoints) as run:
            if not life:
                await inbox.send(0)
                await run.settle()
                await asyncio.gather(*map(inbox.send, range(1, 500)))
            await run.job.checkpoint()
            await crash(run.job)
    gate.set()
    flow, _, out = behind_a_gate(step, gate)
    async with driven(flow, 5 * HOUR_MS, checkpoints=checkpoints) as run:
        await run.advance(200)
        await until(lambda: out)
    assert out == [500]


async def test_ingestion_time_is_that_of_the_send_even_before_the_source_has_had_its_turn(tmp_path):
    def build(sink):
        flow, source = Flow("test"), Scripted()
        records = flow.source(source, time=IngestionTime())
        records.sink(sink)
        return flow, source, counted(records, 1000)[0]

    options = {"checkpoints": Checkpoints(tmp_path, interval=None), "batch_size": 2, "capacity": 2}
    flow, source, _ = build(Gated())
    async with driven(flow, **options) as run:
        await run.send(source, *range(500))
        await run.advance(5000)
        assert (await run.job.checkpoint()).in_flight_records > 490
        await crash(run.job)
    flow, _, out = build(sink := Gated())
    sink.gate.set()
    async with driven(flow, HOUR_MS, **options) as run:
        await run.advance(200)
    assert out == [(0, 500)]


async def test_new_records_wait_and_get_the_present_time_while_other_sources_go_on(tmp_path):
    gate, checkpoints = asyncio.Event(), Checkpoints(tmp_path, interval=None)
    flow, inbox, _ = behind_a_gate("window", gate)
    async with driven(flow, checkpoints=checkpoints) as run:
        await inbox.send(1)
        await crash(run.job)
    flow, inbox, out = behind_a_gate("window", gate)
    others = collect(flow.source(other := Scripted(), name="other"), name="others")
    async with driven(flow, HOUR_MS, checkpoints=checkpoints) as run:
        sending = asyncio.gather(inbox.send(0), inbox.send(0))
        await run.send(other, "unrelated")
        assert (others, sending.done()) == (["unrelated"], False)
        gate.set()
        await sending
        await run.advance(1000)
    assert out == [1, 2]


async def test_a_call_that_never_returns_holds_the_clock_only_for_a_while(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(catch_up, "LONGEST_SECONDS", 0)
    for life in range(2):
        flow, inbox, out = behind_a_gate("timer", asyncio.Event())
        async with driven(flow, life * HOUR_MS, checkpoints=Checkpoints(tmp_path, interval=None)) as run:
            if life:
                await until(lambda: out)  # noqa: B023
            else:
                await inbox.send(0)
                await run.settle()
                await inbox.send(1)
            await crash(run.job)
    assert out == [1] and "processing time goes on without them" in caplog.text


async def test_a_branch_whose_recovered_records_are_through_does_not_wait_for_another(tmp_path):
    def build(gate):
        flow, inboxes, outs = Flow("test"), [Inbox(), Inbox()], []
        for name, inbox, opened in zip("ab", inboxes, [gate, asyncio.Event()], strict=True):
            waiting = flow.source(inbox, name=name).map_async(
                lambda _, opened=opened: opened.wait(), name=f"{name} wait"
            )
            keyed = waiting.key_by(lambda _: 0, name=f"{name} key")
            outs.append(collect(keyed.process(CountUntilTheDeadline(), name=f"{name} count"), name=f"{name} out"))
        return flow, inboxes, outs

    gate, checkpoints = asyncio.Event(), Checkpoints(tmp_path, interval=None)
    flow, inboxes, _ = build(asyncio.Event())
    async with driven(flow, checkpoints=checkpoints) as run:
        await asyncio.gather(*(inbox.send(n) for inbox in inboxes for n in range(3)))
        await crash(run.job)
    gate.set()
    flow, inboxes, outs = build(gate)
    async with driven(flow, HOUR_MS, checkpoints=checkpoints) as run:
        await until(lambda: outs[0])
        await inboxes[0].send(0)
        await crash(run.job)
    assert outs[0][0] == 3 and outs[1] == []


async def test_a_branch_that_has_caught_up_does_not_go_back_in_time_with_one_that_has_not(tmp_path):
    class Stamp:
        def on_record(self, record, ctx):
            ctx.emit(ctx.now_ms)

        def on_timer(self, timer, ctx): ...

    def build(gate):
        flow, inboxes, outs = Flow("test"), [Inbox(), Inbox()], []
        for name, inbox, opened in zip("ab", inboxes, [gate, asyncio.Event()], strict=True):
            waiting = flow.source(inbox, name=name).map_async(lambda _, at=opened: at.wait(), name=f"{name} wait")
            keyed = waiting.key_by(lambda _: 0, name=f"{name} key")
            outs.append(collect(keyed.process(Stamp(), name=f"{name} stamp"), name=f"{name} out"))
        return flow, inboxes, outs

    checkpoints = Checkpoints(tmp_path, interval=None)
    for now_ms, branch in ((0, 1), (HOUR_MS, 0)):
        flow, inboxes, _ = build(asyncio.Event())
        async with driven(flow, now_ms, checkpoints=checkpoints) as run:
            await inboxes[branch].send(0)
            await crash(run.job)
    (gate := asyncio.Event()).set()
    flow, _, outs = build(gate)
    async with driven(flow, 2 * HOUR_MS, checkpoints=checkpoints) as run:
        await until(lambda: outs[0])
        await crash(run.job)
    assert outs[0] == [HOUR_MS]


async def test_a_step_that_sets_its_first_deadline_during_recovery_is_not_set_back(tmp_path):
    gates, counts = {record: asyncio.Event() for record in ("k1", "k2", "x")}, []

    def count(seen, record):
        counts.append((seen or 0) + 1)
        return counts[-1], record

    def build():
        flow, inboxes = Flow("test"), {"k": Inbox(), "x": Inbox()}
        k, x = (flow.source(each).map_async(lambda record: gates[record].wait()) for each in inboxes.values())
        for stream in (k.key_by(bool).stateful_map(count, ttl=60), x):
            collect(stream.window(windows.Tumbling(1), time="processing").aggregate(agg.Count()))
        return flow, inboxes

    checkpoints, (flow, inboxes) = Checkpoints(tmp_path, interval=None), build()
    async with driven(flow, checkpoints=checkpoints) as run:
        await asyncio.gather(*(inboxes[record[0]].send(record) for record in gates))
        await crash(run.job)
    flow, inboxes = build()
    async with driven(flow, HOUR_MS, checkpoints=checkpoints) as run:
        gates["k1"].set()
        await until(lambda: counts)
        gates["x"].set()
        await inboxes["x"].send("x")  # Its source waits until that branch has caught up.
        gates["k2"].set()
        await inboxes["k"].send("k1")
        await until(lambda: len(counts) == 3)
    assert counts == [1, 2, 3]


def quiet_flow(*chunks, before=None):
    """With steps `before`, the time is assigned in mid-stream."""
    flow, source, time = Flow("test"), Scripted(*chunks), own_time(idle_after=5)
    stream = flow.source(source, time=time) if before is None else before(flow.source(source)).assign_time(time)
    return flow, source, *counted(stream, 20_000)


@pytest.mark.parametrize("before", [None, lambda stream: stream], ids=["at the source", "in mid-stream"])
@pytest.mark.parametrize("stopped_at", [[1000], [7000], [1000, 9000]], ids=["not yet idle", "idle", "twice"])
async def test_time_spent_down_counts_once_the_source_is_found_idle_again(tmp_path, stopped_at, before):
    checkpoints, now_ms, chunks = Checkpoints(tmp_path, interval=None), 0, []
    for stop_ms in stopped_at:
        flow, source, *_ = quiet_flow(*chunks, before=before)
        async with driven(flow, now_ms, checkpoints=checkpoints) as run:
            if not chunks:
                await run.send(source, 1000, 2000)
            await run.advance(stop_ms - now_ms)
        now_ms, chunks = stop_ms + 5000, source.chunks
    flow, _, out, _ = quiet_flow(*chunks, before=before)
    async with driven(flow, now_ms, checkpoints=checkpoints) as run:
        # Idle from 5 s on, and the watermark had 18 s to go.
        await run.advance(22_900 - now_ms)
        assert out == []
        await run.advance(100)
        assert out == [(0, 2)]


async def test_time_spent_down_makes_nothing_late_if_the_source_has_records_for_it(tmp_path):
    checkpoints = Checkpoints(tmp_path, interval=None)
    flow, source, *_ = quiet_flow()
    async with driven(flow, checkpoints=checkpoints) as run:
        await run.send(source, 1000)
        await run.advance(6000)
    flow, source, out, late = quiet_flow(*source.chunks)
    async with driven(flow, HOUR_MS, checkpoints=checkpoints) as run:
        await run.advance(4000)
        await run.send(source, 9000)
        await run.advance(6000)
        assert (out, late, run.watermark()) == ([], [], 10_000)


@pytest.mark.parametrize("reason", ["filtered", "slow call", "recovered call", "outage"])
async def test_time_spent_down_makes_nothing_late_that_is_slow_to_reach_a_later_step(tmp_path, reason):
    gate, checkpoints = asyncio.Event(), Checkpoints(tmp_path, interval=None)

    async def wait(record):
        if record == 9000:
            await gate.wait()
        return record

    def before(stream):
        return stream.filter(bool).map_async(wait)

    flow, source, *_ = quiet_flow(before=before)
    async with driven(flow, checkpoints=checkpoints) as run:
        await run.send(source, 1000)
        if reason == "recovered call":
            await run.send(source, 9000)
        await run.job.checkpoint()
        await crash(run.job)
    flow, source, out, late = quiet_flow(*source.chunks, before=before)
    async with driven(flow, HOUR_MS, checkpoints=checkpoints) as run:
        if reason == "outage":
            source.problem = "the server is down"
        elif reason != "recovered call":
            await run.send(source, 0 if reason == "filtered" else 9000)
        await run.advance(60_000 if reason == "outage" else 6000)
        source.problem = None
        gate.set()
        await run.send(source, 10_000)
        await run.advance(15_000)
    assert (out, late) == ([(0, 3 if "call" in reason else 2)], [])


def with_a_deadline(directory, deadline_ms, gate):
    async def wait(record):
        if record:
            await gate.wait()

    flow, inbox = Flow("test"), Inbox()
    out = collect(flow.source(inbox).map_async(wait).key_by(lambda _: 0).process(CountUntilTheDeadline(deadline_ms)))
    return job_in(directory, flow, batch_size=1024, capacity=8192), inbox, out


async def send_and_wait_to_be_killed(directory):
    deadline_ms = time.time_ns() // 1_000_000 + 200
    job, inbox, _ = with_a_deadline(directory, deadline_ms, asyncio.Event())
    # However slow the machine, the deadline passes while the job is down.
    job._supervisor.environment.clock.now_ms = lambda: deadline_ms - 200
    async with job:
        await asyncio.gather(*map(inbox.send, range(500)))
        print(READY, deadline_ms, flush=True)
        await job.wait()


async def test_confirmed_sends_count_before_a_timer_that_fell_due_after_a_sigkill(tmp_path):
    with worker(__name__, tmp_path) as process:
        deadline_ms = int(process.stdout.readline().removeprefix(READY))
    await until(lambda: time.time() * 1000 > deadline_ms)
    (gate := asyncio.Event()).set()
    job, _, out = with_a_deadline(tmp_path, deadline_ms, gate)
    async with job:
        await until(lambda: out)
    assert out == [500]


if __name__ == "__main__":
    asyncio.run(send_and_wait_to_be_killed(sys.argv[1]))
