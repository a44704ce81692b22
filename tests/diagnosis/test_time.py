"""Late records, and splits that hold the watermark back."""

import re
import time
from random import Random

import pytest

from flowlet import EventTime, Flow, Job, agg, windows
from flowlet.connectors.memory import IterableSource
from tests.helpers import Scripted, until

from .parts import Discard, skip, skipping


def keyed(flow, source, name="events", **time):
    return flow.source(source, time=EventTime(lambda ms: ms, unit="ms", **time), name=name).key_by(lambda ms: ms % 997)


def counted(source, assigner=None, allowed_lateness=0, **time):
    flow = Flow("test")
    window = keyed(flow, source, **time).window(assigner or windows.Tumbling(1), allowed_lateness=allowed_lateness)
    window.aggregate(agg.Count(), name="step", parallelism=2).sink(Discard())
    return flow


def joined(source, delay):
    flow = Flow("test")
    events = keyed(flow, source, delay=delay)
    events.interval_join(events, lower=-0.2, upper=0, how="left", name="step").sink(Discard())
    return flow


def disordered():
    random = Random(7)
    return IterableSource([n * 20 - (random.randrange(7300) if n % 4 else 0) for n in range(500, 2500)])


async def finished(flow):
    async with Job(flow) as job:
        await job.wait()
    return job.metrics().steps["step"].late, [found for found in job.diagnose() if "late" in found.problem]


@pytest.mark.parametrize(
    "build",
    [
        lambda delay: counted(disordered(), windows.Tumbling(1), delay=delay),
        lambda delay: counted(disordered(), windows.Tumbling(1), allowed_lateness=1, delay=delay),
        lambda delay: counted(disordered(), windows.Sliding(1, 0.5), delay=delay),
        lambda delay: counted(disordered(), windows.Session(0.1), delay=delay),
        lambda delay: joined(disordered(), delay),
    ],
    ids=["tumbling", "with lateness", "sliding", "session", "join"],
)
async def test_the_advised_delay_catches_every_late_record_and_is_not_much_too_long(build):
    late, [found] = await finished(build(2))
    assert found.step == "step" and found.evidence.startswith(f"{late:,} of ") and "dropped" in found.evidence
    delay = float(re.search(r"delay=([\d.]+) on 'events' \(now 2\)", found.advice)[1])
    assert 7 < delay <= 7.3
    assert await finished(build(delay)) == (0, [])


async def test_the_advised_allowed_lateness_catches_every_late_record():
    _, [found] = await finished(counted(disordered(), allowed_lateness=1, delay=2))
    lateness = float(re.search(r"allowed_lateness=([\d.]+\d|\d)", found.advice)[1])
    assert await finished(counted(disordered(), allowed_lateness=lateness, delay=2)) == (0, [])


async def test_one_straggler_does_not_hide_the_delay_that_catches_most():
    times = [3_600_000, *[3_595_000] * 99, 0]
    _, [found] = await finished(counted(IterableSource(times)))
    assert "delay=3600 on 'events'" in found.advice
    assert 5 <= float(re.search(r"delay=([\d.]+) would have caught 95%", found.advice)[1]) < 5.5


async def test_a_few_late_records_are_no_finding():
    assert await finished(counted(IterableSource([*range(5000, 10_000), *range(20)]))) == (20, [])


async def test_late_records_are_forgotten_and_do_not_lengthen_later_advice():
    source = Scripted()
    async with skipping(counted(source)) as job:
        source.add(900_000, *[0] * 50)
        [found] = await skip(job)
        assert "delay=900 on" in found.advice
        assert await skip(job, 31) == []
        source.add(*[897_000] * 50)
        [found] = await skip(job)
        assert "delay=3 on" in found.advice


async def test_a_timestamp_from_the_future_is_named_as_the_cause_of_late_records():
    now_ms = int(time.time() * 1000)
    source = Scripted()
    async with skipping(counted(source)) as job:
        source.add(now_ms + 86_400_000, *range(now_ms, now_ms + 50))
        [found] = await skip(job)
        assert "max_future" in found.advice


async def run_splits(job, source, seconds, **offsets):
    """Each of these splits gives a record a second, so many seconds off the time. Returns every diagnosis."""
    diagnoses = []
    for _ in range(seconds):
        for split, offset in offsets.items():
            source.add((10_000 + job._supervisor.environment.clock.skipped + offset) * 1000, split=split)
        diagnoses.append(await skip(job))
    return diagnoses


async def test_a_split_that_falls_silent_is_named_until_it_speaks_again():
    source = Scripted(splits=["a", "b", "c"])
    async with skipping(counted(source)) as job:
        assert not any(await run_splits(job, source, 15, a=0, b=-2, c=0))
        *early, [found] = await run_splits(job, source, 11, a=0, c=0)
        assert not any(early[:8])
        assert (found.step, found.problem) == ("events", "split 'b' holds the watermark back")
        assert "13 s ahead" in found.evidence and "Step 'step' waits" in found.evidence
        assert "idle_after" in found.advice
        assert await run_splits(job, source, 1, a=0, b=0, c=0) == [[]]


async def test_a_split_that_never_spoke_is_named_even_when_the_others_have_gone_quiet():
    source = Scripted(splits=["a", "b"])
    async with skipping(counted(source)) as job:
        assert not any(await run_splits(job, source, 2, a=0))
        [found] = await skip(job, 5)
        assert "split 'b' of 'events' has given no record" in found.evidence


async def test_a_split_whose_clock_is_an_hour_behind_is_named():
    source = Scripted(splits=["a", "b"])
    async with skipping(counted(source)) as job:
        *_, [found] = await run_splits(job, source, 5, a=0, b=-3600)
        assert "split 'b'" in found.problem and "60 min ahead" in found.evidence and "clock" in found.advice


async def test_a_silent_source_that_holds_up_a_join_is_named():
    flow, busy = Flow("test"), Scripted()
    left, right = keyed(flow, busy, "busy"), keyed(flow, Scripted(), "silent")
    left.interval_join(right, lower=0, upper=1, name="pairs").sink(Discard())
    async with skipping(flow) as job:
        *_, [found] = await run_splits(job, busy, 7, only=0)
        assert found.step == "silent" and "Step 'pairs' waits" in found.evidence


async def test_splits_that_all_go_quiet_are_no_finding():
    source = Scripted(splits=["a", "b"])
    async with skipping(counted(source)) as job:
        await run_splits(job, source, 3, a=0, b=-2)
        assert not any([await skip(job) for _ in range(30)])


async def test_a_split_that_has_gone_idle_is_no_finding():
    source = Scripted(splits=["a", "b"])
    async with skipping(counted(source, idle_after=2)) as job:
        await run_splits(job, source, 3, a=0)
        await until(lambda: any(split.idle for split in job.metrics().steps["events"].splits))
        assert not any(await run_splits(job, source, 15, a=0))


async def test_a_silent_split_is_no_finding_where_nothing_waits_for_the_watermark():
    flow, source = Flow("test"), Scripted(splits=["a", "b"])
    keyed(flow, source).sink(Discard())
    async with skipping(flow) as job:
        assert not any(await run_splits(job, source, 15, a=0))


@pytest.mark.parametrize("when_all_idle", ["advance", "hold"])
async def test_the_advice_on_late_records_names_a_watermark_that_follows_the_clock(when_all_idle):
    _, [found] = await finished(counted(disordered(), idle_after=60, when_all_idle=when_all_idle))
    assert ("when_all_idle='hold'" in found.advice) == (when_all_idle == "advance")
