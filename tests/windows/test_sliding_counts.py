"""Count windows that overlap."""

import pytest

from flowlet import StateError, agg, windows
from flowlet.operators.windows import spec
from flowlet.testing import Harness

from .flows import Mergeable, Unmergeable, windowed


def records(values):
    return [("k", 0, value) for value in values]


def expected(values, size, every):
    lasts = range(every, len(values) + every, every)
    return [list(values[max(0, last - size) : last]) for last in lasts]


def values_of(harness):
    return [result.value for result in harness.take("out")]


class InOrder(Mergeable):
    def result(self, accumulator):
        return list(accumulator)


class Counting(agg.Aggregator):
    calls = 0

    def create(self):
        return 0

    def add(self, accumulator, record):
        return self.merge(accumulator, record[2])

    def merge(self, accumulator, other):
        self.calls += 1
        return accumulator + other

    def result(self, accumulator):
        return accumulator


@pytest.mark.parametrize("size", [10, 500])
async def test_a_record_costs_the_same_at_any_size(size):
    counting, values = Counting(), range(1100)
    async with Harness(windowed(windows.Count(size, 1), counting)) as h:
        await h.send("in", *records(values))
        assert values_of(h) == [sum(window) for window in expected(values, size, 1)]
    assert counting.calls <= 7 * len(values)


@pytest.mark.parametrize(("size", "every"), [(70, 1), (23, 4)])
@pytest.mark.parametrize("upgraded", [False, True], ids=["queues", "after panes"])
async def test_records_keep_their_order(size, every, upgraded, monkeypatch):
    values = [value * 37 % 101 for value in range(171)]
    aggregator = agg.Fields(all=InOrder(), first=agg.First(2), last=agg.Last(2))
    async with Harness(windowed(windows.Count(size, every), aggregator, timed=False)) as h:
        with monkeypatch.context() as first_release:
            if upgraded:
                first_release.setattr(spec, "_FEW_WINDOWS", size)
                await h.restart()
            await h.send("in", *records(values[:78]))
        for rest in (values[78:81], values[81:]):
            await h.restart()
            await h.send("in", *records(rest))
        await h.end()
        assert values_of(h) == [{"all": w, "first": w[0], "last": w[-1]} for w in expected(values, size, every)]


async def test_the_input_may_end_before_a_record_has_followed_the_stored_panes(monkeypatch):
    with monkeypatch.context() as first_release:
        first_release.setattr(spec, "_FEW_WINDOWS", 20)
        async with Harness(windowed(windows.Count(20, 3), InOrder())) as h:
            await h.send("in", *records(range(25)))
            first_release.undo()
            await h.restart()
            await h.end()
            assert values_of(h) == expected(range(25), 20, 3)


async def test_reduce_takes_the_records_one_by_one():
    def subtracting(window):
        return window.reduce(lambda one, other: ("k", 0, one[2] - other[2]))

    async with Harness(windowed(windows.Count(10, 1), subtracting)) as h:
        await h.send("in", *records(range(30)))
        assert [value[2] for value in values_of(h)] == [w[0] - sum(w[1:]) for w in expected(range(30), 10, 1)]


@pytest.mark.parametrize("every", [1, 2])
async def test_a_record_that_cannot_be_compared_is_in_no_window(every):
    def skipping(window):
        return window.aggregate(agg.Max(2), on_error="skip")

    values = [value * 7 % 31 for value in range(40)]
    async with Harness(windowed(windows.Count(10, every), skipping)) as h:
        await h.send("in", *records(each for value in values for each in (value, "text")))
        assert values_of(h) == [max(window) for window in expected(values, 10, every)]


def flow_with(aggregator, **options):
    return windowed(windows.Count(199, 2), lambda window: window.aggregate(aggregator, name="window", **options))


async def test_migrate_reaches_every_slice():
    async with Harness(flow_with(InOrder())) as h:
        await h.send("in", *records(range(203)))
        await h.restart(flow_with(InOrder(), migrate=lambda values: [-value for value in values]))
        await h.send("in", *records([-203]))
        assert values_of(h)[-1] == [-value for value in range(5, 204)]


async def test_slices_are_not_given_up_when_merge_is_removed():
    async with Harness(flow_with(Mergeable())) as h:
        await h.send("in", *records(range(5)))
        with pytest.raises(StateError, match="'window', whose aggregator no longer has merge"):
            await h.restart(flow_with(type("Mergeable", (Unmergeable,), {})()))
