"""One key has many open sessions, which come in any order."""

from random import Random

import pytest

from flowlet import agg, windows
from flowlet.operators.windows import sessions
from flowlet.testing import Harness

from .flows import Mergeable, cramped, tables_of, windowed
from .model import Case, Rule
from .test_model import compare

FOR_EVER = 10**7
either_operator = pytest.mark.parametrize("options", [{}, {"allowed_lateness": 1}], ids=["once", "panes"])


def apart(count):
    return list(range(0, 10 * count, 10))


def bridges(count):
    return [time + 5 for time in apart(count - 1)]


ORDERS = {
    "oldest first": apart(30),
    "newest first": apart(30)[::-1],
    "random": Random(1).sample(range(-300, 300), 60),
    "merging forwards": apart(30) + bridges(30),
    "merging backwards": apart(30) + bridges(30)[::-1],
}


def records(times):
    return [("k", time, time) for time in times]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("firing", [{}, {"early": Rule("processing", 5), "lateness": 9}], ids=["once", "panes"])
async def test_they_agree_with_the_model(order, firing):
    times, case = ORDERS[order], Case("session", 6, 0, delay=400, **firing)
    closing = [time + 400 for time in range(0, 300, 7)]
    script = [("send", records(times[:25])), ("restart", 2), ("send", records(times[25:])), ("wait", 5)]
    script += [("send", records(closing[:20])), ("restart", 1), ("send", records(closing[20:] + times))]
    with cramped():
        await compare(case, "collect", script, True, 1, cache_bytes=1 if "first" in order else 1 << 28)


@either_operator
async def test_a_record_or_a_firing_touches_few_of_them(options):
    flow = windowed(windows.Session(0.006), agg.Count(), delay_ms=FOR_EVER, **options)
    async with Harness(flow) as h:
        await h.send("in", *records(apart(3000)[::-1]))
        assert len(tables_of(h.job)) < 40
        whole = (await h.job.checkpoint()).state_bytes
        await h.send("in", *records([15_005, -50, 40_000]))
        await h.watermark("in", 1010)
        assert [result.start_ms for result in h.take("out")][:2] == [-50, 0]
        assert (await h.job.checkpoint()).state_bytes < whole / 5


@either_operator
@pytest.mark.parametrize("step", [1, -1], ids=["forwards", "backwards"])
async def test_a_session_that_swallows_its_neighbours_is_not_copied_each_time(options, step, monkeypatch):
    copied, merge = [], agg.Collect.merge
    monkeypatch.setattr(agg.Collect, "merge", lambda *parts: copied.append(len(parts[2])) or merge(*parts))
    async with Harness(windowed(windows.Session(0.006), agg.Collect(2), delay_ms=FOR_EVER, **options)) as h:
        await h.send("in", *records(apart(400) + bridges(400)[::step]))
        await h.end()
        assert [result.value for result in h.take("out")] == [list(range(0, 3991, 5))]
    assert sum(copied) < 5 * 400


@either_operator
async def test_an_aggregator_of_the_users_is_given_the_earlier_session_first(options):
    class InOrder(Mergeable):
        def result(self, accumulator):
            return list(accumulator)

    both = agg.Fields(own=InOrder(), built_in=agg.Collect(2))
    async with Harness(windowed(windows.Session(0.006), both, delay_ms=FOR_EVER, **options)) as h:
        await h.send("in", *records([0, *range(10, 400, 5), 5]))
        await h.end()
        assert [result.value["own"] for result in h.take("out")] == [[0, *range(10, 400, 5), 5]]


@either_operator
async def test_a_record_that_fails_leaves_a_long_and_a_short_session_apart(options):
    def skipping(window):
        return window.aggregate(agg.Fields(all=agg.Collect(2), top=agg.Max(2)), on_error="skip")

    async with Harness(windowed(windows.Session(0.006), skipping, delay_ms=FOR_EVER, **options)) as h:
        await h.send("in", *records([*range(0, 400, 5), 405, *range(500, 700, 10)]), ("k", 400, "text"))
        await h.end()
        assert [len(result.value["all"]) for result in h.take("out")] == [80] + [1] * 21


async def test_a_long_list_of_the_first_release_is_taken_over(monkeypatch):
    async with Harness(windowed(windows.Session(0.006), agg.Count(), delay_ms=FOR_EVER)) as h:
        with monkeypatch.context() as first_release:
            first_release.setattr(sessions, "_MOST_LISTED", 1000)
            await h.send("in", *records(apart(100)))
            await h.restart()
        await h.watermark("in", 30)
        await h.send("in", *records([505, 2000]))
        await h.end()
        assert [result.value for result in h.take("out")] == [1] * 50 + [3] + [1] * 49


@pytest.mark.parametrize("count", [20, 100], ids=["one page", "several"])
async def test_migrate_reaches_them_all(count):
    def flow(**options):
        def finish(window):
            return window.aggregate(Mergeable(), name="window", **options)

        return windowed(windows.Session(0.006), finish, delay_ms=FOR_EVER)

    async with Harness(flow()) as h:
        await h.send("in", *records(apart(count)))
        await h.restart(flow(migrate=lambda values: [value + 1 for value in values]))
        await h.end()
        assert [result.value for result in h.take("out")] == [[time + 1] for time in apart(count)]
