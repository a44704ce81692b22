from copy import deepcopy
from random import Random

import pytest

from flowlet import agg, windows
from flowlet.testing import Harness

from .flows import Unmergeable, windowed


def test_retractable_variants_give_the_result_of_what_is_left():
    plain = agg.Fields(
        low=agg.Min(), high=agg.Max(), top=agg.TopK(3), kinds=agg.CountDistinct(), first=agg.First(), last=agg.Last()
    )
    fields, random, held = plain._retractable(), Random(1), []
    assert fields._can_retract() and not plain._can_retract()
    accumulator = fields.create()
    for _ in range(300):
        if len(held) > 1 and random.random() < 0.48:
            held.remove(gone := random.choice(held))
            accumulator = fields.retract(accumulator, gone)
        else:
            held.append(random.randrange(12))
            accumulator = fields.add(accumulator, held[-1])
        expected = [min(held), max(held), sorted(held, reverse=True)[:3], len(set(held)), held[0], held[-1]]
        assert list(fields.result(accumulator).values()) == expected


@pytest.mark.parametrize("method", ["add", "retract", "merge"])
def test_a_failure_in_one_field_changes_no_other(method):
    inner = agg.Fields(all=agg.Collect(0), kinds=agg.CountDistinct(0), top=agg.TopK(2, 0))
    fields = agg.Fields(a=inner, z=agg.Min(1))._retractable()
    accumulator = fields.add(fields.create(), (1, 1))
    before, bad = deepcopy(accumulator), (1, "text")
    with pytest.raises(ValueError if method == "retract" else TypeError):
        getattr(fields, method)(accumulator, fields.add(fields.create(), bad) if method == "merge" else bad)
    assert accumulator == before


def test_fields_can_merge_only_if_every_part_can():
    assert agg.Fields(n=agg.Count())._can_merge()
    assert not agg.Fields(n=agg.Count(), own=Unmergeable())._can_merge()


@pytest.mark.parametrize("options", [{}, {"allowed_lateness": 1}], ids=["plain", "panes"])
@pytest.mark.parametrize("assigner", [windows.Session(1), windows.Sliding(2, 1)], ids=["session", "sliding"])
async def test_a_skipped_record_leaves_no_trace(assigner, options):
    def summed(window):
        return window.aggregate(agg.Fields(all=agg.Collect(2), total=agg.Sum(2)), on_error="skip")

    async with Harness(windowed(assigner, summed, **options)) as h:
        await h.send("in", ("a", 1, 1), ("a", 2, "bad"), ("b", 2, "bad"), ("a", 3, 2))
        await h.end()
        assert {repr(r.value) for r in h.take("out")} == {"{'all': [1, 2], 'total': 3}"}


async def test_changing_a_result_does_not_change_the_next_window():
    def taking(window):
        return window.aggregate(agg.First(2)).map(lambda r: r.value.pop())

    async with Harness(windowed(windows.Sliding(2, 1), taking)) as h:
        await h.send("in", ("a", 1, [1, 2]))
        await h.end()
        assert h.take("out") == [2, 2]


@pytest.mark.parametrize("slices", [4, 100])
async def test_merges_for_each_slice_do_not_grow_with_the_size_of_a_sliding_window(slices):
    merges = []

    class Counted(Unmergeable):
        def merge(self, accumulator, other):
            merges.append(1)
            return accumulator + other

    async with Harness(windowed(windows.Sliding(slices / 1000, 0.001), Counted())) as h:
        await h.send("in", *[("a", time, 0) for time in range(300)])
        assert len(h.take("out")) == 299
        assert len(merges) <= 4 * 300
