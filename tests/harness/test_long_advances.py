"""The Harness leaves out the ticks of a quiet stretch, and nothing else changes by that."""

from random import Random

import pytest

from flowlet import EventTime, Flow, IngestionTime, agg, windows
from flowlet.connectors.memory import IterableSource, ListSink
from flowlet.runtime.task import Task
from flowlet.testing import Harness

DAY = 86_400


class Reminders:
    """An event-time timer sets one in processing time, so a tick that came late would show."""

    def __init__(self, seconds):
        self._seconds = seconds

    def on_record(self, record, ctx):
        ctx.set_timer(after=self._seconds)

    def on_timer(self, timer, ctx):
        ctx.emit((timer.time, timer.at_ms, ctx.watermark_ms))
        if timer.time == "event":
            ctx.set_timer(after=self._seconds / 3, time="processing")


def build(kind, scale):
    flow = Flow("test")
    time = EventTime(int, unit="ms", idle_after=0.7 * scale, when_all_idle="hold" if kind == "hold" else "advance")
    stream = flow.source(IterableSource([]), time=IngestionTime() if kind == "ingestion" else time, name="in")
    if kind == "union":
        stream = stream.union(flow.source(IterableSource([]), time=EventTime(int, unit="ms"), name="fixed"))
    if kind == "processing":
        stream = stream.window(windows.Tumbling(scale), time="processing").aggregate(agg.Count())
    keyed = stream.key_by(lambda _: 0)
    counts = keyed.window(windows.Sliding(4 * scale, 2 * scale)).aggregate(agg.Count())
    keyed.process(Reminders(1.3 * scale)).sink(ListSink(), name="reminders")
    counts.key_by(lambda _: 0).process(Reminders(0.9 * scale)).sink(ListSink(), name="after windows")
    return flow


async def story(kind, scale, seed):
    random, told = Random(seed), []
    async with Harness(build(kind, scale)) as h:
        if kind == "union":
            await h.send("fixed", 5500 * scale)
        for _ in range(4):
            await h.send("in", h.now_ms + random.randrange(500 * scale), split=random.choice("ab"))
            await h.advance(random.choice([0.25, 2.33, 7.5]) * scale)
            told.append((h.now_ms, h.take("reminders"), h.take("after windows")))
    return told


KINDS = ["advance", "hold", "ingestion", "processing", "union"]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
async def test_every_timer_fires_when_it_would_with_all_the_ticks(kind, seed, monkeypatch):
    quick = await story(kind, 2, seed)
    monkeypatch.setattr(Task, "skip_ticks", lambda task, until_ms: None)
    assert quick == await story(kind, 2, seed)
    assert any(reminders for _, reminders, _ in quick)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_month_takes_a_few_hundred_stops(kind, monkeypatch):
    settle, stops = Harness.settle, []

    def counting(harness):
        stops.append(harness.now_ms)
        assert len(stops) < 2000
        return settle(harness)

    monkeypatch.setattr(Harness, "settle", counting)
    *_, (now_ms, _, _) = await story(kind, 3 * DAY, 0)
    assert now_ms > 30 * DAY * 1000
