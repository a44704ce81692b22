import asyncio
import threading
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import permutations, product

import pytest

from flowlet import Checkpoints, Flow, FlowError, Job, StateError, StepError, windows
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.state import timelines
from flowlet.testing import Harness
from tests.helpers import Gated, crash, until, until_still

from .flows import exactly_once, joining, over, stored_entries, two_sides, within

TEN_MS = windows.Tumbling(0.01)
EVERY_KIND = {
    "interval": within(-10, 10, "outer"),
    "tumbling": over(TEN_MS),
    "sliding": over(windows.Sliding(0.01, 0.005)),
    "session": over(windows.Session(0.01)),
}
every_kind = pytest.mark.parametrize("join", EVERY_KIND.values(), ids=EVERY_KIND)


async def move_time(h, ms):
    await h.watermark("left", ms)
    await h.watermark("right", ms)


@pytest.mark.parametrize("arrival", list(permutations([("left", ("k", 10)), ("right", ("k", 11))])))
@pytest.mark.parametrize("swapped", [False, True])
async def test_a_session_join_does_not_depend_on_the_order_of_declaration_or_arrival(arrival, swapped):
    join = over(windows.Session(0.005))
    async with Harness(joining(lambda a, b: join(b, a) if swapped else join(a, b))) as h:
        for source, record in arrival:
            await h.send(source, record)
        await move_time(h, 15)
        assert h.take("pairs") == []
        await move_time(h, 16)
        assert h.take("pairs") == [(("k", 11), ("k", 10)) if swapped else (("k", 10), ("k", 11))]


async def test_a_left_record_with_no_key_has_no_match():
    async with Harness(joining(within(0, 10, "left"))) as h:
        await h.send("right", (None, 5))
        await h.send("left", (None, 5))
        await h.end()
        assert h.take("pairs") == [((None, 5), None)]


async def test_both_bounds_of_an_interval_belong_to_it():
    async with Harness(joining(within(-2, 3)), watermarks="manual") as h:
        await h.send("left", ("k", 10))
        await h.send("right", *[("k", time) for time in range(20)])
        assert [right[1] for _, right in h.take("pairs")] == [8, 9, 10, 11, 12, 13]


async def test_a_local_day_joins_all_its_25_hours():
    start = int(datetime(2024, 10, 26, 22, tzinfo=UTC).timestamp() * 1000)
    end = start + 25 * 3_600_000
    async with Harness(joining(over(windows.Tumbling(timedelta(days=1), tz="Europe/Paris")))) as h:
        await h.send("left", ("k", start))
        await h.send("right", ("k", start - 1), ("k", end - 1), ("k", end))
        await h.end()
        assert h.take("pairs") == [(("k", start), ("k", end - 1))]


@every_kind
@pytest.mark.parametrize("cache_bytes", [1, Checkpoints.cache_bytes])
async def test_the_watermark_clears_keys_that_never_come_again(join, cache_bytes):
    async with Harness(joining(join), watermarks="manual", cache_bytes=cache_bytes) as h:
        await h.send("left", *[(n, n) for n in range(200)])
        await h.send("right", *[(-n, n) for n in range(200)])
        await h.restart()
        assert stored_entries(h.job) >= 400
        await move_time(h, 300)
        await h.restart()
        assert stored_entries(h.job) == 0


@every_kind
async def test_late_records_of_both_sides_are_counted_and_kept(join):
    async with Harness(joining(join)) as h:
        await move_time(h, 100)
        await h.send("left", ("k", 1))
        await h.send("right", ("k", 2))
        assert (h.take("late"), h.take("pairs")) == ([("k", 1), ("k", 2)], [])
        assert h.job.metrics().steps["join"].late == 2


@every_kind
async def test_a_record_is_late_by_the_watermark_just_before_it_within_a_batch(join):
    async with Harness(joining(join)) as h:
        await h.watermark("right", 10**6)
        stragglers = [(-time, time - 50) for time in range(100, 10_000, 100)]
        await h.send("left", *[record for late in stragglers for record in (("k", late[1] + 50), late)])
        assert h.take("late") == stragglers


@every_kind
async def test_a_later_step_that_changes_its_pair_changes_no_other(join):
    def mark(pair):
        for record in pair:
            record[2].append("seen")
        return pair

    async with Harness(joining(lambda left, right: join(left, right).map(mark)), watermarks="manual") as h:
        for source in ("left", "right", "left", "right"):
            await h.send(source, ("k", 1, []))
        await h.end()
        pairs = h.take("pairs")
        assert len(pairs) >= 4
        assert all(left[2] == right[2] == ["seen"] for left, right in pairs)


async def test_a_stream_joins_itself():
    async with Harness(joining(lambda left, _: within(1, 5)(left, left))) as h:
        await h.send("left", ("k", 1), ("k", 2), ("k", 7))
        assert sorted((a[1], b[1]) for a, b in h.take("pairs")) == [(1, 2), (2, 7)]


async def test_records_that_do_not_pickle_join_in_a_job_without_checkpoints():
    flow, left, right = two_sides([("k", 1, lambda: "called")], [("k", 2, b"bytes")])
    within(0, 5)(left, right).map(lambda pair: (pair[0][2](), pair[1][2])).sink(out := ListSink())
    await flow.run()
    assert out.items == [("called", b"bytes")]


@pytest.mark.parametrize("on_error", ["fail", "skip"])
async def test_a_record_that_cannot_be_copied_goes_the_way_of_on_error(on_error):
    flow, left, right = two_sides([("k", 1, threading.Lock()), ("k", 2)], [("k", 3)])
    within(0, 5, on_error=on_error)(left, right).sink(out := ListSink())
    if on_error == "fail":
        with pytest.raises(StepError, match=r"'join'.*cannot be copied.*plain data"):
            await flow.run()
    else:
        await flow.run()
        assert out.items == [(("k", 2), ("k", 3))]


async def test_a_probe_of_a_hot_key_touches_only_the_pages_it_needs(monkeypatch):
    async with Harness(joining(within(0, 2)), watermarks="manual") as h:
        await h.send("left", *[("hot", time * 7919 % 5000) for time in range(5000)])
        first = await h.job.checkpoint()
        touched, page = [], timelines.Timelines._page
        monkeypatch.setattr(timelines.Timelines, "_page", lambda *args: touched.append(page(*args)) or touched[-1])
        await h.send("right", ("hot", 2500))
        await h.send("left", ("hot", 100))
        assert [left[1] for left, _ in h.take("pairs")] == [2498, 2499, 2500]
        assert sum(map(len, touched)) < 300
        assert (await h.job.checkpoint()).state_bytes < first.state_bytes / 20


@pytest.mark.parametrize("kind", ["interval", "tumbling", "session"])
async def test_a_burst_of_matches_obeys_credit_and_survives_a_crash_in_its_midst(kind, tmp_path):
    lefts, rights = [("k", 1, n) for n in range(3)], [("k", 2, n) for n in range(1500)]

    def job_with(sink, parallelism):
        flow, left, right = two_sides(lefts, rights)
        pairs = EVERY_KIND[kind](left, right)
        pairs._join.parallelism = parallelism
        pairs.sink(sink, name="out")
        return Job(flow, checkpoints=Checkpoints(tmp_path, interval=None), batch_size=16, capacity=32)

    async with job_with(stuck := Gated(), 1) as job:
        await until(lambda: stuck.calls)
        assert await until_still(lambda: job.metrics().steps["join"].records_out) < 200
        await job.checkpoint()
        await crash(job)
    async with job_with(out := ListSink(), 2) as job:
        await job.wait()
    assert Counter(out.items) == Counter(product(lefts, rights))


async def test_one_record_with_very_many_matches_lets_the_loop_in():
    async with Harness(joining(within(0, 5)), watermarks="manual", batch_size=50) as h:
        await h.send("left", *[("k", 1)] * 3000)
        sending, seen = asyncio.create_task(h.send("right", ("k", 2))), {0}
        while not sending.done():
            seen.add(h.job.metrics().steps["join"].records_out)
            await asyncio.sleep(0)
        assert len(h.take("pairs")) == 3000
        assert seen - {0, 3000}


async def test_a_join_has_the_parallelism_that_key_by_asks_for():
    flow, left, right = two_sides()
    exactly_once(within(0, 1)(left, right.key_by(0, parallelism=3)), "pairs")
    async with Harness(flow) as h:
        assert len(h.job._supervisor.run.execution.operators["join"]) == 3


async def test_waiting_records_refuse_other_bounds():
    async with Harness(joining(within(0, 10))) as h:
        await h.send("left", ("k", 1))
        with pytest.raises(StateError, match=r"'join'.*definition has changed"):
            await h.restart(joining(within(0, 20)))


def untimed(stream):
    flow = Flow("join")
    flow._graph = stream._graph
    return flow.source(IterableSource([])).key_by(0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (within(5, 4), "lower .5 ms. is above upper"),
        (within(0, 1, "full"), "how must be one of"),
        (lambda a, b: a.interval_join(b, lower="1m", upper=1, name="join"), "lower must be a timedelta"),
        (over(windows.Count(3)), "needs windows.Tumbling, Calendar, Sliding or Session"),
        (over(60), "needs windows.Tumbling"),
        (over(windows.Tumbling(0)), "at least one millisecond"),
        (over(windows.Sliding(timedelta(days=1), 0.001)), "limit"),
        (lambda a, b: over(TEN_MS)(a, b.rebalance()), "call key_by"),
        (lambda a, b: over(TEN_MS)(a, two_sides()[1]), "not a stream of the flow"),
        (lambda a, b: over(TEN_MS)(a, untimed(b)), "the right one has none"),
        (lambda a, b: within(0, 1)(untimed(a), b), "the left one has none"),
    ],
)
def test_a_mistake_names_the_step_and_the_fix(mistake, message):
    with pytest.raises(FlowError, match=f"step 'join': .*{message}"):
        mistake(*two_sides()[1:])
