"""Every join emits what the naive model does, at the same step and with the same time, however it is run."""

import asyncio
from collections import Counter
from itertools import count
from math import inf
from unittest.mock import patch

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from flowlet import Checkpoints, agg, windows
from flowlet.operators.joins import base
from flowlet.state import timelines
from flowlet.testing import Harness

from .flows import exactly_once, over, stored_entries, two_sides, within
from .model import IntervalModel, SessionModel, SlidingModel

SIDES = "left", "right"
small = st.integers(1, 8)


@st.composite
def intervals(draw, how):
    lower = draw(st.integers(-8, 4))
    upper = lower + draw(st.integers(0, 10))
    return (lambda **options: within(lower, upper, how, **options)), lambda d: IntervalModel(d, lower, upper, how)


def windowed(window, model, *arguments):
    return (lambda **options: over(window, **options)), lambda delay: model(delay, *arguments)


JOINS = {
    **{how: intervals(how) for how in ("inner", "left", "right", "outer")},
    "tumbling": st.builds(
        lambda size, at: windowed(windows.Tumbling(size / 1000, at / 1000), SlidingModel, size, size, at), small, small
    ),
    "sliding": st.builds(
        lambda size, every: windowed(windows.Sliding(size / 1000, every / 1000), SlidingModel, size, every),
        st.integers(1, 12),
        st.integers(1, 5),
    ),
    "session": st.builds(lambda gap: windowed(windows.Session(gap / 1000), SessionModel, gap), small),
}

runs = st.fixed_dictionaries(
    {
        "batch_size": st.sampled_from([1, 3, 1024]),
        "capacity": st.sampled_from([1, 5, 8192]),
        "chaining": st.booleans(),
        "cache_bytes": st.sampled_from([1, Checkpoints.cache_bytes]),
    }
)


def script(random):
    """Both sides drift forward in time, each with its own disorder."""
    numbers, now = count(), [-10, -10]
    for _ in range(random.randint(4, 14)):
        side, records = random.randrange(2), []
        for _ in range(random.randint(1, 12)):
            now[side] += random.choice([0, 0, 0, 1, 1, 4])
            time = now[side] - random.choice([0, 0, 1, 2, 5, 12])
            records.append((random.choice(["hot", "hot", "hot", "a", 7, None]), time, next(numbers)))
        yield side, records, random.choice([None] * 6 + ["restart", "crash", "rescale"])


class Members(agg.Aggregator):
    def create(self):
        return ()

    def add(self, accumulator, record):
        return (*accumulator, record)

    def result(self, accumulator):
        return accumulator


def build(join, delay, parallelism):
    flow, left, right = two_sides(delay_ms=delay)
    pairs = join(parallelism=parallelism)(left, right)
    exactly_once(pairs, "pairs")
    exactly_once(pairs.late, "late")
    # A window of one millisecond shows each pair's time, and finds it late if the watermark was ahead of it.
    instants = pairs.window(windows.Tumbling(0.001))
    exactly_once(instants.aggregate(Members()).flat_map(lambda r: [(r.start_ms, *pair) for pair in r.value]), "timed")
    exactly_once(instants.late, "late pairs")
    return flow


async def compare(join, model, parallelism, random, options):
    pairs, late = Counter(), Counter()

    def check():
        pairs.update(h.take("pairs"))
        late.update(h.take("late"))
        assert pairs == Counter(pair[1:] for pair in model.pairs)
        assert late == Counter(model.late)

    async with Harness(build(join, model.delay, parallelism), **options) as h:
        for side, records, upset in script(random):
            await h.send(SIDES[side], *records)
            for record in records:
                model.send(side, record)
            check()
            if upset == "crash":
                await h.crash()
            elif upset is not None:
                await h.restart(build(join, model.delay, random.randint(1, 3)) if upset == "rescale" else None)
        for side, name in enumerate(SIDES):
            await h.watermark(name, 10**6)
            model.advance(side, inf if side else 10**6)
            check()
        assert Counter(h.take("timed")) == Counter(model.pairs)
        assert h.take("late pairs") == []
        await h.restart()
        assert stored_entries(h.job) == 0


def matches_the_model(kind, examples):
    @settings(max_examples=examples, derandomize=True, deadline=None, phases=[Phase.generate])
    @given(JOINS[kind], st.integers(0, 8), st.integers(1, 3), st.randoms(use_true_random=True), runs, st.booleans())
    def run(case, delay, parallelism, random, options, cramped):
        join, model = case
        # Small pages and little room make a few records do what a million would.
        with (
            patch.object(timelines, "_PAGE_SIZE", 2 if cramped else timelines._PAGE_SIZE),
            patch.object(base, "_LEAST_ROOM", -3 if cramped else base._LEAST_ROOM),
        ):
            asyncio.run(compare(join, model(delay), parallelism, random, options))

    run()


@pytest.mark.parametrize("kind", JOINS)
def test_a_join_matches_the_model(kind):
    matches_the_model(kind, 6)


@pytest.mark.soak
@pytest.mark.parametrize("kind", JOINS)
def test_a_join_matches_the_model_in_many_runs(kind):
    matches_the_model(kind, 500)
